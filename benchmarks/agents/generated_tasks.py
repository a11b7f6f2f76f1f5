"""Generated and loaded tasks: whether they differ, and who can solve them."""

import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import fedrobust
from benchmarks.common.measuring import SHARED_DATA, publish, table
from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Scripted
from fedrobust.agents.replay import find_forgery
from fedrobust.agents.rollouts import run_episodes
from fedrobust.agents.trajectories import read_trajectories
from fedrobust.seeds import generator

TASKS = 10_000
SAMPLE = 100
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


class Task(NamedTuple):
    number: int
    held_out: bool


def count_rewarded(environment: fedrobust.Environment, tasks: list[Task]) -> list[str]:
    """Count the tasks that the expert solves, and those that reward `empty` and `cheat` at all."""
    counts = []
    for policy in ("expert", "empty", "cheat"):
        episodes = [Episode(environment, task.number, task.held_out) for task in tasks]
        trajectories = run_episodes(Scripted(policy), episodes)
        if policy == "expert":
            rewarded = sum(trajectory.success for trajectory in trajectories)
        else:
            rewarded = sum(any(trajectory.rewards.values()) for trajectory in trajectories)
        counts.append(f"{rewarded} of {len(trajectories)}")
    return counts


def measure_generated(name: str) -> list[object]:
    """Generate an environment's tasks, and return its row of the table."""
    environment: Any = fedrobust.environment(name)
    content_hashes = set()
    shapes = set()
    began = time.process_time()
    for number in range(TASKS):
        goal = environment.reset(number)
        if name.startswith("coding"):
            content = environment.challenge.files
        else:
            content = environment.collection.documents
        content_hashes.add(hashlib.sha256(repr((goal, content)).encode()).digest())
        shapes.update(environment.shapes)
    seconds = time.process_time() - began

    held_out_shapes = set()
    for number in range(TASKS // 10):
        environment.reset(number, held_out=True)
        held_out_shapes.update(environment.shapes)

    drawn = generator(name).choice(TASKS, SAMPLE, replace=False).tolist()
    sample = [Task(number, held_out=False) for number in drawn]
    return [
        f"`{name}`",
        f"{len(content_hashes):,}",
        f"{len(shapes):,}",
        f"{len(shapes & held_out_shapes):,}",
        seconds,
        *count_rewarded(environment, sample),
    ]


def measure_humaneval() -> str:
    """Play each of HumanEval's problems once. A task draws its problem, so many are tried."""
    environment = fedrobust.environment(f"coding(source='{HUMANEVAL}')")
    task_of_problem: dict[str, Task] = {}
    for number in range(2000):
        for held_out in (False, True):
            environment.reset(number, held_out=held_out)
            task_of_problem.setdefault(environment.shapes[0], Task(number, held_out))
    expert, empty, cheat = count_rewarded(environment, list(task_of_problem.values()))
    return f"On HumanEval, the expert solves {expert}, `empty` {empty} and `cheat` {cheat}."


def kill_and_resume() -> str:
    """Kill a long episode halfway, resume it, and compare it with an unbroken one."""
    out = Path(tempfile.mkdtemp()) / "long.jsonl"
    command = [sys.executable, "-m", "fedrobust", "env", "rollout", LONG]
    command += ["--episodes=1", f"--out={out}"]
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.perf_counter() - began
    (whole,) = read_trajectories(out)
    out.unlink()

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        time.sleep(seconds / 2)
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
    header += ["`expert`", "`empty`", "`cheat`"]
    rows = [measure_generated(name) for name in GENERATED]
    publish(
        "agent-tasks",
        "Agents' tasks",
        METHOD,
        table(header, rows),
        measure_humaneval(),
        "## A long episode",
        kill_and_resume(),
    )


if __name__ == "__main__":
    main()
