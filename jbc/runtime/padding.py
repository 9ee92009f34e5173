"""Pad arrays to a small set of shapes, which limits the number of compiled programs."""

from typing import Any

import numpy as np

from jbc.runtime import devices

# A batch of this many pixels fits in a CPU's cache.
_CPU_BATCH_PIXELS = 3 * 2**17
_MAX_CPU_BATCH_SIZE = 8
_MAX_ACCELERATOR_BATCH_SIZE = 256
# A trunk uses up to 512 bytes per pixel, eight threads may each process a batch, and half of the
# memory is reserved for weights and for other processes.
_BYTES_PER_PIXEL = 512 * 8 * 2


def round_up(size: int, unit: int) -> int:
    """Return the smallest multiple of `unit` that is at least `size`."""
    return -(-size // unit) * unit


def round_to_bucket(size: int, min_step: int, steps_per_octave: int = 4) -> int:
    """Round `size` up to one of `steps_per_octave` sizes between consecutive powers of two.

    Consecutive bucket sizes differ by at least `min_step`.
    """
    octave_start = 1 << max(size.bit_length() - 1, 0)
    return round_up(max(size, 1), max(min_step, octave_start // steps_per_octave))


def pad_to(array: np.ndarray, *shape: int, **pad_options: Any) -> np.ndarray:
    """Return `array` with the leading axes padded at the end to the sizes `shape`.

    `pad_options` are passed to `np.pad`.
    """
    padded_shape = (*shape, *array.shape[len(shape) :])
    margins = [(0, new - old) for old, new in zip(array.shape, padded_shape, strict=True)]
    return np.pad(array, margins, **pad_options)


def choose_batch_size(size: tuple[int, int]) -> int:
    """Return the batch size on the current device for images of `size` = (height, width)."""
    pixel_count = size[0] * size[1]
    if devices.is_on_cpu():
        return int(np.clip(_CPU_BATCH_PIXELS // pixel_count, 1, _MAX_CPU_BATCH_SIZE))
    capacity = devices.get_accelerator_memory_bytes() // (_BYTES_PER_PIXEL * pixel_count)
    capacity = int(np.clip(capacity, 1, _MAX_ACCELERATOR_BATCH_SIZE))
    # Powers of two divide one another, so encoders of several sizes share a group without padding.
    return 1 << (capacity.bit_length() - 1)


def split_into_padded_batches(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Split `rows` into batches of `batch_size`, padding the last batch with zeros.

    One compiled program then processes all batches, so a row's output is independent of the row
    count.
    """
    if len(rows) % batch_size:
        rows = pad_to(rows, round_up(len(rows), batch_size))
    return np.split(rows, len(rows) // batch_size)
