"""Colour space conversions of float images with RGB in [0, 1] along the last axis."""

import jax
import jax.numpy as jnp
import numpy as np

from jbc.errors import InputError

_RGB_TO_LUMA = np.array([[0.2125, 0.7154, 0.0721]])  # The coefficients of scikit-image.

# Linear sRGB to CIE XYZ, with each row divided by the D65 white point.
_RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
) / np.array([[0.95047], [1.0], [1.08883]])
# CIELAB is linear in f(t) - f(0) for t in X, Y and Z. f is a cube root above t = _LAB_DELTA**3,
# and linear below.
_ROOTS_TO_LAB = np.array([[0.0, 116.0, 0.0], [500.0, -500.0, 0.0], [0.0, 200.0, -200.0]])
_LAB_DELTA = 6 / 29
_LAB_OFFSET = 4 / 29
_LAB_SLOPE = 1 / (3 * _LAB_DELTA**2)

_RGB_TO_LMS = np.array(
    [[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]]
)
_LOG_LMS_TO_LALPHABETA = np.array([[1, 1, 1], [1, 1, -2], [1, -1, 0]]) / np.sqrt([[3], [6], [2]])
_MIN_LMS = 1e-6


def _validate_images(images: jax.Array) -> jax.Array:
    """Return `images` as a JAX array. Raise `InputError` unless `images` is float [..., 3]."""
    images = jnp.asarray(images)
    if images.shape[-1:] != (3,) or not jnp.issubdtype(images.dtype, jnp.floating):
        raise InputError(
            f"Expected float images of shape [..., 3], got dtype {images.dtype} and shape "
            f"{images.shape}. Put the channels last, and scale integer pixels to [0, 1].",
            code="invalid_colour_array",
        )
    return images


def _transform_channels(matrix: np.ndarray, pixels: jax.Array) -> jax.Array:
    """Return each of `pixels` multiplied by `matrix` [channels, 3].

    The product is written as elementwise operations, which XLA fuses.
    """
    columns = jnp.asarray(matrix.T, pixels.dtype)
    first, second, third = (pixels[..., index : index + 1] * columns[index] for index in range(3))
    return first + second + third


def _compute_power(x: jax.Array, exponent: float, min_base: float) -> jax.Array:
    """Return max(x, min_base) ** exponent, whose gradient is finite in a masked `where` branch."""
    return jnp.exp(exponent * jnp.log(jnp.maximum(x, min_base)))


def to_grey(rgb: jax.Array) -> jax.Array:
    """Return the luma of `rgb`, 0.2125 R + 0.7154 G + 0.0721 B, without the channel axis."""
    return _transform_channels(_RGB_TO_LUMA, _validate_images(rgb))[..., 0]


def convert_rgb_to_lab(rgb: jax.Array) -> jax.Array:
    """Convert sRGB to CIELAB under the D65 illuminant, with L in [0, 100]."""
    rgb = _validate_images(rgb)
    linear = jnp.where(rgb > 0.04045, _compute_power((rgb + 0.055) / 1.055, 2.4, 1e-3), rgb / 12.92)
    xyz = _transform_channels(_RGB_TO_XYZ, linear)
    roots = jnp.where(
        xyz > _LAB_DELTA**3, _compute_power(xyz, 1 / 3, 1e-3) - _LAB_OFFSET, xyz * _LAB_SLOPE
    )
    return _transform_channels(_ROOTS_TO_LAB, roots)


def convert_lab_to_rgb(lab: jax.Array) -> jax.Array:
    """Convert CIELAB to sRGB. Out-of-gamut colours are not clipped to [0, 1]."""
    roots = _transform_channels(np.linalg.inv(_ROOTS_TO_LAB), _validate_images(lab))
    xyz = jnp.where(
        roots > _LAB_DELTA - _LAB_OFFSET, (roots + _LAB_OFFSET) ** 3, roots / _LAB_SLOPE
    )
    linear = _transform_channels(np.linalg.inv(_RGB_TO_XYZ), xyz)
    gamma_encoded = 1.055 * _compute_power(linear, 1 / 2.4, 1e-3) - 0.055
    return jnp.where(linear > 0.0031308, gamma_encoded, linear * 12.92)


def convert_rgb_to_lalphabeta(rgb: jax.Array) -> jax.Array:
    """Convert RGB to lαβ, the decorrelated log cone responses of Reinhard et al. 2001."""
    lms = jnp.maximum(_transform_channels(_RGB_TO_LMS, _validate_images(rgb)), _MIN_LMS)
    return _transform_channels(_LOG_LMS_TO_LALPHABETA / np.log(10), jnp.log(lms))


def convert_lalphabeta_to_rgb(lalphabeta: jax.Array) -> jax.Array:
    """Convert lαβ to RGB. Out-of-gamut colours are not clipped to [0, 1]."""
    to_log_lms = np.linalg.inv(_LOG_LMS_TO_LALPHABETA) * np.log(10)
    log_lms = _transform_channels(to_log_lms, _validate_images(lalphabeta))
    return _transform_channels(np.linalg.inv(_RGB_TO_LMS), jnp.exp(log_lms))
