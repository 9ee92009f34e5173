"""Small runs of the presets of the other published systems and baselines."""

import io
from dataclasses import asdict

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jbc
from jbc.commands.experiment import Experiment
from jbc.encoders.registry import build_extractor, get_feature_columns
from jbc.features import image_features
from jbc.io.lesions import Lesion
from tests.assertions import assert_cli_error, raises_input_error

PRESET_OVERRIDES = {
    "psownn": {"classifier.steps": 10, "classifier.swarms": 2, "data.glcm_before_resizing": True},
    "psownn-cnn": {"preprocess.size": 32, "training.epochs": 4},
    "bpbrw": {"network.side": 16, "training.epochs": 2, "tuning": {"population": 2, "steps": 2}},
    "ga-cnn": {"features.families": "glcm", "selection.optimizer": "none", "training.epochs": 1},
}


def load_small_config(preset):
    return jbc.load_config(preset).with_values({"preprocess.size": 64, **PRESET_OVERRIDES[preset]})


@pytest.fixture(scope="module")
def mias_directory(tmp_path_factory):
    """A mini-MIAS directory of 20 patients. Malignant lesions have a high mean and variance."""
    directory, rng, annotations = tmp_path_factory.mktemp("films"), np.random.default_rng(0), []
    for number in range(1, 41):
        is_malignant, radius = (number + 1) // 2 % 2, 16 + number % 9
        mammogram = rng.normal(80, 5, (128, 128))
        mammogram[70:120, 20:70] += is_malignant * rng.normal(60, 25, (50, 50))
        Image.fromarray(mammogram.clip(0, 255).astype(np.uint8)).save(
            directory / f"mdb{number:03}.png"
        )
        annotations.append(f"mdb{number:03} F CIRC {'BM'[is_malignant]} 45 32 {radius}")
    (directory / "Info.txt").write_text("\n".join(annotations))
    return directory


@pytest.fixture(scope="module")
def psownn_run(mias_directory, tmp_path_factory):
    return jbc.train(
        mias_directory, load_small_config("psownn"), out=tmp_path_factory.mktemp("psownn") / "run"
    )


def check_run(run, mias_directory):
    """Assert that `run` is accurate and reproducible after loading. Return its fold's report."""
    assert run.metrics["test"]["auc"]["value"] > 0.9
    (fold,) = run.details["folds"]
    assert {"branches", "history", "epoch", "threshold", "features", "tuning"} <= set(fold)
    predictions = jbc.load(run.folder).predict(mias_directory)
    predictions = predictions.set_index(
        predictions["id"].str.removeprefix(f"{mias_directory}/")
    ).loc[run.predictions["id"]]
    np.testing.assert_allclose(predictions["log_odds"], run.predictions["log_odds"], atol=1e-4)
    return fold


def test_psownn_learns_and_reloads(psownn_run, mias_directory):
    fold = check_run(psownn_run, mias_directory)
    assert len(fold["convergence"]) == 10
    assert len(jbc.load(psownn_run.folder).folds[0].head["scaling"]["mean"]) == 22 + 64 * 64


@pytest.mark.parametrize("preset", ["psownn-cnn", "bpbrw", "ga-cnn"])
def test_network_preset_learns_and_reloads(preset, mias_directory, tmp_path):
    fold = check_run(
        jbc.train(mias_directory, load_small_config(preset), out=tmp_path / "run"), mias_directory
    )
    assert ("shrinkage" in fold["tuning"].get("values", {})) == (preset == "bpbrw")


def test_predict_scores_lesion_position_like_its_crop(psownn_run, mias_directory, cli):
    mammogram, model = mias_directory / "mdb001.png", jbc.load(psownn_run.folder)
    expected = model.predict(np.asarray(Image.open(mammogram))[75:115, 25:65])["log_odds"]
    output = cli("predict", psownn_run.folder, mammogram, "--lesion", "45,32,20").stdout
    for table in (
        pd.read_csv(io.StringIO(output)),
        model.predict(np.asarray(Image.open(mammogram)), lesion=(45, 95, 20), origin="top-left"),
        model.predict([Lesion(mammogram, 45, 95, 20)]),
    ):
        np.testing.assert_allclose(table["log_odds"], expected, atol=1e-5)
    assert "--lesion X,Y,RADIUS" in cli("predict", psownn_run.folder, mammogram).stderr
    result = cli("predict", psownn_run.folder, mammogram, "--lesion", "1,2")
    assert result.exit_code == 2
    assert "'1,2'" in result.stderr
    for lesion, code in {
        "500,2,9": "lesion_outside_image",
        "1,2,0": "invalid_lesion_position",
    }.items():
        assert_cli_error(cli("predict", psownn_run.folder, mammogram, "--lesion", lesion), code)


def test_lesion_model_rejects_whole_mammogram(psownn_run):
    model, mammogram = jbc.load(psownn_run.folder), np.zeros((1024, 800), np.uint8)
    with raises_input_error("lesion_position_required", 48, "800×1024", "--lesion"):
        model.predict(mammogram)
    assert len(model.predict(mammogram, lesion=(400, 400, 300))) == 1


def test_fitted_values_are_independent_of_test_images(psownn_run, mias_directory, tmp_path):
    test_paths = set(psownn_run.predictions["path"])
    for path in mias_directory.iterdir():
        if path.name in test_paths:
            Image.open(path).rotate(90).save(tmp_path / path.name)
        else:
            (tmp_path / path.name).symlink_to(path)
    experiment = Experiment.prepare(tmp_path, load_small_config("psownn")).encode()
    refitted_fold, _ = experiment.fit(experiment.splits[0], experiment.get_fold_key(1))
    saved_fold = jbc.load(psownn_run.folder).folds[0]
    jax.tree.map(np.testing.assert_array_equal, asdict(refitted_fold), asdict(saved_fold))


def test_glcm_before_resizing_uses_original_resolution():
    config = load_small_config("psownn").with_values(
        {"features.families": "dwt,glcm", "features.levels": 1}
    )
    crop = np.random.default_rng(0).integers(256, size=(37, 45, 1), dtype=np.uint8).repeat(3, -1)
    glcm = config.features.model_copy(update={"families": ("glcm",)})
    expected = image_features(crop[None], config.preprocess, glcm)
    features = build_extractor(config.encoder_options)([crop])["features"]
    assert features.shape[1] == len(get_feature_columns(config.encoder_options))
    np.testing.assert_allclose(features[:, -22:], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"tuning.optimizer": "pso"}, "no_tunable_hyperparameters"),
        ({"network.two_labels": True}, "two_labels_unsupported"),
    ],
)
def test_prepare_rejects_options_that_estimator_does_not_support(table_csv, values, code):
    config = jbc.load_config().with_values({"classifier.kind": "lda", **values})
    with raises_input_error(code, "lda"):
        Experiment.prepare(table_csv, config)
