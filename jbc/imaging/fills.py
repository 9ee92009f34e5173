"""Detection of flat fills: field stops, the corners of a rotated image, rectangles and scale bars.

The distance between two colors is the largest absolute channel difference, in 8-bit levels.
"""

import math
from collections.abc import Iterator

import numpy as np
import scipy
import skimage

from jbc.imaging.planes import remove_small_components

# Tolerances on a fill's color: for rounding, for mild JPEG ringing and for strong JPEG ringing.
_TOLERANCES = 2, 16, 40
# The minimum color distance between a fill and its surroundings. It is higher in a scan, because
# ultrasound saturates along the skin, in thin white lines that have bright surroundings.
_MIN_EDGE_DISTANCE, _MIN_SCAN_EDGE_DISTANCE = 16, 80
_MIN_AREA_PX, _MIN_IRREGULAR_AREA_PX, _MAX_HOLE_AREA_PX = 48, 400, 1000
# These limits bound the running time on a large or complex image.
_MAX_CANDIDATE_COLORS, _MAX_REGIONS, _MAX_SEARCHED_PIXELS = 4, 32, 2048**2
_EDGE_LENGTH_PX, _EDGE_WIDTH_PX, _MIN_EDGE_STEP = 24, 2, 24
_BLOCK_PX = 8
_MAX_BLACK_LEVEL, _MIN_GLASS_LEVEL, _MIN_WHITE_LEVEL = 32, 140, 245
_MIN_SATURATED_CHROMA = 96
_MIN_SHAPE_AGREEMENT, _MIN_BAR_BODY_FRACTION = 0.95, 0.6
_MIN_BAR_THICKNESS_PX = 2
_MAX_HALO_PX, _CAPTION_RADIUS_PX = 32, 48

Window = tuple[slice, slice]


def find_fills(pixels: np.ndarray, is_stained: bool) -> np.ndarray:
    """Return a mask [H, W] of the fills in uint8 `pixels` [H, W, 3], including blurred edges.

    Bare glass, air and cysts are uniform too, so a fill of such a color must have a geometric
    shape. Unless `is_stained`, only white or saturated scale bars are detected.
    """
    height, width = pixels.shape[:2]
    step = math.ceil(math.sqrt(height * width / _MAX_SEARCHED_PIXELS))
    if step == 1:
        return _search_fills(pixels, is_stained)
    mask = _search_fills(pixels[::step, ::step], is_stained)
    return mask.repeat(step, 0).repeat(step, 1)[:height, :width]


def _search_fills(pixels: np.ndarray, is_stained: bool) -> np.ndarray:
    """Return a mask [H, W] of the fills in `pixels`, searching at full resolution."""
    planes = np.moveaxis(pixels, -1, 0).astype(np.int16, order="C")
    mask = np.zeros(pixels.shape[:2], bool)
    min_edge_distance = _MIN_EDGE_DISTANCE if is_stained else _MIN_SCAN_EDGE_DISTANCE
    for color in _list_candidate_colors(planes, is_stained):
        distances = np.abs(planes - color[:, None, None]).max(0)
        for tolerance in _TOLERANCES:
            for window, region in _list_flat_regions(distances, tolerance):
                if mask[window][region].mean() > _MIN_SHAPE_AGREEMENT:
                    continue
                is_bar = _is_bar(region, color)
                is_fill = is_bar or (
                    is_stained and _is_fill_shape(region, distances[window], color)
                )
                if not is_fill:
                    continue
                has_soft_edge = _is_black(color) and not is_bar
                min_step = 1.5 * tolerance + min_edge_distance
                if has_soft_edge or _has_sharp_edge(region, distances[window], min_step):
                    mask[window] |= _add_halo(region, distances[window])
                    if is_bar and is_stained:
                        mask[window] |= _find_caption(region, distances[window], color)
    # Small holes in a fill are letters or ringing, which inpainting would copy.
    return (
        ~remove_small_components(~mask, _MAX_HOLE_AREA_PX, connectivity=1) if mask.any() else mask
    )


def _is_black(color: np.ndarray) -> bool:
    return bool(color.max() <= _MAX_BLACK_LEVEL)


def _is_glass_color(colors: np.ndarray) -> np.ndarray:
    """Return whether each of `colors` [3, ...] is pale but not white."""
    return (colors.min(0) >= _MIN_GLASS_LEVEL) & (colors.min(0) < _MIN_WHITE_LEVEL)


def _is_annotation_color(color: np.ndarray) -> bool:
    return bool(color.min() >= _MIN_WHITE_LEVEL or np.ptp(color) >= _MIN_SATURATED_CHROMA)


def _list_candidate_colors(planes: np.ndarray, is_stained: bool) -> list[np.ndarray]:
    """Return the most frequent colors of straight edges and, if `is_stained`, of flat areas."""
    edge_colors = [_sample_edge_colors(planes), _sample_edge_colors(planes.swapaxes(1, 2))]
    sources = [np.hstack(edge_colors)]
    if is_stained:
        corner_colors = planes[:, [0, 0, -1, -1], [0, -1, 0, -1]]
        black_corners = corner_colors[:, corner_colors.max(0) <= _MAX_BLACK_LEVEL]
        sources += [_sample_block_colors(planes), black_corners]
    colors: list[np.ndarray] = []
    for samples in sources:
        for _ in range(_MAX_CANDIDATE_COLORS):
            if not samples.size:
                break
            bins = np.ravel_multi_index(tuple(samples // 8), (32, 32, 32))
            color = np.median(samples[:, bins == np.bincount(bins).argmax()], 1).astype(np.int16)
            samples = samples[:, np.abs(samples - color[:, None]).max(0) > _TOLERANCES[1]]
            is_new = all(np.abs(color - other).max() > _TOLERANCES[0] for other in colors)
            if is_new and (is_stained or _is_annotation_color(color)):
                colors.append(color)
    return colors


def _sample_edge_colors(planes: np.ndarray) -> np.ndarray:
    """Return the colors [3, n] of uniform horizontal runs that lie beside a strong edge."""
    run_px, offset = _EDGE_LENGTH_PX // 2, _EDGE_WIDTH_PX
    # `runs` is [sample, channel, row, run]. An edge of _EDGE_LENGTH_PX covers at least one run.
    end = planes.shape[2] // run_px * run_px
    runs = np.stack([planes[..., start:end:run_px] for start in range(0, run_px, 2)])
    is_edge = np.abs(runs[:, :, offset:] - runs[:, :, :-offset]).max(1).min(0) > _MIN_EDGE_STEP
    is_edge = np.pad(is_edge, ((offset, offset), (0, 0)))
    adjoins_edge = is_edge[offset:] | is_edge[:-offset]
    color_ranges = np.ptp(runs, axis=0).max(0)
    # A nucleus may contain one nearly uniform run, but not two in a row or an exactly uniform one.
    is_uniform = adjoins_edge & (color_ranges <= _TOLERANCES[1])
    is_long = np.pad(is_uniform[:, 1:] & is_uniform[:, :-1], ((0, 0), (0, 1)))
    is_exact = adjoins_edge & (color_ranges <= _TOLERANCES[0])
    return np.median(runs[:, :, is_long | is_exact], axis=0).astype(np.int16)


def _sample_block_colors(planes: np.ndarray) -> np.ndarray:
    """Return the colors [3, n] of the pixel blocks in `planes` [3, H, W] that may belong to a fill.

    Such a block is either uniform and not the color of bare glass, or black with noise.
    """
    height, width = (size // _BLOCK_PX * _BLOCK_PX for size in planes.shape[1:])
    offsets = range(0, _BLOCK_PX, 3)
    samples = np.stack(
        [planes[:, y:height:_BLOCK_PX, x:width:_BLOCK_PX] for y in offsets for x in offsets]
    )
    is_flat = np.ptp(samples, axis=0).max(0) <= _TOLERANCES[0]
    is_black = samples.max((0, 1)) <= _MAX_BLACK_LEVEL
    colors = np.median(samples[:, :, is_flat | is_black], axis=0).astype(np.int16)
    return colors[:, ~_is_glass_color(colors)]


def _list_flat_regions(
    distances: np.ndarray, tolerance: int
) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield the window and mask of each region whose `distances` are within `tolerance`.

    At least half of the region must be within a third of `tolerance`.
    """
    is_close = distances <= tolerance
    labels, _ = scipy.ndimage.label(is_close)
    areas = np.bincount(labels[is_close], minlength=1)
    core_areas = np.bincount(labels[distances <= tolerance // 3], minlength=len(areas))
    selected = np.flatnonzero((areas >= _MIN_AREA_PX) & (2 * core_areas >= areas))
    boxes = scipy.ndimage.find_objects(labels) if len(selected) else []
    for label in selected[np.argsort(-areas[selected], kind="stable")][:_MAX_REGIONS]:
        rows, columns = (
            slice(max(span.start - _CAPTION_RADIUS_PX, 0), span.stop + _CAPTION_RADIUS_PX)
            for span in boxes[label - 1]
        )
        yield (rows, columns), labels[rows, columns] == label


def _crop_to_region(region: np.ndarray) -> np.ndarray:
    return region[np.ix_(region.any(1), region.any(0))]


def _count_touched_sides(region: np.ndarray) -> int:
    """Count the sides of the image that the mask `region` touches.

    `region` is cropped with a margin, so a True element on the array's edge is also on the image's
    edge.
    """
    return sum(bool(edge.any()) for edge in (region[0], region[-1], region[:, 0], region[:, -1]))


def _is_bar(region: np.ndarray, color: np.ndarray) -> bool:
    """Return whether the mask `region` has the shape of a scale bar.

    A scale bar is thin and axis-aligned, may have tick marks, and does not touch the image's edge.
    """
    if _count_touched_sides(region):
        return False
    cropped = _crop_to_region(region)
    if len(cropped) > cropped.shape[1]:
        cropped = cropped.T
    body = cropped[cropped.mean(1) >= _MIN_SHAPE_AGREEMENT]
    # A cleft in the tissue may be thin and straight too, but it tapers.
    min_body_fraction = _MIN_SHAPE_AGREEMENT if _is_glass_color(color) else _MIN_BAR_BODY_FRACTION
    return bool(
        len(body) >= _MIN_BAR_THICKNESS_PX
        and body.shape[1] >= max(_EDGE_LENGTH_PX, 4 * len(body))
        and body.sum() >= min_body_fraction * cropped.sum()
    )


def _is_fill_shape(region: np.ndarray, distances: np.ndarray, color: np.ndarray) -> bool:
    """Return whether the size, shape and flatness of `region` in stained tissue indicate a fill."""
    is_dark_corner = _count_touched_sides(region) >= 2 and color.min() < _MIN_GLASS_LEVEL
    if region.sum() < _MIN_IRREGULAR_AREA_PX and not is_dark_corner:
        return False
    if _is_black(color):
        return True
    if np.median(distances[region]) > _TOLERANCES[0]:
        return False
    if color.min() < _MIN_GLASS_LEVEL:
        return True
    # Glass around a tissue fragment is also rectangular, but touches more than two image sides.
    if _count_touched_sides(region) > 2:
        return False
    # The letters of a text label are holes in its background rectangle.
    solid = scipy.ndimage.binary_fill_holes(_crop_to_region(region))
    is_rectangle = solid.mean() >= _MIN_SHAPE_AGREEMENT and region.sum() > solid.sum() / 2
    return bool(is_rectangle or (color.min() >= _MIN_WHITE_LEVEL and _is_corner_triangle(region)))


def _is_corner_triangle(region: np.ndarray) -> bool:
    """Return whether `region` is a right triangle in an image corner, as rotation produces."""
    cropped = _crop_to_region(region)
    rows, columns = (np.linspace(0, 1, size) for size in cropped.shape)
    triangle = rows[:, None] + columns <= 1
    # The hypotenuse may be off by one pixel on average.
    for axes in ((), (0,), (1,), (0, 1)):
        if np.flip(region, axes)[0, 0]:
            return bool(np.sum(np.flip(cropped, axes) != triangle) <= max(cropped.shape))
    return False


def _has_sharp_edge(region: np.ndarray, distances: np.ndarray, min_step: float) -> bool:
    """Return whether the median of `distances` just outside `region` is at least `min_step`."""
    ring = _dilate(region, _EDGE_WIDTH_PX) & ~_dilate(region, _EDGE_WIDTH_PX - 1)
    return bool(ring.any() and np.median(distances[ring]) >= min_step)


def _dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    return scipy.ndimage.maximum_filter(mask, 2 * radius + 1)


def _add_halo(region: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return `region` dilated to cover the blurred edge, where the color `distances` increase."""
    depths = scipy.ndimage.distance_transform_cdt(~region).clip(max=_MAX_HALO_PX + 1).ravel()
    profile = np.bincount(depths, distances.ravel()) / np.bincount(depths).clip(1)
    radius = 1
    while radius + 3 < len(profile) and profile[radius + 1] < 0.95 * profile[radius + 3]:
        radius += 1
    # The tail of a soft edge is too faint to measure against the tissue's variation.
    return depths.reshape(region.shape) <= min(radius * 3 // 2, _MAX_HALO_PX)


def _find_caption(bar: np.ndarray, distances: np.ndarray, color: np.ndarray) -> np.ndarray:
    """Return a mask of the caption of the scale `bar`: small nearby regions of the same `color`."""
    # JPEG shifts the color of thin strokes, but glass lies close to a white bar's color.
    tolerance = _TOLERANCES[1] if color.min() >= _MIN_GLASS_LEVEL else _TOLERANCES[2]
    labels = skimage.measure.label((distances <= 2 * tolerance) & ~bar)
    letters = np.zeros_like(bar)
    for label in np.unique(labels[(distances <= tolerance) & (labels > 0)]):
        region = labels == label
        if max(_crop_to_region(region).shape) <= _CAPTION_RADIUS_PX:
            letters |= region
    return _dilate(letters, 1)
