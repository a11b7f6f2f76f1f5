"""Run each command that takes a model on the stand-in GPU, and write what was measured.

    python -m tests.gpu.jobs FOLDER MODEL MEGABYTES

The tests start this, since the stand-in needs a process of its own.
"""

import json
import os
import sys
from pathlib import Path

import torch

from tests.gpu import stand_in
from tests.gpu.stand_in import METER

BRIEF = ["rounds=2", "members.count=4", "train.steps=2", "evaluation.samples=1"]
FILES = ["data.train=train.jsonl", "data.test=test.jsonl", "attack.name=none"]
AT_HOME = ["members.count=2", "data.unanswered=test.jsonl", 'evaluation.baselines=["alone"]']
AGENT = ['agent.environments=["research"]', "agent.experts=2", "agent.episodes=2"]
AGENT += ["agent.test_episodes=1", "agent.max_steps=5", "agent.max_tokens=4", "agent.seed_rounds=1"]
AGENT += ["attack.name=none", "members.count=2", "defence.distil=false", "train.batch_size=1"]
AGENT += ["model.max_length=192"]


def commands(model):
    def simulate(out, *keys):
        sets = [f"--set={key}" for key in (f"model.name={model}", *BRIEF, *keys)]
        return ["simulate", "--out", out, *sets]

    rows = ["--data", "train.jsonl"]
    prompts = ["--prompts", "test.jsonl", "--max-tokens=8"]
    quiet = [*FILES, "defence.distil=false", "defence.screen=false"]
    return {
        "simulate": simulate("run", *FILES, *AT_HOME),
        "review": simulate("review", *quiet, "defence.auditors=1"),
        "gossip": simulate("gossip", *quiet, "schedule.mode=gossip"),
        "private": simulate("private", *quiet, "privacy.epsilon=8", "rounds=1", "members.count=2"),
        "preferences": simulate("preferences", *quiet, "data.train=pairs.jsonl"),
        "agents": simulate("agents", *AGENT),
        "screen": ["screen", "train.jsonl", "--model", model, "--out", "screened.jsonl"],
        "ask": ["ask", "run/adapter", "Where is a rake?", "--max-tokens=8"],
        "evaluate": ["evaluate", "run/adapter", *rows],
        "spot-check": ["spot-check", "run/adapter", *prompts, "--count=4", "--out", "sheet.csv"],
        "distil": ["distil", "run/adapter", *prompts, *rows, "--out", "student"],
        "audit": ["audit", "run", "--data", "test.jsonl", "--budget=0.05"],
        "merge": ["merge", "run/adapter", "gossip/adapter", "student", "--out", "merged"],
        "export": ["export", "student", "--out", "exported"],
        "rollout": [
            *["env", "rollout", "research", "--policy=model", "--model", model, "--episodes=2"],
            *["--max-steps=2", "--max-tokens=4", "--out", "episodes.jsonl"],
        ],
    }


def write_rows():
    from fedrobust.simulation.scenario.demo_task import demo_task
    from tests.training.test_preferences import PAIRS

    train, test = demo_task()
    for name, rows in {"train": train[:64], "test": test[:24], "pairs": PAIRS[:40]}.items():
        Path(f"{name}.jsonl").write_text("\n".join(row.to_json() for row in rows))


def run_command(arguments):
    from fedrobust.cli import main

    METER.start_again()
    try:
        main(arguments)
    except SystemExit as ended:
        return {
            "code": ended.code,
            "peak": METER.peak_bytes,
            "refusals": METER.refusals,
        }
    raise AssertionError("A command always exits.")


def waits_in_a_step(model):
    """The host's waits that one more training step adds, by the line that causes them."""
    from fedrobust.simulation.scenario.demo_task import demo_task
    from fedrobust.training.learner import Learner
    from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings

    learner = Learner(ModelSettings(name=model, cache_mb=0), LoraSettings())
    (batch,) = learner.batches(demo_task()[0], size=8, seed=0).take(0, 1)
    waits = []
    for steps in (1, 2):
        METER.start_again()
        learner.train(learner.initial(0), [batch] * steps, TrainSettings())
        waits.append(METER.waits)
    return waits[1] - waits[0]


def mistakes_refused():
    """For each mistake that CUDA refuses, whether the stand-in does."""
    first, second = (torch.ones(2, device=f"{stand_in.DEVICE_TYPE}:{index}") for index in (0, 1))
    mistakes = {
        "with the CPU": lambda: first + torch.ones(2),
        "with another GPU": lambda: first + second,
        "into the CPU": lambda: torch.zeros(()).add_(first.sum()),
        "numpy": first.numpy,
        "generator": lambda: first.uniform_(generator=torch.Generator()),
        "too large": lambda: first.new_zeros(int(METER.limit_bytes)),
    }
    refused = dict.fromkeys(mistakes, False)
    for name, mistake in mistakes.items():
        try:
            mistake()
        except (RuntimeError, TypeError):
            refused[name] = True
    return refused


def main(folder, model, megabytes):
    sys.path.insert(0, str(Path.cwd()))
    os.chdir(folder)
    torch.set_num_threads(1)
    stand_in.install(float(megabytes) * 1e6)
    write_rows()
    results = {name: run_command(arguments) for name, arguments in commands(model).items()}
    METER.phantom_bytes = 100 * METER.limit_bytes
    for name in ("evaluate", "audit"):
        results[f"{name}, misled"] = run_command(commands(model)[name])
    METER.phantom_bytes = 0
    results["refused"] = mistakes_refused()
    results["waits"] = waits_in_a_step(model)
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
