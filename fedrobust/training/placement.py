"""Where a member's model goes: on one device, copied to several, or spread over them by layer."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import torch

from fedrobust.training import devices
from fedrobust.training.memory import Footprint
from fedrobust.training.settings import Weights

_MAX_WEIGHT_SHARE = 0.6
"""The share of a GPU that a whole copy of the weights may take, which leaves room to train."""


@dataclass(frozen=True)
class Placement:
    """What ``model.device``, ``model.parallel`` and ``model.dtype`` come to on this machine."""

    local: list[torch.device]
    """The devices of this process. With several, the model's layers are spread over them."""
    replicas: list[torch.device]
    """Further devices that each hold a copy of the model, in a process of its own."""
    dtype: torch.dtype

    @classmethod
    def of(cls, settings: Weights, footprint: Footprint | None) -> Self:
        """Resolve ``settings``. The model's ``footprint`` is needed only for several devices."""
        named = devices.named(settings.device)
        dtypes = {devices.dtype_for(device, settings.dtype) for device in named}
        # GPUs differ only in whether they have bfloat16, and all of them have float16.
        dtype = torch.float16 if len(dtypes) > 1 else dtypes.pop()

        spreads_layers = settings.parallel == "layers"
        if settings.parallel == "auto" and footprint:
            weight_bytes = footprint.weight_bytes(dtype, four_bit=settings.four_bit)
            smallest_device_bytes = min(map(devices.total_bytes, named))
            spreads_layers = weight_bytes > _MAX_WEIGHT_SHARE * smallest_device_bytes
        if spreads_layers:
            return cls(local=named, replicas=[], dtype=dtype)
        return cls(local=named[:1], replicas=named[1:], dtype=dtype)

    def device_map(self, skeleton: Any, layers_name: str) -> dict[str, str]:
        """The ``device_map`` for ``from_pretrained`` that spreads the layers over ``local``.

        Each device gets a run of layers, in proportion to its free memory. All else is on the
        first device, so inputs and logits are both there.
        """
        layers = skeleton.get_submodule(layers_name)
        layer_parameters = sum(parameter.numel() for parameter in layers.parameters())
        other_bytes = (skeleton.num_parameters() - layer_parameters) * self.dtype.itemsize
        free_bytes = [devices.free_bytes(device) for device in self.local]
        free_bytes[0] = max(0, free_bytes[0] - other_bytes)

        # Lay the devices' free memory end to end, and the layers evenly along it.
        device_ends = list(accumulate(free_bytes))
        device_map = {}
        for index in range(len(layers)):
            layer_middle = (index + 0.5) / len(layers) * device_ends[-1]
            devices_before = sum(end < layer_middle for end in device_ends)
            device_map[f"{layers_name}.{index}"] = str(self.local[devices_before])
        for name in _names_outside(skeleton, layers_name):
            device_map[name] = str(self.local[0])
        return device_map


def _names_outside(model: Any, module_name: str) -> list[str]:
    """Name the modules and tensors that together are all of ``model`` but one module."""
    names = []
    path = module_name.split(".")
    for depth, next_on_path in enumerate(path):
        parent = model.get_submodule(".".join(path[:depth]))
        children = [
            *parent.named_children(),
            *parent.named_parameters(recurse=False),
            *parent.named_buffers(recurse=False),
        ]
        names += [".".join([*path[:depth], name]) for name, _ in children if name != next_on_path]
    return names
