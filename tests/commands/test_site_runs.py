"""Leave-one-site-out validation, and calibration at an external site."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score

import jbc
from tests.assertions import raises_input_error


def create_site_table(name, row_count, shift=0.0):
    """Return one row per patient, whose two features are offset by the domain `shift`."""
    rng, labels = np.random.default_rng([*name.encode()]), np.arange(row_count) % 2
    values = rng.normal(2.0 * labels[:, None] + shift, size=(row_count, 2))
    return pd.DataFrame(values, columns=["a", "b"]).assign(
        patient=[f"{name}{index}" for index in range(row_count)],
        label=np.array(["benign", "malignant"])[labels],
        site=name,
    )


@pytest.fixture(scope="module")
def config():
    return jbc.load_config().with_values({"classifier.kind": "lda", "selection.optimizer": "none"})


def test_site_folds_exclude_test_site_patients_from_training(config, tmp_path):
    data = pd.concat(
        [
            create_site_table("east", 40),
            create_site_table("north", 30, 3),
            create_site_table("west", 20),
        ],
        ignore_index=True,
    )
    data.loc[40, "patient"] = "east0"
    site_config = config.with_values({"split.folds": "Site"})
    run = jbc.train(data, site_config, out=tmp_path / "run")
    assert run.predictions.groupby("fold").size().tolist() == [40, 30, 20]
    assert (run.splits.groupby(["fold", "patient"])["part"].nunique() == 1).all()
    assert "repeat" not in run.predictions
    accuracies = {
        name: section["accuracy"]["value"] for name, section in run.metrics["site"].items()
    }
    assert accuracies["north"] < 0.6 < accuracies["west"]
    with raises_input_error("missing_sites", "--folds site"):
        jbc.train(data.drop(columns="site"), site_config)
    with raises_input_error("too_few_patients_without_site", " ids "):
        jbc.train(data.assign(patient=data["patient"].str.extract(r"(\d+)")), site_config)


def test_calibrate_shifts_threshold_and_preserves_ranking(config, tmp_path, cli):
    internal_run = jbc.train(
        create_site_table("home", 200), config.with_values({"split.folds": 2}), out=tmp_path / "a"
    )
    calibration_rows, test_rows = (
        create_site_table("away", 16, 2.5),
        create_site_table("later", 400, 2.5),
    )
    calibration_rows.to_csv("few.csv", index=False)
    assert cli("calibrate", internal_run.folder, "few.csv", "--out", "b").exit_code == 0
    before, after = (jbc.load(run).predict(test_rows) for run in (internal_run.folder, "b"))
    assert np.corrcoef(before["log_odds"], after["log_odds"])[0, 1] > 0.999999
    assert before["unfamiliar"].mean() > 0.3 > 0.05 > after["unfamiliar"].mean()
    assert np.mean(before["predicted"] == test_rows["label"]) < 0.55
    predicted_classes = after["predicted"].replace("", "benign")
    assert balanced_accuracy_score(test_rows["label"], predicted_classes) > 0.8
    with raises_input_error("no_unseen_patients", 16):
        jbc.evaluate("b", calibration_rows, out="c")
    with raises_input_error("too_few_calibration_patients"):
        jbc.calibrate(internal_run.folder, calibration_rows[:3], out="c")


def test_single_class_site_has_no_auc(config, tmp_path):
    data = pd.concat(
        [
            create_site_table("east", 20),
            create_site_table("north", 20),
            create_site_table("west", 20)[::2],
        ]
    )
    run = jbc.train(data, config.with_values({"split.folds": "site"}), out=tmp_path / "run")
    metrics = json.loads((run.folder / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert metrics["fold_auc"][2] is None
    assert ">nan<" not in (run.folder / "report.html").read_text()


def test_sensitivity_target_is_unverified_without_positive_patients(config, tmp_path):
    internal_rows, external_rows = (
        create_site_table("home", 60),
        create_site_table("away", 20).replace("malignant", "normal"),
    )
    internal_rows.loc[::4, "label"] = "normal"
    run = jbc.train(
        internal_rows, config.with_values({"decision.sensitivity": 0.9}), out=tmp_path / "a"
    )
    evaluation = jbc.evaluate(run.folder, external_rows, out=tmp_path / "b")
    assert "sensitivity_target" not in evaluation.metrics
    assert "could not be evaluated" in evaluation.summary()
    with raises_input_error("too_few_positive_patients", "malignant"):
        jbc.calibrate(run.folder, external_rows, out=tmp_path / "c")
