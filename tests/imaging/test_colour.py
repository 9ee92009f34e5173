"""Colour space conversions."""

import jax
import numpy as np
import pytest
from skimage.color import rgb2gray, rgb2lab

from jbc.imaging import colour
from tests.assertions import raises_input_error

# Cubing concentrates the samples near black, where the sRGB and CIELAB curves are linear.
RGB = np.random.default_rng(0).random((2, 30, 20, 3), np.float32) ** 3
RGB[0, 0, :8] = np.indices((2, 2, 2)).reshape(3, 8).T

parametrize_spaces = pytest.mark.parametrize(
    ("forward", "inverse"),
    [
        (colour.convert_rgb_to_lab, colour.convert_lab_to_rgb),
        (colour.convert_rgb_to_lalphabeta, colour.convert_lalphabeta_to_rgb),
    ],
)


def test_to_grey_matches_scikit_image():
    np.testing.assert_allclose(jax.jit(colour.to_grey)(RGB), rgb2gray(RGB), atol=1e-6)


def test_convert_rgb_to_lab_matches_scikit_image():
    np.testing.assert_allclose(jax.jit(colour.convert_rgb_to_lab)(RGB), rgb2lab(RGB), atol=1e-3)


def test_convert_rgb_to_lalphabeta_matches_formula_for_red():
    long, medium, short = np.log10([0.3811, 0.1967, 0.0241])
    sums = [long + medium + short, long + medium - 2 * short, long - medium]
    actual = jax.jit(colour.convert_rgb_to_lalphabeta)(np.array([1, 0, 0], np.float32))
    np.testing.assert_allclose(actual, sums / np.sqrt([3, 6, 2]), rtol=1e-5)


@parametrize_spaces
def test_conversion_round_trip_is_identity(forward, inverse):
    np.testing.assert_allclose(jax.jit(lambda x: inverse(forward(x)))(RGB), RGB, atol=2e-5)


@parametrize_spaces
def test_conversion_gradients_are_finite_at_rgb_cube_corners(forward, inverse):
    assert np.isfinite(jax.jit(jax.grad(lambda x: inverse(forward(x)).sum()))(RGB[0, 0])).all()


@pytest.mark.parametrize("images", [np.zeros((4, 4, 3), np.uint8), np.zeros((3, 4, 4), np.float32)])
def test_to_grey_rejects_integers_and_channels_first(images):
    with raises_input_error("invalid_colour_array", images.dtype, images.shape):
        colour.to_grey(images)
