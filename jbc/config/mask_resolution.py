"""Derive the values of `[masks]` from the ground-truth masks."""

import math
from typing import Any, Literal

from jbc.config.masks import MaskOptions
from jbc.config.summary import MaskSummary

_TARGET_PATCH_COUNT = 400
_PATCH_SIZE_PX = 14
_MIN_PATCHES_PER_SIDE = 3
# Small images are upsampled because the token grid is coarse, but by at most this factor.
_MAX_UPSAMPLING_FACTOR = 2


def choose_mask_network(options: MaskOptions, masks: MaskSummary) -> Literal["tokens", "pixels"]:
    """Return the value of `masks.network`, with "auto" resolved."""
    if options.network != "auto":
        return options.network
    return "pixels" if masks.has_many_objects else "tokens"


def derive_mask_values(
    options: MaskOptions, masks: MaskSummary, is_histology: bool
) -> dict[str, Any]:
    """Return the network, input size and colour handling of `[masks]`, without placeholders."""
    default_colour = "keep" if is_histology else "drop"
    return {
        "network": choose_mask_network(options, masks),
        "size": options.size or _choose_token_input_size(masks.median_shape),
        "colour": default_colour if options.colour == "auto" else options.colour,
    }


def _choose_token_input_size(shape: tuple[float, float]) -> tuple[int, ...]:
    """Rescale `shape` (height, width) to a whole number of patches, about 400 in total."""
    scale = _PATCH_SIZE_PX * math.sqrt(_TARGET_PATCH_COUNT / math.prod(shape))
    scale = min(scale, _MAX_UPSAMPLING_FACTOR)
    return tuple(
        _PATCH_SIZE_PX * max(_MIN_PATCHES_PER_SIDE, round(size_px * scale / _PATCH_SIZE_PX))
        for size_px in shape
    )
