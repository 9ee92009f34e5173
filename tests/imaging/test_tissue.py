"""Tile selection, scale estimation and stain augmentation on synthetic H&E images."""

import chex
import numpy as np
import pytest
import scipy
from PIL import Image

from jbc.imaging.planes import apply_separable_filter
from jbc.imaging.tissue import augment_stain, estimate_mpp, select_nuclei_tiles

STROMA, NUCLEUS = np.array([[235, 170, 210], [80, 50, 140]])


def draw_slide(size, centres, radius):
    is_background = np.ones(size, bool)
    is_background[tuple(np.transpose(centres).astype(int))] = False
    is_nucleus = scipy.ndimage.distance_transform_edt(is_background) <= radius
    pixels = np.where(is_nucleus[..., None], NUCLEUS, STROMA).astype(np.uint8)
    pixels[:8] = 255
    return pixels


def draw_jittered_lattice(mpp, diameter_um=6.7):
    size_px = round(250 / mpp)
    grid = np.mgrid[12:240:22, 12:240:22].reshape(2, -1).T
    centres = (grid + np.random.default_rng(0).uniform(-4, 4, grid.shape)) / mpp
    return draw_slide((size_px, size_px), centres, diameter_um / 2 / mpp)


@pytest.mark.parametrize("zoom", [1, 0.5, 2])
def test_select_nuclei_tiles_covers_nuclei_at_requested_zoom_without_overlap(zoom):
    centres = np.mgrid[130:230:12, 230:330:12].reshape(2, -1).T
    pixels = draw_slide((round(280 / zoom), round(420 / zoom)), centres / zoom, 4 / zoom)
    tiles = select_nuclei_tiles(pixels, zoom, 112, coverage=0.3, max_tiles=4)
    chex.assert_shape(tiles.pixels, (3, 112, 112, 3))
    boxes = tiles.boxes * (280, 420, 280, 420)
    np.testing.assert_allclose(boxes[:, 2:] - boxes[:, :2], 112)
    assert ((centres > boxes[0, :2]) & (centres < boxes[0, 2:])).all(1).mean() > 0.85
    gaps = np.abs(boxes[:, None, :2] - boxes[:, :2]).max(-1)
    assert (gaps[np.triu_indices(3, 1)] > 111.9).all()
    dark_fractions = (tiles.pixels[0, ..., 1] < 110).reshape(8, 14, 8, 14).mean((1, 3))
    np.testing.assert_allclose(tiles.weights[0], dark_fractions, atol=0.15)


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (40, 40), (113, 111)])
@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (0, 200, 0)])
def test_small_blank_images_yield_tile_and_default_mpp(shape, colour):
    pixels = np.full((*shape, 3), colour, np.uint8)
    for zoom in (0.03, 0.61, 1, 19):
        tiles = select_nuclei_tiles(pixels, zoom, 56, 0.33, 2)
        assert (tiles.pixels == colour).all()
        assert not tiles.weights.any()
    assert estimate_mpp(pixels, 0.5) == 0.5


@pytest.mark.parametrize("mpp", [0.84, 0.42, 0.21])
def test_estimate_mpp_recovers_scale_from_nuclear_size(mpp):
    assert estimate_mpp(draw_jittered_lattice(mpp)) == pytest.approx(mpp)


def test_estimate_mpp_is_invariant_to_moderate_nuclear_enlargement():
    assert (
        estimate_mpp(draw_jittered_lattice(0.84, 6))
        == estimate_mpp(draw_jittered_lattice(0.84, 8.5))
        == 0.84
    )
    assert estimate_mpp(draw_jittered_lattice(0.55), default_mpp=0.5) == 0.5


def test_estimate_mpp_detects_upsampling_of_real_images(real_data):
    images = [Image.open(path) for path in sorted((real_data / "bach").glob("*/*.jpg"))[::25]]
    for zoom in (1, 2):
        size = 1024 * zoom, 768 * zoom
        estimates = [estimate_mpp(np.asarray(image.resize(size))) for image in images]
        assert np.median(estimates) == pytest.approx(0.84 / zoom)


def test_augment_stain_changes_colours_and_preserves_structure():
    pixels = draw_jittered_lattice(1.5)
    for seed in range(4):
        augmented = augment_stain(pixels, np.random.default_rng(seed))
        assert np.abs(augmented - pixels.astype(int)).mean() > 1
        assert np.corrcoef(pixels.sum(-1).ravel(), augmented.sum(-1).ravel())[0, 1] > 0.75


@pytest.mark.parametrize("shape", [(1, 1), (2, 30), (41, 17)])
def test_apply_separable_filter_matches_scipy(shape):
    values = np.random.default_rng(0).random(shape, np.float32)
    gaussian_taps = np.exp(-((np.arange(-4, 5) / 1.4) ** 2) / 2)
    expected = scipy.ndimage.gaussian_filter(values, 1.4, radius=4)
    np.testing.assert_allclose(apply_separable_filter(values, gaussian_taps), expected, atol=1e-6)
