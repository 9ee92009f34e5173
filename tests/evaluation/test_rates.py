"""Confidence intervals of rates: exact for independent cases, and coverage for clustered ones."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jbc
from jbc.evaluation.formatting import format_estimate, format_interval
from jbc.evaluation.intervals import estimate_metrics
from jbc.evaluation.metrics import Outcomes
from jbc.evaluation.rates import estimate_accuracies, estimate_class_rates, estimate_rate


def build_outcomes(labels, predicted, groups=None, class_count=2):
    groups = np.arange(len(labels)) if groups is None else groups
    scores, folds = np.eye(class_count)[predicted], np.ones(len(labels), int)
    return Outcomes(labels, predicted, scores, scores, folds, folds, groups, groups)


def expand_confusion_matrix(matrix):
    """Return the outcomes of independent cases with the counts `matrix[label][predicted]`."""
    counts = np.ravel(matrix)
    labels, predicted = np.divmod(np.repeat(np.arange(len(counts)), counts), len(matrix))
    return build_outcomes(labels, predicted, class_count=len(matrix))


def compute_exact_estimate(success_count, case_count):
    low, high = stats.binomtest(int(success_count), int(case_count)).proportion_ci()
    return pytest.approx({"value": success_count / case_count, "low": low, "high": high}, abs=1e-8)


@pytest.mark.parametrize(
    "matrix",
    [
        [[10, 0], [0, 300]],
        [[300, 0], [4, 6]],
        [[0, 1], [13, 44]],
        [[50, 7, 2], [5, 90, 0], [1, 0, 3]],
    ],
)
def test_rates_of_independent_cases_equal_clopper_pearson(matrix):
    estimates = estimate_metrics(expand_confusion_matrix(matrix), np.random.default_rng(0))
    counts = np.array(matrix)
    true_positives, true_negatives = counts[-1, -1], counts[:-1, :-1].sum()
    expected = {
        "recall": (true_positives, counts[-1].sum()),
        "specificity": (true_negatives, counts[:-1].sum()),
        "ppv": (true_positives, counts[:, -1].sum()),
        "precision": (true_positives, counts[:, -1].sum()),
        "npv": (true_negatives, counts[:, :-1].sum()),
        "accuracy": (counts.trace(), counts.sum()),
        "recognition_rate": (counts.trace(), counts.sum()),
    }
    for name, fraction in expected.items():
        assert estimates[name] == compute_exact_estimate(*fraction), name


@pytest.mark.parametrize(
    ("matrix", "name"), [([[0, 0], [2, 38]], "recall"), ([[38, 2], [0, 0]], "specificity")]
)
def test_estimate_metrics_of_single_class_omits_undefined_metrics(matrix, name):
    estimates = estimate_metrics(expand_confusion_matrix(matrix), np.random.default_rng(0))
    assert set(estimates) == {name, "accuracy", "recognition_rate"}
    assert estimates[name] == compute_exact_estimate(38, 40)


def test_estimate_class_rates_interval_is_unchanged_by_repeats():
    outcomes = expand_confusion_matrix([[20, 5], [3, 30]])
    repeated = outcomes.take(np.tile(np.arange(58), 3))._replace(folds=np.repeat([1, 2, 3], 58))
    assert estimate_class_rates(repeated, [1])["recall"] == compute_exact_estimate(30, 33)


def test_estimate_rate_keeps_clustered_interval_wide_after_one_error():
    groups, labels = np.repeat(np.arange(30), 10), np.ones(300, int)
    outcomes = build_outcomes(labels, labels, groups)
    lows = [
        estimate_rate(outcomes, ~np.isin(np.arange(300), 10 * np.arange(error_count)))["low"]
        for error_count in (0, 1)
    ]
    assert lows[0] == pytest.approx(stats.binomtest(30, 30).proportion_ci().low)
    assert lows[1] < lows[0] + 0.03


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
@pytest.mark.parametrize("rate", [0.6, 0.95])
def test_intervals_of_clustered_cases_cover_the_true_rate(rate, correlation):
    rng, estimates = np.random.default_rng(0), []
    for _ in range(200):
        groups = np.repeat(np.arange(50), rng.geometric(0.25, 50))
        noise = np.sqrt(correlation) * rng.normal(size=50)[groups]
        noise += np.sqrt(1 - correlation) * rng.normal(size=len(groups))
        outcomes = build_outcomes(0 * groups, 0 * groups, groups)
        estimates.append(estimate_rate(outcomes, noise < stats.norm.ppf(rate)))
    table = pd.DataFrame(estimates)
    assert np.mean((table["low"] <= rate) & (rate <= table["high"])) >= 0.93
    assert np.median(table["high"] - table["low"]) < 8 * table["value"].std()


@pytest.mark.parametrize("specificity", [0.8, 0.99])
def test_predictive_value_and_balanced_accuracy_intervals_have_nominal_coverage(specificity):
    rng, sensitivity, prevalence = np.random.default_rng(0), 0.9, np.array([0.97, 0.03])
    joint = prevalence[:, None] * [[specificity, 1 - specificity], [1 - sensitivity, sensitivity]]
    expected = dict(zip(("npv", "ppv"), np.diag(joint) / joint.sum(0), strict=True))
    expected["balanced_accuracy"] = (sensitivity + specificity) / 2
    runs = []
    for _ in range(100):
        negatives, positives = rng.binomial(60, specificity), rng.binomial(40, sensitivity)
        matrix = [[negatives, 60 - negatives], [40 - positives, positives]]
        outcomes = expand_confusion_matrix(matrix)
        runs.append(estimate_class_rates(outcomes, [1], prevalence) | estimate_accuracies(outcomes))
    for name, value in expected.items():
        assert np.mean([run[name]["low"] <= value <= run[name]["high"] for run in runs]) >= 0.93


def test_format_interval_does_not_round_a_narrow_interval_to_a_point():
    assert format_interval({"low": 0.9963, "high": 1}) == "0.996 to 1.00"
    assert format_interval({"low": 0, "high": 0.0037}, format_spec=".0%") == "0% to 0.4%"


def test_train_reports_same_rate_interval_in_every_output(small_config, tmp_path):
    rng, is_malignant = np.random.default_rng(0), np.arange(140) >= 20
    table = pd.DataFrame(rng.normal(size=(140, 3)) + 1.5 * is_malignant[:, None]).add_prefix("f")
    table["patient"] = [f"p{index}" for index in range(140)]
    table["label"] = np.where(is_malignant, "malignant", "benign")
    table["site"] = np.where(is_malignant, "north", "south")
    values = {"split.folds": 2, "classifier.kind": "lda", "selection.optimizer": "none"}
    config = small_config.with_values(values | {"decision.sensitivity": 0.8})
    run = jbc.train(table, config, out=tmp_path / "run")

    metrics, rows = run.metrics, run.predictions.query("label == 'malignant'")
    expected = compute_exact_estimate(np.sum(rows["predicted"] == "malignant"), 120)
    for section in (metrics["test"], metrics["patient"], metrics["site"]["north"]):
        assert section["recall"] == expected
    assert metrics["classes"]["malignant"]["recall"] == expected
    assert metrics["classes"]["benign"]["specificity"] == expected
    assert metrics["site"]["south"]["specificity"] == metrics["test"]["specificity"]
    for section in metrics["classes"].values():
        assert section["auc"] == metrics["test"]["auc"]
    recall = metrics["test"]["recall"]
    assert run.summary().count(format_estimate(recall)) == 2, "the table, and the target"
    assert format_interval(recall) in (run.folder / "report.html").read_text()
    paper_table = pd.read_csv(run.folder / "paper" / "table.csv")
    assert paper_table["sensitivity_low"][0] == pytest.approx(recall["low"], abs=1e-4)
