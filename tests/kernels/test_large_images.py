"""Strips and chunks must not change any result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jbc_kernels as kernels
from jbc_kernels import _pair_counts, _strips

# This shape is unique to this file, so no program compiled without strips is reused.
SHAPE = (2, 203, 13)


@pytest.fixture
def tall_images(monkeypatch, rng):
    monkeypatch.setattr(_strips, "STRIP_ELEMENTS", 1)
    monkeypatch.setattr(_pair_counts, "_CHUNK_PIXELS", 400)
    return rng.random(SHAPE, np.float32)


def run_with_cpu_loop(kernel, images):
    traced = jax.jit(kernel).trace(images)
    assert "while" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "while" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    return traced.lower().compile()(images)


def test_filters_in_strips_match_scipy(tall_images, assert_close):
    median = ndimage.median_filter(tall_images, 3, axes=(1, 2))
    assert_close(run_with_cpu_loop(kernels.median_filter, tall_images), median, 0)

    footprint = np.array([[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 0], [0, 1, 1]], bool)
    opened = ndimage.grey_opening(tall_images, footprint=footprint[None])
    assert_close(run_with_cpu_loop(lambda x: kernels.opening(x, footprint), tall_images), opened, 0)

    mean, square = (
        ndimage.uniform_filter(tall_images.astype(float) ** n, (1, 3, 3)) for n in (1, 2)
    )
    variance = square - mean**2
    gain = np.maximum(1 - variance.mean((1, 2), keepdims=True) / variance, 0)
    assert_close(
        run_with_cpu_loop(kernels.wiener_filter, tall_images),
        mean + (tall_images - mean) * gain,
        1e-5,
    )


@pytest.mark.parametrize(("mode", "rows"), [("symmetric", 203), ("smooth", 202)])
def test_dwt2_in_strips_matches_pywavelets(tall_images, mode, rows, assert_close):
    import pywt

    actual = run_with_cpu_loop(lambda x: kernels.dwt2(x, "db2", mode), tall_images[:, :rows])
    assert_close(actual, pywt.dwt2(tall_images[:, :rows], "db2", mode), 1e-5)


def test_modwt2_in_strips_matches_pywavelets_and_has_correct_gradient(tall_images, assert_close):
    import pywt

    def transform(x):
        return kernels.modwt2(x, "db2", 2)

    images = tall_images[:, :200, :12]
    expected = pywt.swt2(images, "db2", 2, norm=True, trim_approx=True)
    assert_close(run_with_cpu_loop(transform, images), expected, 1e-5)
    energy = jax.grad(lambda x: sum(jnp.sum(band**2) for band in jax.tree.leaves(transform(x))))
    assert_close(jax.jit(energy)(images), 2 * images, 1e-5)


def test_glcm_in_chunks_matches_scikit_image(tall_images):
    from skimage.feature import graycomatrix

    levels = (4 * tall_images).astype(np.uint8)
    counts = run_with_cpu_loop(lambda x: kernels.glcm(x, 4, [(1, -1), (-2, 0)]), levels)
    for image, actual in zip(levels, np.asarray(counts), strict=True):
        expected = graycomatrix(image, [1, 2], [3 * np.pi / 4, -np.pi / 2], 4)
        np.testing.assert_array_equal(actual, [expected[..., 0, 0], expected[..., 1, 1]])
