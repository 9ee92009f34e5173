"""Resizing, filtering and morphology of a single-channel NumPy array [H, W]."""

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

import jbc_kernels as kernels


def resize(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize `values` to `size` (height, width) in float32, bilinearly with antialiasing."""
    image = Image.fromarray(values.astype(np.float32))
    return np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))


def apply_separable_filter(values: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """Filter both axes of `values` with the normalised `taps`, using symmetric padding.

    The length of `taps` must be odd and at least 3. This function is twice as fast as SciPy's
    filters.
    """
    taps = (taps / taps.sum()).astype(values.dtype)
    radius = len(taps) // 2
    windows = sliding_window_view(np.pad(values, radius, "symmetric"), len(taps), axis=0)
    rows = np.einsum("hwk,k->hw", windows, taps)
    return np.correlate(rows.ravel(), taps, "same").reshape(rows.shape)[:, radius:-radius]


def label_components(mask: np.ndarray, connectivity: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """Return the label map of the connected components of `mask`, and each component's area.

    Areas are in pixels. Labels start at 1, and the background is 0. `connectivity` is 1 for
    4-connectivity, and 2 for 8-connectivity.
    """
    structure = scipy.ndimage.generate_binary_structure(2, connectivity)
    labels, component_count = scipy.ndimage.label(mask, structure)
    return labels, np.bincount(labels[mask], minlength=component_count + 1)[1:]


def remove_small_components(mask: np.ndarray, min_area: float, connectivity: int = 2) -> np.ndarray:
    """Return `mask` without the connected components of fewer than `min_area` pixels."""
    labels, areas = label_components(mask, connectivity)
    return np.append(False, areas >= min_area)[labels]


def apply_binary_opening(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return the morphological opening of `mask` with a disc of `radius` pixels.

    The image's edge does not erode objects.
    """
    disc = kernels.disc(radius)
    eroded = scipy.ndimage.binary_erosion(mask, disc, border_value=1)
    return scipy.ndimage.binary_dilation(eroded, disc)
