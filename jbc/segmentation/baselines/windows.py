"""Localise tumours by applying a classifier to a sliding window."""

from collections.abc import Callable
from itertools import product

import numpy as np

_WINDOWS_PER_BATCH = 512
# A window whose gray levels span less than this range scores 0, because a classifier is not trained
# on empty background.
_MIN_INTENSITY_RANGE = 8


def compute_window_scores(
    pixels: np.ndarray, score: Callable[[np.ndarray], np.ndarray], window: int, stride: int
) -> np.ndarray:
    """Return a map [H, W] of the mean score of the sliding windows that cover each pixel.

    `pixels` is uint8 [H, W, 3]. `score` maps windows [n, height, width, 3] to scores [n]. `window`
    and `stride` are in pixels, and a window is clipped to the image's size.
    """
    row_spans, column_spans = (_list_spans(size, window, stride) for size in pixels.shape[:2])
    regions = [
        region
        for region in product(row_spans, column_spans)
        if np.ptp(pixels[region], (0, 1)).max() >= _MIN_INTENSITY_RANGE
    ]
    score_map = np.zeros(pixels.shape[:2], np.float32)
    for start in range(0, len(regions), _WINDOWS_PER_BATCH):
        batch = regions[start : start + _WINDOWS_PER_BATCH]
        scores = score(np.stack([pixels[region] for region in batch]))
        for region, window_score in zip(batch, scores, strict=True):
            score_map[region] += window_score
    score_map /= _count_coverage(row_spans)[:, None]
    score_map /= _count_coverage(column_spans)
    return score_map


def _list_spans(size_px: int, window: int, stride: int) -> list[slice]:
    """Return the window slices along an axis of `size_px`. The last slice ends at `size_px`."""
    last_start = max(size_px - window, 0)
    starts = [*range(0, last_start, stride), last_start]
    return [slice(start, min(start + window, size_px)) for start in starts]


def _count_coverage(spans: list[slice]) -> np.ndarray:
    """Count, for each pixel along an axis, the `spans` that contain that pixel."""
    return np.bincount(np.concatenate([np.arange(span.start, span.stop) for span in spans]))
