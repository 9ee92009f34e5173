"""SURF keypoint detection, descriptor invariance and descriptor pooling."""

import jax
import numpy as np
import pytest
from scipy import ndimage

from jbc.features import FeatureOptions, feature_names, image_features
from jbc.features.surf import Keypoints, compute_mean_descriptor, find_keypoints
from jbc.imaging.preprocess import PreprocessOptions

# This is one more than a multiple of the largest stride, so a 90° rotation samples the same pixels.
SIZE_PX = 129


@pytest.fixture(scope="module")
def keypoints_by_image():
    rows, columns = np.indices((SIZE_PX, SIZE_PX))
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=rows.shape), 3)
    texture = (noise - noise.min()) / np.ptp(noise)
    images = {
        "blob": np.exp(-((rows - 50) ** 2 + (columns - 72) ** 2) / (2 * 3**2)),
        "texture": texture,
        "rotated": np.rot90(texture),
        "dim": 0.2 + 0.7 * texture,
    }
    batch = jax.device_get(find_keypoints(np.stack(list(images.values()), dtype=np.float32)))
    return {name: Keypoints(*(field[row] for field in batch)) for row, name in enumerate(images)}


def test_find_keypoints_locates_blob_centre(keypoints_by_image):
    assert keypoints_by_image["blob"].valid[0]
    assert keypoints_by_image["blob"].positions[0].tolist() == [50, 72]


def test_descriptors_have_unit_length_and_are_contrast_invariant(keypoints_by_image):
    original, dim = (
        keypoints_by_image["texture"].descriptors[:20],
        keypoints_by_image["dim"].descriptors[:20],
    )
    assert keypoints_by_image["dim"].valid[:20].all()
    np.testing.assert_allclose(np.linalg.norm(original, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(dim, original, atol=0.01)


def test_descriptors_are_invariant_to_90_degree_rotation(keypoints_by_image):
    original, rotated = keypoints_by_image["texture"], keypoints_by_image["rotated"]
    rows, columns = original.positions[:20].T
    np.testing.assert_array_equal(rotated.positions[:20].T, [SIZE_PX - 1 - columns, rows])
    similarity = original.descriptors[:20] @ rotated.descriptors[:20].T
    assert np.mean(similarity.argmax(1) == np.arange(20)) >= 0.9
    assert np.median(similarity.diagonal()) > 0.99


def test_compute_mean_descriptor_caps_weights_and_ignores_padding():
    keypoints = Keypoints(np.array([[0, 0], [0, 1], [0, 2]]), np.eye(3), np.array([1, 1, 0], bool))
    np.testing.assert_allclose(compute_mean_descriptor(keypoints), [0.5, 0.5, 0])
    saliency = np.array([[9.0, 2, 1, 0, 0, 0]])
    np.testing.assert_allclose(
        compute_mean_descriptor(keypoints, saliency), [2 / 3, 1 / 3, 0], 1e-6
    )


def test_surf_families_average_descriptors_and_are_zero_on_blank_images():
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(SIZE_PX, SIZE_PX)), 3)
    pixels = np.zeros((4, SIZE_PX, SIZE_PX, 3), np.uint8)
    pixels[0], pixels[1] = (255 * (noise - noise.min()) / np.ptp(noise))[..., None], 255
    options = FeatureOptions(families=["surf", "surf_weighted"])
    values = image_features(pixels, PreprocessOptions(), options)
    assert values.shape == (4, len(feature_names((SIZE_PX, SIZE_PX), options)))
    _, descriptors, valid = find_keypoints(pixels[..., 0] / np.float32(255))
    unweighted, weighted = values[0].reshape(2, 64)
    np.testing.assert_allclose(
        unweighted, np.mean(descriptors[0], 0, where=valid[0, :, None]), atol=5e-3
    )
    assert 1e-3 < np.linalg.norm(weighted - unweighted) < 0.3
    assert not values[1:].any()
