"""Ragged arrays: bags with different numbers of rows, which are read one bag at a time.

Bags are read from a file and not memory-mapped, since mapped pages count as resident memory.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from jbc.errors import InputError
from jbc.runtime.locations import get_cache_directory

_MAX_IN_MEMORY_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class RaggedArray:
    """A lazily read sequence of bags, each an array [size, ...]."""

    sizes: np.ndarray
    """The row count of each bag, [bags]. Every count is at least 1."""
    means: np.ndarray
    """The mean row of each bag, [bags, ...]."""
    read: Callable[[int], np.ndarray]
    """A function that returns the rows [size, ...] of a bag, given the bag's index."""

    @staticmethod
    def from_bags(bags: Iterable[np.ndarray]) -> "RaggedArray":
        """Copy `bags`, each [size, ...], into a new ragged array."""
        writer = RaggedWriter()
        for rows in bags:
            writer.append(rows)
        return writer.finish()

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.read, range(len(self)))

    def __getitem__(self, bags: np.ndarray) -> Self:
        """Return the bags that the mask or index array `bags` selects, without reading rows."""
        indices = np.arange(len(self))[bags]
        return type(self)(self.sizes[bags], self.means[bags], lambda bag: self.read(indices[bag]))


def average_rows(rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the mean of `rows` [n, ...], optionally with `weights` [n], in at least float32."""
    mean = rows.mean(0, dtype=np.float64) if weights is None else np.average(rows, 0, weights)
    return mean.astype(np.promote_types(rows.dtype, np.float32))


class _BagLayout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class RaggedWriter:
    """A `RaggedArray` builder that moves from memory to an unlinked temporary file above 32 MiB."""

    def __init__(self) -> None:
        directory = get_cache_directory()
        self._file = tempfile.SpooledTemporaryFile(  # noqa: SIM115
            _MAX_IN_MEMORY_BYTES, dir=str(directory) if os.access(directory, os.W_OK) else None
        )
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._layouts: list[_BagLayout] = []
        self._means: list[np.ndarray] = []

    def append(self, rows: np.ndarray, weights: np.ndarray | None = None) -> None:
        """Append a bag of `rows` [size, ...]. `weights` [size] apply only to the bag's mean."""
        self._layouts.append(_BagLayout(self._file.tell(), rows.shape, rows.dtype))
        self._means.append(average_rows(rows, weights))
        try:
            self._file.write(np.ascontiguousarray(rows).data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot write instance features to {get_cache_directory()}: {error.strerror}. "
                "Free disk space, or set JBC_CACHE to another directory.",
                code="scratch_space_unavailable",
            ) from None

    def finish(self) -> RaggedArray:
        """Return the appended bags as a `RaggedArray`, which several threads may read."""
        sizes = np.array([layout.shape[0] for layout in self._layouts])
        return RaggedArray(sizes, np.stack(self._means), self._read)

    def _read(self, index: int) -> np.ndarray:
        layout = self._layouts[index]
        rows = np.empty(layout.shape, layout.dtype)
        with self._lock:
            self._file.seek(layout.offset)
            self._file.readinto(rows.data)
        return rows
