"""A model trained on feature files rejects files from a different encoder or tile scale."""

import h5py
import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.data.vectors import pack_vectors
from jbc.data.vectors.slides import scan_vector_files
from jbc.encoders.feature_set import FeatureSet
from jbc.model.stages.out_of_distribution import OutOfDistributionStage
from jbc.runtime.ragged import RaggedArray
from tests.assertions import raises_input_error

SETTINGS = {"classifier.kind": "lda", "selection.optimizer": "none", "bags.pooling": "mean"}
TRIDENT = {
    "encoder": "uni_v1",
    "patch_size": 256,
    "target_magnification": 20,
    "level0_magnification": 40,
    "patch_size_level0": 512,
}
STAMP = {"extractor": "ctranspath", "unit": "um", "tile_size_um": 256.0, "tile_size_px": 224}


def write_slide(path, attributes, seed=0, mean=0.0):
    """Store each attribute on the HDF5 object that its tool uses."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = np.random.default_rng(seed).normal(mean, size=(25, 12))
        file["coords"] = np.zeros((25, 2))
        for name, value in attributes.items():
            owner = "features" if name == "encoder" else "coords"
            file["/" if "unit" in attributes else owner].attrs[name] = value
    return path


def write_cohort(directory, attributes, first_id, mean=0.0):
    for number in range(first_id, first_id + 16):
        path = directory / ("benign", "malignant")[number % 2] / f"P{number}" / "slide.h5"
        write_slide(path, attributes, number, mean + 0.3 * (number % 2))
    return directory


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("provenance")
    cohort = write_cohort(directory / "training", TRIDENT, 0)
    return jbc.train(cohort, jbc.load_config().with_values(SETTINGS), out=directory / "run").folder


@pytest.mark.parametrize(
    ("first", "second", "value_pattern"),
    [
        (STAMP, STAMP | {"extractor": "uni"}, "'ctranspath'.*'uni'"),
        (STAMP, STAMP | {"tile_size_um": 128.0}, "tile_size_um=256.*tile_size_um=128"),
        (STAMP, {"unit": "um", "tile_size": 512.0}, "tile_size_um=256.*tile_size_um=512"),
        (STAMP, TRIDENT, "'ctranspath'.*'uni_v1'"),
        (TRIDENT, TRIDENT | {"patch_size": 224}, "patch_size=256.*patch_size=224"),
        ({"patch_level": 0}, {"patch_level": 1}, "patch_level=0.*patch_level=1"),
        ({"patch_size_level0": 256}, {"patch_size_level0": 1024}, "=256.*=1024"),
    ],
)
def test_scan_vector_files_rejects_conflicting_attributes(first, second, value_pattern, tmp_path):
    paths = [write_slide(tmp_path / "a.h5", first), write_slide(tmp_path / "b.h5", second)]
    with raises_input_error("mixed_feature_provenance", "a.h5", "b.h5") as exception_info:
        scan_vector_files(paths)
    exception_info.match(value_pattern)


@pytest.mark.parametrize(
    "attributes",
    [
        TRIDENT | {"level0_magnification": 20, "patch_size_level0": 256},
        TRIDENT | {"encoder": np.bytes_(b"UNI_v1"), "target_magnification": [20.0]},
        {},
    ],
)
def test_predict_accepts_compatible_attributes(attributes, run_directory, tmp_path):
    predictions = jbc.load(run_directory).predict(write_cohort(tmp_path, attributes, 100))
    assert not predictions["unfamiliar"].any()


@pytest.mark.parametrize(
    ("changes", "value_pattern"),
    [({"encoder": "phikon"}, "'uni_v1'.*'phikon'"), ({"target_magnification": 5}, "=20.*=5")],
)
def test_commands_reject_conflicting_attributes(changes, value_pattern, run_directory, tmp_path):
    cohort = write_cohort(tmp_path / "external", TRIDENT | changes, 100)
    with raises_input_error("feature_provenance_mismatch") as exception_info:
        jbc.load(run_directory).predict(cohort)
    exception_info.match(value_pattern)
    for command in (jbc.evaluate, jbc.calibrate):
        with raises_input_error("feature_provenance_mismatch") as exception_info:
            command(run_directory, cohort, out=tmp_path / "output")
        exception_info.match(value_pattern)


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_predict_rejects_archive_with_different_tile_size(suffix, run_directory, tmp_path):
    vectors = pd.DataFrame(np.zeros((2, 12)), columns=jbc.load(run_directory).columns)
    path = tmp_path / f"vectors{suffix}"
    path.write_bytes(pack_vectors(pd.DataFrame(), vectors, "", suffix, {"tile_size_px": 448}))
    with raises_input_error("feature_provenance_mismatch", "patch_size=256", "patch_size=448"):
        jbc.load(run_directory).predict(path)


def test_predict_flags_an_unnamed_encoder_as_out_of_distribution(run_directory, tmp_path):
    cohort = write_cohort(tmp_path, {}, 100, mean=np.resize([1.2, -1.2], 12))
    assert jbc.load(run_directory).predict(cohort)["unfamiliar"].all()
    results = jbc.evaluate(run_directory, cohort, out=tmp_path / "output")
    assert results.predictions["unfamiliar"].all()


def test_predict_accepts_a_site_shift_of_the_named_encoder(run_directory, tmp_path):
    cohort = write_cohort(tmp_path, TRIDENT, 100, mean=np.resize([1.2, -1.2], 12))
    assert not jbc.load(run_directory).predict(cohort)["unfamiliar"].any()


@pytest.mark.parametrize("as_bags", [True, False])
def test_find_novel_flags_other_correlations_until_calibrated(as_bags):
    rng = np.random.default_rng(0)
    encoder, other_encoder = rng.normal(size=(2, 8, 96))

    def encode_cases(weights):
        latents = rng.normal(size=(60, 1, 8)) + rng.normal(size=(60, 10, 8))
        bags = latents @ weights + 0.3 * rng.normal(size=(60, 10, 96))
        return FeatureSet.from_table(RaggedArray.from_bags(bags) if as_bags else bags.mean(axis=1))

    stage = OutOfDistributionStage.from_training_data(encode_cases(encoder), np.arange(60) % 2)
    assert stage.detect_out_of_distribution(encode_cases(encoder)).mean() < 0.05
    assert stage.detect_out_of_distribution(encode_cases(other_encoder)).mean() > 0.95
    calibrated = stage.widen(encode_cases(other_encoder))
    assert calibrated.detect_out_of_distribution(encode_cases(other_encoder)).mean() < 0.05
