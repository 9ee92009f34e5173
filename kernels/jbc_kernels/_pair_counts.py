"""Two algorithms that count the grey-level pairs of co-occurrence matrices in a batch of images.

A pixel whose value equals `levels` is ignored.
"""

from collections.abc import Sequence
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbc_kernels._batching import materialise

Offsets = Sequence[tuple[int, ...]]

# A CPU splits a large image into chunks of this many pixels, whose bit planes fit its cache.
_CHUNK_PIXELS = 115_000
_MIN_CHUNKS = 6
_BITS = 8
_VECTOR_BYTES = 32
# The number of per-byte population counts that can be summed without overflowing a byte.
_TERMS_PER_BYTE = 255 // _BITS


def _sum_bytes(byte_counts: Array) -> Array:
    """Sum the last axis of the uint8 `byte_counts` as int32.

    Slices of the axis are first added elementwise, because XLA vectorises elementwise addition but
    not an integer reduction.
    """
    vector_count = byte_counts.shape[-1] // _VECTOR_BYTES
    slice_count = max(n for n in range(1, 17) if vector_count % n == 0) * 4
    slices = (counts.astype(jnp.int32) for counts in jnp.split(byte_counts, slice_count, axis=-1))
    return materialise(reduce(lax.add, slices)).sum(-1, jnp.int32)


def _compute_plane_lengths(pixel_count: int) -> tuple[int, int]:
    """Return the byte lengths of a bit plane of `pixel_count` pixels and of one run of the plane.

    A plane is divided into runs of equal length, whose population counts are summed bytewise.
    """
    vector_count = -(-pixel_count // (_BITS * _VECTOR_BYTES))
    run_vectors = -(-vector_count // _TERMS_PER_BYTE)
    if run_vectors > 16:
        run_vectors += -run_vectors % 8  # `_sum_bytes` needs a length with a small divisor.
    return (vector_count + -vector_count % run_vectors) * _VECTOR_BYTES, run_vectors * _VECTOR_BYTES


def _build_bit_planes(flat: Array, levels: int, strip: int, length: int) -> Array:
    """Return uint8 bit planes [batch, levels, length] of the flattened images `flat`.

    Bit b of byte k is set if pixel b · `strip` + k has the plane's level. Adjacent pixels are in
    adjacent bytes, so a pixel offset is a slice and requires no bit shift.
    """
    level = np.arange(levels, dtype=np.uint8)[None, :, None]
    matches = (flat[:, None, b * strip : b * strip + length] == level for b in range(_BITS))
    bits = (jnp.where(match, np.uint8(1 << b), np.uint8(0)) for b, match in enumerate(matches))
    return materialise(reduce(lax.bitwise_or, bits))


def count_by_bit_planes(images: Array, levels: int, offsets: Offsets) -> Array:
    """Return the pair counts [batch, offsets, levels, levels] of `images`, using bit planes.

    The count of the pair (i, j) is the population count of plane i AND the shifted plane j. The
    cost is proportional to `levels`², but one SIMD instruction processes 256 pixels.
    """
    count = partial(_count_in_chunks, levels=levels, offsets=offsets)
    chunk_count = images.size // len(images) // _CHUNK_PIXELS
    if chunk_count < _MIN_CHUNKS:
        return count(images, 1)
    return lax.platform_dependent(
        images, cpu=lambda x: count(x, chunk_count), default=lambda x: count(x, 1)
    )


def _count_in_chunks(images: Array, chunk_count: int, levels: int, offsets: Offsets) -> Array:
    """Return the result of `count_by_bit_planes`, in `chunk_count` sequential chunks per image."""
    rows, columns = images.shape[1:]
    # With ignored pixels between the rows of a flattened image, a 2-D offset is a 1-D shift.
    pitch = columns + max(abs(right) for _, right in offsets)
    shifts = [down * pitch + right for down, right in offsets]
    before, after = max(0, -min(shifts)), max(0, *shifts)
    strip, run_length = _compute_plane_lengths(-(-rows * pitch // chunk_count))
    rows_before = -(-before // pitch)
    rows_after = -(-(chunk_count * _BITS * strip + after) // pitch) - rows
    widths = [(0, 0, 0), (rows_before, rows_after, 0), (0, pitch - columns, 0)]
    padded = materialise(lax.pad(images.astype(jnp.uint8), np.uint8(levels), widths))
    flat = lax.collapse(padded, 1)
    first_index = rows_before * pitch - before

    def slice_runs(planes: Array, shift: int, level_axis: int) -> list[Array]:
        shape = (len(images), levels, levels, run_length)
        starts = range(before + shift, before + shift + strip, run_length)
        views = (lax.slice_in_dim(planes, start, start + run_length, axis=2) for start in starts)
        return [lax.broadcast_in_dim(view, shape, (0, level_axis, 3)) for view in views]

    def count_chunk(chunk: Array) -> Array:
        planes = _build_bit_planes(chunk, levels, strip, before + strip + after)
        reference_runs = slice_runs(planes, 0, 1)
        counts = []
        for shift in shifts:
            pairs = zip(reference_runs, slice_runs(planes, shift, 2), strict=True)
            bit_counts = (lax.population_count(lax.bitwise_and(*pair)) for pair in pairs)
            counts.append(_sum_bytes(materialise(reduce(lax.add, bit_counts))))
        return jnp.stack(counts, axis=1)

    def count_chunk_at(start: Array) -> Array:
        length = before + _BITS * strip + after
        return count_chunk(materialise(lax.dynamic_slice_in_dim(flat, start, length, 1)))

    if chunk_count == 1:
        return count_chunk(flat[:, first_index:])
    return lax.map(count_chunk_at, first_index + _BITS * strip * jnp.arange(chunk_count)).sum(
        0, jnp.int32
    )


def count_by_scatter(images: Array, levels: int, offsets: Offsets) -> Array:
    """Return the pair counts [batch, offsets, levels, levels] of `images`, using a scatter-add.

    The cost is independent of `levels`.
    """
    table_size = levels + 1
    rows, columns = images.shape[1:]

    def crop_overlap(down: int, right: int) -> Array:
        band = images[:, max(down, 0) : rows + min(down, 0)]
        return band[:, :, max(right, 0) : columns + min(right, 0)]

    table_offsets = table_size**2 * jnp.arange(len(images), dtype=jnp.int32)[:, None, None]
    counts = []
    for down, right in offsets:
        flat_indices = materialise(
            table_offsets + crop_overlap(-down, -right) * table_size + crop_overlap(down, right)
        )
        table = jnp.zeros_like(flat_indices, shape=len(images) * table_size**2)
        table = table.at[flat_indices.ravel()].add(
            1, mode="promise_in_bounds", wrap_negative_indices=False
        )
        counts.append(table.reshape(-1, table_size, table_size)[:, :levels, :levels])
    return jnp.stack(counts, axis=1)
