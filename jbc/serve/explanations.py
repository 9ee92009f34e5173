"""The fields of a `Result` that explain one case's score: heatmaps, top tiles and top slices."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from jbc.attribution.heatmaps import select_class_pairs
from jbc.attribution.top_tiles import TOP_TILE_COUNT, rank_tiles
from jbc.encoders.feature_set import MEMBERS, FeatureSet
from jbc.io.images import ImageRef, decode_image
from jbc.model.instances import compute_instance_attributions
from jbc.model.model import Model
from jbc.model.scores import Scores
from jbc.report.heatmaps import build_colour_key, draw_heatmap
from jbc.report.overlay import format_css_colours
from jbc.report.tile_map import build_tile_map

_TOP_SLICE_COUNT = 3


def explain_image(
    model: Model, image_ref: ImageRef, features: FeatureSet, scores: Scores, max_size_px: int
) -> dict[str, Any]:
    """Return the `Result` fields `heat_map` and `heat_colours` for `image_ref`.

    The heatmap is at most `max_size_px` on each side.
    """
    image = decode_image(image_ref).image
    image.thumbnail((max_size_px, max_size_px))
    (class_pair,) = select_class_pairs(scores)
    return {
        "heat_map": _encode_data_url(draw_heatmap(model, features, image, class_pair)),
        "heat_colours": format_css_colours(build_colour_key(model, class_pair)),
    }


def explain_tiles(
    model: Model, image_ref: ImageRef, features: FeatureSet, max_size_px: int | None
) -> dict[str, Any]:
    """Return the tile count and the top tiles of `image_ref`.

    Unless `max_size_px` is None, the result includes a heatmap and a montage of at most that size.
    """
    (tiles,) = rank_tiles(model, features)
    top_tiles = zip(tiles.boxes[:TOP_TILE_COUNT].tolist(), tiles.log_odds.tolist(), strict=False)
    fields = {
        "tiles": len(tiles.boxes),
        "top_tiles": [{"box": box, "log_odds": log_odds} for box, log_odds in top_tiles],
    }
    if max_size_px is None:
        return fields
    tile_map = build_tile_map(model, image_ref, tiles)
    for image in (tile_map.heatmap, tile_map.top_tiles):
        image.thumbnail((max_size_px, max_size_px))
    return fields | {
        "heat_map": _encode_data_url(tile_map.heatmap),
        "heat_colours": format_css_colours(build_colour_key(model)),
        "top_tiles_picture": _encode_data_url(tile_map.top_tiles),
    }


def explain_volume(model: Model, features: FeatureSet, slice_count: int) -> dict[str, Any]:
    """Return the `Result` fields `slices` and `top_slices` of a volume of `slice_count` slices.

    Slices are ranked by log-odds. A tiled slice is ranked by the maximum log-odds over the slice's
    tiles.
    """
    (attributions,) = compute_instance_attributions(model, features)
    slice_log_odds = np.full(slice_count, -np.inf)
    np.maximum.at(slice_log_odds, features.get_instances(MEMBERS).read(0), attributions.log_odds)
    top_indices = np.argsort(-slice_log_odds)[:_TOP_SLICE_COUNT]
    return {"slices": slice_count, "top_slices": (top_indices + 1).tolist()}


def _encode_data_url(image: Image.Image) -> str:
    """Encode `image` as a base64 PNG data URL, favouring speed over compression."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
