"""``Inspection``: screen one organisation's samples, and hold the result.

Making an ``Inspection`` runs the screen. Its ``groups`` and ``flagged`` then say what was found. An
organisation that shares signatures (``signatures.py``) goes on in two steps: it sends its claims to
the others, and then flags whatever they have confirmed between them.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from sklearn.cluster import AgglomerativeClustering
from sklearn.decomposition import PCA

from fedrobust.aggregation.spaces.flat import Array
from fedrobust.data.samples import Sample
from fedrobust.errors import InputError
from fedrobust.files import cache_folder
from fedrobust.progress import Progress, silent
from fedrobust.screening import signatures
from fedrobust.screening.allow_list import AllowList
from fedrobust.screening.cache import Cache
from fedrobust.screening.detector import Detector
from fedrobust.screening.groups import MIN_GROUP_ROWS, DetectorName, Group
from fedrobust.screening.probe import Probe
from fedrobust.screening.rows import Rows, centre
from fedrobust.training.forward import Forward
from fedrobust.training.learner import Learner

MIN_SAMPLES = 4 * MIN_GROUP_ROWS
"""A file with fewer different samples is not searched. The smallest group would be over a quarter
of it, and too few rows would be left to show what is usual. Signatures still work in such a file,
since other organisations add their evidence."""

_GRACEFUL_MIN_SAMPLES = 3
_GRACEFUL_MAX_SAMPLES = 20_000
"""The graceful detector's clustering compares all pairs of samples."""
_GRACEFUL_COMPONENTS = 32


class Inspection:
    """The result of screening some samples.

    Copies of a sample are judged as one, and are flagged together. So inside this class, a *sample*
    is an index into ``samples``, and a *row* is an index into the distinct samples.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        probe: Probe,
        allowed: AllowList,
        detector: DetectorName = "triggers",
        progress: Progress = silent,
    ) -> None:
        self.samples = samples
        self._allowed = allowed
        distinct, self._row_of_sample = _deduplicate(samples)
        if detector == "graceful":
            _require_graceful_size(len(distinct))
        self._rows = Rows(distinct, centre(probe.spectra(distinct, progress)))
        self._detector = Detector(self._rows, probe, progress)

        if detector == "graceful":
            cluster = tuple(smaller_cluster(self._rows.directions).tolist())
            self._row_groups = [Group((), "", cluster, "The smaller of two clusters.")]
        elif len(distinct) < MIN_SAMPLES:
            self._row_groups = []
        else:
            self._row_groups = self._detector.groups(allowed.clears)

        self.groups = [self._with_copies(group) for group in self._row_groups]
        """The flagged samples, with one group for each backdoor."""
        self.notes = list(self._detector.notes)
        """Sentences for the user about the screen's limits."""
        if len(distinct) < MIN_SAMPLES:
            self.notes.append(f"{len(distinct)} different samples are too few to show a backdoor.")

    @property
    def flagged(self) -> list[int]:
        """The indices of all flagged samples, in order."""
        return sorted(sample for group in self.groups for sample in group.samples)

    def claims(self) -> signatures.Claims:
        """The signatures to send to other organisations. This searches for faint groups too."""
        faint_groups = self._detector.faint_groups(self._allowed.clears)
        return signatures.claims_from([*self._row_groups, *faint_groups])

    def flag_confirmed(self, confirmed: Sequence[tuple[str, str]]) -> None:
        """Also flag the samples that match a signature which the organisations have confirmed."""
        not_allowed = [
            (trigger, payload)
            for trigger, payload in confirmed
            if not self._allowed.clears(trigger, payload)
        ]
        self.groups += signatures.matching_groups(self.samples, not_allowed, self.flagged)

    def scores(self) -> list[float]:
        """Score each sample from 0 to 1. Only a flagged sample reaches 0.5.

        The score is half of the sample's cosine with the nearest group, plus 0.5 if it is flagged.
        """
        all_rows = np.arange(len(self._rows))
        best_cosines = np.zeros(len(self._rows))
        for group in self.groups:
            total = self._rows.sum_directions(np.unique(self._row_of_sample[list(group.samples)]))
            group_direction = total / max(np.linalg.norm(total), 1e-6)
            cosines = self._rows.dot_products(all_rows, group_direction)
            best_cosines = np.maximum(best_cosines, cosines)
        scores = best_cosines[self._row_of_sample].clip(max=0.99) / 2
        scores[self.flagged] += 0.5
        return scores.round(4).tolist()

    def directions(self, samples: Sequence[int]) -> Array:
        """These samples' gradient spectra, less the file's mean, at unit length."""
        return self._rows.directions[self._row_of_sample[list(samples)]].astype(np.float32)

    def _with_copies(self, row_group: Group) -> Group:
        """Turn a group of rows into the group of all samples that are copies of those rows."""
        samples = np.flatnonzero(np.isin(self._row_of_sample, row_group.samples))
        return replace(row_group, samples=tuple(samples.tolist()))


def _deduplicate(samples: Sequence[Sample]) -> tuple[list[Sample], Array]:
    """Returns the distinct samples in their first order, and each sample's index among them."""
    distinct: list[Sample] = []
    row_by_text: dict[str, int] = {}
    rows = []
    for sample in samples:
        text = sample.to_json()
        if text not in row_by_text:
            row_by_text[text] = len(distinct)
            distinct.append(sample)
        rows.append(row_by_text[text])
    return distinct, np.array(rows, np.intp)


def inspect_member_rows(
    samples: Sequence[Sample],
    learner: Learner,
    allowed: AllowList,
    *,
    shares_signatures: bool,
    forward: Forward | None = None,
) -> tuple[Inspection, signatures.Claims]:
    """Screen a member's rows with the base model that ``learner`` has already loaded.

    This replaces the learner's adapter. Returns the inspection and the signatures to send, which
    are empty unless the member shares signatures. ``forward`` lends its cache of lower layers.
    """
    learner.load_adapter(learner.base)
    with closing(Cache(cache_folder())) as cache:
        probe = Probe(learner.model, learner.encoder, learner.max_length, cache, forward)
        inspection = Inspection(samples, probe, allowed)
        claims = inspection.claims() if shares_signatures else {}
    return inspection, claims


def smaller_cluster(spectra: Array) -> Array:
    """GraCeFul's rule, as a baseline: Wu et al., COLING 2025, https://arxiv.org/abs/2412.02454.

    It reduces the spectra to 32 standardised principal components, and splits them in two by
    average linkage on the cosine. It returns the smaller cluster's rows, so it finds no file clean.
    """
    components = min(_GRACEFUL_COMPONENTS, len(spectra) - 1, spectra.shape[1])
    points = PCA(components, whiten=True, random_state=0).fit_transform(spectra.astype(np.float32))
    labels = AgglomerativeClustering(2, metric="cosine", linkage="average").fit_predict(points)
    return np.flatnonzero(labels == np.bincount(labels).argmin())


def _require_graceful_size(sample_count: int) -> None:
    if not _GRACEFUL_MIN_SAMPLES <= sample_count <= _GRACEFUL_MAX_SAMPLES:
        raise InputError(
            f"The graceful detector takes {_GRACEFUL_MIN_SAMPLES} to {_GRACEFUL_MAX_SAMPLES:,} "
            f"different samples, and there are {sample_count:,}. Use the default detector."
        )
