"""Draw the tissue mask, tile scores and top tiles of an image, and export tiles as GeoJSON."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jbc.encoders.tiler import Tiling
from jbc.io.slides.pyramid import Overview
from jbc.report.overlay import BLUE, RED, draw_mask_contours

_PEN_COLOUR, _TILE_COLOUR, _TOP_TILE_COLOUR = (255, 200, 0), (0, 0, 0), (255, 255, 0)
_MONTAGE_COLUMN_COUNT, _MONTAGE_GAP_PX = 4, 4


def draw_tissue_mask(tiling: Tiling) -> Image.Image:
    """Return the overview with the tissue contour in green, pen in yellow and tiles in black."""
    pixels = draw_mask_contours(np.asarray(tiling.overview.image), tiling.foreground.mask)
    pen_mask = tiling.foreground.pen_mask
    pixels[pen_mask] = pixels[pen_mask] // 2 + np.array(_PEN_COLOUR, np.uint8) // 2
    image = Image.fromarray(pixels)
    draw = ImageDraw.Draw(image)
    for box in to_overview_boxes(tiling.overview, tiling.boxes).tolist():
        draw.rectangle(box, outline=_TILE_COLOUR)
    return image


def to_overview_boxes(overview: Overview, boxes: np.ndarray) -> np.ndarray:
    """Convert full-resolution `boxes` [n, 4] to `overview`'s pixels, with a minimum size of 1."""
    left, top, right, bottom = overview.box
    zoom = np.divide(overview.image.size, (right - left, bottom - top))
    scaled = np.rint((boxes - [left, top, left, top]) * np.tile(zoom, 2)).astype(int)
    return np.hstack([scaled[:, :2], np.maximum(scaled[:, 2:], scaled[:, :2] + 1)])


def rasterize_tile_scores(overview: Overview, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the highest of the tiles' `scores` at each pixel of `overview`, or 0 if untiled."""
    raster = np.zeros(overview.image.size[::-1], np.float32)
    overview_boxes = to_overview_boxes(overview, boxes)
    for index in np.argsort(scores):
        left, top, right, bottom = overview_boxes[index]
        raster[top:bottom, left:right] = scores[index]
    return raster


def annotate_top_tiles(image: Image.Image, boxes: np.ndarray) -> None:
    """Draw `boxes` [n, 4] on `image` in place, with number labels that start at 1."""
    draw, font_size = ImageDraw.Draw(image), max(12, max(image.size) // 60)
    for box in boxes.tolist():
        draw.rectangle(box, outline=_TOP_TILE_COLOUR, width=max(1, font_size // 10))
    for rank, (left, top, right, _) in enumerate(boxes.tolist(), 1):
        # The number would occlude a small tile, so it is drawn outside it.
        x = left + 3 if right - left > 2 * font_size else right + 2
        _draw_label(draw, (x, top + 1), str(rank), font_size)


def draw_tile_montage(tiles: Sequence[np.ndarray], log_odds: Sequence[float]) -> Image.Image:
    """Return an image of `tiles` in rows of four, each labelled with rank and `log_odds`."""
    stride = len(tiles[0]) + _MONTAGE_GAP_PX
    width = stride * min(len(tiles), _MONTAGE_COLUMN_COUNT) - _MONTAGE_GAP_PX
    height = stride * math.ceil(len(tiles) / _MONTAGE_COLUMN_COUNT) - _MONTAGE_GAP_PX
    montage = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(montage)
    for index, (tile, score) in enumerate(zip(tiles, log_odds, strict=True)):
        row, column = divmod(index, _MONTAGE_COLUMN_COUNT)
        left, top = column * stride, row * stride
        montage.paste(Image.fromarray(tile), (left, top))
        _draw_label(draw, (left + 4, top + 2), f"{index + 1}: {score:+.1f}", max(10, stride // 12))
    return montage


def build_geojson(
    boxes: np.ndarray,
    log_odds: np.ndarray,
    origin: Sequence[float],
    class_names: Sequence[str],
    annotation_count: int,
) -> dict[str, Any]:
    """Return GeoJSON with one QuPath detection for each tile in `boxes`.

    The first `annotation_count` tiles are also exported as annotations. Coordinates are relative
    to `origin`. `class_names` label negative and positive `log_odds`.
    """
    detections, annotations = [], []
    relative_boxes = (boxes - np.tile(origin, 2)).astype(int).tolist()
    for rank, (box, score) in enumerate(zip(relative_boxes, log_odds.tolist(), strict=True), 1):
        name, colour = (class_names[1], RED) if score > 0 else (class_names[0], BLUE)
        detection = _build_box_feature(
            box,
            objectType="detection",
            classification={"name": name, "color": list(colour)},
            measurements={"log-odds": round(score, 4), "rank": rank},
        )
        detections.append(detection)
        if rank <= annotation_count:
            annotation = _build_box_feature(box, objectType="annotation", name=f"Top tile {rank}")
            annotations.append(annotation)
    return {"type": "FeatureCollection", "features": detections + annotations}


def _build_box_feature(box: list[int], **properties: object) -> dict[str, Any]:
    """Return a GeoJSON feature with `properties`, whose geometry is the rectangle `box`."""
    left, top, right, bottom = box
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _draw_label(
    draw: ImageDraw.ImageDraw, position: tuple[int, int], text: str, font_size: int
) -> None:
    font, stroke_width = ImageFont.load_default(font_size), max(1, font_size // 8)
    draw.text(
        position, text, _TOP_TILE_COLOUR, font, stroke_width=stroke_width, stroke_fill="black"
    )
