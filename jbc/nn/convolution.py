"""2D convolution with a square kernel, with implementations that are fast on a CPU.

XLA's convolution gradients transpose every feature map, and multiply by the zeros that dilate a
strided output. The gradients in this module are matrix products instead.
"""

import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbc.nn import winograd
from jbc.nn.precision import compute_einsum
from jbc.runtime.devices import is_on_cpu

# A feature map with at most this many positions is convolved by one matrix product.
_MAX_SMALL_MAP_POSITIONS = 16
# With fewer input channels than this, patches are extracted in a channels-first layout.
_MIN_CHANNELS_LAST_WIDTH = 5


def convolve_with_xla(x: Array, kernel: Array, stride: int) -> Array:
    """Convolve NHWC `x` with `kernel` [size, size, in, out], padding symmetrically like PyTorch."""
    radius = len(kernel) // 2
    padding = [(radius, radius), (radius, radius)]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def convolve_with_im2col(x: Array, kernel: Array, stride: int) -> Array:
    """Compute `convolve_with_xla` as a matrix product of patches, in the dtype of `kernel`.

    On a CPU, XLA's convolution has no bfloat16 support, and is ten times slower on some small maps.
    """
    patches = _extract_patches(x, len(kernel), stride)
    rows = patches.reshape(-1, kernel[..., 0].size)
    y = compute_einsum("ni,io->no", rows, kernel.reshape(-1, kernel.shape[-1]))
    return y.reshape(*patches.shape[:3], -1)


def _extract_patches(x: Array, size: int, stride: int) -> Array:
    """Return the zero-padded patches of NHWC `x`, [B, rows, columns, size, size, C]."""
    _, height, width, _ = x.shape
    padding = (size // 2, size // 2)
    x = lax.optimization_barrier(jnp.pad(x, ((0, 0), padding, padding, (0, 0))))

    def slice_tap(row: int, column: int) -> Array:
        return x[:, row : row + height : stride, column : column + width : stride]

    # XLA fuses nested short stacks into one pass, but copies each operand of a long one separately.
    taps = range(size)
    return jnp.stack([jnp.stack([slice_tap(row, column) for column in taps], 3) for row in taps], 3)


def convolve(x: Array, kernel: Array, stride: int, train: bool) -> Array:
    """Compute `convolve_with_xla`, up to rounding, by the fastest method for the device and shape.

    With `train` on a CPU, only reverse-mode differentiation is supported.
    """
    if not is_on_cpu():
        return convolve_with_xla(x, kernel, stride)
    if stride == 1 and (len(kernel) == 1 or x.shape[1] * x.shape[2] <= _MAX_SMALL_MAP_POSITIONS):
        # Unlike XLA's convolution, this form stays fast under `vmap` over kernels.
        return _convolve_transposed(x, kernel[::-1, ::-1], 1)
    if not train:
        return convolve_with_xla(x, kernel, stride)
    if (len(kernel), stride) == (3, 1):
        return winograd.convolve_trainable(x, kernel)
    return _convolve_with_custom_vjp(x, kernel, stride)


def _convolve_transposed(x: Array, kernel: Array, stride: int) -> Array:
    """Return the transposed convolution of NHWC `x` with `kernel` at `stride`.

    The convolution is computed as one matrix product, followed by sums of shifted slices.
    """
    batch_size, height, width, channels = x.shape
    size = len(kernel)
    products = x.reshape(-1, channels) @ kernel.transpose(2, 0, 1, 3).reshape(channels, -1)
    taps = jnp.split(products.reshape(batch_size, height, width, -1), size**2, axis=-1)
    # Each tap contributes to one of the stride × stride output phases, at an integer shift.
    shifts_and_phases = [divmod(index - size // 2, stride) for index in range(size)]
    phases = [[jnp.zeros_like(taps[0])] * stride for _ in range(stride)]
    for tap, ((dy, row_phase), (dx, column_phase)) in zip(
        taps, itertools.product(shifts_and_phases, repeat=2), strict=True
    ):
        padding = [(0, 0, 0), (dy, -dy, 0), (dx, -dx, 0), (0, 0, 0)]
        phases[row_phase][column_phase] += lax.pad(tap, tap.dtype.type(0), padding)
    interleaved = jnp.stack([jnp.concatenate(row, axis=-1) for row in phases], axis=2)
    return interleaved.reshape(batch_size, stride * height, stride * width, -1)


def _extract_patches_channels_first(x: Array, size: int, stride: int) -> Array:
    """Return the patches of NHWC `x` as [size, size, C, B, rows, columns].

    This layout copies long contiguous runs even when C is small.
    """
    batch_size, height, width, channels = x.shape
    rows, columns, overlap = -(-height // stride), -(-width // stride), (size - 1) // stride
    padding = [
        (size // 2, stride * (output_length + overlap) - input_length - size // 2)
        for input_length, output_length in ((height, rows), (width, columns))
    ]
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    x = x.reshape(batch_size, rows + overlap, stride, columns + overlap, stride, channels)
    phases = lax.optimization_barrier(x.transpose(2, 4, 5, 0, 1, 3))

    def slice_tap(row: int, column: int) -> Array:
        (top, row_phase), (left, column_phase) = divmod(row, stride), divmod(column, stride)
        return phases[row_phase, column_phase, :, :, top : top + rows, left : left + columns]

    taps = range(size)
    return jnp.stack([jnp.stack([slice_tap(row, column) for column in taps]) for row in taps])


def _run_forward_pass(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return convolve_with_xla(x, kernel, stride), (x, kernel)


def _run_backward_pass(
    stride: int, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Return the gradients for the input and the kernel, given the output's `cotangent`."""
    x, kernel = residuals
    x_gradient = _convolve_transposed(cotangent, kernel.mT, stride)[:, : x.shape[1], : x.shape[2]]
    cotangent = lax.collapse(cotangent, 0, 3)
    if x.shape[-1] < _MIN_CHANNELS_LAST_WIDTH:
        patches = _extract_patches_channels_first(x, len(kernel), stride)
        kernel_gradient = patches.reshape(-1, len(cotangent)) @ cotangent
    else:
        patches = _extract_patches(x, len(kernel), stride).reshape(len(cotangent), -1)
        kernel_gradient = jnp.tensordot(patches, cotangent, (0, 0))
    return x_gradient, kernel_gradient.reshape(kernel.shape)


_convolve_with_custom_vjp = jax.custom_vjp(convolve_with_xla, nondiff_argnums=(2,))
_convolve_with_custom_vjp.defvjp(_run_forward_pass, _run_backward_pass)
