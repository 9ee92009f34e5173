"""Fit the clinical covariates of a labelled data set, and reject covariates that leak the label."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jbc.data.clinical.column import ClinicalColumn, assign_subgroups
from jbc.data.clinical.values import COVARIATE_PREFIX
from jbc.data.csv.columns import (
    can_group_patients,
    is_bookkeeping_column,
    is_integer_valued,
)
from jbc.data.csv.label_leakage import find_near_label_proxies, is_label_proxy
from jbc.data.csv.parsing import normalize_column_name
from jbc.data.dataset import DataOptions, Dataset
from jbc.errors import InputError, format_truncated_list

log = logging.getLogger(__name__)
# A column with at most `_MAX_SAFE_CATEGORY_COUNT` categories is never rejected for its category
# count. A column with more than `_MAX_CATEGORY_COUNT` is always rejected as an identifier.
_MAX_SAFE_CATEGORY_COUNT, _MAX_CATEGORY_COUNT = 12, 100
_MAX_DEFAULT_SUBGROUP_COLUMNS = 6
# The p-value below which a column that is filled in one class only counts as label leakage.
_LEAKAGE_P_VALUE = 1e-4


def get_covariates(dataset: Dataset, names: Sequence[str]) -> pd.DataFrame:
    """Return the normalised values of the covariates `names`, indexed by case id."""
    name_by_key = {normalize_column_name(name): name for name in names}
    columns = {name: dataset.cases[COVARIATE_PREFIX + key] for key, name in name_by_key.items()}
    return pd.DataFrame(columns, dataset.cases.index).set_axis(dataset.cases["id"])


def build_subgroups(
    dataset: Dataset, options: DataOptions, model_columns: Sequence[ClinicalColumn] = ()
) -> dict[str, pd.Categorical]:
    """Return each case's subgroup for every column by which the results are stratified.

    A column in `model_columns` uses the model's missing-value codes.
    """
    codes = {normalize_column_name(column.name): column.codes for column in model_columns}
    names = options.by_columns or options.with_columns[:_MAX_DEFAULT_SUBGROUP_COLUMNS]
    return {
        name: assign_subgroups(name, values, dataset.groups, codes.get(normalize_column_name(name)))
        for name, values in get_covariates(dataset, names).items()
    }


def fit_clinical_columns(
    dataset: Dataset, options: DataOptions, training_rows: np.ndarray
) -> tuple[Dataset, tuple[ClinicalColumn, ...]]:
    """Return `dataset` with covariate notes, and the encoding of each of `options.with_columns`."""
    # An invalid subgroup column must fail now, and not after training.
    build_subgroups(dataset, options)
    covariates = get_covariates(dataset, options.with_columns)
    columns, notes = validate_clinical_columns(
        covariates, dataset.labels, dataset.groups, training_rows
    )
    for note in notes:
        log.info(note)
        dataset = dataset.add_note(note)
    return dataset, columns


def validate_clinical_columns(
    covariates: pd.DataFrame, labels: np.ndarray, patients: np.ndarray, training_rows: np.ndarray
) -> tuple[tuple[ClinicalColumn, ...], list[str]]:
    """Return the encoding of each column of `covariates`, and the notes that a run must report.

    Only the categories that occur in `training_rows` are kept.

    Raises:
        InputError: If a column is constant, is an identifier, or determines the label.
    """
    columns, descriptions, near_proxies = [], [], []
    for name, values in covariates.items():
        column = ClinicalColumn.from_values(name, values, patients)
        encoded = column.encode_values(values)
        if pd.Series(encoded[training_rows]).nunique() < 2:
            problem = "has fewer than two distinct values in the training data"
            raise _build_column_error(name, problem, code="constant_covariate")
        # The images of one patient repeat a value, so they count as one observation.
        observations = pd.DataFrame({"patient": patients, "label": labels, "value": encoded})
        observations = observations.drop_duplicates()
        _reject_identifier(column, observations)
        _reject_label_proxy(name, observations)
        auc = _measure_near_proxy_auc(column, observations)
        if auc:
            near_proxies.append(f"{name} (AUC {auc:.2f})")
        training_values = set(values.iloc[training_rows])
        categories = [category for category in column.categories if category in training_values]
        columns.append(column._replace(categories=tuple(categories)))
        descriptions.append(column.describe(encoded))
    notes = []
    if descriptions:
        notes.append(f"The model also uses these covariates: {', '.join(descriptions)}.")
    if near_proxies:
        notes.append(
            "Each of these columns alone nearly determines the label: "
            f"{format_truncated_list(near_proxies)}. Remove from --with any that is not known "
            "before the diagnosis."
        )
    return tuple(columns), notes


def _build_column_error(name: str, problem: str, code: str) -> InputError:
    return InputError(f"The column '{name}' {problem}. Remove '{name}' from --with.", code=code)


def _reject_identifier(column: ClinicalColumn, observations: pd.DataFrame) -> None:
    """Raise `InputError` if `column` has too many categories, or is a serial number."""
    category_count, patient_count = len(column.categories), observations["patient"].nunique()
    if category_count > min(max(_MAX_SAFE_CATEGORY_COUNT, patient_count / 2), _MAX_CATEGORY_COUNT):
        problem = (
            f"has {category_count} distinct values for {patient_count} patients, which indicates "
            "ids, dates or free text. Such values do not generalise to new patients"
        )
        raise _build_column_error(column.name, problem, code="identifier_covariate")
    if column.categories or not can_group_patients(column.name):
        return
    values = observations["value"].dropna().to_numpy()
    is_unique = len(np.unique(values)) == len(values) > _MAX_SAFE_CATEGORY_COUNT
    is_serial_number = (
        is_unique and is_integer_valued(values) and 10 * np.ptp(values) < values.min()
    )
    if is_serial_number or is_bookkeeping_column("", values):
        problem = (
            f"enumerates the rows or the patients with {len(values)} unique integers, like an id"
        )
        raise _build_column_error(column.name, problem, code="identifier_covariate")


def _reject_label_proxy(name: str, observations: pd.DataFrame) -> None:
    """Raise `InputError` if the values or missingness of the column `name` reveal the label."""
    values, labels = observations["value"].to_numpy(), observations["label"].to_numpy()
    if is_label_proxy("", values, labels, observations["patient"].nunique()):
        problem = "determines the label: each value occurs in one class only"
        raise _build_column_error(name, problem, code="label_proxy_covariate")
    filled_labels = labels[~np.isnan(values)]
    p_value = np.mean(labels == filled_labels[0]) ** len(filled_labels)
    if not np.ptp(filled_labels) and p_value < _LEAKAGE_P_VALUE:
        problem = (
            f"is filled in one class only ({len(filled_labels)} of {len(labels)} observations have "
            "a value), so missing values leak the label"
        )
        raise _build_column_error(name, problem, code="single_class_covariate")


def _measure_near_proxy_auc(column: ClinicalColumn, observations: pd.DataFrame) -> float:
    """Return the AUC of `column` if the column nearly determines the label, or else 0."""
    values, labels = observations["value"], observations["label"].to_numpy()
    if column.categories:
        is_positive = pd.Series(labels == labels.max(), values.index)
        # The predictor `enriched` marks all categories that are over-represented in the positive
        # class.
        is_enriched = is_positive.groupby(values).transform("mean") > is_positive.mean()
        predictors = pd.get_dummies(values).assign(missing=values.isna(), enriched=is_enriched)
    else:
        predictors = pd.concat([values.fillna(values.median()), values.isna()], axis=1)
    return max(find_near_label_proxies(predictors.to_numpy(float), labels).values(), default=0)
