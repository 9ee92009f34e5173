import numpy as np
import pytest
from PIL import Image

import jbc
from jbc.data.builtin import write_synthetic_images
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import POOLED, SCALE
from jbc.model.stages.out_of_distribution import APPEARANCE, OutOfDistributionStage
from tests.assertions import raises_input_error


def fit_on_table(table, labels):
    return OutOfDistributionStage.from_training_data(FeatureSet.from_table(table), labels)


def detect_rows(stage, table):
    return stage.detect_out_of_distribution(FeatureSet.from_table(table))


@pytest.mark.parametrize(("row_count", "column_count"), [(30, 200), (400, 3), (400, 200)])
def test_detect_accepts_same_distribution_and_flags_shifted_rows(row_count, column_count):
    rng = np.random.default_rng(row_count + column_count)
    units = 10.0 ** rng.integers(-4, 4, column_count)
    training_rows = rng.normal(5, 1, (row_count, column_count)) * units
    test_rows = rng.normal(5, 1, (2000, column_count)) * units
    stage = fit_on_table(training_rows, np.arange(row_count) % 2)
    assert detect_rows(stage, test_rows).mean() < 0.02
    assert detect_rows(stage, test_rows + 6 * units).all()
    assert not detect_rows(OutOfDistributionStage(), test_rows + 6 * units).any()


def test_detect_accepts_rare_class_far_from_other_classes():
    rng, is_rare = np.random.default_rng(0), np.arange(4000) < 120
    stage = fit_on_table(rng.normal(4.0 * is_rare)[:, None], is_rare)
    assert detect_rows(stage, rng.normal(4.0 * is_rare)[:, None])[is_rare].mean() < 0.02


@pytest.mark.parametrize("is_tissue", [False, True])
def test_detect_flags_greyscale_images_only_for_tissue(is_tissue):
    rng = np.random.default_rng(0)

    def generate_features(chroma, shift):
        arrays = {"view1": rng.normal(size=(50, 64)), POOLED: rng.normal(shift, size=(50, 64))}
        arrays[APPEARANCE] = np.tile([chroma, 0, 0, 1, 4, -3.0], (50, 1))
        if is_tissue:
            arrays[SCALE] = np.ones((50, 2))
        return FeatureSet.from_arrays(arrays)

    stage = OutOfDistributionStage.from_training_data(generate_features(2.5, 0), np.arange(50) % 2)
    assert (stage.detect_out_of_distribution(generate_features(1.1, 3)) == is_tissue).all()
    if is_tissue:
        with raises_input_error("invalid_calibration_images", "100%"):
            stage.widen(generate_features(1.1, 3))


def test_widen_accepts_new_site_but_not_its_outliers():
    rng = np.random.default_rng(0)
    internal, external, outliers = (rng.normal(shift, size=(40, 64)) for shift in (0, 2, -6))
    stage = fit_on_table(internal, np.arange(40) % 2)
    assert detect_rows(stage, external).all()
    stage = stage.widen(FeatureSet.from_table(np.vstack([external[:10], outliers[:2]])))
    assert not detect_rows(stage, external).any()
    assert detect_rows(stage, outliers).all()


def test_predict_refers_other_image_types_with_zero_confidence(images, small_config, tmp_path, cli):
    config = small_config.with_values({"training.epochs": 0, "decision.referral": 0})
    model = jbc.load(jbc.train(images, config, out=tmp_path / "run").folder)
    write_synthetic_images(tmp_path / "new", patient_count=20, images_per_patient=1, size_px=64)
    assert model.predict(tmp_path / "new")["refer"].mean() <= 0.1

    rng = np.random.default_rng(0)
    slide = np.asarray(Image.open(min(images.rglob("*.png"))))
    rows, columns = np.mgrid[:64, :64]
    mammogram = 200 * np.exp(-((rows - 32) ** 2 + columns**2) / 900) + rng.uniform(0, 20, (64, 64))
    noise = rng.integers(256, size=slide.shape)
    other_images = [mammogram, slide.mean(-1), 255 - slide, np.zeros_like(slide), noise]
    table = model.predict([image.astype(np.uint8) for image in other_images])
    assert (table["refer"] & table["unfamiliar"] & (table["predicted"] == "")).all()
    assert (table["confidence"] == 0).all()

    # Only the warning on standard error names the flagged file.
    Image.fromarray(mammogram.astype(np.uint8)).save(tmp_path / "mammogram.png")
    assert "mammogram.png" in cli("predict", tmp_path / "run", "mammogram.png").stderr
