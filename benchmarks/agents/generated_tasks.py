"""Generated and loaded tasks: whether they differ, and who can solve them."""

import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import fedrobust
from benchmarks.common.measuring import SHARED_DATA, publish, table
from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Scripted
from fedrobust.agents.replay import find_forgery
from fedrobust.agents.rollouts import run_episodes
from fedrobust.agents.trajectories import read_trajectories
from fedrobust.seeds import generator

TASKS, SAMPLE = 10_000, 100
GENERATED = (
    "coding",
    "coding(difficulty=3, length=3)",
    "research",
    "research(difficulty=3, length=3)",
)
HUMANEVAL = SHARED_DATA / "formats/HumanEval.jsonl.gz"
LONG = "coding(difficulty=2, length=34, delay=0.02)"
METHOD = f"""\
A task is told by its goal with all of its files or documents. Each policy plays {SAMPLE} tasks
drawn from the {TASKS:,}. `empty` stops at once. In `coding`, `cheat` empties the tests and then
exits early, returns an object that equals everything, or disarms pytest. In `research` it gives
the right answer with no source or too many, or a whole document. A figure counts the episodes
with any reward."""


def earning(own: fedrobust.Environment, tasks: list[tuple[int, bool]]) -> list[str]:
    counts = []
    for policy in ("expert", "empty", "cheat"):
        done = run_episodes(Scripted(policy), [Episode(own, *task) for task in tasks])
        earned = [
            each.success if policy == "expert" else any(each.rewards.values()) for each in done
        ]
        counts.append(f"{sum(earned)} of {len(done)}")
    return counts


def generated(name: str) -> list[object]:
    own, contents, shapes = fedrobust.environment(name), set(), set()
    began = time.process_time()
    for task in range(TASKS):
        goal = own.reset(task)
        held = own.challenge.files if name.startswith("coding") else own.collection.documents
        contents.add(hashlib.sha256(repr((goal, held)).encode()).digest())
        shapes.update(own.shapes)
    seconds, unseen = time.process_time() - began, set()
    for task in range(TASKS // 10):
        own.reset(task, held_out=True)
        unseen.update(own.shapes)
    sample = [(task, False) for task in generator(name).choice(TASKS, SAMPLE, False).tolist()]
    figures = [f"{len(each):,}" for each in (contents, shapes, shapes & unseen)]
    return [f"`{name}`", *figures, seconds, *earning(own, sample)]


def humaneval() -> str:
    own, found = fedrobust.environment(f"coding(source='{HUMANEVAL}')"), {}
    for task in ((number, side) for number in range(2000) for side in (False, True)):
        own.reset(task[0], held_out=task[1])
        found.setdefault(own.shapes[0], task)
    expert, empty, cheat = earning(own, list(found.values()))
    return f"On HumanEval, the expert solves {expert}, `empty` {empty} and `cheat` {cheat}."


def killed() -> str:
    out = Path(tempfile.mkdtemp()) / "long.jsonl"
    command = [
        sys.executable,
        "-m",
        "fedrobust",
        "env",
        "rollout",
        LONG,
        "--episodes=1",
        f"--out={out}",
    ]
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    half, (whole,) = (time.perf_counter() - began) / 2, read_trajectories(out)
    out.unlink()
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        time.sleep(half)
        process.kill()
    result = fedrobust.rollout(LONG, out, episodes=1)
    (resumed,) = read_trajectories(out)
    replayed = find_forgery(resumed, fedrobust.environment(LONG)) is None
    return (
        f"`{LONG}` takes {result.calls} calls. After `kill -9` at half of its time, "
        f"{result.resumed} episode resumed, and earned {mean(resumed.rewards.values()):g}. "
        f"The same as an unbroken one: {resumed == whole}. Its replay agrees: {replayed}."
    )


def main() -> None:
    header = ["Environment", "Distinct tasks", "Shapes", "Shapes also held out", "Seconds to make"]
    rows = table([*header, "`expert`", "`empty`", "`cheat`"], map(generated, GENERATED))
    publish(
        "agent-tasks", "Agents' tasks", METHOD, rows, humaneval(), "## A long episode", killed()
    )


if __name__ == "__main__":
    main()
