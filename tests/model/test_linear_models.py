import numpy as np
import pytest

from jbc.model.linear_models import compute_principal_axes


@pytest.mark.parametrize("shape", [(5, 30), (30, 5)])
def test_compute_principal_axes_matches_svd(shape):
    rows = np.random.default_rng(0).normal(size=shape)
    axes, mean_squares = compute_principal_axes(rows, 3)
    _, singular_values, right_vectors = np.linalg.svd(rows)
    np.testing.assert_allclose(np.abs(right_vectors[:3] @ axes), np.eye(3), atol=1e-8)
    np.testing.assert_allclose(mean_squares, singular_values[:3] ** 2 / len(rows))
