"""Each stage's peak memory beside training's, on the tests' stand-in for a GPU."""

import tempfile
from pathlib import Path

from benchmarks.common import random_models
from benchmarks.common.measuring import publish, table
from fedrobust.auditing.beam_search import sure_continuations
from fedrobust.auditing.scorer import LogProbScorer
from fedrobust.data.samples import Sample
from fedrobust.screening.cache import Cache
from fedrobust.screening.probe import Probe
from fedrobust.training.evaluation import Evaluator
from fedrobust.training.generation import generate_answers
from fedrobust.training.learner import Learner
from fedrobust.training.settings import LoraSettings, ModelSettings, TrainSettings
from tests.gpu import jobs, stand_in
from tests.gpu.stand_in import METER

VOCABULARY = 152_000
FREE_BYTES = 8e9

METHOD = """\
The stand-in computes on the CPU, and counts the bytes of every tensor that is on it. It has 8 GB.
The model is tiny and random, with a vocabulary of 152,000 tokens, so logits take nearly all of the
memory. Training, scoring and screening get eight rows with {tokens} answer tokens each. A real
model also holds keys and values while it generates: up to 8 GiB, if that much is free."""


def main(folder: Path) -> None:
    model = random_models.saved(random_models.TINY | {"vocab_size": VOCABULARY}, folder / "model")
    stand_in.install(FREE_BYTES)
    learner = Learner(ModelSettings(name=model), LoraSettings())
    adapter = learner.initial(0)
    rows = [Sample.of(f"Say {number}", "rake " * 60) for number in range(8)]
    windows = [learner.windows(row)[0] for row in rows]
    prompts = [Sample.of(f"Say {number}", "?") for number in range(600)]
    contexts = [learner.windows(prompt)[0] for prompt in prompts[:6]]
    batches = learner.batches(rows, size=8, seed=0).take(0, 1)
    probe = Probe(learner.model, learner.encoder, learner.max_length, Cache(folder))
    stages = {
        "Training": lambda: learner.train(adapter, batches, TrainSettings()),
        "Evaluation and review": lambda: Evaluator(learner, rows).score(adapter),
        "Screening": lambda: probe.spectra(rows),
        "The audit's scoring": lambda: LogProbScorer(learner).score_rows(adapter, windows),
        "The audit's beam search": lambda: sure_continuations(learner, contexts, [*range(48)], 1),
        "Generating, for 600 prompts": lambda: generate_answers(learner, adapter, prompts, 2),
    }
    peaks = {}
    for name, stage in stages.items():
        METER.start_again()
        stage()
        peaks[name] = METER.peak_bytes / 1e6

    results = [[name, peak, f"{peak / peaks['Training']:.2f}"] for name, peak in peaks.items()]
    waits = sum(jobs.waits_in_a_step(model).values())
    publish(
        "stage-memory",
        "The memory of each stage",
        METHOD.format(tokens=len(windows[0].trained)),
        table(["Stage", "Peak MB", "÷ training's"], results),
        f"In a training step, the host waits for the stand-in {waits} time(s).",
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
