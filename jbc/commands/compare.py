"""`jbc compare`: paired statistical tests of runs that have the same splits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jbc.errors import InputError, format_truncated_list
from jbc.evaluation import paired
from jbc.evaluation.metrics import Outcomes, compute_weighted_metrics
from jbc.runs.results import Results

METRICS = ("auc", "balanced_accuracy", "accuracy", "f1")
_CASE_KEY = ["fold", "id", "label"]
"""The columns that pair the predictions of two runs."""
_IMAGE_LOG_ODDS = "log_odds_images"


def compare(runs: Sequence[str | Path]) -> pd.DataFrame:
    """Compare each run with the first, by paired tests on the same test cases.

    Args:
        runs: The directories of at least two runs with the same splits and classes. The first is
            the reference.

    Returns:
        The table that `jbc compare` prints, with one row per run and metric. It has the two
        values, their `difference` with its 95% confidence interval (`low`, `high`), and the
        p-values `p_corrected`, `p_holm`, `p_paper` and `p_delong`.

    Example:
        >>> import jbc
        >>> table = jbc.compare(["runs/first", "runs/second"])  # doctest: +SKIP
        >>> table["metric"].tolist()  # doctest: +SKIP
        ['auc', 'balanced_accuracy', 'accuracy', 'f1']
    """
    if len(runs) < 2:
        raise InputError(
            f"A comparison requires at least two runs, not {len(runs)}. Pass the reference run "
            "first, and then the runs to compare.",
            code="too_few_runs",
        )
    reference, *candidates = [Results.read(run) for run in runs]
    for candidate in candidates:
        _require_same_test_cases(reference, candidate)
    table = pd.DataFrame(
        {"run": str(candidate.folder), "against": str(reference.folder), **row}
        for candidate in candidates
        for row in _compare_runs(reference, candidate)
    )
    adjusted_p_values = table.groupby("metric")["p_corrected"].transform(
        lambda p_values: paired.apply_holm_correction(p_values.to_numpy())
    )
    table.insert(table.columns.get_loc("p_corrected") + 1, "p_holm", adjusted_p_values)
    return table


def _require_same_test_cases(reference: Results, candidate: Results) -> None:
    """Raise `InputError` unless the two runs have the same splits and the same class order."""

    def collect_assignments(run: Results) -> set[tuple[Any, ...]]:
        return set(run.splits[[*_CASE_KEY, "part"]].itertuples(index=False, name=None))

    differences = collect_assignments(reference) ^ collect_assignments(candidate)
    if differences:
        fold, case_id, *_ = min(differences)
        raise InputError(
            f"{reference.folder} and {candidate.folder} have different splits (first at {case_id} "
            f"of fold {fold}), so the predictions cannot be paired. Train both runs on the same "
            "DATA with the same --folds, --seed and version of jbc.",
            code="split_mismatch",
        )
    if reference.classes != candidate.classes:
        positive_classes = format_truncated_list(run.classes[-1] for run in (reference, candidate))
        raise InputError(
            f"{reference.folder} and {candidate.folder} have different positive classes "
            f"({positive_classes}). Train both with the same --positive.",
            code="positive_class_mismatch",
        )


def _compare_runs(reference: Results, candidate: Results) -> list[dict[str, Any]]:
    """Return one row of statistics for each metric of `candidate` against `reference`."""
    is_test = reference.splits["part"] == "test"
    test_to_train = is_test.sum() / max((~is_test).sum(), 1)
    rows = _compare_outcomes(_read_outcomes(reference), _read_outcomes(candidate), test_to_train)
    if _IMAGE_LOG_ODDS in reference.predictions and _IMAGE_LOG_ODDS in candidate.predictions:
        # Strong covariates improve every variant of an ablation, which hides the differences
        # between their image models.
        (row,) = _compare_outcomes(
            _read_image_outcomes(reference), _read_image_outcomes(candidate), test_to_train, ["auc"]
        )
        rows.append(row | {"metric": "auc_images"})
    return rows


def _read_outcomes(run: Results) -> Outcomes:
    """Return the test outcomes of `run`, in the order of `_CASE_KEY`."""
    return Outcomes.from_table(run.predictions.sort_values(_CASE_KEY, kind="stable"), run.classes)


def _read_image_outcomes(run: Results) -> Outcomes:
    """Return the one-versus-rest test outcomes of the positive class in `run`.

    The cases are ranked by the image-only log-odds, which exclude the clinical covariates.
    """
    log_odds = run.predictions.sort_values(_CASE_KEY, kind="stable")[_IMAGE_LOG_ODDS]
    outcomes = _read_outcomes(run).to_one_vs_rest([len(run.classes) - 1])
    return outcomes._replace(ranking=np.outer(log_odds, [-1, 1]))


def _compare_outcomes(
    reference: Outcomes, candidate: Outcomes, test_to_train: float, metrics: Sequence[str] = METRICS
) -> list[dict[str, Any]]:
    """Return the difference in each of `metrics`, with its confidence interval and p-values.

    `test_to_train` is the ratio of test to training cases, which the corrected t-test requires.
    """
    weights = np.ones((1, len(reference.labels)))
    reference_values = compute_weighted_metrics(reference, weights)
    candidate_values = compute_weighted_metrics(candidate, weights)
    rng = np.random.default_rng(0)
    half_widths = paired.compute_difference_half_widths(reference, candidate, metrics, rng)
    rows = []
    for metric, by_fold in paired.compute_fold_differences(reference, candidate, metrics).items():
        difference = candidate_values[metric][0] - reference_values[metric][0]
        paper_test = ""
        p_corrected = p_paper = p_delong = np.nan
        if len(by_fold) > 1:
            paper_test, p_paper = paired.run_t_or_wilcoxon_test(by_fold)
        if paper_test:
            p_corrected = paired.compute_corrected_t_p_value(by_fold, test_to_train)
        if metric == "auc":
            p_delong = paired.compute_delong_p_value(reference, candidate)
        rows.append(
            {
                "metric": metric,
                "reference": reference_values[metric][0],
                "value": candidate_values[metric][0],
                "difference": difference,
                "low": np.maximum(difference - half_widths[metric], -1),
                "high": np.minimum(difference + half_widths[metric], 1),
                "p_corrected": p_corrected,
                "p_paper": p_paper,
                "paper_test": paper_test,
                "p_delong": p_delong,
            }
        )
    return rows
