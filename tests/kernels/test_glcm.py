from itertools import product

import jax
import numpy as np
import pytest
from skimage.feature import graycomatrix

from jbc_kernels import glcm, glcm3, quantise


def count_with_scikit_image(image, levels, offsets, mask=True):
    masked = np.where(mask, image.astype(np.uint16), levels)
    polar = [([np.hypot(*offset)], [np.arctan2(*offset)]) for offset in offsets]
    return [graycomatrix(masked, *step, levels + 1)[:levels, :levels, 0, 0] for step in polar]


@pytest.mark.parametrize(
    ("levels", "shape", "dtype"),
    [(8, (2, 19, 23), np.int32), (3, (1, 300, 470), np.uint8), (256, (2, 19, 23), np.uint8)],
)
def test_glcm_with_mask_matches_scikit_image(levels, shape, dtype, rng):
    images, mask = rng.integers(levels, size=shape, dtype=dtype), rng.random(shape[1:]) < 0.8
    offsets = ((0, 1), (1, -1), (-3, 2))
    expected = [count_with_scikit_image(image, levels, offsets, mask) for image in images]
    np.testing.assert_array_equal(glcm(images, levels, offsets, mask), expected)


@pytest.mark.parametrize("seed", range(30))
def test_sweep_glcm_matches_scikit_image(seed, full_sweep):
    rng = np.random.default_rng(seed)
    levels, shape = int(rng.integers(1, 40)), rng.integers(1, 400, size=2)
    image = rng.integers(levels, size=shape)
    offsets = rng.integers(1 - shape, shape, size=(3, 2)) // rng.choice([1, 50], size=(3, 1))
    offsets = offsets.clip(1 - shape)
    np.testing.assert_array_equal(
        glcm(image, levels, offsets), count_with_scikit_image(image, levels, offsets)
    )


def test_glcm_distinguishes_diagonal_distances():
    stripes = np.indices((6, 6))[0] % 2
    counts = glcm(stripes, 2, [(1, 1), (2, 2)])
    np.testing.assert_array_equal(counts, [[[0, 15], [10, 0]], [[8, 0], [0, 8]]])


def test_glcm_does_not_overflow_on_constant_image():
    assert glcm(np.zeros((200, 300), bool), 2, [(0, 1)])[0, 0, 0] == 200 * 299


def test_glcm_rejects_out_of_range_values_or_ignores_them_under_jit():
    image = np.array([[0, 1, 257, -1, 1, 1]])
    with pytest.raises(ValueError, match="must lie in 0 to 1, but they range from -1 to 257"):
        glcm(image, 2, [(0, 1)])
    np.testing.assert_array_equal(
        jax.jit(lambda x: glcm(x, 2, [(0, 1)]))(image), [[[0, 1], [0, 1]]]
    )


def test_quantise_uses_declared_range():
    values = np.array([-1, 0, 0.124, 0.125, 0.99, 1, 2, np.nan], np.float32)
    assert quantise(values, value_range=(0, 1)).tolist() == [0, 0, 0, 1, 7, 7, 7, -1]
    assert quantise(np.array([0, 31, 32, 255], np.uint8)).tolist() == [0, 0, 1, 7]
    assert quantise(np.array([0, 3, 6, 9]), 4, value_range=(0, 10)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "values",
    [np.linspace(0, 255), np.linspace(-1, 1), np.arange(4096, dtype=np.uint16), np.uint8([0, 15])],
)
def test_quantise_warns_if_values_do_not_match_default_range(values):
    with pytest.warns(UserWarning, match="values range from .* Pass value_range"):
        quantise(values)


@pytest.mark.filterwarnings("error")
def test_quantise_warns_for_matching_range_only_if_uint16_is_traced():
    for values in np.linspace(-0.01, 1.01), np.zeros(50), np.uint16([0, 40000]):
        assert quantise(values).min() == 0
    with pytest.warns(UserWarning, match="fewer bits"):
        jax.eval_shape(quantise, np.uint16([0, 40000]))


@pytest.mark.parametrize(("levels", "offsets"), [(3, None), (24, [(-2, 3, -1), (0, -4, 0)])])
def test_glcm3_matches_reference_loop(levels, offsets, rng):
    volumes, mask = rng.integers(levels, size=(2, 4, 5, 6)), rng.random((4, 5, 6)) < 0.8
    steps = offsets or [step for step in np.ndindex(3, 3, 3) if step > (1, 1, 1)] - np.ones(3, int)
    expected, inside = np.zeros((2, len(steps), levels, levels)), set(map(tuple, np.argwhere(mask)))
    for (n, volume), (k, step), voxel in product(enumerate(volumes), enumerate(steps), inside):
        neighbour = tuple(np.add(voxel, step))
        if neighbour in inside:
            expected[n, k, volume[voxel], volume[neighbour]] += 1
    options = {"offsets": offsets} if offsets else {}
    counts = glcm3(volumes, levels, mask=mask, **options)
    np.testing.assert_array_equal(counts, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: glcm(np.ones((4, 4), int), 65536), "17,179,869,184 matrix entries"),
        (lambda: glcm(np.full((4, 4), 2**32)), "do not fit 32 bits"),
        (lambda: glcm(np.ones((4, 4))), "use quantise"),
        (lambda: glcm(np.ones((4, 4), int), offsets=[(0.7, 0.7)]), "2 integers"),
        (lambda: glcm(np.ones((4, 4), int), offsets=[]), "at least one offset"),
        (lambda: glcm(np.ones((4, 9), int), offsets=[(-4, 0)]), "Axis -2 has length 4, .* least 5"),
        (lambda: glcm(np.ones((4, 4), int), mask=np.ones((3, 4))), r"mask has shape \(3, 4\)"),
        (lambda: quantise(np.ones(4, np.int16)), "int16 .* value_range"),
        (lambda: quantise(np.ones(4), value_range=(1, 1)), r"value_range .* \(1, 1\)"),
    ],
)
def test_glcm_and_quantise_reject_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
