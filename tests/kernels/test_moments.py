import jax
import numpy as np
import pytest
from scipy import stats

from jbc_kernels import band_statistics

SHAPE = (2, 33, 47)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-12, 0), (1e12, 0), (1, 1000)])
def test_band_statistics_match_scipy_at_any_scale(scale, offset, rng):
    band = (scale * rng.standard_t(5, SHAPE) + offset).astype(np.float32)
    magnitudes = np.abs(band.astype(float)).reshape(2, -1)
    expected = [
        magnitudes.mean(1),
        magnitudes.var(1),
        stats.skew(magnitudes, 1),
        stats.kurtosis(magnitudes, 1, fisher=False),
    ]
    np.testing.assert_allclose(band_statistics(band), np.transpose(expected), rtol=1e-4)


@pytest.mark.parametrize("value", [0, -0.7])
def test_constant_band_has_zero_higher_moments_and_finite_gradient(value):
    band = np.full(SHAPE, value, np.float32)
    np.testing.assert_allclose(band_statistics(band), [[abs(value), 0, 0, 0]] * 2, rtol=1e-6)
    assert np.isfinite(jax.grad(lambda x: band_statistics(x).sum())(band)).all()


def test_band_statistics_do_not_overflow_on_minimum_integer():
    assert band_statistics(np.full((1, 1), -128, np.int8))[0] == 128
