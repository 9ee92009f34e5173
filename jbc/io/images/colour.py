"""Measure chroma, to distinguish colour images from grayscale images."""

import numpy as np
from PIL import Image

# The maximum chroma of a grayscale image, in 8-bit levels. Compression artefacts and small captions
# stay below this threshold.
_MAX_GRAYSCALE_CHROMA = 6


def sample_pixels(image: Image.Image, size_px: int = 64, mode: str = "RGB") -> np.ndarray:
    """Return a nearest-neighbour subsample [size_px, size_px, C] of `image` in Pillow's `mode`."""
    return np.asarray(image.resize((size_px, size_px), Image.Resampling.NEAREST).convert(mode))


def compute_chroma(pixels: np.ndarray) -> np.ndarray:
    """Return the maximum minus the minimum channel of each RGB pixel in `pixels` [..., 3]."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)


def compute_mean_chroma(image: Image.Image) -> float:
    """Return the mean chroma, in 8-bit levels, of a subsample of the non-transparent pixels."""
    sample = sample_pixels(image, mode="RGBA")
    visible_pixels = sample[sample[..., -1] > 0, :-1]
    return float(compute_chroma(visible_pixels).mean()) if len(visible_pixels) else 0


def is_coloured(chromas: np.ndarray | float) -> np.ndarray:
    """Return whether each of `chromas`, in 8-bit levels, is too high for a grayscale image."""
    return np.greater(chromas, _MAX_GRAYSCALE_CHROMA)
