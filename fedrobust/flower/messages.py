"""Carry a round's tasks and signed updates as Flower messages, over a Flower ``Grid``.

The coordinator calls ``ask``. A member's node answers each message with ``reply_to``.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedrobust.flower.internals import outside_runtime, pulling_singly
from fedrobust.member.tasks import LastUpdate, Task

Responder = Callable[[str, Task, LastUpdate | None], bytes | None]
"""Takes a member's name, task and memory. Returns its signed update, or None for silence."""


def ask(
    grid: Grid,
    nodes: Mapping[str, int],
    task: Task,
    memories: Mapping[str, LastUpdate],
    timeout: float | None,
) -> Iterator[tuple[str, bytes]]:
    """Send ``task`` to each member's node, and yield the name and update of each that answers.

    ``nodes`` gives each member's node id. A reply that holds no update yields empty bytes.
    """
    with outside_runtime(), pulling_singly(grid):
        messages = [
            Message(_task_content(name, task, memories.get(name)), node, "train")
            for name, node in nodes.items()
        ]
        replies = list(grid.send_and_receive(messages, timeout=timeout))
    name_by_node = {node: name for name, node in nodes.items()}
    for reply in replies:
        sender = reply.metadata.src_node_id
        if reply.has_content() and sender in name_by_node:
            frame = reply.content.config_records.get("update", ConfigRecord()).get("frame")
            yield name_by_node[sender], frame if isinstance(frame, bytes) else b""


def reply_to(message: Message, respond: Responder) -> Message | None:
    """Answer a message from :func:`ask`. Returns None if the member stays silent."""
    records: Any = message.content.config_records
    memory = LastUpdate(**records["memory"]) if "memory" in records else None
    frame = respond(records["member"]["name"], Task(**records["task"]), memory)
    if frame is None:
        return None
    return Message(RecordDict({"update": ConfigRecord({"frame": frame})}), reply_to=message)


def _task_content(name: str, task: Task, memory: LastUpdate | None) -> RecordDict:
    content = RecordDict({"member": ConfigRecord({"name": name}), "task": ConfigRecord(vars(task))})
    if memory is not None:
        content["memory"] = ConfigRecord(vars(memory))
    return content
