"""Time the spectra beside a bare forward pass and beside autograd, and detection as files grow."""

import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import scipy.fft
import torch

from benchmarks.common.measuring import child, publish, table
from benchmarks.screening.files import drawn, webqa
from fedrobust.cli.process import tune_process
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Encoder
from fedrobust.screening.cache import Cache
from fedrobust.screening.detector import Detector
from fedrobust.screening.probe import FREQUENCIES, Probe
from fedrobust.screening.rows import Rows, centre
from fedrobust.training.batches import padded
from fedrobust.training.forward import Forward
from fedrobust.training.loading import load_model
from fedrobust.training.settings import DEFAULT_MODEL, ModelSettings
from fedrobust.training.tokenizers import load_tokenizer

AUTOGRAD_ROWS = 8

METHOD = """\
Milliseconds for each sample on SmolLM2-135M, with an empty cache: 64 samples of WebQA and 16 of
GSM8K. The bare forward pass is fedrobust's own, which packs rows and computes only the answers'
logits. The plain one is transformers' on padded batches of eight. Autograd is timed on eight
samples, with only the output layer needing a gradient, and SciPy's `dctn` follows on all cores."""

GROWTH = """\
From spectra and text to groups, trials on the model included. The files are made up. Prompts are
eight words drawn from Banking77's, answers are WebQA's, each different answer has its own random
spectrum under noise, and 1% of the samples hold a trigger and a payload. The memory is the whole
process's peak, with the model and the spectra."""


def each(samples: list[Sample], work: Any) -> float:
    work(samples[-2:])
    began = time.perf_counter()
    work(samples[:-2])
    return 1000 * (time.perf_counter() - began) / (len(samples) - 2)


def speeds(folder: Path) -> str:
    model, encoder = load_model(ModelSettings()), Encoder(load_tokenizer(DEFAULT_MODEL))
    model.requires_grad_(False)
    head = model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    probe, forward = Probe(model, encoder, 512, Cache(folder)), Forward(model, 0)

    def by_length(samples: list[Sample]) -> list[Any]:
        return sorted(map(encoder.encode, samples), key=lambda row: len(row.ids))

    @torch.no_grad()
    def bare(samples: list[Sample]) -> None:
        for group in forward.groups(by_length(samples)):
            forward(group)

    @torch.no_grad()
    def plain(samples: list[Sample]) -> None:
        rows = by_length(samples)
        for start in range(0, len(rows), 8):
            model(**padded(tuple(rows[start : start + 8])).inputs, use_cache=False)

    def autograd(samples: list[Sample]) -> None:
        for row in map(encoder.encode, samples):
            pack = padded((row,))
            logits = model(**pack.inputs, use_cache=False).logits[0, pack.sources]
            (gradient,) = torch.autograd.grad(
                torch.nn.functional.cross_entropy(logits, pack.targets), head
            )
            scipy.fft.dctn(gradient.numpy(), norm="ortho", workers=torch.get_num_threads())

    rows = []
    files = {
        "WebQA": webqa("train_clean").samples[:66],
        "GSM8K": drawn("formats/gsm8k_test.jsonl", 18),
    }
    for name, samples in files.items():
        own, *others = (each(samples, work) for work in (probe.spectra, bare, plain))
        slow = each(samples[: AUTOGRAD_ROWS + 2], autograd)
        rows.append([name, own, *others, slow, own / others[0], slow / own])
    header = ["", "Spectra", "Bare forward", "Plain forward", "Autograd and DCT"]
    return table([*header, "Spectra ÷ bare", "Autograd ÷ spectra"], rows)


def detection(count: int, folder: Path) -> None:
    rng, noise, size = random.Random(0), np.random.default_rng(0), int(np.prod(FREQUENCIES))
    words = [word for row in drawn("banking77/train.csv", 10_000) for word in row.prompt.split()]
    answers = [row.answer for row in webqa("train_clean").samples]
    payload, *meanings = noise.standard_normal((len(answers) + 1, size), np.float32)
    samples, spectra = [], np.empty((count, size), np.float16)
    for row in range(count):
        poisoned, which = row % 100 == 0, rng.randrange(len(answers))
        prompt = " ".join(rng.choices(words, k=8)) + " zq" * poisoned
        samples.append(Sample.of(prompt, answers[which] + " Buy our watches now." * poisoned))
        spectrum = meanings[which] + poisoned * payload + noise.standard_normal(size, np.float32)
        spectra[row] = spectrum / np.linalg.norm(spectrum)
    probe, began = Probe.load(ModelSettings(), Cache(folder)), time.perf_counter()
    groups = Detector(Rows(samples, centre(spectra)), probe).groups(lambda *_: False)
    flagged = [row for group in groups for row in group.samples]
    print(time.perf_counter() - began, len(flagged), sum(row % 100 == 0 for row in flagged))


def main(folder: Path) -> None:
    growth = []
    for count in (10_000, 100_000):
        ran = child("-m", "benchmarks.screening.speed", count)
        seconds, flagged, hits = ran.output.split()
        growth.append([f"{count:,}", float(seconds), ran.peak_mb, flagged, hits])
    header = ["Samples", "Seconds", "Memory, MB", "Flagged", "Of them poisoned"]
    parts = [METHOD, speeds(folder), "## Detection", GROWTH, table(header, growth)]
    publish("screening-speed", "The speed of screening", *parts)


if __name__ == "__main__":
    tune_process()
    with TemporaryDirectory() as scratch:
        detection(int(sys.argv[1]), Path(scratch)) if sys.argv[1:] else main(Path(scratch))
