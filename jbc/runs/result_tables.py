"""Build a run's `Results` from the test scores: the tables of splits, predictions and patients."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jbc.classifiers.cases import Cases
from jbc.classifiers.patients import aggregate_patient_labels
from jbc.config.schema import Config
from jbc.data.clinical.training import build_subgroups
from jbc.data.dataset import Dataset
from jbc.data.load import hash_dataset
from jbc.encoders.feature_set import FeatureSet
from jbc.evaluation.metrics import (
    Outcomes,
    compute_weighted_metrics,
    get_patient_ids,
)
from jbc.model.model import Model
from jbc.model.scores import Scores
from jbc.report.model_description import describe_model
from jbc.runs.directory import read_json, require_finished
from jbc.runs.result_metrics import SUBGROUP_PREFIX, compute_run_metrics
from jbc.runs.results import Results
from jbc.splitting.splits import SUBSET_NAMES, Split

FoldTestScores = Sequence[tuple[np.ndarray, Scores]]
"""One (test row indices, scores) pair per cross-validation fold."""
_POSITIVE_SEVERITY = 3


def build_results(
    directory: Path,
    config: Config,
    dataset: Dataset,
    model: Model,
    test_scores: FoldTestScores,
    splits: pd.DataFrame,
    details: dict[str, Any],
) -> Results:
    """Return `Results` with the tables and metrics of `test_scores`, without writing any file.

    `splits` is the table from `build_split_table`. `details` extend the generic `details.json`.
    """
    predictions = build_prediction_table(dataset, test_scores)
    patients = _build_patient_table(predictions, model, test_scores)
    if len(test_scores) > 1 and config.split.get_repeat_number(len(test_scores)) > 1:
        for table in (predictions, patients):
            repeats = config.split.get_repeat_number(table["fold"])
            table.insert(table.columns.get_loc("fold"), "repeat", repeats)
    for name, subgroups in build_subgroups(dataset, config.data, model.clinical).items():
        predictions[SUBGROUP_PREFIX + name] = subgroups[predictions.index]
    data = describe_data(dataset) | {
        "classes": list(model.classes),
        "malignant": list(model.malignant_classes),
        "features": len(model.columns),
    }
    details = {"data": data, "model": describe_model(model), "decision": model.rule(), **details}
    metrics = compute_run_metrics(dataset, model, predictions, patients)
    return Results(directory, config, splits, predictions, metrics, details, patients)


def get_case_identifiers(dataset: Dataset) -> pd.DataFrame:
    """Return the columns id, path, patient and split_group of the output tables.

    The patient is the id from the source, and is empty if the split used a surrogate group.
    """
    cases = dataset.cases
    return cases[["id", "path"]].assign(patient=cases["own_patient"], split_group=cases["patient"])


def build_cases(dataset: Dataset, features: FeatureSet) -> Cases:
    """Return `Cases` with `features` and the labels, patients and split groups of `dataset`."""
    patients = pd.factorize(get_patient_ids(get_case_identifiers(dataset)), sort=True)[0]
    return Cases(features, dataset.labels[:, None], patients, dataset.groups, len(dataset.classes))


def build_split_table(dataset: Dataset, splits: Sequence[Split]) -> pd.DataFrame:
    """Return the table `splits.csv`, which has a row for each case in each of `splits`."""
    cases = get_case_identifiers(dataset).assign(label=dataset.cases["label"])
    return pd.concat(
        cases.iloc[rows].assign(fold=fold_number, part=subset_name)
        for fold_number, split in enumerate(splits, 1)
        for subset_name, rows in zip(SUBSET_NAMES, split, strict=True)
    )


def build_prediction_table(dataset: Dataset, test_scores: FoldTestScores) -> pd.DataFrame:
    """Return the table `predictions.csv`, indexed by the row of each case in `dataset`."""
    return pd.concat(
        get_case_identifiers(dataset)
        .iloc[rows]
        .assign(fold=fold_number, label=dataset.cases["label"])
        .join(scores.to_case_table(dataset.classes).set_axis(rows))
        for fold_number, (rows, scores) in enumerate(test_scores, 1)
    )


def collect_outcomes(dataset: Dataset, test_scores: FoldTestScores) -> Outcomes:
    """Convert `test_scores` of the cases of `dataset` to the input of the metrics."""
    return Outcomes.from_table(build_prediction_table(dataset, test_scores), dataset.classes)


def compute_summary_metrics(outcomes: Outcomes) -> dict[str, float]:
    """Return the AUC, balanced accuracy and accuracy, without confidence intervals."""
    metrics = compute_weighted_metrics(outcomes, np.ones((1, len(outcomes.labels))))
    return {name: float(metrics[name][0]) for name in ("auc", "balanced_accuracy", "accuracy")}


def describe_data(dataset: Dataset) -> dict[str, Any]:
    """Return the section "data" of `details.json`. The keys "kind" and "unit" are display text."""
    return {
        "kind": dataset.description,
        "case_type": dataset.case_type.value,
        "instance_type": dataset.instance_type.value,
        "notes": list(dataset.notes),
        "patients_known": bool((dataset.cases["own_patient"] != "").all()),
        "unit": dataset.split_unit,
        "split_units": [str(unit.name).lower() for unit in dataset.split_units],
        "leaks": dataset.leaked_patients,
        "hash": hash_dataset(dataset),
    }


def describe_internal_results(run: str | Path) -> dict[str, Any] | None:
    """Return the name and test metrics of `run`, or None if `metrics.json` is unreadable."""
    with suppress(ValueError, KeyError, TypeError):
        directory = require_finished(run, "metrics.json")
        metrics = read_json(directory / "metrics.json")
        return {"name": directory.resolve().name, "test": metrics["test"]}
    return None


def _build_patient_table(
    predictions: pd.DataFrame, model: Model, test_scores: FoldTestScores
) -> pd.DataFrame:
    """Return the table `patients.csv`. Each patient's label is the most severe case label."""
    classes = pd.Index(model.classes)
    # In increasing order: normal, other non-malignant classes, malignant ones, the positive class.
    is_abnormal = classes.str.casefold() != "normal"
    severity = is_abnormal.astype(int) + classes.isin(model.malignant_classes)
    severity[-1] = _POSITIVE_SEVERITY
    tables = []
    fold_tables = predictions.groupby("fold")
    for (fold_number, cases), (_, scores) in zip(fold_tables, test_scores, strict=True):
        patient_indices, patient_ids = pd.factorize(get_patient_ids(cases))
        case_labels = classes.get_indexer(cases["label"])
        columns = {
            "patient": patient_ids,
            "split_group": cases["split_group"].groupby(patient_indices).first(),
            "fold": fold_number,
            "label": classes[aggregate_patient_labels(case_labels, patient_indices, severity)],
        }
        pooled = scores.to_patient_table(model.classes, patient_indices, model.population.pooling)
        tables.append(pd.DataFrame(columns).join(pooled))
    return pd.concat(tables, ignore_index=True)
