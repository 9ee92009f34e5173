"""Feature values and column names of the texture, nuclei and graph families."""

import numpy as np
import pytest
import pywt
from scipy import stats
from skimage.draw import disk
from skimage.feature import graycomatrix, graycoprops

from jbc.features import FeatureOptions, feature_names, image_features, masked_glcm_features
from jbc.imaging.preprocess import PreprocessOptions
from tests.assertions import raises_input_error

NO_PREPROCESSING = PreprocessOptions()
NOISE = np.uint8(255 * np.random.default_rng(0).random((64, 80)) ** 2)


def stack_as_rgb(*images):
    return np.repeat(np.stack(images)[..., None], 3, axis=-1)


def draw_nuclei_lattice():
    pixels = np.full((64, 80, 3), (235, 180, 210), np.uint8)
    for row in (12, 32, 52):
        for column in (10, 30, 50, 70):
            pixels[disk((row, column), 6)] = (80, 50, 140)
    return pixels


def label_values(values, options):
    return dict(zip(feature_names(NOISE.shape, options), values.tolist(), strict=True))


def compute_reference_glcm_feature(grey, name):
    counts = graycomatrix(grey // 32, [1], np.arange(4) * np.pi / 4, 8, symmetric=True)
    return pytest.approx(graycoprops(counts, name).mean(), 1e-4)


@pytest.fixture(scope="module")
def feature_rows():
    """The named features of four images: noise, nuclei, white and black."""
    families = ["dwt", "modwt", "shearlet", "glcm", "nuclei", "graph"]
    options = FeatureOptions(families=families, levels=2)
    noise, white, black = stack_as_rgb(NOISE, 0 * NOISE + 255, 0 * NOISE)
    values = image_features(
        np.stack([noise, draw_nuclei_lattice(), white, black]), NO_PREPROCESSING, options
    )
    return [label_values(row, options) for row in values]


def test_texture_features_match_pywavelets_and_scikit_image(feature_rows):
    image, row = NOISE / 255, feature_rows[0]
    _, (horizontal, _, _), (_, _, diagonal) = pywt.wavedec2(image, "db4", level=2)
    assert row["dwt_h2_variance"] == pytest.approx(abs(horizontal).var(), 1e-4)
    assert row["dwt_d1_skewness"] == pytest.approx(stats.skew(abs(diagonal), None), 1e-3)
    vertical = pywt.swt2(image, "db4", 2, norm=True, trim_approx=True)[2][1]
    assert row["modwt_v1_mean"] == pytest.approx(abs(vertical).mean(), 1e-4)
    assert row["glcm_contrast"] == compute_reference_glcm_feature(NOISE, "contrast")
    # The frame is tight, so the bands' energies add up to the image's.
    bands = [name[:-5] for name in row if name.startswith("shearlet") and name.endswith("_mean")]
    energy = sum(row[f"{band}_mean"] ** 2 + row[f"{band}_variance"] for band in bands)
    assert energy == pytest.approx(np.mean(image**2), 1e-4)


def test_nuclear_features_match_synthetic_lattice(feature_rows):
    assert feature_rows[1]["nuclei_count"] == 12
    assert feature_rows[1]["nuclei_major_axis_mean"] == pytest.approx(12, abs=1.5)
    assert feature_rows[1]["graph_tree_edge_mean"] == pytest.approx(20, abs=0.3)
    assert feature_rows[1]["graph_incomplete"] == 0


def test_image_features_of_blank_images_are_finite_with_no_nuclei(feature_rows):
    assert np.isfinite([list(row.values()) for row in feature_rows]).all()
    for row in feature_rows[2:]:
        assert not any(value for name, value in row.items() if name.startswith("nuclei"))
        assert row["graph_incomplete"] == 1


def test_nuclei_count_is_correct_after_greyscale_preprocessing():
    for method in ("stain", "saliency"):
        options = FeatureOptions(families=["nuclei"], nuclei=method)
        values = image_features(draw_nuclei_lattice()[None], PreprocessOptions(grey=True), options)
        assert label_values(values[0], options)["nuclei_count"] == 12


def test_masked_glcm_features_match_crop_and_reject_empty_mask():
    options = FeatureOptions(families=["glcm"], glcm="five")
    masks = np.zeros((1, *NOISE.shape), bool)
    with raises_input_error("glcm_region_too_thin", "masks"):
        masked_glcm_features(stack_as_rgb(NOISE), masks, NO_PREPROCESSING, options)
    masks[:, :30, :41] = True
    row = label_values(
        masked_glcm_features(stack_as_rgb(NOISE), masks, NO_PREPROCESSING, options)[0], options
    )
    reference_names = {"energy": "ASM"} | {
        name: name for name in ("correlation", "entropy", "contrast", "homogeneity")
    }
    assert row == {
        f"glcm_{name}": compute_reference_glcm_feature(NOISE[:30, :41], reference_name)
        for name, reference_name in reference_names.items()
    }
