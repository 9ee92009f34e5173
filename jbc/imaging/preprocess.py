"""Image preprocessing: the input size, stain normalisation, greyscale conversion and filters."""

from collections.abc import Callable
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import AfterValidator, Field

import jbc_kernels as kernels
from jbc.imaging.colour import to_grey
from jbc.imaging.stain import ColourSpace, reinhard
from jbc.options import Options

_MIN_AUTO_SIZE_PX = 64
_MAX_SIZE_PX = 4096
_FILTERS: dict[str, Callable[[Array], Array]] = {
    "median": kernels.median_filter,
    "wienmed": kernels.wienmed,
    "hats": kernels.hat_contrast,
}
ImageSize = Annotated[
    tuple[Annotated[int, Field(ge=32, le=_MAX_SIZE_PX)], ...],
    Field(max_length=2),
    AfterValidator(lambda size: 2 * size if len(size) == 1 else size),
]
"""A (height, width) in pixels, or () if unset. A single value is expanded to a square."""


class PreprocessOptions(Options):
    """The preprocessing of each image before feature extraction.

    Args:
        size: The (height, width) in pixels to resize to. () selects the dataset's median size.
        keep_aspect: Whether to preserve the aspect ratio by reflection padding, or to stretch.
        remove_borders: Whether to crop borders and inpaint flat fills and scale bars first.
        stain: The stain normalisation: "none" or "reinhard".
        stain_space: The colour space of Reinhard normalisation: "lab" or "lalphabeta".
        stain_glass: Whether Reinhard normalisation includes bare glass.
        grey: Whether to convert to greyscale, after stain normalisation.
        filters: Any of "median", "wienmed" and "hats", applied last and in this order.

    Returns:
        A validated, immutable options object.

    Example:
        >>> PreprocessOptions(size=[224], grey=True, filters=["median"]).size
        (224, 224)
    """

    size: ImageSize = Field(
        (), description="The input [height, width] in pixels. Empty uses the median image size."
    )
    keep_aspect: bool = Field(
        True,
        description="Preserve the aspect ratio by reflection padding; false stretches the image.",
    )
    remove_borders: bool = Field(
        True, description="Crop borders, and inpaint flat fills and scale bars, as the first step."
    )
    stain: Literal["none", "reinhard"] = Field(
        "none", description="The stain normalisation: none or reinhard."
    )
    stain_space: ColourSpace = Field(
        "lab", description="The colour space of Reinhard normalisation: lab or lalphabeta."
    )
    stain_glass: bool = Field(
        False, description="Include bare glass in Reinhard normalisation, which tints the glass."
    )
    grey: bool = Field(False, description="Convert to greyscale, after stain normalisation.")
    filters: tuple[Literal["median", "wienmed", "hats"], ...] = Field(
        (),
        description="The filters to apply last, in the given order: median, wienmed or hats.",
    )


def choose_image_size(sizes: np.ndarray, max_pixel_count: int) -> tuple[int, int]:
    """Return the median of `sizes` [n, 2] (height, width), rescaled only to meet the limits.

    The area is limited to `max_pixel_count`, and each axis to between 64 and 4,096 pixels. If these
    limits conflict, the per-axis limit takes precedence.
    """
    median_size = np.median(sizes, axis=0)
    scale = min(1, np.sqrt(max_pixel_count / median_size.prod()))
    scale = max(scale, _MIN_AUTO_SIZE_PX / median_size.min())
    height, width = np.rint(median_size * scale).clip(max=_MAX_SIZE_PX).astype(int).tolist()
    return height, width


def preprocess(pixels: Array, options: PreprocessOptions) -> Array:
    """Apply the stain, greyscale and filter `options` to uint8 `pixels` [..., H, W, 3].

    The result is float32 in [0, 1] with the same shape, so greyscale has three equal channels.
    """
    images = jnp.asarray(pixels, jnp.float32) / 255
    if options.stain == "reinhard":
        images = reinhard(images, space=options.stain_space, glass=options.stain_glass)
    if options.grey:
        return jnp.broadcast_to(_apply_filters(to_grey(images), options)[..., None], images.shape)
    return jnp.moveaxis(_apply_filters(jnp.moveaxis(images, -1, -3), options), -3, -1)


def _apply_filters(planes: Array, options: PreprocessOptions) -> Array:
    """Apply each of `options.filters` in turn to `planes` [..., H, W]."""
    for name in options.filters:
        planes = _FILTERS[name](planes)
    return planes
