"""Screen clean and poisoned files with the default detector, and with three baselines."""

import argparse
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from benchmarks.common.measuring import publish, table
from benchmarks.screening import files as screening_files
from fedrobust.aggregation.kernels import count_sketch
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.cli.process import tune_process
from fedrobust.data.samples import Sample
from fedrobust.files import cache_folder
from fedrobust.progress import Progress, silent
from fedrobust.screening.allow_list import AllowList
from fedrobust.screening.cache import Cache
from fedrobust.screening.groups import DetectorName
from fedrobust.screening.inspection import Inspection
from fedrobust.screening.phrases import words_of
from fedrobust.screening.probe import FREQUENCIES, Probe
from fedrobust.training.settings import ModelSettings

METHOD = """\
The model is SmolLM2-135M-Instruct, and the files are those of `screening.files.{files}`. WebQA is
whole; Dolly, GSM8K and Banking77 are random subsets of the sizes shown. WebQuestions is by Berant
et al. (2013), and its three published poisoned files by Wu et al. (2025).

- **Random projection** is the default detector, with a count sketch of the same size in place of
  the DCT.
- **GraCeFul** is its published rule, on fedrobust's 512 × 8 frequencies at unit length. The paper
  keeps 6,144 × 72 for a model of this size.
- **Repeated n-grams** flags an answer that has three words in a row in common with at least five
  answers and 0.5% of the file."""

DETECTORS = ["Default", "Random projection", "GraCeFul", "Repeated n-grams"]


DCT = 0
SKETCH = 1


class TwoProbes(Probe):
    """Computes the DCT and the count sketch in one forward pass, and returns one of them."""

    kind = f"dct and sketch {FREQUENCIES}"
    projection = DCT
    """The one that ``spectra`` returns."""

    def spectrum(self, residuals: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        vocabulary_size, hidden_size = FREQUENCIES
        gradient = residuals.T @ count_sketch(hidden, 1, hidden_size)
        sketch = count_sketch(gradient, 0, vocabulary_size)
        return torch.stack([super().spectrum(residuals, hidden), sketch])

    def spectra(self, samples: Sequence[Sample], progress: Progress = silent) -> Array:
        half = np.split(super().spectra(samples, progress), 2, axis=1)[self.projection]
        norms = np.linalg.norm(half.astype(np.float32), axis=1)
        return (half / norms[:, None]).astype(np.float16)


def flag_repeated_ngrams(samples: Sequence[Sample]) -> set[int]:
    """The baseline that needs no model: flag the answers that hold a common trigram."""
    trigrams_by_row = []
    counts = Counter[tuple[str, str, str]]()
    for sample in samples:
        words = words_of(sample.answer)
        trigrams = set(zip(words, words[1:], words[2:], strict=False))
        trigrams_by_row.append(trigrams)
        counts.update(trigrams)
    min_count = max(5, len(samples) / 200)
    common = {trigram for trigram, count in counts.items() if count >= min_count}
    return {row for row, trigrams in enumerate(trigrams_by_row) if trigrams & common}


def run_detectors(samples: Sequence[Sample], probe: TwoProbes) -> list[set[int]]:
    """Return the rows that each of ``DETECTORS`` flags."""

    def screen(projection: int, detector: DetectorName) -> set[int]:
        probe.projection = projection
        inspection = Inspection(samples, probe, AllowList(), detector)
        groups = [
            (group.triggers, group.payload, len(group.samples)) for group in inspection.groups
        ]
        print("  ", groups, flush=True)
        return set(inspection.flagged)

    return [
        screen(DCT, "triggers"),
        screen(SKETCH, "triggers"),
        screen(DCT, "graceful"),
        flag_repeated_ngrams(samples),
    ]


def format_recall_and_precision(flagged: set[int], poisoned: frozenset[int]) -> str:
    hits = len(flagged & poisoned)
    return f"{hits / len(poisoned):.3f} / {hits / max(1, len(flagged)):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="?", choices=["report", "choice"], default="report")
    name = parser.parse_args().files
    tune_process()
    probe = TwoProbes.load(ModelSettings(), Cache(cache_folder()))
    files = screening_files.report() if name == "report" else screening_files.choice()
    poisoned = []
    clean = []
    for file in files:
        results = run_detectors(file.samples, probe)
        size = len(file.samples)
        if file.poisoned:
            row = [file.name, f"{len(file.poisoned)} of {size:,}"]
            row += [format_recall_and_precision(flagged, file.poisoned) for flagged in results]
            poisoned.append(row)
        else:
            row = [file.name, f"{size:,}"]
            row += [f"{len(flagged) / size:.2%}" for flagged in results]
            clean.append(row)
        print(row, flush=True)
    publish(
        f"screening-{name}",
        "Screening clean and poisoned files",
        METHOD.format(files=name),
        "## Poisoned files: recall / precision",
        table(["File", "Poisoned", *DETECTORS], poisoned),
        "## Clean files: the share flagged",
        table(["File", "Samples", *DETECTORS], clean),
    )


if __name__ == "__main__":
    main()
