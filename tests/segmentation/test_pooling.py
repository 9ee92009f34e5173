import numpy as np
import pytest

from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.tokens import GRIDS
from jbc.segmentation import pooling


@pytest.mark.parametrize("peak_probability", [1.0, 0.0])
def test_add_lesion_features_pools_under_mask_or_uniformly(monkeypatch, peak_probability):
    probabilities = np.zeros((8, 12), np.float32)
    probabilities[4:, :4] = peak_probability
    monkeypatch.setattr(pooling, "predict_mask_probabilities", lambda *_: probabilities)
    grid = np.random.default_rng(0).normal(size=(2, 3, 4))
    features = FeatureSet.from_arrays({GRIDS: np.array([[grid, grid[:, ::-1]]])})
    (vector,) = pooling.add_lesion_features(features, [{}])[pooling.LESION]
    expected = grid[1, 0] if peak_probability else grid.mean((0, 1))
    np.testing.assert_allclose(vector, expected, atol=1e-4)
