"""Haematoxylin density, saliency maps and nuclei segmentation."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.color import rgb2hed
from skimage.draw import disk

from jbc.imaging.nuclei import (
    compute_haematoxylin_density,
    segment_nuclei_by_saliency,
    segment_nuclei_by_stain,
)
from jbc.imaging.saliency import (
    compute_frequency_tuned_saliency,
    compute_spectral_residual_saliency,
)


def draw_tissue():
    """Return an image of purple discs and a white lumen on pink, and the discs' mask."""
    pixels, expected_mask = np.full((90, 130, 3), (225, 160, 200.0)), np.zeros((90, 130), bool)
    for centre in [(15, 20), (20, 60), (50, 35), (70, 75), (75, 15), (2, 110)]:
        expected_mask[disk(centre, 9, shape=expected_mask.shape)] = True
    pixels[expected_mask] = (85, 55, 140)
    pixels[disk((55, 105), 15)] = 255
    pixels += np.random.default_rng(0).normal(0, 4, pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8), expected_mask


def compute_dice(mask, expected_mask):
    return 2 * (mask & expected_mask).sum() / (mask.sum() + expected_mask.sum())


def test_haematoxylin_density_matches_scikit_image():
    pixels, _ = draw_tissue()
    expected = rgb2hed((pixels + 1.0) / 256)[..., 0] * np.log(1e6)
    np.testing.assert_allclose(compute_haematoxylin_density(pixels), expected, atol=1e-5)


def test_segment_nuclei_detects_dark_discs_and_excludes_lumen():
    pixels, expected_mask = draw_tissue()
    assert compute_dice(segment_nuclei_by_stain(pixels), expected_mask) > 0.9
    assert compute_dice(segment_nuclei_by_saliency(pixels.mean(-1) / 255), expected_mask) > 0.9


def test_segment_nuclei_fills_small_holes_but_not_gland_lumen():
    pixels, _ = draw_tissue()
    pixels[disk((50, 35), 5)] = (225, 160, 200)
    pixels[disk((55, 105), 20)] = (85, 55, 140)
    pixels[disk((55, 105), 13)] = 255
    mask = segment_nuclei_by_stain(pixels)
    assert mask[50, 35] and mask[55, 122] and not mask[55, 105]


@pytest.mark.parametrize("noise_std", [0, 3])
def test_segment_nuclei_returns_empty_mask_on_bare_glass(noise_std):
    pixels = np.random.default_rng(0).normal(235, noise_std, (60, 70, 3)).astype(np.uint8)
    assert not segment_nuclei_by_stain(pixels).any()
    for method in ("frequency_tuned", "spectral_residual"):
        assert not segment_nuclei_by_saliency(pixels[..., 0] / 255, method).any()


def test_frequency_tuned_saliency_matches_definition():
    grey = np.random.default_rng(0).random((12, 17))
    blurred = ndimage.correlate(grey, np.outer(*2 * [[1, 4, 6, 4, 1]]) / 256)
    np.testing.assert_allclose(
        compute_frequency_tuned_saliency(grey), abs(blurred - grey.mean()), atol=1e-12
    )


def test_spectral_residual_saliency_peaks_at_small_object_on_smooth_background():
    grey = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(size=(120, 192)), 15, mode="wrap"
    )
    grey = 0.5 + 0.1 * grey / grey.std()
    grey[disk((40, 130), 5)] -= 0.2
    saliency = compute_spectral_residual_saliency(grey)
    assert np.unravel_index(saliency.argmax(), grey.shape) == pytest.approx((40, 130), abs=5)
