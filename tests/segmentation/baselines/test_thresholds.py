import numpy as np
import pytest
from skimage.draw import disk
from skimage.filters import threshold_multiotsu

from jbc.segmentation.baselines.thresholds import find_thresholds, segment_by_thresholds
from jbc.segmentation.dice import compute_dice


def compute_reference_variance(gray, thresholds):
    classes = np.digitize(gray, thresholds, right=True)
    return gray.var() - sum((classes == k).mean() * gray[classes == k].var() for k in range(3))


@pytest.mark.parametrize("seed", range(6))
def test_find_thresholds_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    means = rng.choice(rng.uniform(20, 235, 4), (60, 70), p=rng.dirichlet([2] * 4))
    gray = rng.normal(means, 12).clip(0, 255).astype(np.uint8)
    optimal_variance = compute_reference_variance(gray, threshold_multiotsu(gray))
    assert compute_reference_variance(gray, find_thresholds(gray)) >= 0.999 * optimal_variance


def test_segment_by_thresholds_returns_largest_filled_component():
    gray, ground_truth_mask = np.full((100, 120), 15.0), np.zeros((100, 120), bool)
    gray[disk((50, 60), 45)] = 100
    ground_truth_mask[disk((45, 70), 14)] = True
    gray[ground_truth_mask] = gray[disk((70, 35), 6)] = gray[45, 20:60] = 210
    gray[disk((45, 70), 4)] = 100
    gray = np.random.default_rng(0).normal(gray, 8).clip(0, 255).astype(np.uint8)
    assert compute_dice(segment_by_thresholds(gray), ground_truth_mask) > 0.98


@pytest.mark.parametrize(("background_level", "foreground_level"), [(0, 255), (100, 140)])
def test_segment_by_thresholds_handles_two_gray_levels(background_level, foreground_level):
    gray = np.full((40, 40), background_level, np.uint8)
    gray[disk((20, 20), 9)] = foreground_level
    assert compute_dice(segment_by_thresholds(gray), gray == foreground_level) > 0.98
