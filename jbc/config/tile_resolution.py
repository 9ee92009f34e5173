"""Decide whether images are tiled, and derive the options of a model with tiling."""

from typing import Any, Literal

import numpy as np

from jbc.config.robust import RobustOptions
from jbc.config.schema import Config
from jbc.config.summary import ImageSummary
from jbc.errors import InputError
from jbc.features import FeatureOptions
from jbc.io.tiling import choose_tile_mpp

TileKind = Literal["tissue", "scan"]
_MIN_LARGE_FRACTION = 0.25
_MIN_STAINED_FRACTION = 0.5
_MIN_LONG_SIDE_PX = 2048
_MAX_DOWNSAMPLING_FACTOR = 2


def disable_tiling(config: Config) -> Config:
    """Return `config` with `tiles.kind` set to "none"."""
    return config.with_values({"tiles.kind": "none"})


def choose_tile_kind(config: Config, images: ImageSummary) -> TileKind | None:
    """Return the tile kind for `images` under `config`, or None if the images are only resized.

    Raises:
        InputError: If the images need tiling and `config` fine-tunes a trunk, or if no single
            input size suits all images.
    """
    requested_kind = config.tiles.kind
    if requested_kind == "none":
        return None
    fine_tunes = config.network.fine_tunes
    if fine_tunes and (requested_kind != "auto" or images.has_slides):
        raise InputError(
            "Whole-slide images and tiled images require a frozen trunk, but this config trains "
            f"network.trunk={config.network.trunk} with tiles.kind={requested_kind}. Use the "
            "default config, or downsample images that are small enough with "
            "--set tiles.kind=none.",
            code="tiling_requires_frozen_trunk",
        )
    if requested_kind != "auto":
        return requested_kind
    if not images.has_slides:
        if config.preprocess.size or fine_tunes:
            return None
        if images.is_large.mean() < _MIN_LARGE_FRACTION:
            _require_similar_fields(images)
            return None
    stained_fraction = np.mean([overview.is_stained for overview in images.overviews])
    return "tissue" if stained_fraction >= _MIN_STAINED_FRACTION else "scan"


def derive_tiled_values(config: Config, images: ImageSummary, kind: TileKind) -> dict[str, Any]:
    """Return the values, by dotted key, for a model that divides `images` into tiles of `kind`."""
    tiles = config.tiles
    values: dict[str, Any] = {
        "tiles.kind": kind,
        "preprocess.size": config.preprocess.size or (tiles.side, tiles.side),
        "robust.tile": tiles.side,
    }
    if kind == "tissue":
        values["tiles.mpp"] = tiles.mpp or _choose_tissue_mpp(config, images)
        values["robust.view"] = "tissue"
        # One label per slide is weak supervision, under which a head overfits to the stain.
        values["robust.alone"] = config.robust.alone or tiles.stain_blind
    else:
        values["tiles.long_side"] = tiles.long_side or _choose_long_side(images)
        values["robust.view"] = "whole"
    # On tiles, handcrafted features are slower to compute than the trunks' embeddings, and each
    # describes only one field of view.
    if config.all_views and config.features == FeatureOptions() and not config.selection.keep:
        values["features.families"] = ()
    return values


def _choose_tissue_mpp(config: Config, images: ImageSummary) -> float:
    """Return the default resolution of tissue tiles, in microns per pixel."""
    if config.robust.mpp != RobustOptions().mpp:
        # An explicit robust.mpp is the resolution that the user's trunk expects.
        return config.robust.mpp
    if len(images.slide_mpps):
        return choose_tile_mpp(images.slide_mpps)
    mpps = [overview.mpp or config.data.mpp for overview in images.overviews]
    return choose_tile_mpp([mpp for mpp in mpps if mpp])


def _choose_long_side(images: ImageSummary) -> int:
    """Return the default length, in pixels, of the longer side of a tiled scan."""
    native_px = int(np.median(images.sizes.max(1)))
    return max(min(native_px, _MIN_LONG_SIDE_PX), native_px // _MAX_DOWNSAMPLING_FACTOR)


def _require_similar_fields(images: ImageSummary) -> None:
    """Raise `InputError` if a tissue image is far larger than the median size of `images`."""
    if images.oversized_tissue_size is None:
        return
    height, width = images.oversized_tissue_size
    median_height, median_width = np.median(images.sizes, axis=0)
    raise InputError(
        f"A field of tissue has {width}×{height} pixels, and the median image has "
        f"{median_width:.0f}×{median_height:.0f}, so one input size would resample the images "
        "to different resolutions. Tile every image with --set tiles.kind=tissue, or downsample "
        "the large images with --set tiles.kind=none.",
        code="inconsistent_field_sizes",
    )
