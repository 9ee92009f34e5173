"""Nuclear morphology features, compared with scikit-image."""

import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import label, regionprops

from jbc.features.shapes import NUCLEAR_FEATURE_NAMES, compute_nuclear_features, measure_nuclei


@pytest.mark.parametrize("blur_sigma", [0.5, 1.5, 4])
def test_measure_nuclei_matches_regionprops(blur_sigma):
    grey = np.random.default_rng(0).random((70, 90))
    smoothed = ndimage.gaussian_filter(grey, blur_sigma)
    mask = smoothed > np.quantile(smoothed, 0.7)
    regions = regionprops(label(mask), grey)
    expected = [
        [
            region.area,
            region.perimeter,
            4 * np.pi * region.area / region.perimeter**2 if region.perimeter else 0,
            region.eccentricity,
            region.axis_major_length,
            region.axis_minor_length,
            region.solidity,
            region.extent,
            region.intensity_mean,
        ]
        for region in regions
    ]
    nuclei = measure_nuclei(mask, grey)
    np.testing.assert_allclose(nuclei.measures, expected, atol=1e-6)
    np.testing.assert_allclose(nuclei.centroids, [region.centroid for region in regions])

    features = dict(zip(NUCLEAR_FEATURE_NAMES, compute_nuclear_features(nuclei), strict=True))
    assert features["solidity_std"] == pytest.approx(
        np.std([region.solidity for region in regions])
    )
    assert (features["count"], features["area_fraction"]) == (len(regions), mask.mean())
