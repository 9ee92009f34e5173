"""3×3 convolution by Winograd's minimal filtering, F(4×4, 3×3) (Lavin and Gray 2016).

Each 4×4 output tile is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A, for a kernel g and a 6×6 input tile d, which needs
36 multiplications instead of 144. Summed over channels, the multiplications become 36 matrix
products.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbc.nn.precision import compute_einsum
from jbc.runtime.devices import get_mesh_devices

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = _OUTPUT_TILE_SIZE + 2
_INPUT_TILE_AREA = _INPUT_TILE_SIZE**2
# A chunk of this many 3×3 filters fits in the CPU cache, and keeps BLAS on one thread.
_FILTERS_PER_CHUNK = 768
_MAX_VALUES_PER_CHUNK = 2**20

# These interpolation points, together with infinity, give less than half the rounding error of the
# standard points 0, ±1 and ±2.
_INTERPOLATION_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


def _build_vandermonde(term_count: int) -> np.ndarray:
    """Return the Vandermonde matrix [6, term_count] of `_INTERPOLATION_POINTS` and infinity."""
    finite_rows = np.vander(_INTERPOLATION_POINTS, term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


def _build_2d_transform(matrix: np.ndarray) -> np.ndarray:
    """Return M ⊗ M for M = `matrix`, which maps a flattened tile t to the flattened M t Mᵀ."""
    return np.kron(matrix, matrix)


_INTERPOLATION = np.linalg.inv(_build_vandermonde(_INPUT_TILE_SIZE)).T
# Scaling each row to a maximum of 1 saves a multiplication per row in the input transform.
_ROW_SCALES = np.abs(_INTERPOLATION).max(1, keepdims=True)
_INPUT_TRANSFORM = (_INTERPOLATION / _ROW_SCALES).round(14)
_KERNEL_TRANSFORM = _build_2d_transform(_build_vandermonde(3) * _ROW_SCALES)
_OUTPUT_TRANSFORM = _build_2d_transform(_build_vandermonde(_OUTPUT_TILE_SIZE).T)


def _apply_2d_transform(matrix: np.ndarray, tiles: jax.Array) -> jax.Array:
    """Multiply the flattened first two axes of `tiles` [rows, columns, ...] by `matrix`.

    The result is [len(matrix), n], where n is the product of the remaining axis lengths.
    """
    return matrix.astype(tiles.dtype) @ tiles.reshape(matrix.shape[1], -1)


def transform_kernel(kernel: jax.Array) -> jax.Array:
    """Transform `kernel` [3, 3, in, out] to the Winograd domain, [36, in, out], for `convolve`."""
    return _apply_2d_transform(_KERNEL_TRANSFORM, kernel).reshape(-1, *kernel.shape[2:])


def transform_kernel_on_host(kernel: np.ndarray, dtype: str) -> np.ndarray:
    """Compute `transform_kernel` in NumPy as `dtype`, in chunks that avoid large allocations."""
    matrix, filters = _KERNEL_TRANSFORM.astype(kernel.dtype), kernel.reshape(9, -1)
    transformed = np.empty((_INPUT_TILE_AREA, filters.shape[1]), dtype)
    for start in range(0, filters.shape[1], _FILTERS_PER_CHUNK):
        chunk = slice(start, start + _FILTERS_PER_CHUNK)
        transformed[:, chunk] = matrix @ filters[:, chunk]
    return transformed.reshape(-1, *kernel.shape[2:])


def _transform_input_axis(taps: Sequence[jax.Array], axis: int) -> jax.Array:
    """Multiply the six `taps` by Bᵀ, skipping its zeros, and stack the results along `axis`."""
    row_terms = [
        [
            lax.mul(tap.dtype.type(coefficient), tap)
            for coefficient, tap in zip(row, taps, strict=True)
            if coefficient
        ]
        for row in _INPUT_TRANSFORM
    ]
    return jnp.stack([functools.reduce(lax.add, terms) for terms in row_terms], axis)


def _slice_taps(x: jax.Array, axis: int) -> list[jax.Array]:
    """Return six strided slices of `x`: slice i has element i of every input tile along `axis`."""
    length = x.shape[axis] - _INPUT_TILE_SIZE + 1
    return [
        lax.slice_in_dim(x, offset, offset + length, _OUTPUT_TILE_SIZE, axis)
        for offset in range(_INPUT_TILE_SIZE)
    ]


def _transform_input(x: jax.Array) -> jax.Array:
    """Transform NHWC `x` to the Winograd domain, [36, tiles, channels]."""
    _, height, width, channels = x.shape
    row_padding = 1, 1 + -height % _OUTPUT_TILE_SIZE
    column_padding = 1, 1 + -width % _OUTPUT_TILE_SIZE
    # Without the optimisation barriers, XLA fuses the row and column passes, and recomputes the
    # sums of each pass in the next.
    x = lax.optimization_barrier(jnp.pad(x, ((0, 0), row_padding, column_padding, (0, 0))))
    x = lax.optimization_barrier(_transform_input_axis(_slice_taps(x, axis=1), axis=0))
    x = _transform_input_axis(_slice_taps(x, axis=3), axis=1)
    return x.reshape(_INPUT_TILE_AREA, -1, channels)


def _transform_output(y: jax.Array, input_shape: tuple[int, ...]) -> jax.Array:
    """Transform `y` [36, tiles, channels] to NHWC, with the batch and size of `input_shape`."""
    batch_size, height, width, _ = input_shape
    size = _OUTPUT_TILE_SIZE
    rows, columns = -(-height // size), -(-width // size)
    y = _apply_2d_transform(_OUTPUT_TRANSFORM, y)
    y = y.reshape(size, size, batch_size, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(batch_size, rows * size, columns * size, -1)[:, :height, :width]


def _transpose_output_transform(x: jax.Array) -> jax.Array:
    """Return the transpose of `_transform_output` applied to NHWC `x`, [36, tiles, channels].

    JAX's automatic transpose produces layouts that XLA has to copy.
    """
    batch_size, height, width, channels = x.shape
    size = _OUTPUT_TILE_SIZE
    x = jnp.pad(x, ((0, 0), (0, -height % size), (0, -width % size), (0, 0)))
    x = x.reshape(batch_size, -1, size, x.shape[2] // size, size, channels)
    x = _apply_2d_transform(_OUTPUT_TRANSFORM.T, x.transpose(2, 4, 0, 1, 3, 5))
    return x.reshape(_INPUT_TILE_AREA, -1, channels)


@jax.jit
def convolve(x: jax.Array, transformed_kernel: jax.Array) -> jax.Array:
    """Convolve NHWC `x` at stride 1 with one pixel of zero padding, as `flax.linen.Conv` does.

    The matrix products use the dtype of `transformed_kernel`, and the transforms use the dtype of
    `x`.
    """
    products = compute_einsum("pti,pio->pto", _transform_input(x), transformed_kernel)
    return _transform_output(products, x.shape)


@jax.custom_vjp
def convolve_trainable(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Compute `convolve` from `kernel` [3, 3, in, out], with reverse-mode differentiation only."""
    transformed_kernel = transform_kernel(kernel)
    outputs = lax.map(lambda chunk: convolve(chunk, transformed_kernel), _split_batch(x))
    return lax.collapse(outputs, 0, 2)


def _split_batch(x: jax.Array) -> jax.Array:
    """Reshape NHWC `x` to [chunks, images, H, W, C], so that each chunk fits in the CPU cache."""
    # A loop over chunks would undo the sharding of the batch across devices.
    is_sharded = len(get_mesh_devices()) > 1
    max_size = len(x) if is_sharded else max(1, _MAX_VALUES_PER_CHUNK // x[0].size)
    chunk_size = max(size for size in range(1, max_size + 1) if len(x) % size == 0)
    return x.reshape(-1, chunk_size, *x.shape[1:])


_ArrayPair = tuple[jax.Array, jax.Array]


def _run_forward_pass(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, _ArrayPair]:
    return convolve_trainable(x, kernel), (x, kernel)


def _run_backward_pass(residuals: _ArrayPair, cotangent: jax.Array) -> _ArrayPair:
    """Return the gradients for the input and the kernel, given the output's `cotangent`.

    Both gradients are convolutions over `cotangent`, so the Winograd input transform of `cotangent`
    is computed once.
    """
    x, kernel = residuals
    flipped_kernel = transform_kernel(kernel[::-1, ::-1].mT)

    def accumulate_chunk(accumulator: jax.Array, chunk: _ArrayPair) -> _ArrayPair:
        x_chunk, cotangent_chunk = chunk
        transformed = _transform_input(cotangent_chunk)
        # Contract over the tiles, separately for each of the 36 positions.
        dimension_numbers = ((1,), (1,)), ((0,), (0,))
        accumulator += lax.dot_general(
            _transpose_output_transform(x_chunk), transformed, dimension_numbers
        )
        return accumulator, _transform_output(transformed @ flipped_kernel, x_chunk.shape)

    x_chunks = _split_batch(x)
    accumulator = jnp.zeros((_INPUT_TILE_AREA, *kernel.shape[2:]), kernel.dtype)
    cotangent_chunks = cotangent.reshape(*x_chunks.shape[:-1], -1)
    accumulator, x_gradient = lax.scan(accumulate_chunk, accumulator, (x_chunks, cotangent_chunks))
    kernel_gradient = _apply_2d_transform(_KERNEL_TRANSFORM.T[::-1], accumulator)
    return x_gradient.reshape(x.shape), kernel_gradient.reshape(kernel.shape)


convolve_trainable.defvjp(_run_forward_pass, _run_backward_pass)
