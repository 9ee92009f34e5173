"""SURF keypoints and descriptors (Bay, Ess, Tuytelaars and Van Gool, 2008).

SURF may be patented in some jurisdictions, so no preset uses SURF features. Keypoint positions have
no subpixel refinement.
"""

from functools import reduce
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jbc_kernels as kernels

SURF_FEATURE_NAMES = tuple(
    f"cell{row}{column}_{response}"
    for row, column, response in product(range(4), range(4), ("dx", "dy", "abs_dx", "abs_dy"))
)
# Each octave's sampling stride and box filter sizes, in pixels.
_FILTER_SIZES_BY_STRIDE = {1: (9, 15, 21, 27), 2: (15, 27, 39, 51), 4: (27, 51, 75, 99)}
_MIN_RESPONSE = 1e-4
_MAX_KEYPOINTS = 500
# Intensities are quantised to integers, which keeps the integral image exact at any image size.
_MAX_INTENSITY = 2**16 - 1


class Keypoints(NamedTuple):
    """The SURF keypoints of an image, in descending order of Hessian response.

    The arrays are padded to n keypoints. For a batch of images, each array has a leading batch
    axis.
    """

    positions: Array
    """The row and column of each keypoint, [n, 2]."""
    descriptors: Array
    """The L2-normalised descriptors, [n, 64]."""
    valid: Array
    """A boolean mask [n] that is True for detected keypoints and False for padding entries."""


def _build_complex_grid(offsets: np.ndarray) -> np.ndarray:
    """Return the square grid of points x + iy with both coordinates in `offsets`; y points down."""
    return (offsets + 1j * offsets[:, None]).astype(np.complex64)


def _suppress_non_maxima(grey: Array, stride: int, filter_sizes: tuple[int, ...]) -> Array:
    """Return the Hessian responses [2, rows, columns] of an octave's two middle layers.

    Every response that is not the strict maximum of a 3×3×3 neighbourhood is set to 0.
    """
    responses = kernels.hessian_response(grey, filter_sizes, stride)
    padded = jnp.pad(responses, ((0, 0), (1, 1), (1, 1)))
    _, row_count, column_count = responses.shape
    neighbours = {
        (layer, dy, dx): padded[layer : layer + 2, dy : dy + row_count, dx : dx + column_count]
        for layer, dy, dx in product(range(3), repeat=3)
    }
    centre = neighbours.pop((1, 1, 1))
    # A maximum is valid only if the largest filter in its neighbourhood lies inside the image.
    margins = np.array(filter_sizes[2:])[:, None] // 2 + stride

    def is_inside_margins(length_px: int) -> np.ndarray:
        coordinates = np.arange(0, length_px, stride)
        return (coordinates >= margins) & (coordinates < length_px - margins)

    valid_rows, valid_columns = is_inside_margins(grey.shape[0]), is_inside_margins(grey.shape[1])
    is_maximum = centre > reduce(jnp.maximum, neighbours.values(), jnp.float32(_MIN_RESPONSE))
    is_maximum &= jnp.logical_and(valid_rows[:, :, None], valid_columns[:, None])
    return jnp.where(is_maximum, centre, 0)


def _detect_keypoints(grey: Array) -> tuple[Array, Array, Array]:
    """Return the responses, positions and scales of the strongest keypoints in `grey` [H, W]."""
    octave_keypoints = []
    for stride, filter_sizes in _FILTER_SIZES_BY_STRIDE.items():
        maxima = _suppress_non_maxima(grey, stride, filter_sizes)
        responses, indices = lax.top_k(maxima.ravel(), min(_MAX_KEYPOINTS, maxima.size))
        layers, rows, columns = jnp.unravel_index(indices, maxima.shape)
        scales = 1.2 / 9 * jnp.array(filter_sizes)[layers + 1]
        octave_keypoints.append((responses, stride * jnp.stack([rows, columns], axis=1), scales))
    responses, positions, scales = map(jnp.concatenate, zip(*octave_keypoints, strict=True))
    responses, indices = lax.top_k(responses, min(_MAX_KEYPOINTS, len(responses)))
    return responses, positions[indices], scales[indices]


def _compute_centred_integral(grey: Array) -> Array:
    """Return the integral image of `grey` shifted by half a pixel.

    The shift centres each Haar filter on its pixel. An off-centre filter would bias the
    orientation of a rotationally symmetric blob.
    """
    window_sums = (grey[1:, 1:] + grey[:-1, :-1]) + (grey[1:, :-1] + grey[:-1, 1:])
    intensities = jnp.rint(_MAX_INTENSITY / 4 * window_sums).astype(int)
    return jnp.asarray(kernels.integral_image(intensities, wrap=True))


def _sample_gradients(integral: Array, position: Array, offsets: Array, size_px: Array) -> Array:
    """Return the Haar responses dx + i·dy of `size_px` at complex `offsets` from `position`."""
    rows = position[0] + jnp.rint(offsets.imag).astype(int)
    columns = position[1] + jnp.rint(offsets.real).astype(int)
    even_size_px = 2 * jnp.rint(size_px / 2).astype(int)
    responses = kernels.haar_responses(integral, rows, columns, even_size_px) / _MAX_INTENSITY
    return lax.complex(responses[..., 0], responses[..., 1])


def _estimate_orientation(integral: Array, position: Array, scale: Array) -> Array:
    """Return the direction of the largest gradient sum in a 60° window, as a unit phasor."""
    offsets = _build_complex_grid(np.arange(-6, 7))[kernels.disc(6)]
    gradients = _sample_gradients(integral, position, scale * offsets, 4 * scale)
    gradients *= np.exp(-(abs(offsets) ** 2) / (2 * 2**2))
    angles = np.radians(np.arange(0, 360, 5, dtype=np.float32))[:, None]
    projections = np.cos(angles) * gradients.real + np.sin(angles) * gradients.imag
    in_window = projections > np.cos(np.pi / 6) * jnp.abs(gradients)
    dx = jnp.where(in_window, gradients.real, 0).sum(1)
    dy = jnp.where(in_window, gradients.imag, 0).sum(1)
    best_index = jnp.argmax(dx**2 + dy**2)
    return jnp.exp(1j * jnp.arctan2(dy[best_index], dx[best_index]))


def _compute_descriptor(integral: Array, position: Array, scale: Array) -> Array:
    """Return the rotation-invariant descriptor [64] of the keypoint at `position` and `scale`."""
    rotation = _estimate_orientation(integral, position, scale)
    offsets = _build_complex_grid(np.arange(20) - 9.5)
    gradients = _sample_gradients(integral, position, scale * rotation * offsets, 2 * scale)
    gradients *= rotation.conj()
    gradients *= np.exp(-(abs(offsets) ** 2) / (2 * 3.3**2))
    signed = jnp.stack([gradients.real, gradients.imag], axis=-1)
    responses = jnp.concatenate([signed, jnp.abs(signed)], axis=-1)
    descriptor = responses.reshape(4, 5, 4, 5, 4).sum((1, 3)).ravel()
    return descriptor / jnp.maximum(jnp.linalg.norm(descriptor), 1e-12)


@jax.jit
def find_keypoints(grey: Array) -> Keypoints:
    """Return up to 500 SURF keypoints with descriptors per image of `grey` [B, H, W] in [0, 1]."""

    def find_image_keypoints(image: Array) -> Keypoints:
        responses, positions, scales = _detect_keypoints(image)
        integral = _compute_centred_integral(image)
        descriptors = jax.vmap(_compute_descriptor, (None, 0, 0))(integral, positions, scales)
        return Keypoints(positions, descriptors, responses > 0)

    return lax.map(find_image_keypoints, grey)


def compute_mean_descriptor(keypoints: Keypoints, saliency: np.ndarray | None = None) -> np.ndarray:
    """Return the mean descriptor of one image's valid `keypoints`, or zeros if none is valid.

    With a `saliency` map S [H, W], each keypoint has the weight min(1, S / (2 · mean S)).
    """
    positions, descriptors, valid = map(np.asarray, keypoints)
    weights = valid.astype(np.float32)
    if saliency is not None:
        weights *= np.minimum(saliency[*positions.T] / max(2 * saliency.mean(), 1e-12), 1)
    return weights @ descriptors / max(weights.sum(), 1e-12)
