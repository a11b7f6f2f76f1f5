"""Spend a record's clipping length on what tells records apart.

Most of every gradient lies along a few directions that all text shares. Clipped as it is, little
of the rest stands out of the noise. So each side of a module's gradient is first shrunk along
those directions, as in K-FAC (Martens and Grosse, 2015, https://arxiv.org/abs/1503.05671). They
are found from prompts that the base model makes up, which costs no privacy.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.data.samples import Sample
from fedrobust.identity.signing import digest
from fedrobust.lora.folder import module_name
from fedrobust.lora.state_dicts import Tensors, encode, factor_pairs
from fedrobust.training.generation import continued
from fedrobust.training.learner import Learner
from fedrobust.training.privacy.gradients import Record, RecordGradients
from fedrobust.training.streams import Stream

_PROMPTS, _PROMPT_TOKENS, _FOLLOWED = 128, 14, 16
_DIRECTIONS, _DAMPING = 32, 0.01
_EVENING = 0.8
"""At 1, every module's gradient would be equally long."""
_INNER_WEIGHT = 0.2
"""For modules that do not write to the residual stream, where the same noise does more harm."""
_B_WEIGHT = 0.7
"""``B`` also sees what a task's own rows share, which made-up prompts do not show."""

_known: WeakKeyDictionary[Learner, "Preconditioner"] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Spectrum:
    """Of the rows that one factor's gradients have had: the leading ones, and the size of all."""

    values: Tensor
    directions: Tensor
    energy: float = 0.0

    def including(self, rows: Tensor) -> "_Spectrum":
        stacked = torch.cat([self.values[:, None] * self.directions, rows])
        count = min(_DIRECTIONS, max(1, rows.shape[1] // 8), len(stacked))
        _, values, directions = torch.svd_lowrank(stacked, min(2 * count, *stacked.shape))
        energy = self.energy + float(rows.square().sum())
        return _Spectrum(values[:count].clamp_min(1e-20), directions.T[:count], energy)

    def shrunk(self, rows: Tensor, power: int = 1) -> Tensor:
        """So that the leading directions are all as strong as the last of them."""
        shares = (self.values[-1] / self.values) ** power
        return rows + ((rows @ self.directions.T) * (shares - 1)) @ self.directions

    @property
    def left(self) -> float:
        """The share of the energy that shrinking leaves."""
        lost = float((self.values.square() - self.values[-1] ** 2).sum())
        return max(1e-6, 1 - lost / self.energy) if self.energy else 1.0


@dataclass(frozen=True)
class _Factor:
    """``B`` is transposed wherever it is used, so that both factors have a row for each rank."""

    spectrum: _Spectrum
    partner: str
    transposed: bool
    weight: float = 1.0

    def rows(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.transposed else tensor


@dataclass(frozen=True)
class Preconditioner:
    """A linear map of each factor's gradient. It depends on the model and the adapter alone.

    It is applied to records' gradients before they are clipped, and again to their noisy sum.
    """

    records: list[Record]
    factors: dict[str, _Factor]
    _last: dict[str, "Preconditioner"] = field(default_factory=dict, init=False)
    """By the adapter's hash, since simulated members begin a round from the same one."""

    @staticmethod
    def of(learner: Learner) -> "Preconditioner":
        """For the base model. Making it replaces the adapter that ``learner`` holds."""
        if learner not in _known:  # simulated members share a learner
            records = _made_up(learner)
            _known[learner] = Preconditioner(records[:_FOLLOWED], _weighted(learner, records))
        return _known[learner]

    def following(self, learner: Learner) -> "Preconditioner":
        """For the adapter that ``learner`` holds, which shifts later modules' inputs."""
        mark = digest(encode({key: own.detach().cpu() for key, own in learner.factors.items()}))
        if mark not in self._last:
            self._last.clear()
            self._last[mark] = replace(self, factors=self._shifted(learner))
        return self._last[mark]

    def _shifted(self, learner: Learner) -> dict[str, _Factor]:
        keys, factors = list(factor_pairs(self.factors)), dict(self.factors)
        parts = list(RecordGradients(learner, keys, "sft")(self.records))
        for key in keys if parts else ():
            own, rows = factors[key], torch.cat([part[key] for part in parts]).flatten(0, 1)
            if energy := float(rows.square().sum()):
                rows *= (own.spectrum.energy / energy) ** 0.5
                factors[key] = replace(own, spectrum=own.spectrum.including(rows))
        return factors

    def mixer(self, key: str, adapter: Tensors) -> Tensor:
        """What makes the other factor's rows orthonormal, so that its scale does not matter."""
        other = self.factors[name := self.factors[key].partner]
        rows = other.spectrum.shrunk(other.rows(adapter[name]), -1).cpu().double()
        values, vectors = torch.linalg.eigh(rows @ rows.T)
        roots = (values + _DAMPING * values.mean()).clamp_min(1e-20).rsqrt()
        return (self.factors[key].weight * (vectors * roots) @ vectors.T).to(adapter[name])

    def __call__(self, key: str, gradients: Tensor, mixer: Tensor) -> Tensor:
        own = self.factors[key]
        return own.rows(mixer @ own.spectrum.shrunk(own.rows(gradients)))


def _made_up(learner: Learner) -> list[Record]:
    """Each prompt's answer is a word of another."""
    opening = learner.encoder.opening or learner.encoder.encode(Sample.of("?", "a")).ids[:1]
    streams = [Stream(rng=seeds.generator(0, "public", at)) for at in range(_PROMPTS)]
    most = min(_PROMPT_TOKENS, learner.max_length // 4)
    prompt = opening[-learner.max_length // 2 :]
    said = continued(learner, learner.base, [prompt] * _PROMPTS, streams, most, temperature=1)
    texts = [text.strip() or "?" for text in said]
    rows = (Sample.of(text, texts[at - 1].split()[-1]) for at, text in enumerate(texts))
    return [learner.sequences(row, "sft") for row in rows]


def _weighted(learner: Learner, records: list[Record]) -> dict[str, _Factor]:
    """So that a record's whole gradient, once shrunk, is about 1 long."""
    pairs = factor_pairs(learner.factors)
    found = dict(_measured(learner, records, pairs, transposed=False))
    found |= _measured(learner, records, {b: a for a, b in pairs.items()}, transposed=True)
    energies = {
        a: found[a].spectrum.energy * found[a].spectrum.left * found[b].spectrum.left
        for a, b in pairs.items()
    }
    lengths = {a: (energy / len(records)) ** 0.5 for a, energy in energies.items()}
    whole = sum(length ** (2 - 2 * _EVENING) for length in lengths.values()) ** 0.5
    for a, b in pairs.items():
        weight = lengths[a] and lengths[a] ** -_EVENING / whole
        weight *= 1 if _writes_to_the_stream(learner, a, b) else _INNER_WEIGHT
        found[a] = replace(found[a], weight=weight)
        found[b] = replace(found[b], weight=_B_WEIGHT * weight)
    return found


def _writes_to_the_stream(learner: Learner, a: str, b: str) -> bool:
    """Queries, keys and values can be as wide as the stream too."""
    wide = len(learner.factors[b]) == learner.model.config.get_text_config().hidden_size
    return wide and not module_name(a).rpartition(".")[2].startswith(("q", "k", "v"))


def _measured(
    learner: Learner, records: list[Record], partners: dict[str, str], *, transposed: bool
) -> Iterator[tuple[str, _Factor]]:
    """With these factors at zero and their partners random, the model is the base, and each
    gradient is a random sketch of its module's whole one."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        shapes = {key: learner.factors[key].shape for key in partners.values()}
        drawn = {key: torch.randn(shape) / min(shape) ** 0.5 for key, shape in shapes.items()}
        learner.load_adapter({**learner.base, **drawn})
        spectra: dict[str, _Spectrum] = {}
        # A step also changes what the opening does, although no gradient comes from there.
        for stacked in RecordGradients(learner, list(partners), "sft", whole=True)(records):
            for key, own in stacked.items():
                rows = (own.mT if transposed else own).flatten(0, 1)
                empty = _Spectrum(rows.new_zeros(0), rows[:0])
                spectra[key] = spectra.get(key, empty).including(rows)
    return ((key, _Factor(own, partners[key], transposed)) for key, own in spectra.items())
