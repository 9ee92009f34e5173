"""Winograd convolution, compared with its definition."""

import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from jbc.nn import winograd


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((1, 1, 2, 1), np.float64, 1e-12),
        ((2, 8, 7, 3), np.float64, 1e-12),
        ((3, 13, 18, 64), np.float32, 2e-5),
    ],
)
def test_winograd_convolve_matches_direct_convolution(shape, dtype, tolerance):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, dtype)
    kernel = rng.standard_normal((3, 3, shape[-1], 5), dtype)
    windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    expected = np.einsum("nhwirc,rcio->nhwo", windows, kernel, dtype=np.float64)
    with jax.enable_x64(dtype == np.float64):
        actual = winograd.convolve(x, winograd.transform_kernel(kernel))
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
