"""Run independent model fits concurrently."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from threadpoolctl import threadpool_limits

from jbc.runtime.devices import get_mesh_devices
from jbc.runtime.threads import map_in_threads

T = TypeVar("T")
R = TypeVar("R")


def map_in_parallel(fit: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """Yield `fit(item)` for each of `items` in order, using threads with one BLAS thread each.

    On a mesh of several devices the calls are sequential, because each fit is already sharded, and
    all devices must execute the fit's collective operations in the same order.
    """
    if len(items) == 1 or len(get_mesh_devices()) > 1:
        yield from map(fit, items)
        return
    with threadpool_limits(1, "blas"):
        yield from map_in_threads(fit, items)
