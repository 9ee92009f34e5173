"""Paired comparison of runs, and the ablation and label-permutation control on tabular data."""

import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.runs.results import Results
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def config(small_config):
    values = {"split.folds": 3, "tuning.population": 4, "tuning.steps": 2, "tuning.epochs": 1}
    return small_config.with_values(values)


@pytest.fixture(scope="module")
def runs(table_csv, config, tmp_path_factory):
    """A run on three uninformative features, and then one on the three informative features."""
    directory = tmp_path_factory.mktemp("runs")
    repeated_config = config.with_values({"split.repeats": 2})
    return [
        jbc.train(
            table_csv, repeated_config.with_values({"selection.keep": keep}), out=directory / keep
        )
        for keep in ("f6,f7,f8", "f0,f1,f2")
    ]


def test_repeated_cross_validation_reassigns_folds_and_tests_every_case(runs):
    predictions = runs[0].predictions
    assert (predictions["id"].value_counts() == 2).all()
    assert len({frozenset(patients) for _, patients in predictions.groupby("fold")["patient"]}) == 6
    assert "Tested on 120 rows" in runs[0].summary()


def test_compare_detects_difference_with_conservative_corrected_p_value(runs):
    row = jbc.compare([run.folder for run in runs]).set_index("metric").loc["auc"]
    reference_metrics, candidate_metrics = (run.metrics for run in runs)
    assert row["difference"] == pytest.approx(
        candidate_metrics["test"]["auc"]["value"] - reference_metrics["test"]["auc"]["value"]
    )
    assert 0 < row["low"] < row["difference"] < row["high"]
    assert row["p_paper"] < row["p_corrected"] < 0.05
    assert row["p_delong"] < 0.01


def test_compare_reports_zero_difference_for_identical_runs(runs, cli):
    assert "p_corrected" in cli("compare", runs[0].folder, runs[0].folder, "--out", "t.csv").stdout
    table = pd.read_csv("t.csv")
    assert (table["difference"] == 0).all()
    assert (table[["p_corrected", "p_holm", "p_paper"]] == 1).all(axis=None)


def test_compare_rejects_runs_with_different_splits(runs, table_csv, tmp_path):
    other = jbc.train(table_csv, runs[0].config.with_values({"seed": 1}), out=tmp_path / "other")
    with raises_input_error("split_mismatch", runs[0].folder, other.folder):
        jbc.compare([runs[0].folder, other.folder])


def test_ablate_applies_variant_options_and_saves_their_metrics(table_csv, config, tmp_path):
    table = jbc.ablate(table_csv, config, out=tmp_path / "a")
    runs = {
        name: Results.read(tmp_path / "a" / name) for name in ["resnet", *table["run"].unique()]
    }
    options_by_variant = {
        name: (
            run.config.network.fuzzy,
            run.config.selection.optimizer,
            run.config.tuning.optimizer,
        )
        for name, run in runs.items()
    }
    assert options_by_variant == {
        "resnet": (False, "none", "none"),
        "fuzzy": (True, "none", "none"),
        "agwoa": (False, "agwoa", "agwoa"),
        "fs-resnet": (True, "agwoa", "agwoa"),
        "resnet-ga": (False, "ga", "ga"),
    }
    saved = pd.read_csv(tmp_path / "a/ablation.csv").query("metric == 'auc'")
    assert list(saved["value"]) == pytest.approx(
        [runs[name].metrics["test"]["auc"]["value"] for name in saved["run"]]
    )


def test_train_on_labels_permuted_by_patient_scores_at_chance(table, config, tmp_path):
    aucs = []
    for seed in range(6):
        shuffled = np.random.default_rng(seed).permutation(table["label"][::3]).repeat(3)
        table.assign(label=shuffled).to_csv(tmp_path / "shuffled.csv", index=False)
        run = jbc.train(tmp_path / "shuffled.csv", config, out=tmp_path / str(seed))
        aucs.append((run.metrics["test"]["auc"]["value"], run.details["controls"]["leaky"]["auc"]))
    cross_validated_auc, leaky_auc = np.mean(aucs, axis=0)
    assert abs(cross_validated_auc - 0.5) < 0.08
    assert leaky_auc > cross_validated_auc
