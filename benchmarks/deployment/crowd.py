"""The coordinator's cost for each update, with a thousand members and with ten thousand."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import fedrobust
from benchmarks.common.measuring import publish, run_python, table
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


def add_noise(task: Task) -> Tensors:
    return {key: tensor + 0.01 * torch.randn_like(tensor) for key, tensor in task.start.items()}


def make_coordinator(members: dict[str, Signer], key: Signer, folder: Path) -> Coordinator:
    """Begin an asynchronous run on a random adapter, with its ledger in ``folder``."""
    adapter = {}
    for module in range(4):
        adapter[f"m{module}.lora_A.weight"] = torch.randn(8, 256) / 16
        adapter[f"m{module}.lora_B.weight"] = torch.randn(256, 8) / 16
    model = encode(adapter)
    start = Start(
        run="crowd",
        coordinator=key.public,
        scenario={},
        identity={},
        rounds=2,
        members=[MemberEntry(name=name, key=signer.public) for name, signer in members.items()],
        model=digest(model),
        frozen=None,
        scale=1,
        peft_config={},
        chat_template=None,
        metrics=Metrics(),
        notes=[],
    )
    history = History.begin(folder, start, [model], key)
    keys = {name: [signer.public] for name, signer in members.items()}
    return Coordinator(history, Schedule(mode="async"), fedrobust.rule(f=5), keys, "secret")


def time_updates(count: int, folder: Path) -> float:
    """Return the coordinator's milliseconds for each update, with ``count`` members."""
    members = {f"m{number}": Signer.new() for number in range(count)}
    key = Signer.new()
    coordinator = make_coordinator(members, key, folder)

    began = time.perf_counter()
    members_seconds = 0.0
    tasks = {name: coordinator.ask(name) for name in members}
    for name, task in tasks.items():
        paused = time.perf_counter()
        update = task.sign(name, members[name], encode(add_noise(task)))
        members_seconds += time.perf_counter() - paused
        refusal = coordinator.receive(name, update)
        if refusal:
            raise RuntimeError(refusal)
        if len(coordinator.answered) >= coordinator.scheduler.wanted:
            coordinator.commit(coordinator.close(), key)
    return 1000 * (time.perf_counter() - began - members_seconds) / count


def main() -> None:
    rows = []
    for count in (1000, 10_000):
        process = run_python("-m", "benchmarks.deployment.crowd", count)
        rows.append([f"{count:,}", float(process.output), process.peak_mb])
    header = ["Members", "Milliseconds for each update", "Memory, MB"]
    publish("crowd", "Ten thousand members", METHOD, table(header, rows))


if __name__ == "__main__":
    tune_process()
    if len(sys.argv) > 1:  # as the child of ``main``
        with TemporaryDirectory() as scratch:
            print(time_updates(int(sys.argv[1]), Path(scratch)))
    else:
        main()
