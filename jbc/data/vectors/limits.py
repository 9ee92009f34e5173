"""Check the declared sizes and shapes of arrays in `.npz` and `.h5` files against limits."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jbc.errors import InputError

MAX_GIB = 4
_MAX_AXIS_LENGTH = 2**22
# Feature vectors compress by less than 10 to 1. Unwritten HDF5 chunks take no space at all.
_MAX_COMPRESSION_RATIO, _ALWAYS_ALLOWED_BYTES = 100, 2**24


def require_size(path: Path, byte_count: int, subject: object) -> None:
    """Raise `InputError` if `byte_count` bytes of arrays exceed the limits for the file `path`.

    `subject` is the name of the file in the error message.
    """
    if byte_count > MAX_GIB * 2**30:
        raise InputError(
            f"{subject} contains {byte_count / 2**30:,.1f} GiB of arrays, but the limit is "
            f"{MAX_GIB} GiB.",
            code="array_too_large",
        )
    file_size = path.stat().st_size
    if byte_count > max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * file_size):
        raise InputError(
            f"{subject} declares {byte_count:,} bytes of arrays in a file of {file_size:,} bytes, "
            f"but the limit is {_MAX_COMPRESSION_RATIO} times the file size. If the file is "
            "complete, write the arrays again without compression.",
            code="array_too_large",
        )


def require_shape(shape: tuple[int, ...], subject: object) -> None:
    """Raise `InputError` if an axis of `shape` exceeds `_MAX_AXIS_LENGTH`.

    `subject` is the name of the file in the error message.
    """
    if max(shape, default=0) > _MAX_AXIS_LENGTH:
        raise InputError(
            f"{subject} declares an array of shape {shape}, but the limit is "
            f"{_MAX_AXIS_LENGTH:,} rows or columns.",
            code="array_too_large",
        )


def require_hdf5_size(path: Path, datasets: Iterable[Any], subject: object) -> None:
    """Raise `InputError` if the h5py `datasets` of the file `path` exceed a shape or size limit.

    HDF5 decompresses whole chunks, so a dataset's size is counted as at least one full chunk.
    """
    byte_count = 0
    for dataset in datasets:
        require_shape(dataset.shape or (), subject)
        element_count = max(dataset.size or 0, math.prod(dataset.chunks or ()))
        byte_count += element_count * dataset.dtype.itemsize
    require_size(path, byte_count, subject)
