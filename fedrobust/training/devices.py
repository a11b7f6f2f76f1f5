"""The devices that ``model.device`` names: whether they are there, their memory and their dtype.

Other code asks here whether a device is a CUDA GPU. The tests replace ``CUDA`` and ``cuda`` with a
stand-in, which then reaches all of that code.
"""

import os

import psutil
import torch
from torch import cuda

from fedrobust.errors import InputError

CUDA = "cuda"
"""Torch's type of the devices that ``model.device`` calls "cuda"."""

_NATIVE_BF16_CAPABILITY = 8
"""The first compute capability that does not emulate bf16. T4 and V100 GPUs have 7."""
_MERGE_BYTES = 3 << 30
"""A batch of a merge's factors takes up to 1 GiB, and their products and copies twice that."""


def is_cuda(device: torch.device) -> bool:
    return device.type == CUDA


def has_cuda_libraries(device: torch.device) -> bool:
    """Whether CUDA graphs, NCCL and Triton can use ``device``. No stand-in has those."""
    return device.type == "cuda"


def present() -> list[torch.device]:
    """Every device on this machine that could train: CUDA GPUs, an Apple GPU, then the CPU."""
    devices = []
    if cuda.is_available():
        devices += [torch.device(CUDA, index) for index in range(cuda.device_count())]
    if torch.backends.mps.is_available():
        devices.append(torch.device("mps"))
    devices.append(torch.device("cpu"))
    return devices


def named(setting: str) -> list[torch.device]:
    """The devices in a valid ``model.device``. Raises ``InputError`` if one is not there."""
    available = present()
    if setting == "auto":  # the first CUDA GPU, or else the CPU
        return [next(device for device in available if device.type != "mps")]
    names = [name.strip() for name in setting.split(",")]
    names = ["cuda:0" if name == "cuda" else name for name in names]
    devices = [torch.device(name.replace("cuda", CUDA)) for name in names]
    for device in devices:
        if device.type != "cpu" and device not in available:
            raise InputError(
                f'model.device names "{device}", and torch {torch.__version__} finds only '
                f'{", ".join(map(str, available))}. Name one of those, or set it to "auto".'
            )
    return devices


def merge_device(setting: str) -> torch.device | None:
    """The GPU for a merge's large products, if one has room for them now.

    They need float64, which ``mps`` lacks.
    """
    first = named(setting)[0]
    if is_cuda(first) and free_bytes(first) >= _MERGE_BYTES:
        return first
    return None


def cuda_visible_devices(setting: str) -> str | None:
    """The ``CUDA_VISIBLE_DEVICES`` that shows a child process only the GPUs in ``setting``.

    None under "auto", which leaves the variable as it is.
    """
    if setting == "auto":
        return None
    indices = [device.index for device in named(setting) if is_cuda(device)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[index] if visible else str(index) for index in indices)


def dtype_for(device: torch.device, setting: str = "auto") -> torch.dtype:
    """The base model's dtype under ``model.dtype``. Adapters and AdamW are always in float32."""
    if setting != "auto":
        return getattr(torch, setting)
    if device.type == "cpu":
        return torch.float32
    if is_cuda(device):
        capability, _ = cuda.get_device_capability(device)
        if capability >= _NATIVE_BF16_CAPABILITY:
            return torch.bfloat16
    return torch.float16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def description(device: torch.device) -> str:
    """A name for ``device`` to show to the user."""
    if is_cuda(device):
        return cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    return f"CPU, {torch.get_num_threads()} thread(s)"


def is_out_of_memory(error: RuntimeError) -> bool:
    """CUDA has an error class for this, and ``mps`` has only a message."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to ``device``, without waiting for the work that a GPU has queued."""
    return tensor.to(device, non_blocking=is_cuda(device))


def total_bytes(device: torch.device) -> int:
    if is_cuda(device):
        return cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return psutil.virtual_memory().total


def free_bytes(device: torch.device) -> int:
    """The memory that this process can still use."""
    if is_cuda(device):
        # Torch gives back what it has reserved and left idle. A CUDA graph's pool also looks idle,
        # but only that graph can use it, and so it stays reserved.
        cuda.empty_cache()
        free, _ = cuda.mem_get_info(device)
        return free
    if device.type == "mps":
        return total_bytes(device) - torch.mps.current_allocated_memory()
    return psutil.virtual_memory().available
