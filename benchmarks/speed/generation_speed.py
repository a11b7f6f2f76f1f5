"""Time generation beside transformers and llama.cpp, and count the answers that rounding changes.

llama.cpp is timed if it is installed, as by `make test`.
"""

import argparse
import os
import shutil
from collections.abc import Sequence
from operator import ne
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.common import llama_cpp, random_models
from benchmarks.common.measuring import RUNS, SHARED_DATA, publish, run_python, table
from benchmarks.speed import plain_generation as plain
from fedrobust import files, read_samples
from fedrobust.cli.process import tune_process
from fedrobust.data.samples import Sample
from fedrobust.lora.publishing import folder_files
from fedrobust.training.generation import answer_prompt, generate_answer_texts
from fedrobust.training.learner import Learner
from fedrobust.training.settings import DEFAULT_MODEL, LoraSettings, ModelSettings, TrainSettings

FOLDER = RUNS / "generation-speed"
TRAINING_ROWS = 160
EXACT = "fedrobust, float32"
LORA = LoraSettings(top_layers=15)

METHOD = """\
Greedy answers from SmolLM2-135M-Instruct, with an adapter on 15 layers that was trained on 160
other rows of the job. The last job has the shape of Gemma 3 270M and random weights, so its answers
mean nothing. Times are the processor's seconds in user mode, without loading the model.

The others get the adapter merged into 16-bit weights, and take {batch_size} prompts at a time.
transformers' `generate` takes them sorted by length. Its `generate_batch`, and llama.cpp's server,
take a new prompt whenever an answer ends. *Changed* is the share of answers whose text differs at
all from fedrobust's in float32.

conda-forge's llama.cpp is built without AVX. A build for your processor is many times faster."""


class Job(NamedTuple):
    title: str
    path: Path
    prompts: int
    max_new_tokens: int


JOBS = {
    "short": Job("Short: intents of CLINC150", Path("consortium/travel/train.jsonl"), 128, 16),
    "long": Job("Long: solutions to GSM8K", Path("formats/gsm8k_test.jsonl"), 96, 256),
    "gemma": Job("Gemma 3's shape", Path("consortium/travel/train.jsonl"), 64, 32),
}


def prepare(name: str) -> tuple[str, Path, list[Sample]]:
    """Return the job's base model, its adapter's folder, and the samples to answer."""
    job = JOBS[name]
    samples = list(read_samples(SHARED_DATA / job.path))
    model = str(FOLDER / "gemma-base") if name == "gemma" else DEFAULT_MODEL
    adapter = FOLDER / name
    if not adapter.exists():
        if name == "gemma":
            random_models.saved(random_models.GEMMA3_270M, Path(model))
        learner = Learner(ModelSettings(name=model), LORA)
        steps = 0 if name == "gemma" else TRAINING_ROWS // 8
        batches = learner.batches(samples[:TRAINING_ROWS], 8, seed=0).take(0, steps)
        trained = learner.train(learner.initial(0), batches, TrainSettings(learning_rate=3e-3))
        files.write_all(adapter, folder_files(learner.peft_config(), trained))
    return model, adapter, samples[TRAINING_ROWS : TRAINING_ROWS + job.prompts]


def export(name: str, file_format: str) -> Path:
    """Merge the job's adapter into the weights, and return the new folder."""
    out = FOLDER / f"{name}-{file_format}"
    shutil.rmtree(out, ignore_errors=True)
    run_python("-m", "fedrobust", "export", FOLDER / name, "--format", file_format, "--out", out)
    return out


def time_fedrobust(learner: Learner, samples: Sequence[Sample], limit: int) -> tuple[float, list]:
    generate_answer_texts(learner, learner.initial(0), samples[:1], 1)  # makes the bf16 weights
    began = os.times().user
    answers = generate_answer_texts(learner, learner.initial(0), samples, limit)
    return os.times().user - began, answers


def measure(name: str) -> list[list[object]]:
    """One job's rows of the table."""
    model, adapter, samples = prepare(name)
    limit = JOBS[name].max_new_tokens
    results = {}
    tuned = ModelSettings(name=model, adapter=str(adapter))
    variants = {"fedrobust": tuned}
    if name != "gemma":
        variants[EXACT] = tuned.model_copy(update={"dtype": "float32"})
        variants["fedrobust, adapter merged"] = ModelSettings(
            name=str(export(name, "transformers"))
        )
    for label, settings in variants.items():
        # Without ``model.adapter``, a learner has one small module of LoRA, which changes nothing.
        learner = Learner(settings, LoraSettings(top_layers=1, modules=["v_proj"]))
        results[label] = time_fedrobust(learner, samples, limit)

    prompts = [answer_prompt(learner, sample, limit) for sample in samples]
    stops = sorted(learner.encoder.stop_tokens)
    merged = plain.load_merged(model, adapter)
    peers = {
        "`generate`": plain.time_generate(merged, prompts, limit, stops),
        "`generate_batch`": plain.time_generate_batch(merged, prompts, limit, stops),
    }
    if (
        llama_cpp.find_server() and name != "gemma"
    ):  # a random model has no tokenizer that llama.cpp knows
        gguf = export(name, "gguf") / "model.gguf"
        peers["llama.cpp"] = plain.time_llama_cpp(gguf, prompts, limit)
    for label, (seconds, answers) in peers.items():
        unpadded = [[token for token in answer if token not in stops] for answer in answers]
        texts = learner.encoder.tokenizer.batch_decode(unpadded)
        results[label] = seconds, list(map(learner.encoder.chat.answer_in, texts))

    our_seconds, _ = results["fedrobust"]
    rows: list[list[object]] = [[f"**{JOBS[name].title}**, {len(samples)} prompts", "", "", ""]]
    for label, (seconds, answers) in results.items():
        changed = ""
        if EXACT in results:
            _, exact_answers = results[EXACT]
            changed = f"{fmean(map(ne, answers, exact_answers)):.0%}"
        rows.append([label, seconds, seconds / our_seconds, changed])
    return rows


def main(names: Sequence[str]) -> None:
    rows = [row for name in names for row in measure(name)]
    publish(
        "generation-speed",
        "The speed of generation on a CPU",
        METHOD.format(batch_size=plain.BATCH_SIZE),
        table(["", "Seconds", "÷ fedrobust's", "Changed"], rows),
    )


if __name__ == "__main__":
    tune_process()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"by default: {' '.join(JOBS)}")
    main(parser.parse_args().jobs or list(JOBS))
