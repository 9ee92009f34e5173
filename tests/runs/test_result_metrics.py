"""Recompute every value of `metrics.json` from the run's CSV files with scikit-learn."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as oracle

import jbc
from jbc.runs.results import Results

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_class_aucs(table, classes, by):
    """Return the one-vs-rest AUC and the pair count of each class, for each value of `by`."""
    aucs = []
    for _, group in table.groupby(by):
        for name in classes:
            is_positive = group["label"] == name
            scores = group.get(
                f"score_{name}", group["log_odds"] * (1 if name == classes[-1] else -1)
            )
            if 0 < is_positive.sum() < len(group):
                pairs = is_positive.sum() * (~is_positive).sum()
                aucs.append((name, oracle.roc_auc_score(is_positive, scores), pairs))
    return pd.DataFrame(aucs, columns=["name", "auc", "pairs"])


def compute_case_weights(table, prevalence):
    """Return the case weights that rescale `table` to the class `prevalence`, which may be None."""
    if prevalence is None:
        return np.ones(len(table))
    return (
        table["label"].map(prevalence) / table["label"].map(table["label"].value_counts())
    ).values


def compute_one_vs_rest_rates(table, class_names, prevalence):
    is_positive, predicted_positive = (
        table["label"].isin(class_names),
        table["predicted"].isin(class_names),
    )
    predicted_negative, weights = (
        ~predicted_positive & ~table["unfamiliar"],
        compute_case_weights(table, prevalence),
    )
    return {
        "recall": oracle.recall_score(is_positive, predicted_positive),
        "specificity": oracle.recall_score(~is_positive, predicted_negative),
        "f1": oracle.f1_score(is_positive, predicted_positive),
        "ppv": oracle.precision_score(
            is_positive, predicted_positive, sample_weight=weights, zero_division=np.nan
        ),
        "npv": oracle.precision_score(
            ~is_positive, predicted_negative, sample_weight=weights, zero_division=np.nan
        ),
    }


def compute_reliability_bins(table, classes, prevalence):
    if len(classes) == 2:
        probabilities, observations = table["score"], table["label"] == classes[-1]
    else:
        scores = table[[f"score_{name}" for name in classes]].set_axis(classes, axis=1)
        probabilities, observations = scores.max(axis=1), scores.idxmax(axis=1) == table["label"]
    weights = compute_case_weights(table, prevalence)
    sums = pd.DataFrame({"probability": probabilities, "observed": observations, "weight": 1}).mul(
        weights, axis=0
    )
    return sums.assign(cases=1).groupby(np.digitize(probabilities, np.arange(1, 10) / 10)).sum()


def compute_expected_metrics(table, classes, prevalence):
    pair, bins = (
        (table["label"], table["predicted"]),
        compute_reliability_bins(table, classes, prevalence),
    )
    fold_aucs = compute_class_aucs(table, classes, "fold")
    fold_aucs = (
        fold_aucs.assign(concordant=fold_aucs["auc"] * fold_aucs["pairs"]).groupby("name").sum()
    )
    rates = compute_one_vs_rest_rates(table, classes[-1:], prevalence)
    return rates | {
        "auc": compute_class_aucs(table, classes, "repeat")["auc"].mean(),
        "auc_within_folds": (fold_aucs["concordant"] / fold_aucs["pairs"]).mean(),
        "accuracy": oracle.accuracy_score(*pair),
        "balanced_accuracy": oracle.balanced_accuracy_score(*pair),
        "mcc": oracle.matthews_corrcoef(*pair),
        "precision": oracle.precision_score(*(column == classes[-1] for column in pair)),
        "g_mean": np.sqrt(rates["recall"] * rates["specificity"]),
        "recognition_rate": (pair[0] == pair[1]).groupby(table["patient"]).mean().mean(),
        "calibration_error": (bins["probability"] - bins["observed"]).abs().sum()
        / bins["weight"].sum(),
    }


def get_point_estimates(section):
    return {
        name: entry["value"] if isinstance(entry, dict) else entry
        for name, entry in section.items()
    }


@pytest.fixture(
    scope="module",
    params=[
        (["benign", "malignant"], {}),
        (["benign", "in situ", "invasive"], {"sensitivity": 0.8, "prevalence": 0.05}),
    ],
    ids=["two", "three"],
)
def run(request, table, small_config, tmp_path_factory):
    """A run on two sites, with patients of mixed classes and one out-of-distribution row."""
    classes, decision = request.param
    directory, rows = tmp_path_factory.mktemp("measured"), np.arange(len(table))
    labels = np.where(table["label"] == "benign", "benign", classes[-1])
    labels = np.where(rows % 9 == 0, "benign", np.where(rows % 24 // 3 == 1, classes[1], labels))
    data = table.assign(label=labels, site=np.where(rows < 60, "north", "south"))
    data.loc[7, "f5"] = 1e4
    data.to_csv(directory / "data.csv", index=False)
    settings = {"split": {"folds": 3, "repeats": 2}, "selection.optimizer": "none"}
    settings |= {"decision": decision, "data.positive": classes[-1], "training.epochs": 0}
    return jbc.train(
        directory / "data.csv", small_config.with_values(settings), out=directory / "run"
    )


def read_table(run, name):
    return pd.read_csv(run.folder / name).fillna({"predicted": ""})


def test_metrics_match_recomputation_from_tables(run):
    cases, patients, classes = (
        read_table(run, "predictions.csv"),
        read_table(run, "patients.csv"),
        run.classes,
    )
    metrics = json.loads((run.folder / "metrics.json").read_text())
    has_prevalence = run.config.decision.prevalence != "data"
    prevalence = run.details["decision"]["prevalence"] if has_prevalence else None
    assert cases["unfamiliar"].any()

    def count_cases(class_names):
        return {
            "cases": cases["id"][cases["label"].isin(class_names)].nunique(),
            "patients": patients["patient"][patients["label"].isin(class_names)].nunique(),
        }

    def compute_class_metrics(class_names):
        """Return the metrics of `class_names` against the other classes."""
        binary_names = {name: "yes" if name in class_names else "no" for name in classes} | {"": ""}
        rank = sum(cases.get(f"score_{name}", cases["log_odds"]) for name in class_names)
        binary_cases = cases.assign(
            label=cases["label"].map(binary_names),
            log_odds=-rank if class_names == ["benign"] == classes[:-1] else rank,
        )
        section = compute_one_vs_rest_rates(cases, class_names, prevalence)
        return (
            section
            | count_cases(class_names)
            | {"auc": compute_class_aucs(binary_cases, ["no", "yes"], "repeat")["auc"].mean()}
        )

    def assert_section_matches(section, expected):
        defined = {name: value for name, value in expected.items() if not np.isnan(value)}
        assert get_point_estimates(section) == pytest.approx(defined)

    assert_section_matches(
        metrics.pop("test"), test := compute_expected_metrics(cases, classes, prevalence)
    )
    assert_section_matches(
        metrics.pop("patient"), compute_expected_metrics(patients, classes, prevalence)
    )
    for name, section in metrics.pop("classes").items():
        assert_section_matches(section, compute_class_metrics([name]))
    assert_section_matches(
        metrics.pop("test_patients"), {name: count_cases([name])["patients"] for name in classes}
    )
    for site, section in metrics.pop("site").items():
        site_cases = cases[(cases["patient"] < "p20") == (site == "north")]
        assert_section_matches(
            section,
            compute_expected_metrics(site_cases, classes, prevalence)
            | {"cases": 60, "patients": 20},
        )
    assert metrics.pop("fold_auc") == pytest.approx(
        [
            compute_class_aucs(fold, classes, "fold")["auc"].mean()
            for _, fold in cases.groupby("fold")
        ]
    )
    bins = compute_reliability_bins(cases, classes, prevalence)
    expected = bins[["probability", "observed"]].div(bins["weight"], axis=0).join(bins["cases"])
    np.testing.assert_allclose(pd.DataFrame(metrics.pop("calibration")), expected)
    is_error = (cases["label"] != cases["predicted"])[~cases["refer"]]
    referral = {"referred": cases["refer"].sum(), "share": cases["refer"].mean()}
    referral |= {"not_referred": len(is_error), "errors_not_referred": is_error.sum()}
    referral |= {"error": is_error.mean(), "unfamiliar": cases["unfamiliar"].sum()}
    assert_section_matches(metrics.pop("referral"), referral)
    if len(classes) > 2:
        pairs = pd.crosstab(cases["label"] != "benign", cases["predicted"])
        errors = {"called_benign": pairs["benign"][True]}
        errors["benign_called_malignant"] = pairs.filter(classes[1:]).loc[False].sum()
        assert_section_matches(
            metrics.pop("malignancy"), compute_class_metrics(classes[1:]) | errors
        )
        assert_section_matches(
            metrics.pop("sensitivity_target"), {"target": 0.8, "met": test["recall"] >= 0.8}
        )
        assert re.search(r"[Tt]oo few invasive", run.summary())
    assert not metrics


def test_predicted_class_follows_from_score_and_threshold(run):
    for table in (read_table(run, "predictions.csv"), read_table(run, "patients.csv")):
        scores = table.filter(like="score_")
        other_classes = (
            scores.idxmax(axis=1).str.removeprefix("score_") if len(scores.T) else "benign"
        )
        predicted_classes = np.where(
            table["score"] >= table["threshold"], run.classes[-1], other_classes
        )
        assert (
            table["predicted"].tolist()
            == np.where(table["unfamiliar"], "", predicted_classes).tolist()
        )


def test_patient_table_has_one_row_per_patient_with_max_log_odds(run):
    cases, patients = read_table(run, "predictions.csv"), read_table(run, "patients.csv")
    patients = patients.set_index(["repeat", "patient"]).sort_index()
    assert len(patients) == 2 * 40
    assert sum(run.metrics["test_patients"].values()) == 40
    keys = [cases["repeat"], cases["patient"]]
    is_malignant = (cases["label"] == run.classes[-1]).groupby(keys).any()
    assert ((patients["label"] == run.classes[-1]) == is_malignant).all()
    max_log_odds = cases["log_odds"].mask(cases["unfamiliar"]).groupby(keys).max()
    np.testing.assert_allclose(patients["log_odds"], max_log_odds)


def test_read_restores_run_with_out_of_distribution_cases(run):
    reloaded = Results.read(run.folder)
    assert reloaded.summary() == run.summary()
    assert "2 repeats" in run.summary()
    assert not jbc.compare([run.folder, run.folder])["difference"].any()


def test_read_restores_run_without_patient_ids(table, small_config, tmp_path):
    config = small_config.with_values({"classifier.kind": "lda", "selection.optimizer": "none"})
    run = jbc.train(table.drop(columns="patient"), config, out=tmp_path / "run")
    assert Results.read(run.folder).summary() == run.summary()
    shifted_rows = table.drop(columns="patient").assign(f0=1e3, f1=1e3, f2=1e3)
    evaluation = jbc.evaluate(run.folder, shifted_rows, out=tmp_path / "far", noise=())
    assert evaluation.predictions["unfamiliar"].all()
    for results in (run, evaluation):
        assert not jbc.compare([results.folder] * 2)["difference"].any()


def test_single_case_patients_are_measured_by_patient_predictions(run, table, tmp_path):
    external_rows = table.assign(
        patient=table.index, label=table["label"].replace("malignant", run.classes[-1])
    )
    external_rows[["f0", "f1"]] += 0.01
    results = jbc.evaluate(run.folder, external_rows, out=tmp_path / "run", noise=())
    for rows, section in [(results.predictions, "test"), (results.patients, "patient")]:
        accuracy = oracle.accuracy_score(rows["label"], rows["predicted"])
        assert results.metrics[section]["accuracy"]["value"] == pytest.approx(accuracy)
