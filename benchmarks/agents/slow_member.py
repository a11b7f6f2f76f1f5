"""``async`` beside ``sync`` in a rehearsal, when one member's environment is ten times slower."""

import json
import shutil
from pathlib import Path

from benchmarks.common.cells import Cells, Result, Results, format_seeds
from benchmarks.common.measuring import RUNS, SCENARIOS, publish, table
from benchmarks.common.tasks import LEARNERS, read_shared_adapter
from fedrobust.ledger.history import History
from fedrobust.simulation.rehearsal.cluster import LocalCluster
from fedrobust.simulation.scenario.corpus import load_corpus
from fedrobust.simulation.scenario.settings import load_scenario
from fedrobust.training.evaluation import Evaluator

SEEDS = (0, 1, 2)
DELAYS = (0.2, 0.2, 0.2, 2.0)
KEYS = {
    "model.name": str(RUNS / "small-model"),
    "members.count": len(DELAYS),
    "lora.top_layers": 4,
    "train.steps": 2,
    "agent.experts": 16,
    "agent.max_tokens": 8,
    "agent.test_episodes": 4,
    "defence.distil": False,
}
METHOD = f"""\
A coordinator and four members run as real processes, with a two-layer Llama and the default
defence. Each member's tasks are the training rows of `small.toml`, in the `prompts` environment.
It learns from {KEYS["agent.experts"]} worked examples, and then from rewards. In the first row, it
goes on with those examples instead. A reward takes a median of {min(DELAYS)} s to arrive, and
{max(DELAYS):g} s at one member. The score is the shared adapter's exact match on the test rows.
Seconds are from the first merge to the last. Each figure is a mean, with each seed's after it."""


def measure(cell: str, seed: int, folder: Path) -> Result:
    corpus = load_corpus(load_scenario(SCENARIOS / "small.toml").data, seed=0)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    source = folder / "prompts.jsonl"
    rows = [{"prompt": row.prompt, "response": row.answer} for row in corpus.train]
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    environments = [f"prompts(source='{source}', delay={delay})" for delay in DELAYS]
    keys = KEYS | {"seed": seed, "agent.environments": environments}
    keys |= {"agent.seed_rounds": 16} if cell == "examples" else {"schedule.mode": cell}

    scenario = load_scenario(keys)
    cluster = LocalCluster(scenario, folder / "rehearsal")
    cluster.run_to_end()
    history = History.read(cluster.run)
    score = Evaluator(LEARNERS(scenario), corpus.test).score(read_shared_adapter(history))
    return {
        "score": score.accuracy,
        "seconds": history.rounds[-1].seconds - history.rounds[0].seconds,
    }


def write_page(results: Results, machine: str) -> None:
    labels = {"examples": "Worked examples alone, in `sync`", "sync": "`sync`", "async": "`async`"}
    rows = [
        [labels[cell], format_seeds(runs, "score"), format_seeds(runs, "seconds", digits=0)]
        for cell, runs in results.items()
    ]
    title = "Agents with one slow environment"
    publish("agent-slow-member", title, METHOD, table(["", "Score", "Seconds"], rows), on=machine)


if __name__ == "__main__":
    Cells("agent-slow-member", ["examples", "sync", "async"], measure, SEEDS).main(write_page)
