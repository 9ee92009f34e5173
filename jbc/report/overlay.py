"""Draw heatmaps, legends and mask contours over images."""

import unicodedata
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

Colour = tuple[int, int, int]
ColourKey = dict[str, Colour]
"""A heatmap's two colours by class name: first for negative attribution, then for positive."""
BLUE, RED = (20, 90, 255), (255, 30, 0)
_MAX_OPACITY = 0.65
_PREDICTION_COLOUR, _GROUND_TRUTH_COLOUR = (0, 255, 0), (255, 0, 255)


def overlay_heatmap(
    image: Image.Image, heatmap: np.ndarray, scale: float, colours: Iterable[Colour] = (BLUE, RED)
) -> Image.Image:
    """Return `image` in greyscale, tinted by `heatmap` [rows, columns], which is resized to fit.

    `colours` are those of negative and positive values. They saturate at a magnitude of `scale`,
    and NaN is transparent.
    """
    normalised = Image.fromarray(np.nan_to_num(heatmap / scale).clip(-1, 1).astype(np.float32))
    intensities = np.asarray(normalised.resize(image.size, Image.Resampling.BILINEAR))
    # Copying only the pixels drops the file's comments and tags, which may identify the patient.
    overlay = Image.fromarray(np.asarray(image.convert("L"))).convert("RGB")
    for sign, colour in zip((-1, 1), colours, strict=True):
        opacity = (sign * 255 * _MAX_OPACITY * intensities).clip(0).astype(np.uint8)
        overlay.paste(colour, mask=Image.fromarray(opacity))
    return overlay


def format_css_colours(key: ColourKey) -> dict[str, str]:
    """Return `key` with each colour as a hexadecimal string, such as "#ff1e00"."""
    return {name: f"#{bytes(colour).hex()}" for name, colour in key.items()}


def add_legend(image: Image.Image, key: ColourKey) -> Image.Image:
    """Return `image` above a colour bar, whose ends are labelled with the classes of `key`."""
    width, line_height = image.width, max(14, image.width // 28)
    canvas = Image.new("RGB", (width, image.height + round(2.6 * line_height)), "white")
    canvas.paste(image)
    background = Image.new("L", (width, round(0.7 * line_height)), 200)
    colour_bar = overlay_heatmap(background, np.linspace(-1, 1, 64)[None], 1, key.values())
    canvas.paste(colour_bar, (0, image.height + line_height // 3))
    # Pillow's default font has only ASCII glyphs.
    names = [unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode() for name in key]
    max_text_width = max(1, *map(ImageFont.load_default(line_height).getlength, names))
    font_scale = min(1, 0.48 * width / max_text_width)
    font = ImageFont.load_default(max(1, int(line_height * font_scale)))
    draw = ImageDraw.Draw(canvas)
    for name, x, anchor in zip(names, (0, width), ("ld", "rd"), strict=True):
        draw.text((x, canvas.height - 2), " ".join(name.split()), "black", font, anchor)
    return canvas


def draw_mask_contours(
    pixels: np.ndarray, mask: np.ndarray, ground_truth_mask: np.ndarray | None = None
) -> np.ndarray:
    """Draw `mask`'s contour in green and `ground_truth_mask`'s in magenta on a copy of `pixels`.

    `pixels` is uint8 [H, W, 3], and the masks are boolean [H, W].
    """
    # A large image is displayed downscaled, so it needs a thicker contour.
    thickness = 1 + max(mask.shape) // 1000
    canvas = pixels.copy()
    for region, colour in ((ground_truth_mask, _GROUND_TRUTH_COLOUR), (mask, _PREDICTION_COLOUR)):
        if region is not None:
            canvas[region & ~ndimage.minimum_filter(region, 2 * thickness + 1)] = colour
    return canvas
