"""Draw coarse figures for images whose pixels may contain text that identifies a patient.

A heatmap, a tissue mask or a predicted mask can also reproduce that text, so each map is averaged
over a grid that is too coarse to resolve letters.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jbc.encoders.tiler import Tiling
from jbc.imaging.planes import resize
from jbc.report.overlay import draw_mask_contours
from jbc.report.tile_images import rasterize_tile_scores

GRID_SIZE = 8
"""The number of grid cells along an image's longer axis.

A letter must span about four cells to be legible.
"""
_BACKGROUND_COLOR = (225, 225, 225)
_MASK_BACKGROUND_COLOR, _PREDICTION_COLOR = (34, 34, 34), (0, 200, 0)
_GLASS_COLOR, _TISSUE_COLOR, _PEN_COLOR = (255, 255, 255), (210, 130, 195), (255, 200, 0)
_CELL_SIZE_PX, _CAPTION_HEIGHT_PX = 64, 28


def create_blank_image(size: tuple[int, int]) -> Image.Image:
    """Return the background of a coarse heatmap, of `size` (width, height)."""
    return Image.new("RGB", size, _BACKGROUND_COLOR)


def coarsen_heatmap(heatmap: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the mean non-zero value of `heatmap` per cell, resized to `size` (width, height)."""
    heatmap = np.nan_to_num(heatmap)
    used_fraction = _average_over_grid(heatmap != 0, size)
    means = _average_over_grid(heatmap, size) / np.maximum(used_fraction, 1e-6)
    return _expand_cells(means, size)


def draw_coarse_prediction(predicted_mask: np.ndarray, ground_truth_mask: np.ndarray) -> np.ndarray:
    """Return uint8 [H, W, 3] with the blurred `predicted_mask` and the ground-truth contour."""
    height, width = predicted_mask.shape
    fractions = resize(_average_over_grid(predicted_mask, (width, height)), (height, width))
    pixels = _blend_color(np.array(_MASK_BACKGROUND_COLOR), _PREDICTION_COLOR, fractions)
    return draw_mask_contours(pixels, np.zeros_like(predicted_mask), ground_truth_mask)


def draw_coarse_tissue(tiling: Tiling) -> Image.Image:
    """Return a grid image shaded by tissue and pen fractions, labelled with tiled percentages."""
    overview, foreground = tiling.overview, tiling.foreground
    is_tiled = rasterize_tile_scores(overview, tiling.boxes, np.ones(len(tiling.boxes))) > 0
    tissue, pen, tiled = (
        _average_over_grid(mask, overview.image.size)
        for mask in (foreground.mask, foreground.pen_mask, is_tiled)
    )
    colors = _blend_color(
        _blend_color(np.array(_GLASS_COLOR), _TISSUE_COLOR, tissue), _PEN_COLOR, pen
    )
    pixels = colors.repeat(_CELL_SIZE_PX, axis=0).repeat(_CELL_SIZE_PX, axis=1)
    image = Image.new("RGB", (GRID_SIZE * _CELL_SIZE_PX, len(pixels) + _CAPTION_HEIGHT_PX), "white")
    image.paste(Image.fromarray(pixels))
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    for (row, column), fraction in np.ndenumerate(tiled):
        left, top = column * _CELL_SIZE_PX, row * _CELL_SIZE_PX
        draw.rectangle((left, top, left + _CELL_SIZE_PX, top + _CELL_SIZE_PX), outline="silver")
        if fraction > 0:
            center = left + _CELL_SIZE_PX // 2, top + _CELL_SIZE_PX // 2
            draw.text(center, f"{fraction:.0%}", "black", font, "mm")
    caption = (
        f"Image withheld. Tissue {foreground.mask.mean():.0%}, "
        f"pen {foreground.pen_mask.mean():.0%}. "
        f"{len(tiling.boxes)} of {tiling.candidate_count} tiles used."
    )
    draw.text((4, len(pixels) + _CAPTION_HEIGHT_PX // 2), caption, "black", font, "lm")
    return image


def _average_over_grid(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the mean of `values` in each grid cell of an image of `size` (width, height)."""
    columns, rows = (max(1, round(GRID_SIZE * length / max(size))) for length in size)
    image = Image.fromarray(values.astype(np.float32))
    return np.asarray(image.resize((columns, rows), Image.Resampling.BOX))


def _expand_cells(cells: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(cells).resize(size, Image.Resampling.NEAREST))


def _blend_color(background: np.ndarray, color: tuple[int, ...], opacity: np.ndarray) -> np.ndarray:
    weights = opacity.clip(0, 1)[..., None]
    return np.rint((1 - weights) * background + weights * np.array(color)).astype(np.uint8)
