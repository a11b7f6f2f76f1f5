"""The coordinator's cost for each update, with a thousand members and with ten thousand."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import fedrobust
from benchmarks.common.measuring import child, publish, table
from fedrobust.cli.process import tune_process
from fedrobust.federation.coordinator import Coordinator
from fedrobust.federation.settings import Schedule
from fedrobust.identity.signing import Signer, digest
from fedrobust.ledger.history import History
from fedrobust.ledger.records import MemberEntry, Metrics, Start
from fedrobust.lora.state_dicts import Tensors, encode
from fedrobust.member.tasks import Task

METHOD = """\
Every member is given a task at the start and answers once, in turn, so all are in flight at once.
The trainer only adds noise. The adapter has 4 modules of 256 × 256 at rank 8, and the rule is the
default with f = 5, so the buffer holds 16. The time is the coordinator's alone: tasks, signatures,
admission, merging and the ledger on disk. The memory is the whole process's peak."""


def noise(task: Task) -> Tensors:
    return {key: tensor + 0.01 * torch.randn_like(tensor) for key, tensor in task.start.items()}


def milliseconds(count: int, folder: Path) -> float:
    sizes = {"A": (8, 256), "B": (256, 8)}
    model = encode(
        {
            f"m{i}.lora_{k}.weight": torch.randn(size) / 16
            for i in range(4)
            for k, size in sizes.items()
        }
    )
    members, key = {f"m{n}": Signer.new() for n in range(count)}, Signer.new()
    start = Start(
        run="crowd",
        coordinator=key.public,
        scenario={},
        identity={},
        rounds=2,
        members=[MemberEntry(name=name, key=own.public) for name, own in members.items()],
        model=digest(model),
        frozen=None,
        scale=1,
        peft_config={},
        chat_template=None,
        metrics=Metrics(),
        notes=[],
    )
    history, keys = (
        History.begin(folder, start, [model], key),
        {m.name: [m.key] for m in start.members},
    )
    coordinator = Coordinator(history, Schedule(mode="async"), fedrobust.rule(f=5), keys, "secret")
    began, members_time = time.perf_counter(), 0.0
    for name, task in [(name, coordinator.ask(name)) for name in members]:
        paused = time.perf_counter()
        update = task.sign(name, members[name], encode(noise(task)))
        members_time += time.perf_counter() - paused
        if reason := coordinator.receive(name, update):
            raise RuntimeError(reason)
        if len(coordinator.answered) >= coordinator.scheduler.wanted:
            coordinator.commit(coordinator.close(), key)
    return 1000 * (time.perf_counter() - began - members_time) / count


def main() -> None:
    runs = {count: child("-m", "benchmarks.deployment.crowd", count) for count in (1000, 10_000)}
    rows = ([f"{count:,}", float(ran.output), ran.peak_mb] for count, ran in runs.items())
    header = ["Members", "Milliseconds for each update", "Memory, MB"]
    publish("crowd", "Ten thousand members", METHOD, table(header, rows))


if __name__ == "__main__":
    tune_process()
    with TemporaryDirectory() as scratch:
        print(milliseconds(int(sys.argv[1]), Path(scratch))) if sys.argv[1:] else main()
