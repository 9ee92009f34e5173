"""Process-wide performance settings, which are applied only at the user's request."""

import atexit
import ctypes
import gc
import os
import platform

from jbc.runtime.locations import enable_compilation_cache

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_DISABLE_TRIMMING = -1


def tune_process() -> None:
    """Apply the command line's performance settings to this process.

    The function enables JAX's persistent compilation cache, disables GPU memory preallocation, and
    tunes the garbage collector and the memory allocator. Call it before importing JAX.

    Returns:
        None. The settings last until the process exits.

    Example:
        >>> import jbc
        >>> jbc.tune_process()  # doctest: +SKIP
        >>> results = jbc.train("images/")  # doctest: +SKIP
    """
    enable_compilation_cache()
    # By default JAX preallocates 75% of each GPU's memory, and a second process cannot start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # By default OpenBLAS's threads spin on every core for 2**28 cycles after each product.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    # Importing and tracing create millions of long-lived objects, which each collection traverses.
    gc.set_threshold(500_000, 20, 20)
    atexit.register(gc.freeze)
    if platform.libc_ver()[0] == "glibc":
        _configure_glibc_allocator()


def _configure_glibc_allocator() -> None:
    """Make malloc reuse freed memory instead of returning it to the operating system.

    Page faults on the large buffers of each compiled call can double a training step's duration.
    """
    libc = ctypes.CDLL(None)
    # Each arena would retain its peak size, and only the main arena allocates more than 64 MB.
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _DISABLE_TRIMMING)
