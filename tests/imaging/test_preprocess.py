"""Greyscale conversion and filters in `preprocess`."""

import chex
import jax
import numpy as np
from scipy import ndimage
from skimage.color import rgb2gray
from skimage.morphology import disk

import jbc_kernels as kernels
from jbc.imaging.preprocess import PreprocessOptions, preprocess

PIXELS = np.random.default_rng(0).integers(256, size=(2, 20, 24, 3), dtype=np.uint8)
jitted_preprocess = jax.jit(preprocess, static_argnums=1)


def test_preprocess_converts_to_grey_then_applies_filters_in_order():
    grey = rgb2gray(PIXELS[0])
    median = ndimage.median_filter(grey, 3)
    white_tophat, black_tophat = (
        apply_tophat(median, footprint=disk(7))
        for apply_tophat in (ndimage.white_tophat, ndimage.black_tophat)
    )
    images = jitted_preprocess(PIXELS, PreprocessOptions(grey=True, filters=["median", "hats"]))
    expected = np.clip(median + white_tophat - black_tophat, 0, 1)
    np.testing.assert_allclose(images[0], np.dstack(3 * [expected]), atol=1e-5)


def test_preprocess_filters_colour_channels_separately():
    images = jitted_preprocess(PIXELS, PreprocessOptions(filters=["wienmed"]))
    chex.assert_shape(images, PIXELS.shape)
    np.testing.assert_allclose(images[1, ..., 2], kernels.wienmed(PIXELS[1, ..., 2] / 255), 1e-4)
