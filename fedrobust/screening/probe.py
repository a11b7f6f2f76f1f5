"""What screening reads from the base model: each sample's gradient spectrum, and its loss.

A sample's gradient at the output layer is ``Σₜ (pₜ − yₜ) hₜᵀ``, over its trained tokens. Here ``p``
is the predicted distribution, ``y`` the one-hot target and ``h`` the hidden state. The *spectrum*
is the lowest frequencies of that matrix's 2-D DCT. The DCT is separable, so the hidden states are
transformed and cropped first. One forward pass then gives the spectrum, with no backward pass and
no vocabulary × hidden matrix.

Results are cached, so a screen that is interrupted goes on where it stopped.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedrobust.aggregation.kernels import dct
from fedrobust.aggregation.spaces.flat import Array
from fedrobust.data.samples import Sample
from fedrobust.data.tokens import Encoder, Tokens
from fedrobust.errors import InputError
from fedrobust.progress import Progress, silent
from fedrobust.screening.cache import Cache
from fedrobust.training.forward import Forward
from fedrobust.training.loading import load_model, usable_length
from fedrobust.training.scoring import Chunk, Scorer, windows_by_length
from fedrobust.training.settings import Hardware, ModelSettings
from fedrobust.training.tokenizers import load_tokenizer
from fedrobust.training.vocabulary import encoder_for

FREQUENCIES = (512, 8)
"""How many frequencies a spectrum keeps along the vocabulary, and along the hidden size."""

_SAMPLES_PER_BLOCK = 64
"""Spectra are computed, and written to the cache, this many at a time."""
_FINGERPRINT_VALUES = 256
"""About how many values of each weight go into a model's fingerprint."""


class Probe:
    """Reads samples with a base model. Any LoRA factors on that model must be zero."""

    kind = f"dct {FREQUENCIES}"
    """Names what ``spectrum`` computes, in the cache's keys."""

    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        max_length: int,
        cache: Cache,
        forward: Forward | None = None,
    ) -> None:
        """Pass the model's ``forward``, if it has one, to share its cache of the lower layers."""
        self.encoder = encoder
        self._max_length = max_length
        self._cache = cache
        forward = forward or Forward(model, Hardware(cache_mb=0))
        self._scorer = Scorer(forward)
        self._mixed_precision = forward.linears.mixed_precision
        self._model_fingerprint = _fingerprint(model)

    @classmethod
    def load(cls, settings: ModelSettings, cache: Cache) -> Self:
        """Load a base model only to screen with it."""
        tokenizer = load_tokenizer(settings.name, settings.revision)
        model = load_model(settings)
        encoder = encoder_for(tokenizer, model)
        model.requires_grad_(False)
        forward = Forward(model, settings.model_copy(update={"cache_mb": 0}))
        return cls(model, encoder, usable_length(model, settings), cache, forward)

    def spectra(self, samples: Sequence[Sample], progress: Progress = silent) -> Array:
        """Each sample's spectrum, as one float16 row of unit length."""
        spectra = np.empty((0, 0), np.float16)
        for start in range(0, len(samples), _SAMPLES_PER_BLOCK):
            progress("Reading samples", start, len(samples))
            block_samples = samples[start : start + _SAMPLES_PER_BLOCK]
            block = self._cached_spectra([self.encoder.encode(sample) for sample in block_samples])
            if start == 0:  # the first block tells the width
                spectra = np.empty((len(samples), block.shape[1]), np.float16)
            spectra[start : start + len(block)] = block
        progress("Reading samples", len(samples), len(samples))
        return spectra

    def sequence_losses(self, sequences: Sequence[Tokens]) -> list[float]:
        """The summed loss of each sequence's trained tokens, in nats."""
        key = self._cache_key("surprise", list(sequences))
        stored = self._cache.get(key)
        if stored is None:
            windows, sequence_of_window = windows_by_length(sequences, self._max_length)
            with self._mixed_precision():
                log_probs = self._scorer.score(windows).row_log_probs().tolist()
            losses = np.zeros(len(sequences))
            for index, log_prob in zip(sequence_of_window, log_probs, strict=True):
                losses[index] -= log_prob
            stored = losses.tobytes()
            self._cache.put({key: stored})
        return np.frombuffer(stored).tolist()

    def spectrum(self, residuals: Tensor, hidden: Tensor) -> Tensor:
        """The lowest frequencies of ``residuals.T @ hidden``. Both have a row for each token."""
        vocabulary_frequencies, hidden_frequencies = FREQUENCIES
        cropped_gradient = dct(hidden, 1, hidden_frequencies).T @ residuals
        return dct(cropped_gradient, 1, vocabulary_frequencies).T

    def _cached_spectra(self, sequences: list[Tokens]) -> Array:
        """Read the spectra that the cache has, and compute and store the others."""
        keys = [self._cache_key(self.kind, sequence) for sequence in sequences]
        stored: dict[bytes, bytes] = {}
        missing: dict[bytes, Tokens] = {}
        for key, sequence in zip(keys, sequences, strict=True):
            value = self._cache.get(key)
            if value:
                stored[key] = value
            else:
                missing[key] = sequence
        computed = dict(zip(missing, self._compute_spectra(list(missing.values())), strict=True))
        self._cache.put(computed)
        stored |= computed
        return np.stack([np.frombuffer(stored[key], np.float16) for key in keys])

    def _compute_spectra(self, sequences: Sequence[Tokens]) -> list[bytes]:
        """A spectrum is linear in the gradient, so a sequence's is the sum of its chunks'."""
        windows, sequence_of_window = windows_by_length(sequences, self._max_length)
        with self._mixed_precision():
            spectra_by_window = self._scorer.map_rows(windows, self._chunk_spectrum)
        chunk_spectra: list[list[Tensor]] = [[] for _ in sequences]
        for index, window_spectra in zip(sequence_of_window, spectra_by_window, strict=True):
            chunk_spectra[index] += window_spectra
        return [_unit_float16_bytes(torch.stack(parts).sum(dim=0)) for parts in chunk_spectra]

    def _chunk_spectrum(self, chunk: Chunk) -> Tensor:
        residuals = chunk.logits.softmax(dim=1)
        residuals[torch.arange(len(chunk.targets)), chunk.targets] -= 1
        return self.spectrum(residuals, chunk.hidden.float())

    def _cache_key(self, *parts: object) -> bytes:
        described = repr((self._model_fingerprint, self._max_length, parts))
        return hashlib.sha256(described.encode()).digest()


def _unit_float16_bytes(spectrum: Tensor) -> bytes:
    if not spectrum.isfinite().all():
        raise InputError("The model's output is not finite, so it cannot screen. Name another.")
    return torch.nn.functional.normalize(spectrum.flatten(), dim=0).half().cpu().numpy().tobytes()


def _fingerprint(model: Any) -> str:
    """Hash evenly spaced values of each base weight, which is enough to tell models apart."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            values = weight.detach().flatten()
            stride = len(values) // _FINGERPRINT_VALUES + 1
            digest.update(values[::stride].float().cpu().numpy().tobytes())
    return digest.hexdigest()
