"""Skip the frozen layers below the first adapted one, by reusing their output.

No adapter changes that output. ``Forward`` records it in one pass, keeps it in an ``OutputCache``,
and puts it in those layers' place when it meets the same rows again.
"""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from fedrobust.training import compiling


class OutputCache(dict[Hashable, Any]):
    """A cache that takes nothing new once full: epochs cycle, so evicting would always miss."""

    def __init__(self, free_bytes: int) -> None:
        super().__init__()
        self.free_bytes = free_bytes

    def keep(self, key: Hashable, output: Any) -> None:
        """Store a layer's output, if it fits. That is a tensor, or a tuple that begins with one."""
        states = output if isinstance(output, Tensor) else output[0]
        if states.nbytes <= self.free_bytes:
            self[key] = output
            self.free_bytes -= states.nbytes


class LowerLayers:
    """The frozen layers at the bottom of a model. It is false if there are none to skip."""

    def __init__(self, model: Any, layers: torch.nn.ModuleList) -> None:
        trained_counts = [len(trained_parameters(layer)) for layer in layers]
        first_trained = next((index for index, count in enumerate(trained_counts) if count), 0)
        if sum(trained_counts) != len(trained_parameters(model)):
            # Something outside the layers is trained, which may be the embeddings below them.
            first_trained = 0
        self._lower = list(layers[:first_trained])
        self._upper = list(layers[first_trained:])

    def __len__(self) -> int:
        return len(self._lower)

    def disable(self) -> None:
        """Skip no layers, for a model whose logits would change."""
        self._lower = []

    @contextmanager
    def recording(self) -> Iterator[list[Any]]:
        """Yield a list that gains the last lower layer's output in each forward pass."""
        outputs: list[Any] = []

        def record(_layer: object, _args: object, output: Any) -> None:
            outputs.append(output)

        if self._lower:
            with self._lower[-1].register_forward_hook(record):
                yield outputs
        else:
            yield outputs

    def skipping(self, output: Any) -> AbstractContextManager[None]:
        """While this lasts, the lower layers compute nothing and return a recorded ``output``."""
        return compiling.replacing_forwards(dict.fromkeys(self._lower, lambda *_, **__: output))

    def without_upper_layers(self) -> AbstractContextManager[None]:
        """While this lasts, the upper layers compute nothing and pass their input on."""
        return compiling.replacing_forwards(
            dict.fromkeys(self._upper, lambda states, *_, **__: states)
        )


def trained_parameters(module: torch.nn.Module) -> list[Tensor]:
    """The parameters of ``module`` that are trained."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
