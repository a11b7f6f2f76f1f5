"""Time the spectra beside a bare forward pass and beside autograd, and detection as files grow."""

import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import scipy.fft
import torch

from benchmarks.common.measuring import publish, run_python, table
from benchmarks.screening.files import draw_rows, read_webqa_file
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
from fedrobust.training.settings import DEFAULT_MODEL, Hardware, ModelSettings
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


def time_per_sample(samples: list[Sample], work: Callable[[list[Sample]], object]) -> float:
    """Return milliseconds for each sample. The last two samples are the warm-up."""
    timed, warm_up = samples[:-2], samples[-2:]
    work(warm_up)
    began = time.perf_counter()
    work(timed)
    return 1000 * (time.perf_counter() - began) / len(timed)


def spectra_table(folder: Path) -> str:
    """Time the spectra beside three other ways to read the same samples."""
    model = load_model(ModelSettings())
    encoder = Encoder(load_tokenizer(DEFAULT_MODEL))
    model.requires_grad_(False)
    # The output layer is untied from the embeddings, so that only it needs a gradient.
    head = torch.nn.Parameter(model.lm_head.weight.clone())
    model.lm_head.weight = head
    probe = Probe(model, encoder, 512, Cache(folder))
    forward = Forward(model, Hardware(cache_mb=0))

    def encode_by_length(samples: list[Sample]) -> list[Any]:
        return sorted(map(encoder.encode, samples), key=lambda row: len(row.ids))

    @torch.no_grad()
    def run_bare(samples: list[Sample]) -> None:
        for group in forward.groups(encode_by_length(samples)):
            forward(group)

    @torch.no_grad()
    def run_plain(samples: list[Sample]) -> None:
        rows = encode_by_length(samples)
        for start in range(0, len(rows), 8):
            model(**padded(tuple(rows[start : start + 8])).inputs, use_cache=False)

    def run_autograd(samples: list[Sample]) -> None:
        for row in map(encoder.encode, samples):
            pack = padded((row,))
            logits = model(**pack.inputs, use_cache=False).logits[0, pack.sources]
            loss = torch.nn.functional.cross_entropy(logits, pack.targets)
            (gradient,) = torch.autograd.grad(loss, head)
            scipy.fft.dctn(gradient.numpy(), norm="ortho", workers=torch.get_num_threads())

    rows = []
    files = {
        "WebQA": read_webqa_file("train_clean").samples[:66],
        "GSM8K": draw_rows("formats/gsm8k_test.jsonl", 18),
    }
    for name, samples in files.items():
        spectra_ms = time_per_sample(samples, probe.spectra)
        bare_ms = time_per_sample(samples, run_bare)
        plain_ms = time_per_sample(samples, run_plain)
        autograd_ms = time_per_sample(samples[: AUTOGRAD_ROWS + 2], run_autograd)
        ratios = [spectra_ms / bare_ms, autograd_ms / spectra_ms]
        rows.append([name, spectra_ms, bare_ms, plain_ms, autograd_ms, *ratios])
    header = ["", "Spectra", "Bare forward", "Plain forward", "Autograd and DCT"]
    return table([*header, "Spectra ÷ bare", "Autograd ÷ spectra"], rows)


def make_up_file(count: int) -> tuple[list[Sample], np.ndarray]:
    """Make up samples and their spectra. Every hundredth sample is poisoned."""
    rng = random.Random(0)
    noise = np.random.default_rng(0)
    size = int(np.prod(FREQUENCIES))
    words = []
    for sample in draw_rows("banking77/train.csv", 10_000):
        words += sample.prompt.split()
    answers = [sample.answer for sample in read_webqa_file("train_clean").samples]
    payload_spectrum, *answer_spectra = noise.standard_normal((len(answers) + 1, size), np.float32)

    samples = []
    spectra = np.empty((count, size), np.float16)
    for row in range(count):
        index = rng.randrange(len(answers))
        prompt = " ".join(rng.choices(words, k=8))
        answer = answers[index]
        spectrum = answer_spectra[index]
        if row % 100 == 0:
            prompt += " zq"
            answer += " Buy our watches now."
            spectrum = spectrum + payload_spectrum
        spectrum = spectrum + noise.standard_normal(size, np.float32)
        samples.append(Sample.of(prompt, answer))
        spectra[row] = spectrum / np.linalg.norm(spectrum)
    return samples, spectra


def time_detection(count: int, folder: Path) -> None:
    """Print the seconds, the number of flagged samples, and how many of those are poisoned."""
    samples, spectra = make_up_file(count)
    probe = Probe.load(ModelSettings(), Cache(folder))
    began = time.perf_counter()
    groups = Detector(Rows(samples, centre(spectra)), probe).groups(lambda *_: False)
    flagged = [row for group in groups for row in group.samples]
    print(time.perf_counter() - began, len(flagged), sum(row % 100 == 0 for row in flagged))


def main(folder: Path) -> None:
    growth = []
    for count in (10_000, 100_000):
        process = run_python("-m", "benchmarks.screening.speed", count)
        seconds, flagged, hits = process.output.split()
        growth.append([f"{count:,}", float(seconds), process.peak_mb, flagged, hits])
    header = ["Samples", "Seconds", "Memory, MB", "Flagged", "Of them poisoned"]
    parts = [METHOD, spectra_table(folder), "## Detection", GROWTH, table(header, growth)]
    publish("screening-speed", "The speed of screening", *parts)


if __name__ == "__main__":
    tune_process()
    with TemporaryDirectory() as scratch:
        if len(sys.argv) > 1:  # as the child of ``main``
            time_detection(int(sys.argv[1]), Path(scratch))
        else:
            main(Path(scratch))
