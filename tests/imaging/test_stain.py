"""Reinhard stain normalisation."""

import jax
import numpy as np
import pytest
from skimage.color import lab2rgb, rgb2lab

from jbc.imaging import stain
from tests.assertions import raises_input_error

reinhard = jax.jit(stain.reinhard, static_argnames="space")
compute_statistics = jax.jit(stain.compute_stain_statistics, static_argnames="space")
parametrize_spaces = pytest.mark.parametrize("space", ["lab", "lalphabeta"])

NOISE = np.random.default_rng(0).uniform(-1, 1, (2, 24, 20, 3)).astype(np.float32)
TILES = np.float32([[[[0.7, 0.4, 0.6]]], [[[0.5, 0.4, 0.7]]]]) + 0.1 * NOISE + 0.1 * NOISE[..., :1]


def test_reinhard_matches_formula_in_scikit_image_lab():
    lab, target = rgb2lab(TILES), stain.DEFAULT_TARGET["lab"]
    standardised = (lab - lab.mean((1, 2), keepdims=True)) / lab.std((1, 2), keepdims=True)
    expected = lab2rgb(standardised * target.std + target.mean)
    np.testing.assert_allclose(reinhard(TILES), expected, atol=1e-4)
    np.testing.assert_allclose(stain.reinhard(TILES, glass=True), expected, atol=1e-4)


@parametrize_spaces
def test_reinhard_matches_reference_image_statistics(space):
    target = jax.tree.map(lambda batch: batch[1], compute_statistics(TILES, space))
    normalised = reinhard(TILES, target, space)
    np.testing.assert_allclose(
        compute_statistics(normalised, space), np.stack([target] * 2, 1), atol=1e-3
    )
    np.testing.assert_allclose(normalised[1], TILES[1], atol=1e-4)


def test_default_targets_agree_between_colour_spaces():
    blank = np.full_like(TILES, 0.5)
    np.testing.assert_allclose(reinhard(blank), reinhard(blank, space="lalphabeta"), atol=0.02)


@pytest.mark.parametrize("shape", [(24, 20, 3), (1, 1, 24, 20, 3)])
def test_reinhard_accepts_any_leading_axes(shape):
    expected = reinhard(TILES)[0].reshape(shape)
    np.testing.assert_allclose(reinhard(TILES[0].reshape(shape)), expected, atol=1e-5, strict=True)


@parametrize_spaces
def test_reinhard_keeps_blank_tiles_uniform_with_finite_gradients(space):
    blank = np.stack([np.zeros_like(TILES[0]), np.ones_like(TILES[0])])
    assert np.ptp(np.asarray(reinhard(blank, space=space)), axis=(1, 2)).max() < 1e-3
    assert np.isfinite(jax.jit(jax.grad(lambda x: reinhard(x, space=space).sum()))(blank)).all()


def test_reinhard_limits_gain_on_low_contrast_noise():
    low_contrast = np.float32([0.8, 0.5, 0.7]) + 0.004 * NOISE
    gain = (
        compute_statistics(reinhard(low_contrast), "lab").std
        / compute_statistics(low_contrast, "lab").std
    )
    np.testing.assert_allclose(gain, stain.MAX_GAIN, rtol=1e-2)


@parametrize_spaces
@pytest.mark.parametrize("glass_colour", [(1, 1, 1), (0.8, 0.8, 0.8), (0.93, 0.92, 0.88)])
def test_reinhard_excludes_bare_glass(space, glass_colour):
    glass = np.minimum(np.float32(glass_colour) + 0.01 * NOISE, 1)
    normalised = np.asarray(reinhard(np.concatenate([glass, TILES], axis=1), space=space))
    np.testing.assert_array_equal(normalised[:, :24], glass)
    np.testing.assert_allclose(normalised[:, 24:], reinhard(TILES, space=space), atol=1e-4)
    np.testing.assert_array_equal(reinhard(glass, space=space), glass)


def test_reinhard_clips_output_to_unit_range():
    normalised = np.asarray(
        reinhard(TILES, stain.StainStatistics((50.0, 0.0, 0.0), (50.0, 50.0, 50.0)))
    )
    assert (normalised.min(), normalised.max()) == (0, 1)


def test_reinhard_rejects_unknown_space_and_invalid_shape():
    with raises_input_error("unknown_colour_space", "space='hsv'"):
        stain.reinhard(TILES, space="hsv")
    with raises_input_error("invalid_image_shape", (20, 3)):
        stain.reinhard(TILES[0, 0])
