"""External validation of a fitted model, its heatmaps and its report."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import jbc
from jbc.data.builtin import write_synthetic_images
from jbc.errors import InputError
from tests.assertions import assert_cli_error, raises_input_error


@pytest.fixture(scope="module")
def external_images(tmp_path_factory):
    """Images of new patients, whose ids also occur in the training data."""
    directory = tmp_path_factory.mktemp("external")
    write_synthetic_images(directory, patient_count=12, images_per_patient=2, size_px=80, seed=5)
    return directory


@pytest.fixture(scope="module")
def evaluation(run, external_images, tmp_path_factory):
    out = tmp_path_factory.mktemp("evaluation") / "run"
    return jbc.evaluate(run.folder, external_images, out=out, noise=[0.01, 1], other_patients=True)


def test_evaluate_matches_predict_and_degrades_with_noise(evaluation, run, external_images):
    predicted = jbc.load(run.folder).predict(
        [external_images / path for path in evaluation.predictions["path"]]
    )
    np.testing.assert_allclose(evaluation.predictions["log_odds"], predicted["log_odds"], atol=1e-4)
    auc = roc_auc_score(evaluation.predictions["label"], predicted["log_odds"])
    assert evaluation.metrics["test"]["auc"]["value"] == pytest.approx(auc)
    no_noise, low_noise, high_noise = (
        level["balanced_accuracy"] for level in evaluation.details["noise"]["levels"]
    )
    assert min(no_noise, low_noise) > high_noise


def test_evaluate_excludes_renamed_training_patients(run, images, tmp_path):
    for path in images.rglob("*.png"):
        class_directory = tmp_path / "data" / {"benign": "A", "malignant": "B"}[path.parts[-3]]
        (class_directory / f"x{path.parent.name}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, class_directory / f"x{path.parent.name}")
    with raises_input_error("unknown_class", "--positive"):
        jbc.evaluate(run.folder, tmp_path / "data", out=tmp_path / "a")
    options = {"settings": {"data.positive": "B"}, "noise": (), "other_patients": True}
    results = jbc.evaluate(run.folder, tmp_path / "data", out=tmp_path / "a", **options)
    assert set(results.predictions["patient"]) == set("x" + run.predictions["patient"])
    assert results.metrics["test"]["auc"]["value"] == run.metrics["test"]["auc"]["value"]


def test_evaluate_maps_fine_classes_by_malignancy(table, small_config, tmp_path):
    run = jbc.train(table, small_config, out=tmp_path / "run")
    fine_labels = np.where(
        table["label"] == "benign", ["normal", "benign"] * 60, ["in situ", "invasive"] * 60
    )
    external_table = table.assign(
        label=fine_labels, patient="x" + table["patient"], f0=table["f0"] + 0.1
    )
    predictions = jbc.evaluate(
        run.folder, external_table, out=tmp_path / "other", noise=()
    ).predictions
    assert predictions["label"].tolist() == table["label"].tolist()


def test_evaluate_inherits_custom_patient_column(table, small_config, tmp_path):
    table = table.rename(columns={"patient": "woman"})
    table.to_csv(tmp_path / "a.csv", index=False)
    table.assign(f0=table["f0"] + 0.1).iloc[:, ::-1].to_csv(tmp_path / "b.csv", index=False)
    config = small_config.with_values({"data.patient_column": "woman", "data.positive": "benign"})
    first = jbc.train(tmp_path / "a.csv", config, out=tmp_path / "a")
    with pytest.raises(InputError, match=r"--other-patients.*--same-patients"):
        jbc.evaluate(first.folder, tmp_path / "b.csv", out=tmp_path / "b")
    results = jbc.evaluate(first.folder, tmp_path / "b.csv", out=tmp_path / "b", same_patients=True)
    assert set(results.predictions["patient"]) == set(first.predictions["patient"])
    assert results.config.data.positive == "benign"
    assert results.metrics["test"]["auc"]["value"] > 0.8


def test_evaluate_rejects_data_without_unseen_patients(folds, images, cli):
    result = cli("evaluate", folds.folder, images, "--out", "again")
    assert_cli_error(result, "no_unseen_patients", 16)


def test_predict_writes_one_heatmap_per_image_without_overwriting(
    run, external_images, cli, tmp_path
):
    paths = sorted(external_images.rglob("0.png"))[:2]
    assert cli("predict", run.folder, *paths, "--heatmaps", "maps", "--out", "p.csv").exit_code == 0
    assert [Image.open(path).size for path in (tmp_path / "maps").iterdir()] == [(80, 80)] * 2
    assert len(pd.read_csv("p.csv")) == 2
    result = cli("predict", run.folder, *paths, "--heatmaps", "maps")
    assert_cli_error(result, "output_exists", "maps")


def test_report_renders_in_browser(evaluation, folds, tab):
    for results in (evaluation, folds):
        tab.open((results.folder / "report.html").as_uri())
        tab.assert_responsive_and_self_contained()
        assert results.format_headline() in tab.get_text()[:300]
        assert not re.search(r"\bcases?\b", tab.get_text(), re.IGNORECASE)
        loaded_flags = tab.run("return [...document.images].map(image => image.naturalWidth > 0)")
        assert loaded_flags == [True] * len([*(results.folder / "figures").iterdir()])
        overflow_query = (
            "[...document.querySelectorAll('table')].some(t => t.scrollWidth > t.clientWidth)"
        )
        assert not tab.run(f"return {overflow_query}")
    figure = tab.find(".zoom img")
    original_size = figure.size
    figure.click()
    assert figure.size["width"] > original_size["width"]
    figure.click()
    assert figure.size == original_size
    assert not tab.find_accessibility_violations()


def test_evaluation_summary_reports_internal_and_external_auc(run, evaluation):
    internal_auc, external_auc = (
        results.metrics["test"]["auc"]["value"] for results in (run, evaluation)
    )
    assert re.search(rf"AUC .*{internal_auc:.3f} .*{external_auc:.3f}", evaluation.summary())
