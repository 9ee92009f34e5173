"""Random flips, rotations and translations."""

import numpy as np
import pytest

from jbc.classifiers.augment import augment, shift


@pytest.mark.parametrize(("width", "symmetry_count"), [(2, 8), (3, 4)])
def test_augment_draws_every_shape_preserving_symmetry(width, symmetry_count):
    image = np.arange(2 * width).reshape(2, width, 1)
    augmented = augment(np.stack([image] * 100), np.random.default_rng(0))
    rotations = [np.rot90(flip, count) for flip in (image, image[::-1]) for count in range(4)]
    expected = {rotation.tobytes() for rotation in rotations if rotation.shape == image.shape}
    assert {output.tobytes() for output in augmented} == expected
    assert len(expected) == symmetry_count


def test_augment_upright_only_flips_horizontally():
    image = np.arange(4).reshape(2, 2, 1)
    augmented = augment(np.stack([image] * 30), np.random.default_rng(0), upright=True)
    assert {output.tobytes() for output in augmented} == {image.tobytes(), image[:, ::-1].tobytes()}


def test_shift_translates_up_to_max_fraction_per_axis():
    images = np.zeros((300, 8, 16, 1))
    images[:, 4, 8] = 1
    _, rows, columns, _ = np.nonzero(shift(images, np.random.default_rng(0), 0.125))
    assert (set(rows), set(columns)) == ({3, 4, 5}, {6, 7, 8, 9, 10})
