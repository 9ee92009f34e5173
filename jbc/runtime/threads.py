"""A cancellable, ordered thread pool map. Image decoders and compiled code release the GIL."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar

import jax

T = TypeVar("T")
R = TypeVar("R")


def _count_available_cores() -> int:
    """Count the cores in this process's affinity mask, which a scheduler or container may limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


WORKER_COUNT = min(8, _count_available_cores())
_cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


def map_in_threads(
    function: Callable[[T], R], items: Iterable[T], min_workers: int = 1
) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, using at least `min_workers` threads.

    At most two items per worker are prefetched, which bounds memory and the delay after Ctrl-C.
    Workers inherit the caller's context variables, default device and matmul precision.
    """
    worker_count = max(WORKER_COUNT, min_workers)
    # JAX stores these settings per thread.
    device = jax.config.jax_default_device
    precision = jax.config.jax_default_matmul_precision
    cancellation = threading.Event()

    def process_item(item: T) -> R:
        _cancellation.set(cancellation)
        with jax.default_device(device), jax.default_matmul_precision(precision):
            return function(item)

    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, process_item, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        cancellation.set()
        pool.shutdown(cancel_futures=True)


def is_worker() -> bool:
    """Return whether the caller runs in a worker thread of `map_in_threads`."""
    return _cancellation.get() is not None


def raise_if_cancelled() -> None:
    """Raise `CancelledError` in a worker whose `map_in_threads` has been interrupted or has failed.

    Long-running loops call this function periodically, so that the pool shuts down promptly.
    """
    cancellation = _cancellation.get()
    if cancellation is not None and cancellation.is_set():
        raise CancelledError
