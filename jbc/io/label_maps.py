"""Decode a mask file to a label map: one integer for each pixel, with 0 for black or transparent.

A label is a stored gray value, a palette index, or a colour's code (see `encode_mask_value`).
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from jbc.io import dicom
from jbc.io.dicom.display import read_modality_values
from jbc.io.dicom.header import read_header
from jbc.io.frames import UnreadableImageError, open_file
from jbc.io.images import decode_image, nifti
from jbc.io.images.formats import list_page_numbers, read_page
from jbc.io.images.pixels import list_frame_numbers, translate_decoder_errors
from jbc.io.mask_syntax import MaskValue

# Added to 0xRRGGBB, so that blue (0x0000ff) differs from the gray value 255.
_COLOR_OFFSET = 2**40
# The amplitude of JPEG ringing, and the minimum color distance at which two labels remain separable
# despite ringing. Both are in 8-bit levels.
_RINGING_AMPLITUDE, _MIN_LABEL_DISTANCE = 32, 48
_MIN_NOISY_LABEL_COUNT, _MAX_PALETTE_SIZE = 4, 8
_MIN_LABEL_FRACTION, _MIN_INLIER_FRACTION = 0.02, 0.75


class LabelMap(NamedTuple):
    """A decoded mask file."""

    labels: np.ndarray
    """The integer label of each pixel, [H, W]."""
    is_lossy: bool = False
    """Whether compression or interpolation noise was removed, which makes labels approximate."""


def read_label_map(path: Path) -> LabelMap:
    """Return the label map of the mask file `path`, without compression or interpolation noise.

    Raises:
        UnreadableImageError: `path` is not a single decodable image.
    """
    with translate_decoder_errors(str(path)):
        values, palette_indices, is_jpeg = _read_stored_values(path)
    labels = _encode_colors(values) if palette_indices is None else palette_indices
    distinct_labels = find_distinct_labels(labels)
    if len(distinct_labels) >= (2 if is_jpeg else _MIN_NOISY_LABEL_COUNT):
        denoised = _remove_noise(values, is_jpeg)
        if denoised is not None:
            return LabelMap(denoised, is_lossy=True)
    return LabelMap(labels)


def find_distinct_labels(labels: np.ndarray) -> np.ndarray:
    """Return `np.unique(labels)`. Sorting only the first value of each run is much faster."""
    flat = labels.ravel()
    return np.unique(np.append(flat[0], flat[1:][flat[1:] != flat[:-1]]))


def encode_mask_value(value: MaskValue) -> int:
    """Return the label for a `value` of `--mask-value`: an integer, or a colour like "#ff0000"."""
    if isinstance(value, int):
        return value
    return int(_encode_colors(np.array([[list(bytes.fromhex(value[1:]))]]))[0, 0])


def format_label(label: int) -> str:
    """Format `label` in the syntax of `--mask-value`."""
    return f"#{label - _COLOR_OFFSET:06x}" if label >= _COLOR_OFFSET else str(label)


def match_labels(label_map: LabelMap, mask_values: tuple[MaskValue, ...]) -> list[int]:
    """Return the labels of `label_map` that match `mask_values`.

    If `label_map.is_lossy`, a small difference in colour is tolerated.
    """
    labels = find_distinct_labels(label_map.labels)
    requested = np.array([encode_mask_value(value) for value in mask_values])
    if not label_map.is_lossy:
        return [int(label) for label in labels[np.isin(labels, requested)]]
    differences = _decode_colors(labels)[:, None] - _decode_colors(requested)
    is_match = np.abs(differences).max(-1).min(-1) <= _RINGING_AMPLITUDE // 4
    return [int(label) for label in labels[is_match]]


def _read_stored_values(path: Path) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """Decode the mask file at `path`, and return (values, palette indices, is_jpeg).

    The values are integers [H, W, 1 or 3]. The second item is None unless the file has palette
    indices that are class labels.
    """
    frame_count = len(list_frame_numbers(path))
    if frame_count > 1:
        raise UnreadableImageError(
            f"the file has {frame_count} frames, but a mask must have one", code="multiple_frames"
        )
    with open_file(path) as stream:
        if dicom.is_dicom(stream):
            header = read_header(stream)
            if not str(header.tags.get("PhotometricInterpretation")).startswith("MONOCHROME"):
                return _normalize_channels(np.asarray(decode_image(path).image)), None, False
            return _normalize_channels(read_modality_values(stream, header, 0)), None, False
        if nifti.is_nifti(stream):
            return _normalize_channels(nifti.read_voxels(stream, path)[0][0][0]), None, False
        page = read_page(stream, list_page_numbers(stream)[0])
        if not isinstance(page, Image.Image):
            return _normalize_channels(page.values), None, False
        if page.mode.startswith(("I", "F")):
            return _normalize_channels(np.asarray(page)), None, False
        mode = "L" if page.mode in ("1", "L") else "RGB"
        converted = page.convert("RGBA" if page.has_transparency_data else mode)
        values = _normalize_channels(np.asarray(converted))
        indices = np.asarray(page) if page.mode == "P" else None
    if indices is not None and not _is_background_index_zero(indices, values):
        indices = None
    return values, indices, page.format == "JPEG"


def _normalize_channels(values: np.ndarray) -> np.ndarray:
    """Convert the pixel `values` to integers [H, W, 1 or 3], and set transparent pixels to 0.

    If `values` has 2 or 4 channels, the last channel is alpha.
    """
    values = np.atleast_3d(values)
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        is_probability = np.abs(values).max() <= 1 and (values != np.rint(values)).any()
        values = np.rint(values * 255 if is_probability else values).astype(np.int64)
    elif values.dtype.kind == "b":
        values = values.astype(np.uint8) * 255
    if values.shape[-1] % 2 == 0:
        values, is_drawn = values[..., :-1], values[..., -1:] > 0
        if not is_drawn.all():
            values = values * is_drawn
            if not values.any():  # An object filled with black on a transparent layer.
                return is_drawn.astype(np.uint8) * 255
    first_channel, *other_channels = np.moveaxis(values, -1, 0)
    is_gray = all(np.array_equal(first_channel, channel) for channel in other_channels)
    return values[..., :1] if is_gray else values


def _is_background_index_zero(indices: np.ndarray, colors: np.ndarray) -> bool:
    """Return whether the palette `indices` are class labels, given their `colors`.

    Annotation tools put the background at index 0, but PNG optimisers reorder the palette.
    """
    for background_level in (0, 255):
        background_indices = indices[(colors == background_level).all(-1)]
        if len(background_indices):
            # Pascal VOC's palette may show its ignore index, 255, as white.
            return int(background_indices.min()) in (0, 255)
    return True


def _encode_colors(values: np.ndarray) -> np.ndarray:
    """Convert `values` [..., 1 or 3] to labels [...]. A gray pixel's label is its level."""
    if values.shape[-1] == 1:
        return values[..., 0]
    if values.max() > 255:
        values = values >> 8
    red, green, blue = np.moveaxis(values, -1, 0)
    labels, is_color = red.astype(np.int64), (red != green) | (green != blue)
    labels[is_color] = _COLOR_OFFSET + values[is_color] @ np.array([2**16, 2**8, 1])
    return labels


def _decode_colors(labels: np.ndarray) -> np.ndarray:
    """Convert `labels` [n] to colours [n, 3]. This is the inverse of `_encode_colors`."""
    labels = labels.astype(np.int64)[:, None]
    return np.where(labels >= _COLOR_OFFSET, (labels >> np.array([16, 8, 0])) & 255, labels)


def _remove_noise(values: np.ndarray, is_jpeg: bool) -> np.ndarray | None:
    """Return labels [H, W] that assign each pixel of `values` to the nearest region colour.

    The result is None if the other colours are not noise, but distinct labels or a natural image.
    """
    if values.min() < 0 or np.ptp(values) < _MIN_LABEL_DISTANCE:
        return None
    exact_labels = _encode_colors(values)
    colors = (values // 257 if values.max() > 255 else values).astype(np.int16)
    palette = _find_region_colors(colors)
    if not 2 <= len(palette) <= _MAX_PALETTE_SIZE:
        return None
    nearest = np.zeros(exact_labels.shape, np.uint8)
    distances = np.full(exact_labels.shape, np.iinfo(np.int16).max, np.int16)
    for index, color in enumerate(palette):
        distance = np.abs(colors - color).sum(-1, dtype=np.int16)
        nearest[distance < distances] = index
        np.minimum(distances, distance, out=distances)
    if np.mean(distances <= _RINGING_AMPLITUDE * colors.shape[-1]) < _MIN_INLIER_FRACTION:
        return None
    if not is_jpeg and _has_other_regions(exact_labels, nearest):
        return None
    palette[palette < _RINGING_AMPLITUDE // 2] = 0
    palette[palette > 255 - _RINGING_AMPLITUDE // 2] = 255
    return _encode_colors(palette)[nearest]


def _find_region_colors(colors: np.ndarray) -> np.ndarray:
    """Return the well-separated colours [k, C] of locally uniform pixels, most frequent first."""
    center, is_uniform = colors[1:-1, 1:-1], True
    for neighbor in (colors[:-2, 1:-1], colors[2:, 1:-1], colors[1:-1, :-2], colors[1:-1, 2:]):
        is_uniform &= np.abs(neighbor - center).max(-1) <= _RINGING_AMPLITUDE // 4
    labels, counts = np.unique(_encode_colors(center)[is_uniform], return_counts=True)
    candidates = _decode_colors(labels)[:, : colors.shape[-1]].astype(np.int16)
    palette: list[np.ndarray] = []
    min_count = 0.0
    while len(counts) and len(palette) <= _MAX_PALETTE_SIZE:
        color = candidates[counts.argmax()]
        is_near = np.abs(candidates - color).max(-1) < _MIN_LABEL_DISTANCE
        if counts[is_near].sum() >= min_count:
            palette.append(color)
        candidates, counts = candidates[~is_near], counts[~is_near]
        min_count = min_count or _MIN_LABEL_FRACTION * counts.sum()
    if len(palette) == 1:  # The object is too small to have a uniform pixel.
        pixels = colors.reshape(-1, colors.shape[-1])
        palette.append(pixels[np.abs(pixels - palette[0]).sum(-1).argmax()])
    return np.array(palette)


def _has_other_regions(exact_labels: np.ndarray, clusters: np.ndarray) -> bool:
    """Return whether `exact_labels` contains regions that `clusters` would merge.

    A pixel is a residual if its label is not the most frequent label of its cluster. The result is
    False if the residuals are mostly isolated pixels, which indicate noise, and True if there are
    no residuals.
    """
    is_residual = np.zeros(clusters.shape, bool)
    for cluster in find_distinct_labels(clusters):
        in_cluster = clusters == cluster
        labels, counts = np.unique(exact_labels[in_cluster], return_counts=True)
        is_residual |= in_cluster & (exact_labels != labels[counts.argmax()])
    corner = exact_labels[:-1, :-1]
    is_constant = (corner == exact_labels[1:, :-1]) & (corner == exact_labels[:-1, 1:])
    is_residual = is_residual[:-1, :-1]
    return not is_residual.any() or bool(is_constant[is_residual].mean() > 0.5)
