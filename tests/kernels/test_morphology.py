import jax
import numpy as np
import pytest
from scipy import ndimage
from skimage import morphology

import jbc_kernels as kernels

ASYMMETRIC_FOOTPRINT = np.array([[1, 0, 0, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 1, 1]], bool)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("erosion", "float32"), ("dilation", "int16"), ("opening", "bool"), ("closing", "uint8")],
)
def test_morphology_matches_scipy_for_asymmetric_footprint(name, dtype, rng):
    x = rng.integers(9, size=(9, 12)).astype(dtype)
    actual = getattr(kernels, name)(x, ASYMMETRIC_FOOTPRINT)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(
        actual, getattr(ndimage, f"grey_{name}")(x, footprint=ASYMMETRIC_FOOTPRINT)
    )


@pytest.mark.parametrize("name", ["white_tophat", "black_tophat"])
def test_tophats_match_scikit_image(name, rng):
    x = rng.integers(256, size=(12, 15), dtype=np.uint8)
    expected = getattr(morphology, name)(x, morphology.disk(2))
    np.testing.assert_array_equal(getattr(kernels, name)(x, 2), expected)


def test_hat_contrast_defaults_to_disc_of_radius_seven(rng):
    x, disc = rng.random((24, 40), np.float32) / 2 + 0.2, morphology.disk(7)
    expected = x + morphology.white_tophat(x, disc) - morphology.black_tophat(x, disc)
    np.testing.assert_allclose(kernels.hat_contrast(x), expected.clip(0, 1), atol=1e-6)


def test_erosion_accepts_footprint_larger_than_image(rng):
    x = rng.random((3, 4), np.float32)
    np.testing.assert_array_equal(kernels.erosion(x, np.ones((17, 1))), np.tile(x.min(0), (3, 1)))


@pytest.mark.parametrize(
    ("footprint", "message"),
    [(np.ones((3, 4)), "Axis 1 .* must be odd"), (np.zeros((3, 3)), "true pixel"), (1.5, "radius")],
)
def test_erosion_rejects_invalid_footprint(footprint, message):
    with pytest.raises(ValueError, match=message):
        kernels.erosion(np.ones((4, 4)), footprint)


def test_hat_contrast_rejects_integer_images():
    with pytest.raises(ValueError, match="floats in"):
        kernels.hat_contrast(np.ones((4, 4), np.uint8))


def test_tophat_rejects_signed_integer_overflow():
    impulse = np.full((5, 5), -100, np.int8)
    impulse[2, 2] = 20
    assert kernels.white_tophat(impulse, 1)[2, 2] == kernels.black_tophat(-impulse, 1)[2, 2] == 120
    impulse[2, 2] = 100
    with pytest.raises(ValueError, match="overflows int8"):
        kernels.white_tophat(impulse, 1)


def test_hat_contrast_warns_outside_unit_range():
    with pytest.warns(UserWarning, match="from 0 to 255"):
        kernels.hat_contrast(255 * np.eye(5), 1)


@pytest.mark.parametrize(
    ("kernel", "reducer"), [(kernels.erosion, np.min), (kernels.dilation, np.max)]
)
def test_integer_key_comparison_matches_float_values_and_gradients(kernel, reducer, rng):
    x, row = rng.normal(size=(2, 12)).astype(np.float32), np.ones((1, 3), bool)
    x[1, [1, 5, 9]] = np.nan, -np.inf, np.inf
    slice_windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, ((0, 0), (1, 1)), "edge"), 3, 1
    )
    np.testing.assert_array_equal(kernel(x, row), reducer(slice_windows, axis=-1))
    gradient = jax.jit(jax.grad(lambda x: kernel(x, row).sum()))(x[:1])
    np.testing.assert_allclose(
        gradient[0], (x[0, :, None] == reducer(slice_windows[0], axis=-1)).sum(1)
    )
