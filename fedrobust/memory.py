"""Hand freed memory back to the operating system between merges."""

import ctypes
import gc
import platform

_LARGE_ADAPTER_BYTES = 1 << 23


def release(adapter_bytes: int) -> None:
    """Free what a merge has left behind. ``adapter_bytes`` is the size of one adapter.

    After a merge of small adapters, this does nothing, since it is not worth the time.
    """
    if adapter_bytes <= _LARGE_ADAPTER_BYTES:
        return
    gc.collect()
    # glibc keeps freed blocks that lie between blocks in use, until it is asked to trim them.
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
