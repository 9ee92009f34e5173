"""Stain normalisation by colour transfer (Reinhard et al. 2001)."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jbc.errors import InputError
from jbc.imaging import colour

ColourSpace = Literal["lab", "lalphabeta"]
_Conversion = Callable[[jax.Array], jax.Array]


class StainStatistics(NamedTuple):
    """The mean and standard deviation of each channel in a colour space, each `[..., 3]`."""

    mean: jax.Array | tuple[float, float, float]
    std: jax.Array | tuple[float, float, float]


# Rounded statistics of typical H&E. A constant target cannot leak data between splits.
DEFAULT_TARGET: Mapping[ColourSpace, StainStatistics] = {
    "lab": StainStatistics(mean=(70.0, 20.0, -12.0), std=(13.0, 9.0, 6.0)),
    "lalphabeta": StainStatistics(mean=(-0.29, -0.035, 0.011), std=(0.15, 0.023, 0.0065)),
}
# An unbounded gain would amplify the sensor noise of a pale tile to the contrast of tissue.
MAX_GAIN = 4.0
# Bare glass has a high minimum channel and low chroma. The weight ramps linearly over each range.
_GLASS_BRIGHTNESS_RANGE = (0.65, 0.75)
_GLASS_CHROMA_RANGE = (0.08, 0.14)

_FROM_RGB: dict[str, _Conversion] = {
    "lab": colour.convert_rgb_to_lab,
    "lalphabeta": colour.convert_rgb_to_lalphabeta,
}
_TO_RGB: dict[str, _Conversion] = {
    "lab": colour.convert_lab_to_rgb,
    "lalphabeta": colour.convert_lalphabeta_to_rgb,
}


def _convert_from_rgb(images: jax.Array, space: ColourSpace) -> jax.Array:
    """Return RGB `images` converted to the colour space `space`, after validating both."""
    if space not in _FROM_RGB:
        raise InputError(
            f"space={space!r} is not a supported colour space. Use {' or '.join(_FROM_RGB)}.",
            code="unknown_colour_space",
        )
    if jnp.ndim(images) < 3:
        raise InputError(
            f"Expected images of shape [..., height, width, 3], got {jnp.shape(images)}.",
            code="invalid_image_shape",
        )
    return _FROM_RGB[space](images)


def _compute_tissue_weights(images: jax.Array) -> jax.Array:
    """Return weights [..., height, width, 1] that are 0 on bare glass and 1 on stained tissue."""

    def apply_ramp(values: jax.Array, bounds: tuple[float, float]) -> jax.Array:
        return jnp.clip((values - bounds[0]) / (bounds[1] - bounds[0]), 0, 1)

    min_channel, max_channel = images.min(-1, keepdims=True), images.max(-1, keepdims=True)
    brightness = apply_ramp(min_channel, _GLASS_BRIGHTNESS_RANGE)
    neutrality = 1 - apply_ramp(max_channel - min_channel, _GLASS_CHROMA_RANGE)
    return 1 - brightness * neutrality


def _compute_moments(pixels: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the weighted mean and standard deviation [..., 3] of `pixels` [..., H, W, 3]."""
    # The epsilons keep the gain and its gradient finite on a blank tile.
    weights = weights / (weights.sum((-3, -2), keepdims=True) + 1e-6)
    mean = (weights * pixels).sum((-3, -2))
    variance = (weights * (pixels - mean[..., None, None, :]) ** 2).sum((-3, -2))
    return mean, jnp.sqrt(variance + 1e-12)


def compute_stain_statistics(images: jax.Array, space: ColourSpace = "lab") -> StainStatistics:
    """Return the tissue's `StainStatistics` in RGB `images` [..., H, W, 3], for `reinhard`."""
    pixels = _convert_from_rgb(images, space)
    return StainStatistics(*_compute_moments(pixels, _compute_tissue_weights(images)))


def reinhard(
    images: jax.Array,
    target: StainStatistics | Mapping[ColourSpace, StainStatistics] = DEFAULT_TARGET,
    space: ColourSpace = "lab",
    glass: bool = False,
) -> jax.Array:
    """Match the per-channel mean and standard deviation of each image's tissue to `target`.

    Per channel, x′ = (x − μ)·min(σ_target / σ, MAX_GAIN) + μ_target. By default, bare glass is
    excluded from μ and σ and is returned unchanged.

    Args:
        images: Float RGB in [0, 1], `[..., height, width, 3]`.
        target: Statistics in `space`, such as a reference image's, or a mapping from each colour
            space to its statistics.
        space: "lab" (CIELAB, as in most histology tools) or "lalphabeta" (as in the paper).
        glass: Whether to treat glass as tissue, as the paper does, which tints the glass.

    Returns:
        RGB clipped to [0, 1], with the shape and dtype of `images`.

    Example:
        >>> images = jnp.linspace(0.2, 0.6, 48).reshape(4, 4, 3)
        >>> normalised = reinhard(images)
        >>> compute_stain_statistics(normalised).mean.round().tolist()
        [70.0, 20.0, -12.0]
    """
    pixels = _convert_from_rgb(images, space)
    statistics = target[space] if isinstance(target, Mapping) else target
    weights = jnp.ones_like(pixels[..., :1]) if glass else _compute_tissue_weights(images)
    mean, std = _compute_moments(pixels, weights)
    gain = jnp.minimum(jnp.asarray(statistics.std, std.dtype) / std, MAX_GAIN)
    shift = jnp.asarray(statistics.mean, mean.dtype) - gain * mean
    normalised = pixels * gain[..., None, None, :] + shift[..., None, None, :]
    return weights * jnp.clip(_TO_RGB[space](normalised), 0, 1) + (1 - weights) * images
