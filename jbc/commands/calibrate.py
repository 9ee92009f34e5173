"""`jbc calibrate`: adapt a fitted model to a new site from a few labelled cases."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jbc.classifiers.cases import Cases
from jbc.commands.external_data import encode_external_data, load_external_data
from jbc.data.dataset import Dataset
from jbc.data.load import DataSource
from jbc.errors import InputError
from jbc.model.adaptation import adapt_model
from jbc.model.model import Model
from jbc.model.scores import Scores
from jbc.report.page import write_report
from jbc.runs.directory import choose_run_directory, open_run
from jbc.runs.model_store import load, load_training_record, save_fold, save_model
from jbc.runs.result_tables import (
    build_cases,
    build_results,
    build_split_table,
    collect_outcomes,
    compute_summary_metrics,
    describe_internal_results,
)
from jbc.runs.results import Results
from jbc.splitting.splits import Split, build_inner_folds, count_patients
from jbc.splitting.training_record import resolve_matching_ids

_FOLD_COUNT = 5
_MIN_PATIENTS_PER_CLASS = 2


def calibrate(
    run: str | Path,
    data: DataSource,
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    other_patients: bool = False,
    same_patients: bool = False,
    prevalence: float | None = None,
) -> Results:
    """Recalibrate a run's model on labelled data from a new site, without retraining it.

    The saved model is calibrated on every case. The reported scores are cross-validated, so none
    depends on its own label. Patients that the model was trained or tuned on are excluded.

    Args:
        run: The directory of a trained run.
        data: The new site's cases: a directory, a table file or a data frame.
        out: The directory of the new run. By default it is created under `runs/`.
        settings: The `data.` keys that control how `data` is read.
        other_patients: As for `evaluate`: matching patient ids belong to different people.
        same_patients: As for `evaluate`: matching patient ids belong to the same people.
        prevalence: The prevalence of the positive class. By default it is the model's.

    Returns:
        The results of the new run, whose model `jbc.load` opens. `details["before"]` has the
        metrics before calibration.

    Example:
        >>> import jbc
        >>> results = jbc.calibrate("runs/example", "new-site/")  # doctest: +SKIP
        >>> model = jbc.load(results.folder)  # doctest: +SKIP
    """
    matching_ids = resolve_matching_ids(same_patients, other_patients)
    directory = choose_run_directory(out, "calibrate", None)
    model, record = load(run, prevalence=prevalence), load_training_record(run)
    dataset, config = load_external_data(model, record, data, settings or {}, matching_ids)
    model = model.replace_mpp(config.data.mpp)
    _require_enough_patients(dataset, model)

    with open_run(directory, {"command": "calibrate"}, None):
        cases = build_cases(dataset, encode_external_data(model, dataset))
        rows = np.arange(len(dataset.cases))
        splits, test_scores = _cross_validate_adaptation(model, cases, config.seed)
        adapted_model, is_sensitivity_assured = adapt_model(model, cases)
        original_outcomes = collect_outcomes(dataset, [(rows, model.score(cases.features))])
        details = {
            "before": compute_summary_metrics(original_outcomes),
            "promises_sensitivity": is_sensitivity_assured,
            "home": describe_internal_results(run),
        }
        config = config.with_values({"split": {"folds": len(splits), "repeats": 1, "official": ""}})
        split_table = build_split_table(dataset, splits)
        results = build_results(
            directory, config, dataset, adapted_model, test_scores, split_table, details
        )
        for number, fold in enumerate(adapted_model.folds, 1):
            save_fold(directory, number, fold, adapted_model.trunks)
        data_hash = results.details["data"]["hash"]
        save_model(directory, adapted_model, data_hash, record.add_cases(dataset, rows))
        results.write()
        write_report(results)
        return results


def _require_enough_patients(dataset: Dataset, model: Model) -> None:
    """Raise `InputError` if `dataset` has too few patients to cross-validate a calibration."""
    counts = count_patients(dataset.labels, dataset.groups, len(model.classes))
    if np.count_nonzero(counts >= _MIN_PATIENTS_PER_CLASS) < 2:
        class_counts = zip(model.classes, counts, strict=True)
        raise InputError(
            f"Calibration requires at least {_MIN_PATIENTS_PER_CLASS} patients in each of two "
            f"classes, but the data has {', '.join(f'{n} {name}' for name, n in class_counts)}. "
            "Add labelled patients.",
            code="too_few_calibration_patients",
        )
    sensitivity = model.config.decision.sensitivity
    if sensitivity and counts[-1] < _MIN_PATIENTS_PER_CLASS:
        raise InputError(
            f"The model has decision.sensitivity={sensitivity}, so calibration requires at least "
            f"{_MIN_PATIENTS_PER_CLASS} patients of the class {model.classes[-1]}, but the data "
            f"has {counts[-1]}. Add patients of that class.",
            code="too_few_positive_patients",
        )


def _cross_validate_adaptation(
    model: Model, cases: Cases, seed: int
) -> tuple[list[Split], list[tuple[np.ndarray, Scores]]]:
    """Return patient-level splits of `cases`, and the test rows and scores of each split.

    Each split is scored by `model` after adaptation to that split's training rows.
    """
    rows, rng = np.arange(len(cases.labels)), np.random.default_rng(seed)
    splits, test_scores = [], []
    for is_test in build_inner_folds(cases.labels, cases.groups, _FOLD_COUNT, rng):
        if not is_test.any():
            continue
        split = Split(train=rows[~is_test], validation=rows[:0], test=rows[is_test])
        fold_model, _ = adapt_model(model, cases.take(split.train))
        splits.append(split)
        test_scores.append((split.test, fold_model.score(cases.features.take(split.test))))
    return splits, test_scores
