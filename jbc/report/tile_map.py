"""Build the visualisations of a model's tile scores for one tiled image."""

from typing import Any, NamedTuple

from PIL import Image

from jbc.attribution.heatmaps import get_heatmap_scale
from jbc.attribution.top_tiles import TOP_TILE_COUNT, RankedTiles
from jbc.encoders.registry import build_tiler
from jbc.io.images import ImageRef
from jbc.io.slides import FlatImage
from jbc.model.model import Model
from jbc.report.heatmaps import build_colour_key
from jbc.report.overlay import overlay_heatmap
from jbc.report.tile_images import (
    annotate_top_tiles,
    build_geojson,
    draw_tile_montage,
    draw_tissue_mask,
    rasterize_tile_scores,
    to_overview_boxes,
)


class TileMap(NamedTuple):
    """The tile-level heatmap, top-tile montage, tissue mask and QuPath export of one image."""

    heatmap: Image.Image
    top_tiles: Image.Image
    mask: Image.Image
    geojson: dict[str, Any]


def build_tile_map(model: Model, image: ImageRef, tiles: RankedTiles) -> TileMap:
    """Return the `TileMap` of the ranked `tiles` of `image`. The montage omits corrupt tiles."""
    top_boxes = tiles.boxes[:TOP_TILE_COUNT]
    with build_tiler(model.config.encoder_options).open(image) as tiling:
        regions = [tiling.read(box, model.config.tiles.side) for box in top_boxes.tolist()]
    top_tiles = [pixels for pixels in regions if pixels is not None]
    overview = tiling.overview
    raster = rasterize_tile_scores(overview, tiles.boxes, tiles.log_odds)
    heatmap = overlay_heatmap(overview.image, raster, get_heatmap_scale(model))
    annotate_top_tiles(heatmap, to_overview_boxes(overview, top_boxes))
    # QuPath's coordinates start at the corner of the scanned region for a slide, and at (0, 0) for
    # any other image.
    origin = (0, 0) if isinstance(tiling.pyramid, FlatImage) else overview.box[:2]
    class_names = list(build_colour_key(model))
    return TileMap(
        heatmap,
        draw_tile_montage(top_tiles, tiles.log_odds[: len(top_tiles)].tolist()),
        draw_tissue_mask(tiling),
        build_geojson(tiles.boxes, tiles.log_odds, origin, class_names, TOP_TILE_COUNT),
    )
