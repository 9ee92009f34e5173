import jax
import numpy as np
import pytest
from scipy.stats import entropy
from skimage.feature import graycoprops

from jbc_kernels import GLCM_FEATURE_NAMES, glcm_features

SHAPE = (3, 8, 8)


def compute_reference_features(counts):
    p = (counts + counts.T) / (2 * counts.sum())
    i, j = np.indices(p.shape) + 1
    d, s, g = abs(i - j), i + j, len(p)

    def compute_mean(values):
        return np.sum(p * values)

    def compute_skimage_property(name):
        return graycoprops(p[..., None, None], name).item()

    mu, joint, marginal = compute_mean(i), entropy(p.ravel()), entropy(p.sum(0))
    return {
        "autocorrelation": compute_mean(i * j),
        "contrast": compute_skimage_property("contrast"),
        "correlation": compute_skimage_property("correlation"),
        "correlation_raw_moments": (compute_mean(i * j) - mu**2)
        / compute_skimage_property("variance"),
        "cluster_prominence": compute_mean((s - 2 * mu) ** 4),
        "cluster_shade": compute_mean((s - 2 * mu) ** 3),
        "dissimilarity": compute_skimage_property("dissimilarity"),
        "energy": compute_skimage_property("ASM"),
        "entropy": joint,
        "inverse_difference": compute_mean(1 / (1 + d)),
        "homogeneity": compute_skimage_property("homogeneity"),
        "maximum_probability": p.max(),
        "variance": compute_skimage_property("variance"),
        "sum_average": compute_mean(s),
        "sum_variance": 4 * compute_skimage_property("variance")
        - compute_skimage_property("contrast"),
        "sum_entropy": entropy(np.bincount(s.ravel(), p.ravel())),
        "difference_variance": compute_skimage_property("contrast")
        - compute_skimage_property("dissimilarity") ** 2,
        "difference_entropy": entropy(np.bincount(d.ravel(), p.ravel())),
        "imc1": (joint - 2 * marginal) / marginal,
        "imc2": np.sqrt(1 - np.exp(-2 * (2 * marginal - joint))),
        "inverse_difference_normalised": compute_mean(1 / (1 + d / g)),
        "homogeneity_normalised": compute_mean(1 / (1 + d**2 / g**2)),
    }


def test_glcm_features_match_definitions_averaged_over_offsets(rng):
    counts = rng.integers(30, size=SHAPE) ** 2 * (rng.random(SHAPE) < 0.5)
    references = [compute_reference_features(matrix) for matrix in counts]
    assert tuple(references[0]) == GLCM_FEATURE_NAMES
    expected = np.mean([list(features.values()) for features in references], axis=0)
    np.testing.assert_allclose(glcm_features(counts), expected, rtol=1e-4, atol=1e-5)


def test_glcm_features_are_accurate_for_nearly_constant_image():
    counts = np.zeros(SHAPE, int)
    counts[:, 6:, 6:] = [[2, 5], [5, 300_000]]
    expected = list(compute_reference_features(counts[0]).values())
    np.testing.assert_allclose(glcm_features(counts), expected, rtol=5e-3)


def test_glcm_features_warn_and_are_finite_for_constant_image():
    counts = np.zeros(SHAPE, int)
    counts[:, 2, 2] = 41
    with pytest.warns(UserWarning, match="single grey level"):
        features = dict(zip(GLCM_FEATURE_NAMES, glcm_features(counts).tolist(), strict=True))
    assert np.isfinite(list(features.values())).all()
    assert [features[name] for name in ("correlation", "imc1", "imc2", "contrast")] == [1, 0, 0, 0]


def test_glcm_features_reject_empty_matrix_or_return_nan_under_jit():
    with pytest.raises(ValueError, match="no pair of pixels"):
        glcm_features(np.zeros(SHAPE, int))
    assert np.isnan(jax.jit(glcm_features)(np.zeros(SHAPE, int))).all()


def test_glcm_features_reject_non_square_matrices():
    with pytest.raises(ValueError, match="have 8 and 4"):
        glcm_features(np.ones((1, 8, 4)))
