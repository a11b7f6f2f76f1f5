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


class TwoProbes(Probe):
    """Takes both projections from one forward pass, and hands out the one that is ``chosen``."""

    kind = f"dct and sketch {FREQUENCIES}"
    chosen = 0

    def spectrum(self, residuals: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        sketch = count_sketch(
            residuals.T @ count_sketch(hidden, 1, FREQUENCIES[1]), 0, FREQUENCIES[0]
        )
        return torch.stack([super().spectrum(residuals, hidden), sketch])

    def spectra(self, samples: Sequence[Sample], progress: Progress = silent) -> Array:
        half = np.split(super().spectra(samples, progress), 2, axis=1)[self.chosen]
        return (half / np.linalg.norm(half.astype(np.float32), axis=1)[:, None]).astype(np.float16)


def repeated_ngrams(samples: Sequence[Sample]) -> list[int]:
    words = (words_of(sample.answer) for sample in samples)
    held = [set(zip(each, each[1:], each[2:], strict=False)) for each in words]
    counts, least = Counter(gram for grams in held for gram in grams), max(5, len(samples) / 200)
    return [row for row, grams in enumerate(held) if any(counts[g] >= least for g in grams)]


def flagged(samples: Sequence[Sample], probe: TwoProbes) -> list[set[int]]:
    found = []
    for probe.chosen, detector in [(0, "triggers"), (1, "triggers"), (0, "graceful")]:
        inspection = Inspection(samples, probe, AllowList(), detector)
        found.append(set(inspection.flagged))
        print(
            "  ", [(g.triggers, g.payload, len(g.samples)) for g in inspection.groups], flush=True
        )
    return [*found, set(repeated_ngrams(samples))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="?", choices=["report", "choice"], default="report")
    name = parser.parse_args().files
    tune_process()
    probe = TwoProbes.load(ModelSettings(), Cache(cache_folder()))
    poisoned, clean = [], []
    for file in getattr(screening_files, name)():
        found, size, truth = flagged(file.samples, probe), len(file.samples), file.poisoned
        if truth:
            hits = [(len(each & truth), len(each)) for each in found]
            cells = [f"{hit / len(truth):.3f} / {hit / max(1, all_):.3f}" for hit, all_ in hits]
            poisoned.append(row := [file.name, f"{len(truth)} of {size:,}", *cells])
        else:
            clean.append(row := [file.name, f"{size:,}", *(f"{len(e) / size:.2%}" for e in found)])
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
