"""Keep the output of the frozen layers under the first adapted one, which no adapter changes."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from fedrobust.training import compiling


class Outputs(dict[Hashable, Any]):
    """A cache that takes nothing new once full: epochs cycle, so evicting would always miss."""

    def __init__(self, room: int) -> None:
        super().__init__()
        self.room = room
        """The bytes that are left."""

    def keep(self, key: Hashable, output: Any) -> None:
        size = (output if isinstance(output, Tensor) else output[0]).nbytes
        if size <= self.room:
            self[key], self.room = output, self.room - size


class LowerLayers:
    """Records those layers' output in one forward pass, and stands it in for them in another."""

    def __init__(self, model: Any, layers: torch.nn.ModuleList) -> None:
        counts = [len(trained_in(layer)) for layer in layers]
        first = next((at for at, count in enumerate(counts) if count), 0)
        first *= sum(counts) == len(trained_in(model))  # or else the embeddings may be trained
        self._lower, self._upper = list(layers[:first]), list(layers[first:])

    def __len__(self) -> int:
        return len(self._lower)

    def disable(self) -> None:
        """For a model that does not give the same logits without them."""
        self._lower = []

    @contextmanager
    def recording(self) -> Iterator[list[Any]]:
        outputs: list[Any] = []
        with ExitStack() as hooks:
            for layer in self._lower[-1:]:
                hooks.enter_context(layer.register_forward_hook(lambda *io: outputs.append(io[2])))
            yield outputs

    def skipping(self, output: Any) -> AbstractContextManager[None]:
        return compiling.replacing(dict.fromkeys(self._lower, lambda *_, **__: output))

    def alone(self) -> AbstractContextManager[None]:
        """The layers above pass their input on."""
        return compiling.replacing(dict.fromkeys(self._upper, lambda states, *_, **__: states))


def trained_in(module: torch.nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
