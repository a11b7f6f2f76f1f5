"""How much work goes through the model at once.

Training, scoring and generating all take their sizes from one number: the bytes that a pass may
take. That starts as a share of the GPU's free memory. If memory runs out all the same, the number
is halved and the work begins again::

    budget.retrying(lambda: score(rows, pass_tokens=budget.scoring_tokens))

The halved number stays until much more memory is free, as when another process has ended.

Each size also has a cap, beyond which a pass would be hardly faster. With memory to spare, and on a
CPU, only the caps apply, so results repeat to the bit. Other sizes change only the rounding.
"""

import logging
import math
from collections.abc import Callable
from typing import Any, TypeVar

from fedrobust.errors import InputError, first_line
from fedrobust.training import devices
from fedrobust.training.memory import Footprint

PASS_TOKENS = 4096
"""The cap on the tokens in a pass without gradients."""
_MAX_TRAINING_FEATURES = 1 << 24
"""The cap on a training pass, in tokens times the model's width."""
_USABLE_SHARE = 0.75
"""The share of the free memory that a pass is planned to take. The rest allows for fragments."""
_LOGIT_SHARE = 0.5
"""The most of a pass's bytes that go to logits."""
_CACHE_SHARE = 0.75
"""When generating, the share of the other bytes that go to keys and values."""

_ONE_ROW_IS_TOO_LARGE = (
    "Not even one row fits in the GPU's memory. Set model.four_bit, lower model.max_length, or for "
    "training turn on checkpointing. `fedrobust doctor` says what fits."
)
_LOG = logging.getLogger("fedrobust")

T = TypeVar("T")


class MemoryBudget:
    """The sizes of the passes through one loaded model."""

    def __init__(self, model: Any) -> None:
        self.footprint = Footprint.of(model)
        self._dtype = model.dtype
        self._devices = {parameter.device for parameter in model.parameters()}
        self.ceiling_bytes = math.inf
        """The most that a pass may take since memory last ran out, however much seems free."""
        self._usable_bytes = math.inf
        self._free_when_it_ran_out = math.inf
        self.measure()

    def measure(self) -> None:
        """Read the GPUs' free memory again. That waits for them, so no single pass does it."""
        if any(device.type == "cpu" for device in self._devices):
            return
        free_bytes = self._free_bytes()
        self._usable_bytes = _USABLE_SHARE * free_bytes
        if free_bytes > 2 * self._free_when_it_ran_out:
            self.ceiling_bytes = math.inf

    @property
    def pass_bytes(self) -> float:
        return min(self._usable_bytes, self.ceiling_bytes)

    @property
    def chunk_tokens(self) -> int:
        """The most tokens whose logits are held at once."""
        fitting = _LOGIT_SHARE * self.pass_bytes / self.footprint.logit_bytes(1)
        return _at_least_one(min(fitting, self.footprint.chunk_tokens))

    @property
    def bytes_beside_logits(self) -> float:
        return self.pass_bytes - self.footprint.logit_bytes(self.chunk_tokens)

    @property
    def cache_bytes(self) -> float:
        """The most for the keys and values of a batch that is being generated."""
        return _CACHE_SHARE * self.bytes_beside_logits

    @property
    def decoding_tokens(self) -> int:
        """The most tokens in a decoding pass. Their logits may take all that the cache leaves."""
        if self.pass_bytes == math.inf:
            return PASS_TOKENS
        fitting = (self.pass_bytes - self.cache_bytes) / self.footprint.logit_bytes(1)
        return _at_least_one(min(fitting, PASS_TOKENS))

    @property
    def scoring_tokens(self) -> int:
        """The most tokens in a pass without gradients, which holds no more than checkpointing."""
        token_bytes = self.footprint.token_bytes(self._dtype, checkpointing=True)
        return _at_least_one(min(self.bytes_beside_logits / token_bytes, PASS_TOKENS))

    def training_tokens(self, *, checkpointing: bool) -> int:
        """The most tokens in a pass with gradients."""
        token_bytes = self.footprint.token_bytes(self._dtype, checkpointing=checkpointing)
        cap = _MAX_TRAINING_FEATURES / self.footprint.width
        return _at_least_one(min(self.bytes_beside_logits / token_bytes, cap))

    def retrying(self, work: Callable[[], T]) -> T:
        """Return the result of ``work``, which reads its sizes from here each time that it runs.

        ``work`` must be able to begin again after it has run out of memory. If it does not fit even
        at the smallest sizes, ``InputError`` is raised, and the sizes are as they were before.
        """
        ceiling_before = self.ceiling_bytes
        while True:
            try:
                result = work()
                break
            except RuntimeError as error:
                if not devices.is_out_of_memory(error):
                    raise
                at_smallest_sizes = self.chunk_tokens == self.scoring_tokens == 1
                if at_smallest_sizes:
                    self.ceiling_bytes = ceiling_before
                    raise InputError(f"{_ONE_ROW_IS_TOO_LARGE}\n{first_line(error)}") from None
            # Only outside the handler are the activations freed, which its traceback holds.
            self._free_when_it_ran_out = self._free_bytes()
            self.ceiling_bytes = min(self.pass_bytes, self._free_when_it_ran_out) / 2
        if self.ceiling_bytes < ceiling_before:
            _LOG.warning(
                "Out of memory, so fewer rows now go through the model at a time. That changes "
                "only the rounding."
            )
        return result

    def _free_bytes(self) -> int:
        """With layers on several GPUs, each holds a part of a pass, and the fullest limits it."""
        return len(self._devices) * min(map(devices.free_bytes, self._devices))


def _at_least_one(size: float) -> int:
    return max(1, int(size))
