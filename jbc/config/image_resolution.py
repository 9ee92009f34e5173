"""Derive the input size, the tiling and the robust branch's input from the training images."""

from typing import Any

import numpy as np

from jbc.config.robust import RobustOptions
from jbc.config.schema import Config
from jbc.config.summary import ImageSummary
from jbc.config.tile_resolution import choose_tile_kind, derive_tiled_values
from jbc.imaging.preprocess import choose_image_size
from jbc.imaging.tissue import TILE_SIZE_PX, TILE_STEP_PX

_MAX_FROZEN_PIXELS = 768 * 512
# The maximum pixel count of a fine-tuned trunk's input. The limit is lower than for a frozen trunk,
# because fine-tuning stores the activations of an entire batch.
_MAX_FINE_TUNED_PIXELS = 256 * 256


def derive_image_values(config: Config, images: ImageSummary) -> dict[str, Any]:
    """Return the values of `[preprocess]`, `[tiles]` and `[robust]` that depend on `images`."""
    tile_kind = choose_tile_kind(config, images)
    if tile_kind is not None:
        return derive_tiled_values(config, images, tile_kind)
    sizes = _get_effective_sizes(config, images)
    return {
        "tiles.max_training_pixels": int(images.sizes.prod(1).max()),
        "preprocess.size": choose_input_size(config, images),
        "robust": derive_robust_values(config.robust, images, sizes, config.data.mpp),
    }


def choose_input_size(config: Config, images: ImageSummary) -> tuple[int, ...]:
    """Return the (height, width) to which a model without tiling resizes `images`."""
    if config.preprocess.size:
        return config.preprocess.size
    trains_at_full_size = config.network.fine_tunes and not config.network.side
    max_pixels = _MAX_FINE_TUNED_PIXELS if trains_at_full_size else _MAX_FROZEN_PIXELS
    return choose_image_size(_get_effective_sizes(config, images), max_pixels)


def derive_robust_values(
    options: RobustOptions, images: ImageSummary, sizes: np.ndarray, default_mpp: float
) -> dict[str, Any]:
    """Return the values of `[robust]` for a model without tiling.

    `sizes` [n, 2] are the heights and widths of `images` after border removal. `default_mpp` is
    the resolution of images that declare none, or 0.
    """
    if not options.on:
        return {}
    view = options.view
    if view == "auto":
        view = "tissue" if images.is_histology else "whole"

    reference_mpp = options.usual_mpp
    known_mpps = [mpp or default_mpp for mpp in images.declared_mpps if mpp or default_mpp]
    if known_mpps and not reference_mpp:
        reference_mpp = float(np.quantile(known_mpps, 0.5, method="lower"))

    zoom = reference_mpp / options.mpp if reference_mpp else 1
    step_count = round(np.median(sizes.min(1)) * zoom / TILE_STEP_PX)
    tile_px = options.tile or np.clip(TILE_STEP_PX * step_count, TILE_STEP_PX, TILE_SIZE_PX)

    values: dict[str, object] = {
        "view": view,
        "usual_mpp": float(reference_mpp),
        "tile": int(tile_px),
    }
    if options.views and view != "tissue":
        # On a radiograph, additional whole-image embeddings would outweigh the lesion embedding.
        values["views"] = ()
    return values


def describe_downsampling(config: Config, images: ImageSummary) -> list[str]:
    """Return a list with one note if `config` downsamples large `images`, and otherwise []."""
    if choose_tile_kind(config, images) is not None or not images.is_large.any():
        return []
    height, width = choose_input_size(config, images)
    percentages = 100 * np.sqrt(height * width / images.sizes[images.is_large].prod(1))
    return [
        f"{images.is_large.sum()} large images are downsampled to {width}×{height} pixels, "
        f"{format_range(percentages, '.0f')}% of their native size. To preserve their detail, "
        "train with --set tiles.kind=tissue or --set tiles.kind=scan."
    ]


def format_range(values: np.ndarray, format_spec: str) -> str:
    """Return "MIN to MAX" for `values`, or one number if MIN and MAX format identically."""
    minimum, maximum = format(values.min(), format_spec), format(values.max(), format_spec)
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def _get_effective_sizes(config: Config, images: ImageSummary) -> np.ndarray:
    """Return the height and width of each of `images`, [n, 2].

    Borders are excluded if `preprocess.remove_borders` is set and `preprocess.size` is not.
    """
    if config.preprocess.remove_borders and not config.preprocess.size:
        return images.content_sizes
    return images.sizes
