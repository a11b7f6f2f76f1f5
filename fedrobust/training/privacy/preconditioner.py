"""Reshape records' gradients before DP-SGD clips them, so that more of them survives the noise.

Most of every gradient lies along a few directions that all text shares. If a gradient is clipped as
it is, little of what tells records apart stands out of the noise. So a factor's gradient is first
changed in three ways:

1. It is shrunk along those common directions, as in K-FAC (Martens and Grosse, 2015,
   https://arxiv.org/abs/1503.05671).
2. Its ranks are mixed, so that the scale of the module's other factor does not matter.
3. It is weighted, so that the modules' gradients have more similar norms.

The common directions are found from prompts that the base model makes up. No record of the member
has a part in that, so it costs no privacy.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedrobust import seeds
from fedrobust.data.samples import Sample
from fedrobust.identity.signing import digest
from fedrobust.lora.folder import module_name
from fedrobust.lora.state_dicts import Tensors, encode, factor_pairs
from fedrobust.training.generation import generate_turns
from fedrobust.training.learner import Learner
from fedrobust.training.privacy.gradients import Record, RecordGradients
from fedrobust.training.streams import Stream

_PUBLIC_PROMPTS = 128
"""The base model makes up this many prompts."""
_PUBLIC_PROMPT_TOKENS = 14
_TRACKING_PROMPTS = 16
"""This many of the made-up prompts are measured again at each step, as the adapter changes."""

_MAX_DIRECTIONS = 32
"""The most common directions along which a factor's gradient is shrunk."""
_MIXER_DAMPING = 0.01
"""This share of the mean eigenvalue is added to each eigenvalue, before it is inverted."""
_EQUALISING_POWER = 0.8
"""At 1, every module's gradient would get the same norm. At 0, their ratios would not change."""
_INNER_MODULE_WEIGHT = 0.2
"""For modules that do not write to the residual stream, where the same noise does more harm."""
_B_WEIGHT = 0.7
"""``B`` also sees what a task's rows have in common, which made-up prompts do not show."""

_base_preconditioners: WeakKeyDictionary[Learner, "Preconditioner"] = WeakKeyDictionary()
"""A cache by learner, since simulated members share a learner."""


@dataclass(frozen=True)
class _Spectrum:
    """A running, truncated SVD of all the rows that one factor's gradients have had."""

    values: Tensor
    """The leading singular values, largest first."""
    directions: Tensor
    """Their right singular vectors, one in each row. These are the common directions."""
    energy: float = 0.0
    """The sum of squares of all the rows, in every direction."""

    def updated_with(self, rows: Tensor) -> "_Spectrum":
        stacked = torch.cat([self.values[:, None] * self.directions, rows])
        width = rows.shape[1]
        count = min(_MAX_DIRECTIONS, max(1, width // 8), len(stacked))
        _, values, directions = torch.svd_lowrank(stacked, min(2 * count, *stacked.shape))
        energy = self.energy + float(rows.square().sum())
        return _Spectrum(values[:count].clamp_min(1e-20), directions.T[:count], energy)

    def shrink(self, rows: Tensor, power: int = 1) -> Tensor:
        """Shrink ``rows`` along each common direction, to the strength of the weakest of those.

        A ``power`` of -1 is the inverse, which stretches them.
        """
        factors = (self.values[-1] / self.values) ** power
        coordinates = rows @ self.directions.T
        return rows + (coordinates * (factors - 1)) @ self.directions

    @property
    def remaining_share(self) -> float:
        """The share of the energy that is left after shrinking."""
        if not self.energy:
            return 1.0
        removed = float((self.values.square() - self.values[-1] ** 2).sum())
        return max(1e-6, 1 - removed / self.energy)


@dataclass(frozen=True)
class _Factor:
    """What the preconditioner knows about one LoRA factor."""

    spectrum: _Spectrum
    partner_key: str
    """The name of the other factor in the same module."""
    is_b: bool
    weight: float = 1.0

    def rank_first(self, tensor: Tensor) -> Tensor:
        """Transpose a ``B``, so that it has a row for each rank as ``A`` has. Twice undoes it."""
        return tensor.mT if self.is_b else tensor


@dataclass(frozen=True)
class Preconditioner:
    """A linear map of each factor's gradient. It depends only on the model and the adapter.

    It is applied to each record's gradient before clipping, and again to the noisy sum.
    """

    tracking_records: list[Record]
    """The made-up records with which it follows a changing adapter."""
    factors: dict[str, _Factor]
    _latest: dict[str, "Preconditioner"] = field(default_factory=dict, init=False)
    """The last result of ``for_loaded_adapter``, under the adapter's hash. Simulated members begin
    a round from the same adapter."""

    @staticmethod
    def for_base_model(learner: Learner) -> "Preconditioner":
        """The preconditioner with no adapter. The first call replaces the learner's adapter."""
        if learner not in _base_preconditioners:
            records = _make_up_records(learner)
            factors = _measure_factors(learner, records)
            _base_preconditioners[learner] = Preconditioner(records[:_TRACKING_PROMPTS], factors)
        return _base_preconditioners[learner]

    def for_loaded_adapter(self, learner: Learner) -> "Preconditioner":
        """Adjust to the learner's present adapter, which shifts the inputs of later modules."""
        adapter = {key: factor.detach().cpu() for key, factor in learner.factors.items()}
        adapter_hash = digest(encode(adapter))
        if adapter_hash not in self._latest:
            self._latest.clear()
            self._latest[adapter_hash] = replace(self, factors=self._tracked_factors(learner))
        return self._latest[adapter_hash]

    def _tracked_factors(self, learner: Learner) -> dict[str, _Factor]:
        """Add the tracking records' present gradients to the spectrum of each ``A``."""
        factors = dict(self.factors)
        a_keys = list(factor_pairs(self.factors))
        chunks = list(RecordGradients(learner, a_keys, "sft")(self.tracking_records))
        if not chunks:
            return factors
        for key in a_keys:
            spectrum = factors[key].spectrum
            rows = torch.cat([chunk[key] for chunk in chunks]).flatten(0, 1)
            energy = float(rows.square().sum())
            if energy:
                rows *= (spectrum.energy / energy) ** 0.5  # they count as much as the base's rows
                factors[key] = replace(factors[key], spectrum=spectrum.updated_with(rows))
        return factors

    def rank_mixer(self, key: str, adapter: Tensors) -> Tensor:
        """The rank × rank matrix that multiplies the gradient of the factor ``key``.

        It is the inverse square root of the partner factor's Gram matrix, times this factor's
        weight. That root would make the partner's rows orthonormal, so their scale does not matter.
        """
        factor = self.factors[key]
        partner = self.factors[factor.partner_key]
        partner_tensor = adapter[factor.partner_key]
        rows = partner.spectrum.shrink(partner.rank_first(partner_tensor), power=-1).cpu().double()
        eigenvalues, eigenvectors = torch.linalg.eigh(rows @ rows.T)
        inverse_roots = (eigenvalues + _MIXER_DAMPING * eigenvalues.mean()).clamp_min(1e-20).rsqrt()
        mixer = factor.weight * (eigenvectors * inverse_roots) @ eigenvectors.T
        return mixer.to(partner_tensor)

    def apply(self, key: str, gradients: Tensor, mixer: Tensor) -> Tensor:
        """Precondition one gradient of the factor ``key``, or a stack of them."""
        factor = self.factors[key]
        shrunk = factor.spectrum.shrink(factor.rank_first(gradients))
        return factor.rank_first(mixer @ shrunk)


def _make_up_records(learner: Learner) -> list[Record]:
    """Have the base model write prompts. Each one's answer is the last word of the one before."""
    prefix = (
        learner.encoder.template_prefix_ids or learner.encoder.encode(Sample.of("?", "a")).ids[:1]
    )
    context = prefix[-learner.max_length // 2 :]
    streams = [Stream(rng=seeds.generator(0, "public", index)) for index in range(_PUBLIC_PROMPTS)]
    max_new_tokens = min(_PUBLIC_PROMPT_TOKENS, learner.max_length // 4)
    texts = generate_turns(
        learner, learner.base, [context] * _PUBLIC_PROMPTS, streams, max_new_tokens, temperature=1
    )
    prompts = [text.strip() or "?" for text in texts]
    records = []
    for index, prompt in enumerate(prompts):
        answer = prompts[index - 1].split()[-1]
        records.append(learner.sequences(Sample.of(prompt, answer), "sft"))
    return records


def _measure_factors(learner: Learner, records: list[Record]) -> dict[str, _Factor]:
    """Find each factor's spectrum, and weights that give a shrunk gradient a norm of about 1."""
    b_key_of = factor_pairs(learner.factors)
    a_key_of = {b_key: a_key for a_key, b_key in b_key_of.items()}
    a_spectra = _measure_spectra(learner, records, b_key_of, is_b=False)
    b_spectra = _measure_spectra(learner, records, a_key_of, is_b=True)

    # The typical norm of one record's gradient in each module, once both sides are shrunk.
    norms = {}
    for a_key, b_key in b_key_of.items():
        a_spectrum = a_spectra[a_key]
        energy = a_spectrum.energy * a_spectrum.remaining_share * b_spectra[b_key].remaining_share
        norms[a_key] = (energy / len(records)) ** 0.5
    equalised_norm = sum(norm ** (2 - 2 * _EQUALISING_POWER) for norm in norms.values()) ** 0.5

    factors = {}
    for a_key, b_key in b_key_of.items():
        norm = norms[a_key]
        weight = norm**-_EQUALISING_POWER / equalised_norm if norm else 0.0
        if not _writes_to_residual_stream(learner, a_key, b_key):
            weight *= _INNER_MODULE_WEIGHT
        factors[a_key] = _Factor(a_spectra[a_key], b_key, is_b=False, weight=weight)
        factors[b_key] = _Factor(b_spectra[b_key], a_key, is_b=True, weight=_B_WEIGHT * weight)
    return factors


def _measure_spectra(
    learner: Learner, records: list[Record], partner_keys: Mapping[str, str], *, is_b: bool
) -> dict[str, _Spectrum]:
    """The spectra of all the ``A`` factors or all the ``B`` factors, on the base model.

    ``partner_keys`` maps each measured factor to the other factor of its module. The measured ones
    are set to zero, and their partners are random. The model is then the base model, and each
    gradient is a random sketch of its module's full gradient.
    """
    spectra: dict[str, _Spectrum] = {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        random_partners = {}
        for key in partner_keys.values():
            shape = learner.factors[key].shape
            random_partners[key] = torch.randn(shape) / min(shape) ** 0.5
        learner.load_adapter({**learner.base, **random_partners})

        # A step also changes what the prefix does, although no record's gradient comes from there.
        record_gradients = RecordGradients(learner, list(partner_keys), "sft", through_prefix=True)
        for chunk in record_gradients(records):
            for key, gradients in chunk.items():
                rows = (gradients.mT if is_b else gradients).flatten(0, 1)
                if key not in spectra:
                    spectra[key] = _Spectrum(values=rows.new_zeros(0), directions=rows[:0])
                spectra[key] = spectra[key].updated_with(rows)
    return spectra


def _writes_to_residual_stream(learner: Learner, a_key: str, b_key: str) -> bool:
    """Guess from a module's output width and name whether it adds to the residual stream."""
    output_width = len(learner.factors[b_key])
    if output_width != learner.model.config.get_text_config().hidden_size:
        return False
    # Queries, keys and values can be as wide as the stream too.
    _, _, short_name = module_name(a_key).rpartition(".")
    return not short_name.startswith(("q", "k", "v"))
