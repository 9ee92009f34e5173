"""Training: the run directory, reproducibility, and isolation of the test set."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import jbc
from tests.assertions import raises_input_error


def load_fitted_values(directory):
    return jax.tree.leaves([asdict(fold) for fold in jbc.load(directory).folds])


def test_train_writes_documented_files_and_columns(folds, images):
    files = {path.name for path in folds.folder.iterdir()}
    tables = {"config.toml", "predictions.csv", "splits.csv", "metrics.json", "details.json"}
    assert files == {
        *tables,
        "patients.csv",
        "identity.json",
        "model",
        "report.html",
        "figures",
        "paper",
    }
    predictions, splits = (
        pd.read_csv(folds.folder / name) for name in ("predictions.csv", "splits.csv")
    )
    assert (
        ",".join(predictions)
        == "id,path,patient,split_group,fold,label,predicted,score,log_odds,confidence,refer,"
        "unfamiliar,threshold"
    )
    assert ",".join(splits) == "id,path,patient,split_group,label,fold,part"
    assert (splits.groupby(["fold", "patient"])["part"].nunique() == 1).all()
    assert sorted(images / path for path in predictions["path"]) == sorted(images.rglob("*.png"))

    metrics = json.loads((folds.folder / "metrics.json").read_text())["test"]
    expected_auc = roc_auc_score(predictions["label"], predictions["log_odds"])
    assert metrics["auc"]["value"] == pytest.approx(expected_auc)
    assert metrics["auc"]["low"] < metrics["auc"]["value"] <= metrics["auc"]["high"]
    assert metrics["auc"]["value"] > 0.8


def test_train_reports_every_stage_of_each_fold(folds):
    for fold in folds.details["folds"]:
        branch_names = [branch["name"] for branch in fold["branches"]]
        assert branch_names == ["selected features", "cascaded block"]
        assert 0 < len(fold["features"]) < folds.details["data"]["features"]
        assert len(fold["history"]) == 3


def test_train_records_case_type_and_split_units(folds):
    data = json.loads((folds.folder / "details.json").read_text())["data"]
    assert (data["case_type"], data["instance_type"]) == ("image", "image")
    assert data["split_units"] == ["patient"]


def test_train_rejects_two_labels_with_unknown_classes(table, small_config, tmp_path):
    config = small_config.with_values({"network.two_labels": True})
    data = table.assign(label=table["label"].mask(table["patient"] < "p10", "fibroadenoma"))
    with raises_input_error("two_labels_unknown_classes", "fibroadenoma"):
        jbc.train(data, config, out=tmp_path / "run")


def test_moved_run_reproduces_scores_in_new_process(run, images, tmp_path):
    moved_run = shutil.copytree(run.folder, tmp_path / "moved")
    (moved_run / "config.toml").write_text("[preprocess]\nstain = 'reinhard'")
    paths = [images / path for path in run.predictions["path"]]
    subprocess.run(
        [sys.executable, "-m", "jbc", "predict", "moved", *paths, "--out", "p.csv"],
        cwd=tmp_path,
        check=True,
    )
    reloaded_predictions = pd.read_csv(tmp_path / "p.csv")
    np.testing.assert_allclose(
        reloaded_predictions["log_odds"], run.predictions["log_odds"], atol=1e-4
    )
    assert list(reloaded_predictions["predicted"]) == list(run.predictions["predicted"])


def test_predict_averages_log_odds_of_folds(folds, images):
    model, fold_predictions = jbc.load(folds.folder), folds.predictions.query("fold == 2")
    paths = [images / path for path in fold_predictions["path"]]
    fold_log_odds = [model.predict(paths, fold=fold)["log_odds"] for fold in (1, 2, 3)]
    np.testing.assert_allclose(fold_log_odds[1], fold_predictions["log_odds"], atol=1e-4)
    ensemble = model.predict(paths)
    np.testing.assert_allclose(ensemble["log_odds"], np.mean(fold_log_odds, axis=0), atol=1e-5)
    np.testing.assert_allclose(ensemble["threshold"], fold_predictions["threshold"])
    assert f"{ensemble['threshold'][0]:.4g}" in (folds.folder / "report.html").read_text()

    low_prevalence = jbc.load(folds.folder, prevalence=0.01).predict(paths)
    np.testing.assert_allclose(
        low_prevalence["log_odds"], ensemble["log_odds"] - np.log(99), atol=1e-5
    )
    np.testing.assert_allclose(low_prevalence["threshold"], 0.01)


def test_predict_scores_arrays_and_files_equally(run, images):
    model, paths = jbc.load(run.folder), sorted(images.rglob("0.png"))[:2]
    pixels, expected = np.stack([Image.open(path) for path in paths]), model.predict(paths)["score"]
    np.testing.assert_allclose(model.predict(pixels)["score"], expected)
    np.testing.assert_allclose(model.predict(pixels[0] / 255)["score"], expected[0])
    blank_predictions = model.predict([np.zeros((30, 90), np.uint8), np.ones((200, 50, 3))])
    assert np.isfinite(blank_predictions["log_odds"]).all()


def test_train_reproduces_run_from_saved_config(run, images, tmp_path, monkeypatch):
    monkeypatch.setenv("JBC_CACHE", str(tmp_path / "empty"))
    jbc.train(images, run.folder / "config.toml", out=tmp_path / "again")
    for name in ("predictions.csv", "splits.csv", "metrics.json", "config.toml"):
        assert (tmp_path / "again" / name).read_text() == (run.folder / name).read_text()


def test_fitted_values_are_independent_of_test_images(run, images, small_config, tmp_path):
    modified_images, rng = shutil.copytree(images, tmp_path / "images"), np.random.default_rng(0)
    for path in run.predictions["path"]:
        Image.fromarray(rng.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(
            modified_images / path
        )
    modified_run = jbc.train(modified_images, small_config, out=tmp_path / "run")
    assert not np.allclose(modified_run.predictions["score"], run.predictions["score"])
    for expected, actual in zip(
        load_fitted_values(run.folder), load_fitted_values(modified_run.folder), strict=True
    ):
        np.testing.assert_array_equal(expected, actual)


def test_paper_preset_trains_trunk_and_reloads(images, tmp_path):
    values = {"network.trunk": "cascaded", "network.weights": "random", "network.cascade_width": 8}
    values |= {"preprocess.size": 32, "features.families": "glcm", "selection.steps": 5}
    values |= {"training.epochs": 4, "training.batch_size": 8}
    results = jbc.train(
        images, jbc.load_config("fs-resnet-paper").with_values(values), out=tmp_path / "r"
    )
    model = jbc.load(tmp_path / "r")
    # This scale is initialised to 0, so only a gradient through the whole network changes it.
    assert (
        model.folds[0]
        .head["variables"]["params"]["trunk"]["stage1_0"]["last"]["norm"]["scale"]
        .any()
    )
    reloaded_predictions = model.predict([images / path for path in results.predictions["path"]])
    np.testing.assert_allclose(
        reloaded_predictions["log_odds"], results.predictions["log_odds"], atol=1e-4
    )


def test_train_supports_three_classes_and_two_labels(table, small_config, tmp_path):
    is_normal = table["patient"] < "p12"
    three_class_table = table.assign(
        label=table["label"].mask(is_normal, "normal"), f3=table["f3"] + 4 * is_normal
    )
    data = tmp_path / "three.csv"
    three_class_table.to_csv(data, index=False)
    config_without_selection = small_config.with_values({"selection.optimizer": "none"})

    predictions = jbc.train(data, config_without_selection, out=tmp_path / "three").predictions
    probabilities = predictions[["score_benign", "score_normal", "score_malignant"]]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert roc_auc_score(predictions["label"] == "normal", predictions["score_normal"]) > 0.9

    two_label_run = jbc.train(
        data,
        config_without_selection.with_values({"network.two_labels": True}),
        out=tmp_path / "two",
    )
    is_benign = three_class_table["label"][two_label_run.predictions.index] == "benign"
    assert roc_auc_score(is_benign, two_label_run.predictions["score_benign_finding"]) > 0.8
    assert two_label_run.metrics["test"]["auc"]["value"] > 0.8


def test_train_uses_predefined_split_and_rejects_leakage(table, small_config, tmp_path):
    split_table = table.assign(split=np.where(table["patient"] < "p10", "Test", "train"))
    data = tmp_path / "split.csv"
    split_table.to_csv(data, index=False)
    assert jbc.train(data, small_config, out=tmp_path / "a").predictions["patient"].max() == "p09"
    split_table.loc[0, "split"] = "train"
    split_table.to_csv(data, index=False)
    with raises_input_error("predefined_split_leakage", "p00"):
        jbc.train(data, small_config, out=tmp_path / "b")


def test_train_escapes_class_names_in_html_and_csv(table, small_config, tmp_path):
    names = {"benign": "<script>$\\x$", "malignant": "=cmd()"}
    table.assign(label=table["label"].map(names)).to_csv(tmp_path / "odd.csv", index=False)
    config = small_config.with_values({"data.positive": "=cmd()"})
    directory = jbc.train(tmp_path / "odd.csv", config, out=tmp_path / "run").folder
    html = (directory / "report.html").read_text()
    assert "&lt;script&gt;" in html
    assert "<script" not in html
    assert "http" not in html
    assert ",=cmd" not in (directory / "predictions.csv").read_text()


def test_train_reduces_embeddings_by_pca(images, small_config, tmp_path):
    values = {"reduction.pca": 0.9, "training.epochs": 0, "features.families": []}
    results = jbc.train(images, small_config.with_values(values), out=tmp_path / "run")
    assert results.details["folds"][0]["components"] < 40
    with raises_input_error("heatmaps_unsupported", "[reduction]"):
        jbc.write_heat_maps(jbc.load(results.folder), images, tmp_path / "maps")
