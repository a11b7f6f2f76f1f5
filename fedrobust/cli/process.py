"""Settings that affect the whole process: its memory allocator, its threads and Ctrl-C.

A command owns its process and may change these. A library may not, so they are kept in ``cli``.
"""

import ctypes
import gc
import os
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Parameters of glibc's ``mallopt``, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_SHOW_CURSOR = "\x1b[?25h"
_INTERRUPTED_EXIT_STATUS = 130


def tune_process() -> None:
    """Make the process faster, with no change to any result. Call it before importing torch."""
    # Importing torch and transformers would set off a dozen full collections, which free nothing.
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, 100)
    # OpenMP threads spin while they wait, which is ruinous when another program shares the cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    # glibc hands large blocks back after each step, and faulting them in again is slow.
    _set_malloc_option(_M_MMAP_THRESHOLD, 32 << 20)
    _set_malloc_option(_M_TRIM_THRESHOLD, 256 << 20)
    # Larger tensors are faulted in afresh each time, which is ten times as fast in huge pages.
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def share_one_heap() -> None:
    """Let each of a server's threads reuse what another frees. Call it before any starts."""
    _set_malloc_option(_M_ARENA_MAX, 1)


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Make Ctrl-C end the process at once, without waiting for threads that wait for a server.

    Nothing is cleaned up, so use this only for work that can resume after a kill.
    """

    def stop(*_: object) -> None:
        message = "\nStopped. Run the same command to resume.\n"
        if sys.stderr.isatty():  # a progress bar hides the cursor
            message = _SHOW_CURSOR + message
        os.write(2, message.encode())
        os._exit(_INTERRUPTED_EXIT_STATUS)

    previous_handler = signal.signal(signal.SIGINT, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _set_malloc_option(parameter: int, value: int) -> None:
    """Call ``mallopt``, if the C library is glibc."""
    library, _ = platform.libc_ver()
    if library == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
