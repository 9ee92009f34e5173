"""Equivalence of CSV and data frame input, of training and prediction, and of case and patient."""

import contextlib
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jbc
from jbc.config.schema import Config
from jbc.runs.results import Results

# A linear head on texture features compiles almost nothing.
BASE_SETTINGS = {
    "classifier.kind": "lda",
    "network.trunk": "none",
    "features.families": "glcm",
    "selection.optimizer": "none",
    "bags.pooling": "mean",
    "decision.patients": "mean",
    "split.folds": 2,
}


class Scenario(NamedTuple):
    table: pd.DataFrame
    csv_path: Path
    config: Config
    results: Results


def build_manifest(images):
    """Copy `images` into the working directory, and list them by relative paths."""
    paths = sorted(Path(shutil.copytree(images, "images")).rglob("*.png"))
    return pd.DataFrame(
        {
            "path": [str(path) for path in paths],
            "label": [path.parts[-3] for path in paths],
            "patient": [path.parts[-2] for path in paths],
        }
    )


def build_feature_table(images, table):
    """Patient ids with leading zeros, which a reader must not parse as numbers."""
    ids = [f"row{index}" for index in table.index]
    return table.assign(id=ids, patient=table["patient"].str.replace("p", "00")), {}


def build_feature_bags(images, table):
    return table.assign(exam=table["patient"] + "-exam"), {"data.bag_column": "exam"}


def build_clinical_manifest(images, table):
    manifest = build_manifest(images)
    rng = np.random.default_rng(0)
    manifest["age"] = rng.integers(30, 80, len(manifest)) + 10.0 * (manifest["label"] != "benign")
    manifest["density"] = rng.choice(["a", "b", "c"], len(manifest))
    manifest.loc[::7, ["age", "density"]] = np.nan
    return manifest, {"data.with_columns": "age,density"}


def build_image_bags(images, table):
    manifest = build_manifest(images)
    view_index = manifest.groupby("patient").cumcount()
    manifest["exam"] = manifest["patient"] + np.where(view_index < 2, "-left", "-right")
    return manifest, {"data.bag_column": "exam"}


def build_lesion_manifest(images, table):
    manifest = build_manifest(images)
    return manifest.assign(x=20 + manifest.index % 20, y=24, radius=16), {}


def build_12_bit_manifest(images, table):
    manifest = build_manifest(images)
    for path in manifest["path"]:
        pixels = np.asarray(Image.open(path).convert("L"), np.uint16) * 16
        Image.fromarray(pixels).save(path)
    return manifest, {}


BUILDERS = [
    build_feature_table,
    build_feature_bags,
    build_clinical_manifest,
    build_image_bags,
    build_lesion_manifest,
    build_12_bit_manifest,
]


@pytest.fixture(scope="module", params=BUILDERS, ids=lambda builder: builder.__name__[6:])
def scenario(request, images, table, tmp_path_factory):
    directory, csv_path = tmp_path_factory.mktemp("equivalence"), Path("data.csv")
    with contextlib.chdir(directory):
        rows, settings = request.param(images, table)
        rows.to_csv(csv_path, index=False)
        config = jbc.load_config().with_values(BASE_SETTINGS | settings)
        results = jbc.train(csv_path, config, out=directory / "run")
    return Scenario(rows, csv_path, config, results)


@pytest.fixture(autouse=True)
def enter_scenario_directory(scenario, monkeypatch):
    """A data frame's paths start from the working directory, and a CSV file's from its own."""
    monkeypatch.chdir(scenario.results.folder.parent)


def get_case_patients(scenario):
    """Return each case's patient, in the order of the rows of `Model.predict`."""
    rows = scenario.table
    return (rows.drop_duplicates("exam") if "exam" in rows else rows)["patient"].to_numpy()


def test_train_gives_same_predictions_for_csv_and_data_frame(scenario, tmp_path):
    from_frame = jbc.train(scenario.table, scenario.config, out=tmp_path / "run")
    pd.testing.assert_frame_equal(from_frame.predictions, scenario.results.predictions)
    assert from_frame.metrics == scenario.results.metrics


@pytest.mark.parametrize("by", ["case", "patient"])
def test_predict_gives_same_table_for_csv_and_data_frame(scenario, by):
    model = jbc.load(scenario.results.folder)
    from_csv = model.predict(scenario.csv_path, by=by)
    from_frame = model.predict(scenario.table, by=by)
    pd.testing.assert_frame_equal(from_frame, from_csv)


def test_predict_reproduces_test_predictions_per_fold(scenario):
    model = jbc.load(scenario.results.folder)
    for fold, expected in scenario.results.predictions.groupby("fold"):
        actual = model.predict(scenario.csv_path, fold=fold).set_index("id").loc[expected["id"]]
        np.testing.assert_allclose(actual["log_odds"], expected["log_odds"], atol=1e-3)
        np.testing.assert_allclose(actual["score"], expected["score"], atol=1e-4)
        for column in ("predicted", "refer", "unfamiliar"):
            assert actual[column].tolist() == expected[column].tolist()


def test_predict_by_patient_reproduces_patient_table_per_fold(scenario):
    model = jbc.load(scenario.results.folder)
    for fold, expected in scenario.results.patients.groupby("fold"):
        actual = model.predict(scenario.csv_path, fold=fold, by="patient").set_index("patient")
        actual = actual.loc[expected["patient"]]
        np.testing.assert_allclose(actual["log_odds"], expected["log_odds"], atol=1e-3)
        for column in ("cases", "predicted", "refer"):
            assert actual[column].tolist() == expected[column].tolist()


def test_patient_log_odds_are_mean_of_in_distribution_case_log_odds(scenario):
    model = jbc.load(scenario.results.folder)
    cases = model.predict(scenario.csv_path).assign(patient=get_case_patients(scenario))
    expected = cases[~cases["unfamiliar"]].groupby("patient")["log_odds"].mean()
    actual = model.predict(scenario.csv_path, by="patient").set_index("patient")["log_odds"]
    np.testing.assert_allclose(actual[expected.index], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("scenario", "in_separate_bag"),
    [(build_image_bags, False), (build_image_bags, True), (build_12_bit_manifest, False)],
    indirect=["scenario"],
    ids=["part of a bag", "whole bag", "single image"],
)
def test_predict_by_patient_refers_patient_with_unreadable_file(
    scenario, in_separate_bag, tmp_path
):
    model = jbc.load(scenario.results.folder)
    intact = model.predict(scenario.table, by="patient")
    patient = intact.loc[intact["confidence"].idxmax(), "patient"]
    # An extra row replaces no readable image, so only the referral can change.
    extra_row = scenario.table[scenario.table["patient"] == patient].head(1)
    damaged_path = Path(shutil.copy(extra_row["path"].item(), tmp_path / "damaged.png"))
    damaged_path.write_bytes(damaged_path.read_bytes()[:100])
    extra_row = extra_row.assign(path=str(damaged_path))
    if in_separate_bag:
        extra_row = extra_row.assign(exam="another exam")

    errors = []
    rows = pd.concat([scenario.table, extra_row], ignore_index=True)
    actual = model.predict(rows, by="patient", on_unreadable=errors.append)
    assert len(errors) == 1
    assert actual["patient"][actual["refer"] != intact["refer"]].tolist() == [patient]
