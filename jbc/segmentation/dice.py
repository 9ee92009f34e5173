"""Threshold a probability map, and compute the Dice coefficient of two masks."""

import numpy as np

from jbc.imaging.planes import label_components, resize

_MIN_PEAK_PROBABILITY = 0.6


def threshold_probabilities(
    probabilities: np.ndarray, shape: tuple[int, ...], threshold: float
) -> np.ndarray:
    """Resize `probabilities` to `shape`, and return a boolean mask by hysteresis thresholding.

    A connected component above `threshold` is retained only if the component's peak probability
    exceeds 0.6.
    """
    probabilities = resize(probabilities, shape)
    labels, _ = label_components(probabilities > threshold)
    return np.isin(labels, np.unique(labels[probabilities > _MIN_PEAK_PROBABILITY]))


def compute_dice(predicted_mask: np.ndarray, ground_truth_mask: np.ndarray) -> float:
    """Return 2|A ∩ B| / (|A| + |B|) for two boolean masks, or NaN if both are empty."""
    total_area = np.count_nonzero(predicted_mask) + np.count_nonzero(ground_truth_mask)
    if not total_area:
        return np.nan
    return 2 * np.count_nonzero(predicted_mask & ground_truth_mask) / total_area
