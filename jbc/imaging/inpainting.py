"""Inpainting by reflection across the mask's boundary, which preserves texture."""

import numpy as np
import scipy

_MAX_REFLECTIONS = 4
# The direction to the nearest unmasked pixel is discontinuous along a rasterised slanted edge, so
# it is averaged over a window of this size.
_DIRECTION_WINDOW_PX = 25


def inpaint_by_reflection(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return uint8 `pixels` [H, W, 3] with `mask` [H, W] inpainted by reflecting nearby pixels.

    At least one pixel must lie outside `mask`.
    """
    pixels = pixels.copy()
    if mask.any():
        # Only the mask's surroundings are searched, since a scale bar is a small part of an image.
        (bounds,) = scipy.ndimage.find_objects(mask.astype(np.uint8))
        margin = min(span.stop - span.start for span in bounds)
        window = tuple(slice(max(span.start - margin, 0), span.stop + margin) for span in bounds)
        pixels[window] = _reflect_pixels(pixels[window], mask[window].copy())
    return pixels


def _reflect_pixels(pixels: np.ndarray, remaining: np.ndarray) -> np.ndarray:
    """Inpaint `pixels` inside the mask `remaining`, and return `pixels`.

    Both arrays are modified in place.
    """
    for _ in range(_MAX_REFLECTIONS):
        if not remaining.any():
            return pixels
        sources = _reflect_coordinates(remaining)
        # A pixel whose source is also masked is deferred to the next iteration.
        is_valid = ~scipy.ndimage.map_coordinates(remaining, sources, order=0, mode="mirror")
        rows, columns = np.array(remaining.nonzero())[:, is_valid]
        for plane in np.moveaxis(pixels, -1, 0):
            plane[rows, columns] = _sample_plane(plane, sources[:, is_valid])
        remaining[rows, columns] = False
    return pixels[tuple(_find_nearest_unmasked(remaining))]


def _find_nearest_unmasked(mask: np.ndarray) -> np.ndarray:
    """Return the row and column [2, H, W] of the nearest pixel outside `mask`."""
    return scipy.ndimage.distance_transform_edt(mask, return_distances=False, return_indices=True)


def _reflect_coordinates(mask: np.ndarray) -> np.ndarray:
    """Return the row and column [2, n] of each masked pixel's reflection in the mask's edge."""
    offsets = (_find_nearest_unmasked(mask) - np.indices(mask.shape)).astype(np.float32)
    distances = np.hypot(*offsets[:, mask])
    window = 1, _DIRECTION_WINDOW_PX, _DIRECTION_WINDOW_PX
    directions = scipy.ndimage.uniform_filter(offsets, window)[:, mask]
    # Where opposite edges cancel, as in a thin bar, the mean has no useful direction.
    is_coherent = np.sum(directions * offsets[:, mask], 0) > 0.9 * distances * np.hypot(*directions)
    directions = np.where(is_coherent, directions, offsets[:, mask])
    return np.array(mask.nonzero()) + 2 * distances * directions / np.hypot(*directions)


def _sample_plane(plane: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Return `plane` interpolated at `coordinates` [2, n] with cubic splines.

    Cubic splines blur less than bilinear interpolation.
    """
    values = scipy.ndimage.map_coordinates(plane, coordinates, np.float32, mode="mirror")
    return np.rint(values).clip(0, 255)
