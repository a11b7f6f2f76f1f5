"""Run each command that takes a model on the stand-in GPU, and write what was measured.

    python -m tests.gpu.jobs FOLDER MODEL MEGABYTES

The tests start this, since the stand-in needs a process of its own.
"""

import gc
import json
import os
import sys
from pathlib import Path
from threading import Thread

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
    one_cell = [key for key in quiet if not key.startswith("attack.")]  # the matrix names attacks
    one_cell += ["rounds=1", "train.steps=1", "members.count=2", "evaluation.samples=0"]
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
        "rollback": ["rollback", "run", "--to=1", "--data", "test.jsonl", "--budget=0.01"],
        "compare": ["compare", "matrix.toml", *simulate("compared", *one_cell)[1:]],
        "doctor": ["doctor", model, "--max-length=16"],
        "merge": ["merge", "run/adapter", "gossip/adapter", "student", "--out", "merged"],
        "export": ["export", "student", "--out", "exported"],
        "rollout": [
            *["env", "rollout", "research", "--policy=model", "--model", model, "--episodes=2"],
            *["--max-steps=2", "--max-tokens=4", "--out", "episodes.jsonl"],
        ],
    }


def write_inputs():
    from fedrobust.simulation.scenario.demo_task import demo_task
    from tests.training.test_preferences import PAIRS

    train, test = demo_task()
    for name, rows in {"train": train[:64], "test": test[:24], "pairs": PAIRS[:40]}.items():
        Path(f"{name}.jsonl").write_text("\n".join(row.to_json() for row in rows))
    Path("matrix.toml").write_text('attacks = ["none"]\ndefences = ["mean"]\nseeds = [0]')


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


def run_deployed(model):
    """Run `join` with its coordinator in a thread, and `peer`. Each is its run's only member."""
    from fedrobust.runtimes.job import load_job
    from fedrobust.runtimes.server.process import serve
    from tests.deployment.staging import local_cluster, quiet

    keys = {"members.count": 1, "rounds": 1, "attack.name": "none", "data.train_rows": 16}
    keys |= {"defence.distil": False, "defence.screen": False}
    served = local_cluster(model, Path("served"), **keys)
    job = load_job(served.folder / "coordinator/federation.toml", {})
    coordinator = Thread(target=serve, args=(job, served.run, quiet), daemon=True)
    coordinator.start()
    results = {"join": run_command(only_member_s_arguments(served))}
    coordinator.join(timeout=60)

    gossip = local_cluster(model, Path("peers"), **keys, **{"schedule.mode": "gossip"})
    results["peer"] = run_command(only_member_s_arguments(gossip))
    return results


def only_member_s_arguments(cluster):
    _python, _dash_m, _module, *arguments = cluster.command(*cluster.members)
    return arguments


def save_wide_model(model, folder):
    """A model whose activations outweigh its logits. Its MLP is as wide as Qwen2.5's."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 128, "intermediate_size": 672, "num_hidden_layers": 3}
    config = transformers.AutoConfig.from_pretrained(model, vocab_size=len(tokenizer), **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def foreseen_and_measured_bytes(model, max_length=128, rank=16):
    """For each stage: what `doctor` says that one full row needs, and its peak in ample memory."""
    from fedrobust.api import capacity
    from fedrobust.data.samples import Sample
    from fedrobust.training.evaluation import Evaluator
    from fedrobust.training.generation import generate_answers
    from fedrobust.training.learner import Learner
    from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings

    settings = ModelSettings(name=model, max_length=max_length)
    plain, checkpointed, *_ = (way["stages"] for way in capacity.needs(settings, rank)["ways"])
    learner = Learner(settings, LoraSettings(rank=rank, top_layers=0, modules=["all-linear"]))
    adapter = learner.initial(0)
    framing = len(learner.encoder.encode(Sample.of("~", "~")).ids) - 1
    long_answer = Sample.of("~", "~" * (max_length - framing))
    long_prompt = Sample.of("~" * (max_length - framing - 2), "~")
    assert len(learner.encoder.encode(long_answer).ids) == max_length
    batches = learner.batches([long_answer], size=1, seed=0).take(
        0, 2
    )  # the second has AdamW's state

    def peak_bytes(work, *arguments):
        METER.start_again()
        with stand_in.fused_attention():
            work(*arguments)
        return METER.peak_bytes

    # Scoring and generating go first, since training keeps memory for its next turn.
    scoring = peak_bytes(Evaluator(learner, [long_answer]).score, adapter)
    generation = peak_bytes(generate_answers, learner, adapter, [long_prompt], 4)
    checkpointing = peak_bytes(learner.train, adapter, batches, TrainSettings(checkpointing=True))
    training = peak_bytes(learner.train, adapter, batches, TrainSettings())
    return {
        "scoring": (plain["scoring"]["gb"] * 1e9, scoring),
        "generation": (plain["generation"]["gb"] * 1e9, generation),
        "checkpointing": (checkpointed["training"]["gb"] * 1e9, checkpointing),
        "training": (plain["training"]["gb"] * 1e9, training),
    }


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
    write_inputs()
    gc.freeze()  # each command begins with a collection, which need not visit the libraries
    results = {name: run_command(arguments) for name, arguments in commands(model).items()}
    results |= run_deployed(model)
    METER.phantom_bytes = 100 * METER.limit_bytes
    for name in ("evaluate", "audit"):
        results[f"{name}, misled"] = run_command(commands(model)[name])
    METER.phantom_bytes = 0
    results["refused"] = mistakes_refused()
    results["waits"] = waits_in_a_step(model)
    METER.limit_bytes *= 100
    results["many logits"] = foreseen_and_measured_bytes(model)
    results["wide layers"] = foreseen_and_measured_bytes(save_wide_model(model, "wide"))
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
