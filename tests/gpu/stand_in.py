"""A stand-in for a GPU: it computes on the CPU, and refuses what CUDA refuses.

After ``install``, fedrobust finds two GPUs, and ``cuda:N`` means the stand-in's device ``N``. A
tensor there wraps a CPU tensor, and every operation on it comes through ``_dispatch``. That

- refuses tensors on different devices, ``.numpy()``, and a CPU's random generator;
- counts the bytes in use, and raises ``torch.OutOfMemoryError`` at the limit;
- counts each time that a real GPU would make the host wait.

Importing this registers a device for the whole process, and PEFT then prefers that device. So it
needs a process of its own. It has no CUDA graphs, NCCL, Triton or 4-bit weights.
"""

import gc
import math
import traceback
import weakref
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils import backend_registration

DEVICE_TYPE = "standin"
DEVICE_COUNT = 2

aten = torch.ops.aten


class Meter:
    """The bytes in use on all of the stand-in's devices, and the host's waits for them."""

    def __init__(self):
        self.limit_bytes = math.inf
        self.phantom_bytes = 0
        """Memory that is reported as free, and is not there, as when it lies in fragments."""
        self.used_bytes = 0
        self._storage_bytes = {}
        self.start_again()

    def start_again(self):
        """Free what is no longer used, and forget what was counted."""
        gc.collect()
        self.peak_bytes = 0
        self.refusals = 0
        """How often memory ran out."""
        self.waits = Counter()
        """By the line of fedrobust that caused them."""

    def allocate(self, storage):
        """Count ``storage`` until it is freed. Views share one storage, which counts once."""
        address = storage._cdata
        if address in self._storage_bytes:
            return
        if self.used_bytes + storage.nbytes() > self.limit_bytes:
            self.refusals += 1
            raise torch.OutOfMemoryError("The stand-in GPU is out of memory.")
        self._storage_bytes[address] = storage.nbytes()
        self.used_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        weakref.finalize(storage, self._free, address)

    def _free(self, address):
        self.used_bytes -= self._storage_bytes.pop(address)

    def record_wait(self):
        for frame, line in traceback.walk_stack(None):
            module = frame.f_globals.get("__name__", "")
            if module.startswith("fedrobust."):
                self.waits[f"{module}:{line}"] += 1
                return


METER = Meter()


class StandInTensor(torch.Tensor):
    """A tensor that claims to be on the stand-in. Its numbers are in ``host``, on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        METER.allocate(host.untyped_storage())
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=torch.device(DEVICE_TYPE, device.index or 0),
        )
        tensor.host = host
        return tensor

    def __init__(self, host, device):
        """``__new__`` has done everything."""

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    # Torch does not dispatch these, so they would read the wrapper's empty storage.

    def __repr__(self):
        return f"StandInTensor({self.host!r})"

    def __format__(self, specification):
        return format(self.cpu(), specification)

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"A tensor on {self.device} needs .cpu() before .numpy().")
        return self.detach().cpu().numpy()

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, replacement):
        torch._C.TensorBase.data.__set__(self, replacement)
        self.host = replacement.host


def _dispatch(operation, args, kwargs):
    """Check ``operation`` as CUDA would, run it on the CPU, and wrap its results."""
    leaves = []
    _map_leaves(leaves.append, (*args, *kwargs.values()))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    on_device = [tensor for tensor in tensors if isinstance(tensor, StandInTensor)]
    result_device = kwargs.get("device") or on_device[0].device

    _require_one_device(operation, args, tensors)
    if result_device.type != "cpu" and any(isinstance(leaf, torch.Generator) for leaf in leaves):
        raise RuntimeError(f"{operation} on {result_device} was given a CPU's generator.")
    if _makes_host_wait(operation, args, kwargs):
        METER.record_wait()

    host_kwargs = {name: _map_leaves(_on_host, value) for name, value in kwargs.items()}
    with torch.no_grad():
        results = operation(*_map_leaves(_on_host, args), **host_kwargs)

    def wrap(host):
        if not isinstance(host, torch.Tensor):
            return host
        if operation._schema.is_mutable:  # it returns the tensor that it changed
            for tensor in tensors:
                if _on_host(tensor) is host:
                    return _with_new_shape(tensor)
        return host if result_device.type == "cpu" else StandInTensor(host, result_device)

    return _map_leaves(wrap, results)


def _map_leaves(function, value):
    """Map over nested lists and tuples. Torch's ``pytree`` is several times slower."""
    if isinstance(value, list | tuple):
        return type(value)([_map_leaves(function, item) for item in value])
    return function(value)


def _on_host(argument):
    if isinstance(argument, StandInTensor):
        return argument.host
    return torch.device("cpu") if isinstance(argument, torch.device) else argument


def _with_new_shape(tensor):
    """Give a wrapper its host's shape, which an operation may have changed in place."""
    host = _on_host(tensor)
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        with torch._C._DisableTorchDispatch():
            tensor.data = StandInTensor(host, tensor.device)
    return tensor


_TAKE_INDICES = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
_READ_VALUES = {
    aten._local_scalar_dense.default,
    aten.equal.default,
    aten.masked_select.default,
    aten.nonzero.default,
}


def _require_one_device(operation, args, tensors):
    """CUDA takes a scalar or an index from the CPU, and copies between any devices."""
    if operation in (aten.copy_.default, aten._has_compatible_shallow_copy_type.default):
        return
    if operation in _TAKE_INDICES and not args[0].is_cpu:
        groups = [[args[0], *args[2:3]]]
    elif "_foreach_" in operation.name():  # it pairs the lists' entries
        lists = [argument for argument in args if isinstance(argument, list | tuple)]
        groups = zip(*lists, strict=False)
    else:
        groups = [tensors]

    changed = args[0] if operation._schema.is_mutable else None
    for group in groups:
        devices = {
            tensor.device
            for tensor in group
            if isinstance(tensor, torch.Tensor)
            and (tensor.ndim or not tensor.is_cpu or tensor is changed)
        }
        if len(devices) > 1:
            raise RuntimeError(f"{operation} needs tensors on one device, and got {devices}.")


def _makes_host_wait(operation, args, kwargs):
    """Reading a value waits for the GPU, and so does a blocking copy in either direction."""
    if operation is aten.copy_.default:
        target, source, *non_blocking = args
        return target.is_cpu != source.is_cpu and not any(non_blocking)
    if operation is aten._to_copy.default:
        return kwargs.get("device", args[0].device).type == "cpu"
    return operation in _READ_VALUES


class _Backend(backend_registration._DummyBackendModule):
    """What torch asks of a device's module, as it would ask of ``torch.cuda``."""

    def device_count(self):
        return DEVICE_COUNT

    def device(self, _index):
        return nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def empty_cache(self):
        """Nothing is cached."""


def _register_device():
    """Register the device, and the operations that get no stand-in tensor to dispatch on."""
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    library = torch.library.Library("aten", "IMPL")

    def register_factory(factory):
        library.impl(
            factory, lambda *args, **kwargs: _dispatch(factory, args, kwargs), "PrivateUse1"
        )

    def copy_from(source, target, non_blocking=False):
        return _dispatch(aten.copy_.default, (target, source, non_blocking), {})

    for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default):
        register_factory(factory)
    for factory in (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.m):
        register_factory(factory)
    library.impl("_copy_from", copy_from, "PrivateUse1")
    return library


_LIBRARY = _register_device()
"""Its operations are registered only while it is referred to."""


def install(memory_bytes):
    """Make fedrobust take the stand-in for CUDA, with ``memory_bytes`` on its devices together."""
    from transformers import modeling_utils

    from fedrobust.training import devices, planning

    METER.limit_bytes = memory_bytes
    devices.CUDA = DEVICE_TYPE
    devices.cuda = _StandInCuda()
    devices._MERGE_BYTES = 0
    modeling_utils.caching_allocator_warmup = lambda *_, **__: None
    torch.accelerator.empty_cache = lambda: None
    planning._GPU_TIMED_SIDE = planning._CPU_TIMED_SIDE


def fused_attention():
    """In this context attention holds no matrix of scores, as with a real GPU's kernels."""

    def attention(query, key, value, attn_mask=None, *, is_causal=False, scale=None, **_):
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
        output, _ = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=scale
        )
        return output

    return mock.patch("torch.nn.functional.scaled_dot_product_attention", attention)


class _StandInCuda:
    """The part of ``torch.cuda`` that ``training/devices.py`` uses."""

    def is_available(self):
        return True

    def device_count(self):
        return DEVICE_COUNT

    def get_device_capability(self, _device):
        return 9, 0

    def get_device_properties(self, _device):
        return SimpleNamespace(total_memory=METER.limit_bytes)

    def get_device_name(self, _device):
        return "Stand-in GPU"

    def empty_cache(self):
        """Nothing is cached."""

    def mem_get_info(self, _device):
        return METER.limit_bytes + METER.phantom_bytes - METER.used_bytes, METER.limit_bytes
