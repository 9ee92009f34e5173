"""Synthetic images, and the borders, fills and encodings to which predictions must be invariant."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from jbc.data.builtin import draw_tissue


def make_tissue(seed=0, size_px=192, grade=0.0):
    values = draw_tissue(np.random.default_rng(seed), size_px, grade)
    return Image.fromarray(np.uint8(255 * values.clip(0, 1)))


def make_ultrasound():
    """Return speckle that attenuates to black at the bottom, with a cyst of value 0."""
    speckle = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(160, 200)), 1)
    rows, columns = np.indices(speckle.shape)
    values = (110 + 120 * speckle) * (1.2 - rows / 110).clip(0, 1)
    values[np.hypot(rows - 50, columns - 90) < 20] = 0
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def make_mammogram():
    """Return a half disc at the left edge, on a background of value 0."""
    rows, columns = np.indices((200, 160))
    values = np.random.default_rng(0).normal(140, 15, rows.shape)
    return Image.fromarray(np.uint8(values * (np.hypot(rows - 100, columns) < 85)))


def encode_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def compress_jpeg(image, quality=80):
    return Image.open(io.BytesIO(encode_image(image, "JPEG", quality=quality))).convert(image.mode)


def paint_frame(image, color, width_px):
    painted = image.copy()
    box = 0, 0, image.width - 1, image.height - 1
    ImageDraw.Draw(painted).rectangle(box, outline=color, width=width_px)
    return painted


def paint_rectangle(image, color):
    painted = image.copy()
    ImageDraw.Draw(painted).rectangle((21, 30, 52, 57), color)
    return painted


def paint_scale_bar(image, color, caption="50 um"):
    painted = image.copy()
    draw, left, top = ImageDraw.Draw(painted), image.width - 60, image.height - 14
    draw.rectangle((left, top, left + 47, top + 3), color)
    draw.text((left + 2, top - 20), caption, color, ImageFont.load_default(14))
    return painted


def paint_field_stop(image):
    rows, columns = np.indices((image.height, image.width))
    radii = np.hypot(rows - image.height / 2, columns - image.width / 2)
    return Image.fromarray(np.asarray(image) * (radii < 0.56 * image.width)[..., None])


def paint_corners(image, color):
    """Paint the corners that a rotation would fill with `color`, without rotating `image`."""
    mask = Image.new("L", image.size, 255).rotate(12)
    return Image.composite(image, Image.new("RGB", image.size, color), mask)
