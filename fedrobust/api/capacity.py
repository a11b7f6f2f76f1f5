"""What this machine can run: the reports behind ``fedrobust doctor``.

Both are dicts that can be printed as JSON. They read a model's configuration, and no weights.
"""

import platform
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch

from fedrobust import __version__
from fedrobust.training import devices
from fedrobust.training.memory import Footprint
from fedrobust.training.placement import Placement
from fedrobust.training.planning import operations_per_second
from fedrobust.training.settings import ModelSettings

_MODULE_OF_EXTRA = {"4bit": "bitsandbytes", "privacy": "opacus", "ray": "ray"}
_REPORTED_PACKAGES = ("torch", "transformers", "peft", "flwr")
_GB = 1e9


def machine() -> dict[str, Any]:
    """Describe this machine: its packages' versions, the installed extras and its devices."""
    versions = {"fedrobust": __version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in _REPORTED_PACKAGES}
    extras = {extra: find_spec(module) is not None for extra, module in _MODULE_OF_EXTRA.items()}
    return {
        "versions": versions,
        "extras": extras,
        "cuda": torch.version.cuda,
        "devices": [
            {
                "device": str(device),
                "name": devices.description(device),
                "dtype": devices.dtype_name(devices.dtype_for(device)),
                "free_gb": devices.free_bytes(device) / _GB,
                "total_gb": devices.total_bytes(device) / _GB,
            }
            for device in devices.present()
        ],
    }


def needs(settings: ModelSettings, rank: int) -> dict[str, Any]:
    """Estimate each stage's memory, and training's speed, for LoRA on every linear module.

    ``"ways"`` has an entry for each choice of 4-bit weights and checkpointing, the fastest first.
    The memory is for one row of ``max_length``. A stage takes more rows at once only if they fit.
    """
    from fedrobust.training import loading, quantisation  # transformers takes seconds to import

    skeleton = loading.load_skeleton(settings.name, settings.revision)
    footprint = Footprint.of(skeleton)
    max_length = loading.usable_length(skeleton, settings)
    named_devices = devices.named(settings.device)
    device_speed = operations_per_second(named_devices[0], footprint.width)

    ways = []
    for four_bit in _four_bit_choices(quantisation.stored_method(skeleton.config)):
        changed = settings.model_copy(update={"four_bit": four_bit, "max_length": max_length})
        for checkpointing in (False, True):
            ways.append(_way(changed, footprint, rank, device_speed, checkpointing=checkpointing))
    return {
        "name": settings.name,
        "parameters": footprint.parameters,
        "device": ",".join(map(str, named_devices)),
        "rank": rank,
        "max_length": max_length,
        "ways": ways,
    }


def _four_bit_choices(stored_method: str | None) -> list[bool]:
    """The values of ``model.four_bit`` to estimate, given how the checkpoint is quantised."""
    if stored_method is None:
        return [False, True]
    return [stored_method == "bitsandbytes"]


def _way(
    settings: ModelSettings,
    footprint: Footprint,
    rank: int,
    device_speed: float,
    *,
    checkpointing: bool,
) -> dict[str, Any]:
    """Estimate one way to train. ``device_speed`` is in operations a second."""
    placement = Placement.of(settings, footprint)
    stage_bytes = _stage_bytes(
        settings, footprint, placement.dtype, rank, checkpointing=checkpointing
    )
    # Each process holds a whole copy of the model. This one may spread its copy over devices.
    free_bytes_by_process = [sum(map(devices.free_bytes, set(placement.local)))]
    free_bytes_by_process += map(devices.free_bytes, placement.replicas)
    stages = {}
    for stage, needed_bytes in stage_bytes.items():
        # Only training runs in the other processes.
        free_bytes = min(free_bytes_by_process) if stage == "training" else free_bytes_by_process[0]
        stages[stage] = {"gb": needed_bytes / _GB, "fits": needed_bytes <= free_bytes}

    # Frozen weights need no gradient, so the backward pass costs only as much as the forward one.
    passes = 3 if checkpointing else 2
    # In each pass, a parameter costs two operations: a multiplication and an addition.
    token_operations = 2 * footprint.active_parameters * passes
    parallel = None
    if len(placement.local) > 1:
        parallel = "layers"
    elif placement.replicas:
        parallel = "data"
    return {
        "four_bit": settings.four_bit,
        "checkpointing": checkpointing,
        "parallel": parallel,
        "stages": stages,
        "gb": max(stage["gb"] for stage in stages.values()),
        "fits": all(stage["fits"] for stage in stages.values()),
        "tokens_per_second": len(free_bytes_by_process) * device_speed / token_operations,
    }


def _stage_bytes(
    settings: ModelSettings,
    footprint: Footprint,
    dtype: torch.dtype,
    rank: int,
    *,
    checkpointing: bool,
) -> dict[str, int]:
    """What each stage needs for one row, with the weights."""
    weights = footprint.weight_bytes(dtype, four_bit=settings.four_bit)
    sizes = (dtype, settings.max_length, rank * footprint.adapter_values_per_rank)
    return {
        "training": weights + footprint.step_bytes(*sizes, checkpointing=checkpointing),
        "scoring": weights + footprint.scoring_bytes(*sizes),
        "generation": weights + footprint.generation_bytes(*sizes),
    }
