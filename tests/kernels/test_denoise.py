import numpy as np
import pytest
from scipy import ndimage, signal

from jbc_kernels import median_filter, wiener_filter, wienmed


@pytest.mark.parametrize(
    ("size", "shape", "dtype"),
    [
        (1, (1, 2, 3), "bool"),
        (3, (2, 30, 31), "float32"),
        (5, (2, 60, 61), "uint8"),
        (9, (1, 5, 19), "int16"),
    ],
)
def test_median_filter_matches_scipy(size, shape, dtype, rng):
    x = rng.integers(40, size=shape).astype(dtype)
    actual = median_filter(x, size)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, ndimage.median_filter(x, size, axes=(1, 2)))


def apply_scipy_wiener(image, size, noise=None):
    """Apply SciPy's Wiener filter after symmetric padding, because SciPy pads with zeros."""
    if noise is None:
        noise = ndimage.generic_filter(image, np.var, size).mean()
    inner = slice(size // 2, -(size // 2))
    return signal.wiener(np.pad(image, size // 2, "symmetric"), size, noise)[inner, inner]


def test_wiener_filter_accepts_noise_variance_per_image(rng, x64, assert_close):
    x, noises = rng.random((2, 9, 11)), np.array([0.01, 0.08])
    expected = np.stack(
        [apply_scipy_wiener(image, 5, noise) for image, noise in zip(x, noises, strict=True)]
    )
    assert_close(wiener_filter(x, 5, noises), expected)


def test_wienmed_matches_scipy_on_random_offset_and_constant_images(rng):
    x = (rng.random((3, 30, 31)) * [[[1]], [[1]], [[0]]] + [[[0]], [[1000]], [[0.5]]]).astype("f")
    actual = np.asarray(wienmed(x))
    for image, result in zip(x[:2].astype(float), actual[:2], strict=True):
        np.testing.assert_allclose(
            result, ndimage.median_filter(apply_scipy_wiener(image, 3), 3), 2e-7, 1e-6
        )
    np.testing.assert_array_equal(actual[2], 0.5)


def test_filters_reject_even_size_and_negative_noise():
    with pytest.raises(ValueError, match="size must be odd"):
        median_filter(np.ones((4, 4)), 2)
    with pytest.raises(ValueError, match="noise is a variance"):
        wiener_filter(np.ones((4, 4)), noise=-1)


def test_wiener_filter_is_scale_equivariant(rng):
    x = rng.random((6, 7), np.float32)
    np.testing.assert_allclose(wiener_filter(x * 1e-9) * 1e9, wiener_filter(x), atol=1e-5)
