"""Tasks and signed updates as Flower messages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedrobust.flower.internals import outside_runtime, pulling_singly
from fedrobust.member.tasks import Memory, Task

Responder = Callable[[str, Task, Memory | None], bytes | None]
"""Takes a member's name and its task. Returns its signed update, or None for silence."""


def ask(
    grid: Grid,
    nodes: Mapping[str, int],
    task: Task,
    memories: Mapping[str, Memory],
    timeout: float | None,
) -> Iterator[tuple[str, bytes]]:
    """Send ``task`` to each member's node, and yield what comes back in time, with its sender."""
    with outside_runtime(), pulling_singly(grid):
        messages = [
            Message(_task_content(name, task, memories.get(name)), node, "train")
            for name, node in nodes.items()
        ]
        replies = list(grid.send_and_receive(messages, timeout=timeout))
    names = {node: name for name, node in nodes.items()}
    for reply in replies:
        if reply.has_content() and reply.metadata.src_node_id in names:
            data = reply.content.config_records.get("update", ConfigRecord()).get("frame")
            yield names[reply.metadata.src_node_id], data if isinstance(data, bytes) else b""


def reply_to(message: Message, respond: Responder) -> Message | None:
    records: Any = message.content.config_records
    memory = Memory(**records["memory"]) if "memory" in records else None
    data = respond(records["member"]["name"], Task(**records["task"]), memory)
    if data is None:
        return None
    return Message(RecordDict({"update": ConfigRecord({"frame": data})}), reply_to=message)


def _task_content(name: str, task: Task, memory: Memory | None) -> RecordDict:
    content = RecordDict({"member": ConfigRecord({"name": name}), "task": ConfigRecord(vars(task))})
    if memory is not None:
        content["memory"] = ConfigRecord(vars(memory))
    return content
