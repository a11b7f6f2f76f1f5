"""Screening's use of the base model: each sample's gradient spectrum, and its loss.

A sample's gradient at the output layer is ``Σₜ (pₜ − yₜ) hₜᵀ``, over its trained tokens. The 2-D
DCT is separable, so the hidden states are transformed and cropped first, and one forward pass gives
the gradient's lowest frequencies with no vocabulary × hidden matrix.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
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
from fedrobust.training.settings import ModelSettings
from fedrobust.training.tokenizers import load_tokenizer
from fedrobust.training.vocabulary import encoder_for

FREQUENCIES = (512, 8)
"""How many are kept along the vocabulary, and along the hidden size."""

_STORED_TOGETHER = 64
_PADDED_ROWS = 8


class Probe:
    """Any LoRA factors on ``model`` must be zero. A ``forward`` on it lends its cache."""

    kind = f"dct {FREQUENCIES}"

    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        max_length: int,
        cache: Cache,
        forward: Forward | None = None,
    ) -> None:
        self.encoder, self._model = encoder, model
        self._max_length, self._cache = max_length, cache
        self._forward = forward or Forward(model, cache_bytes=0)
        self._mark = _fingerprint(model)

    @classmethod
    def load(cls, settings: ModelSettings, cache: Cache) -> Self:
        tokenizer = load_tokenizer(settings.name, settings.revision)
        model = load_model(settings)
        encoder = encoder_for(tokenizer, model)
        model.requires_grad_(False)
        return cls(model, encoder, usable_length(model, settings), cache)

    def spectra(self, samples: Sequence[Sample], progress: Progress = silent) -> Array:
        """One float16 row of unit length for each sample."""
        spectra = np.empty((0, 0), np.float16)
        for start in range(0, len(samples), _STORED_TOGETHER):
            progress("Reading samples", start, len(samples))
            encoded = map(self.encoder.encode, samples[start : start + _STORED_TOGETHER])
            block = self._spectra(list(encoded))
            if not start:
                spectra = np.empty((len(samples), block.shape[1]), np.float16)
            spectra[start : start + len(block)] = block
        progress("Reading samples", len(samples), len(samples))
        return spectra

    def surprise(self, sequences: Sequence[Tokens]) -> list[float]:
        """The loss of each sequence's trained tokens, in nats."""
        key = self._key("surprise", list(sequences))
        if (stored := self._cache.get(key)) is None:
            losses = np.zeros(len(sequences))
            for index, logits, targets, _ in self._passes(sequences):
                loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
                losses[index] += loss.item()
            self._cache.put({key: (stored := losses.tobytes())})
        return np.frombuffer(stored).tolist()

    def spectrum(self, residuals: Tensor, hidden: Tensor) -> Tensor:
        """The lowest frequencies of ``residuals.T @ hidden``."""
        return dct(dct(hidden, 1, FREQUENCIES[1]).T @ residuals, 1, FREQUENCIES[0]).T

    def _spectra(self, sequences: list[Tokens]) -> Array:
        keys = [self._key(self.kind, sequence) for sequence in sequences]
        stored = {key: value for key in keys if (value := self._cache.get(key))}
        missing = {
            key: each for key, each in zip(keys, sequences, strict=True) if key not in stored
        }
        parts: dict[int, list[Tensor]] = defaultdict(list)
        for index, logits, targets, hidden in self._passes([*missing.values()]):
            residuals = logits.softmax(dim=1)
            residuals[torch.arange(len(targets)), targets] -= 1
            parts[index].append(self.spectrum(residuals, hidden))
        new = {key: _unit(torch.stack(parts[i]).sum(dim=0)) for i, key in enumerate(missing)}
        self._cache.put(new)
        stored |= new
        return np.stack([np.frombuffer(stored[key], np.float16) for key in keys])

    @torch.no_grad()
    def _passes(self, sequences: Sequence[Tokens]) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """For each window: whose it is, and its trained tokens' logits, ids and hidden states."""
        limit = self._max_length
        owned = [
            (row, i) for i, sequence in enumerate(sequences) for row in sequence.windows(limit)
        ]
        owned.sort(key=lambda pair: len(pair[0].ids))
        rows, owners = [row for row, _ in owned], (owner for _, owner in owned)
        size = max(1, len(rows)) if self._forward.packs else _PADDED_ROWS
        for start in range(0, len(rows), size):
            for group in self._forward.groups(rows[start : start + size]):
                lengths = [len(row.trained) for row in group]
                outputs = (each.split(lengths) for each in self._outputs(group))
                yield from zip(islice(owners, len(group)), *outputs, strict=True)

    def _outputs(self, group: tuple[Tokens, ...]) -> tuple[Tensor, Tensor, Tensor]:
        hidden: list[Tensor] = []
        head = self._model.get_output_embeddings()
        with head.register_forward_hook(lambda _, given, __: hidden.append(given[0][0])):
            logits, targets = self._forward(group)
        return logits, targets, hidden[-1].float()

    def _key(self, *parts: object) -> bytes:
        return hashlib.sha256(repr((self._mark, self._max_length, parts)).encode()).digest()


def _unit(spectrum: Tensor) -> bytes:
    if not spectrum.isfinite().all():
        raise InputError("The model's output is not finite, so it cannot screen. Name another.")
    return torch.nn.functional.normalize(spectrum.flatten(), dim=0).half().cpu().numpy().tobytes()


def _fingerprint(model: Any) -> str:
    """Some values from all over each weight, which is enough to tell models apart."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if "lora_" not in name:
            values = weight.detach().flatten()
            digest.update(values[:: len(values) // 256 + 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()
