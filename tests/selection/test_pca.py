import numpy as np
import pytest

from jbc.encoders.feature_set import FeatureSet
from jbc.selection.pca import ReductionOptions, compute_pca_axes, find_outliers, fit_projection

TABLE = np.random.default_rng(0).normal(size=(80, 6)) * [9, 5, 3, 0.3, 0.2, 0.1] + 7


def test_pca_axes_are_leading_covariance_eigenvectors():
    axes, variances = compute_pca_axes(TABLE, 0.95)
    values, vectors = np.linalg.eigh(np.cov(TABLE.T))
    np.testing.assert_allclose(variances, values[:2:-1])
    np.testing.assert_allclose(np.abs(axes), np.abs(vectors[:, :2:-1]), atol=1e-9)
    assert (axes.max(0) == np.abs(axes).max(0)).all()


def test_fit_projection_appends_eigen_images_and_ignores_unselected_features():
    features = np.random.default_rng(1).normal(size=(80, 3)) * [1, 1e3, 1]
    inputs = FeatureSet.from_arrays({"features": features, "thumbnails.grey": TABLE})
    options = ReductionOptions(eigen_images=0.95, pca=1)
    projection = fit_projection(inputs, np.array([True, True, False]), options)
    components = projection.apply(inputs)
    assert components.shape == (80, 2 + 3)
    np.testing.assert_allclose(np.corrcoef(components.T), np.eye(5), atol=1e-5)
    assert components.std() == pytest.approx(1, rel=1e-5)
    assert not projection.scale[2].any()


def test_find_outliers_is_per_class_and_capped():
    labels = np.arange(80) % 2
    vectors = np.random.default_rng(2).uniform(size=(80, 8)) + 50 * labels[:, None]
    assert not find_outliers(vectors, labels, 0.05).any()
    vectors[[0, 2, 4], [0, 1, 2]] += 90, 60, 3
    vectors[1] -= 50
    assert np.flatnonzero(find_outliers(vectors, labels, 0.05)).tolist() == [0, 1, 2]
