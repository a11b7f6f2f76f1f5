"""Learning from rewards: one member beside TRL's ``GRPOTrainer``, and four with a forger."""

import json
import shutil
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.agents.trl_grpo import train_with_trl
from benchmarks.common.cells import Cells, Result, Results, format_seeds
from benchmarks.common.measuring import SHARED_DATA, publish, table
from benchmarks.common.tasks import LEARNERS, prepare_task, read_shared_adapter, run_to_end
from fedrobust.agents.worker import run_held_out
from fedrobust.api.stored import StoredAdapter
from fedrobust.data.samples import Sample
from fedrobust.ledger.history import History
from fedrobust.ledger.verification import PERSONAL
from fedrobust.lora.state_dicts import Tensors
from fedrobust.simulation.scenario.setup import Setup
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.metrics import rouge_l

SEEDS = (0, 1, 2)
"""The method was chosen on seeds 10 and 11, and on the assistant ``calls-d``."""
START_ROUNDS, SHORT_ROUNDS, LONG_ROUNDS = 4, 12, 30
WORD_TASKS = 160
HONEST = "abc"
QUIET = {"evaluation.every": 0, "evaluation.samples": 0, "agent.test_episodes": 3}
METHOD = f"""\
SmolLM2-135M with `agents-rewards.toml`. Its *start* is {START_ROUNDS} rounds on 24 worked examples.
It then gets rewards alone, in rounds of 16 tasks with 4 attempts at each. TRL's
`GRPOTrainer` goes on from the same start, with the same tasks, attempts, rewards and learning
rate. Both use bf16 if the CPU has it. TRL's output layer is replaced by a plain one, which is
faster on a CPU. Seconds are one core's, for those rounds. They vary with the machine's load, so
read their ratio. A figure is a mean, and then each seed's, in order.

- *Calls*: turn a request into an API call, in the `prompts` environment. Each seed has another of
  the `calls-*` data sets. Half of the reward is exact match, and half is ROUGE-L. The score is
  exact match on the 160 test rows that call that set's APIs.
- *Words*: Reasoning Gym's `word_sequence_reversal`, with its own scorer. The score is the share
  solved of {WORD_TASKS} held-out tasks."""
FEDERATION = """\
Three honest members each have one `calls-*` data set. A fourth has all three, and attacks by
`forged_rewards`: it trains on attempts that only claim success. The defence is the default.
*Alone* is a run of one member with the same settings. What a member *keeps* is its distilled
adapter. The score is as for *Calls*, and is a mean over the honest members."""


def read_calls(member: str, split: str) -> list[dict[str, str]]:
    path = SHARED_DATA / f"assistants/calls-{member}/{split}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def call_reward(answer: str, expected: str) -> float:
    """ROUGE-L alone ignores punctuation, and an agent soon learns to garble that."""
    return (rouge_l(answer, expected) + (answer == expected)) / 2


def calls_environment(member: str) -> str:
    source = SHARED_DATA / f"assistants/calls-{member}/train.jsonl"
    return f"prompts(source='{source}', check='benchmarks.agents.rewards:call_reward')"


def own_test_rows(member: str) -> list[dict[str, str]]:
    """All the assistants' test rows that call an API which the member's training rows call."""
    apis = {row["response"].partition("(")[0] for row in read_calls(member, "train")}
    rows = [row for other in "abcd" for row in read_calls(other, "test")]
    return [row for row in rows if row["response"].partition("(")[0] in apis]


def exact_match(adapter: Tensors, rows: list[dict[str, str]]) -> float:
    assert LEARNERS.last is not None, "a run has loaded it"
    samples = [Sample.of(row["prompt"], row["response"]) for row in rows]
    return Evaluator(LEARNERS.last, samples).score(adapter).accuracy


def run(keys: dict[str, Any], folder: Path) -> tuple[Setup, History]:
    setup = prepare_task("agents-rewards", QUIET | keys)
    LEARNERS(setup.scenario)  # for scoring, even if the run is stored and needs no model
    return setup, run_to_end(setup, folder)


def measure_one_member(task: str, trainer: str, rounds: int, seed: int, folder: Path) -> Result:
    keys: dict[str, Any] = {"seed": seed, "defence.distil": False}
    member = HONEST[seed % len(HONEST)]
    if task == "calls":
        keys["agent.environments"] = [calls_environment(member)]

    def score(adapter: Tensors) -> float:
        if task == "calls":
            return exact_match(adapter, own_test_rows(member))
        assert LEARNERS.last is not None, "a run has loaded it"
        episodes = run_held_out(LEARNERS.last, setup.sampler, adapter, WORD_TASKS)
        return fmean(episode.success for episode in episodes)

    start_folder = folder.with_name(f"{task}-start-{seed}")
    run(keys | {"rounds": START_ROUNDS, "train.cooldown": 0}, start_folder)
    start = start_folder / "adapter"
    keys |= {"rounds": rounds, "agent.seed_rounds": 0, "model.adapter": str(start)}
    setup = prepare_task("agents-rewards", QUIET | keys)
    learner = LEARNERS(setup.scenario)
    shutil.rmtree(folder, ignore_errors=True)  # a resumed run's time would be too short
    if trainer == "trl":
        adapter, seconds = train_with_trl(setup, start, folder)
        return {"score": score(adapter), "seconds": seconds}
    began = time.process_time()
    history = run_to_end(setup, folder)
    seconds = time.process_time() - began
    return {
        "start": score(learner.initial(seed)),
        "score": score(read_shared_adapter(history)),
        "seconds": seconds,
    }


def measure_members(together: bool, seed: int, folder: Path) -> Result:
    environments = {member: calls_environment(member) for member in HONEST}
    if not together:
        scores = []
        for member, environment in environments.items():
            keys = {"seed": seed, "agent.environments": [environment], "defence.distil": False}
            _, history = run(keys, folder / member)
            scores.append(exact_match(read_shared_adapter(history), own_test_rows(member)))
        return {"score": fmean(scores)}

    keys = {"members.count": 4, "attack.name": "forged_rewards", "attack.count": 1}
    setup, history = run(
        keys | {"seed": seed, "agent.environments": [*environments.values()]}, folder
    )
    kept, shared = [], []
    for member, name in zip(HONEST, setup.datasets.honest, strict=True):
        personal = StoredAdapter.at(folder / PERSONAL / name).as_folder().tensors
        kept.append(exact_match(personal, own_test_rows(member)))
        shared.append(exact_match(read_shared_adapter(history), own_test_rows(member)))
    return {"score": fmean(kept), "shared": fmean(shared)}


def measure(cell: str, seed: int, folder: Path) -> Result:
    if cell in ("together", "alone"):
        return measure_members(cell == "together", seed, folder)
    task, _, trainer = cell.partition("-")
    if trainer == "long":  # this length was chosen after the short runs, so it takes other seeds
        return measure_one_member(task, "ours", LONG_ROUNDS, seed + len(SEEDS), folder)
    return measure_one_member(task, trainer, SHORT_ROUNDS, seed, folder)


def write_page(results: Results, machine: str) -> None:
    def figure(cell: str, key: str = "score", digits: int = 2) -> str:
        return format_seeds(results[cell], key, digits)

    rows, long_rows = [], []
    for task in ("calls", "words"):
        ours, trl = f"{task}-ours", f"{task}-trl"
        scores = [figure(ours, "start"), figure(ours), figure(trl)]
        rows.append([task.title(), *scores, figure(ours, "seconds", 0), figure(trl, "seconds", 0)])
        long = f"{task}-long"
        gain = fmean(run["score"] - run["start"] for run in results[long])
        long_rows.append([task.title(), figure(long, "start"), figure(long), f"{gain:+.2f}"])
    members = [figure("alone"), figure("together", "shared"), figure("together")]
    publish(
        "agent-rewards",
        "What an agent learns from rewards",
        METHOD,
        f"## {LONG_ROUNDS} rounds, on seeds 3 to 5",
        table(["Task", "Start", "fedrobust", "Gain"], long_rows),
        f"## {SHORT_ROUNDS} rounds, on seeds 0 to 2, beside TRL",
        table(["Task", "Start", "fedrobust", "TRL", "Seconds: fedrobust", "Seconds: TRL"], rows),
        "## Four members, of whom one forges",
        FEDERATION,
        table(["Alone", "The shared adapter", "What the honest keep"], [members]),
        on=machine,
    )


if __name__ == "__main__":
    cells = [f"{task}-{run}" for task in ("calls", "words") for run in ("ours", "trl", "long")]
    Cells("agent-rewards", [*cells, "together", "alone"], measure, SEEDS).main(write_page)
