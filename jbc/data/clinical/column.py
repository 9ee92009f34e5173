"""Infer whether a covariate is numeric or categorical, and encode the values as numbers."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from jbc.data.clinical.values import parse_measurement
from jbc.data.labels import normalize_spelling
from jbc.errors import InputError, format_truncated_list

log = logging.getLogger(__name__)
MISSING = "missing"
"""The name of the subgroup of cases without a value."""
# Tokens that denote a missing value in a numeric column. In a categorical column, "none" is a
# category, and "-" is a category if "+" also occurs.
_NUMERIC_MISSING_TOKENS = ("", "-", "none")
_MAX_GRADE_COUNT, _MAX_SUBGROUP_COUNT = 6, 12
_MISSING_CODES = (99, 999, 9999, 99999, -9, -99, -999, -9999)
# 99 is also a valid size in mm or percentage, so it is a missing-value code only in a column of
# grades, or if it is frequent.
_AMBIGUOUS_CODE, _MAX_GRADE = 99, 10
_MIN_CODED_PATIENTS, _MIN_CODED_FRACTION = 4, 0.08


class ClinicalColumn(NamedTuple):
    """The type and the encoding of one covariate."""

    name: str
    categories: tuple[str, ...] = ()
    """The sorted category names of a categorical column, or () for a numeric column."""
    unit: str = ""
    """The unit suffix of a numeric column's values, such as "mm", or "" if there is none."""
    codes: tuple[int, ...] = ()
    """The numbers, such as 999, that encode a missing value in this column."""

    @classmethod
    def from_values(cls, name: str, values: pd.Series, patients: np.ndarray | None = None) -> Self:
        """Return the column inferred from normalised `values` [n] and each value's `patients` [n].

        A column with many distinct numbers is numeric even if a few values are not numbers, so that
        `encode_values` reports the non-numeric values as data entry errors.
        """
        distinct_values = values.value_counts().index
        measurements = [
            parse_measurement(value)
            for value in distinct_values
            if normalize_spelling(value) not in _NUMERIC_MISSING_TOKENS
        ]
        numbers = [measurement for measurement in measurements if not np.isnan(measurement.value)]
        exact_count = sum(not number.is_bound for number in numbers)
        is_numeric = len(numbers) == len(measurements) or exact_count > _MAX_SUBGROUP_COUNT
        if is_numeric and 2 * exact_count > len(measurements):
            unit = next((number.unit for number in numbers if number.unit), "")
            return cls(name, (), unit, _find_missing_codes(values, patients))
        missing_tokens = {""} if "+" in distinct_values else {"", "-"}
        categories = sorted(set(distinct_values) - missing_tokens, key=normalize_spelling)
        return cls(name, tuple(categories))

    def encode_values(self, values: pd.Series) -> np.ndarray:
        """Return the normalised `values` as numbers or as indices of `categories`, [n].

        A missing value or an unknown category becomes NaN. Errors identify rows by `values.index`.
        """
        keys = values.map({value: normalize_spelling(value) for value in values.unique()})
        if self.categories:
            return self._encode_categories(values, keys)
        return self._encode_numbers(values, keys)

    def describe(self, encoded_values: np.ndarray) -> str:
        """Return the column's name, type and range, and the number of NaN in `encoded_values`."""
        valid_values = encoded_values[~np.isnan(encoded_values)]
        if self.categories:
            details = f"categories: {format_truncated_list(self.categories)}"
        else:
            value_range = f"{valid_values.min():g} to {valid_values.max():g}"
            details = f"numbers: {value_range} {self.unit}".strip()
        if len(valid_values) < len(encoded_values):
            details += f"; {len(encoded_values) - len(valid_values)} missing"
        return f"{self.name} ({details})"

    def _encode_categories(self, values: pd.Series, keys: pd.Series) -> np.ndarray:
        """Return the category index of each of `values`, with NaN and a warning for unknown values.

        `keys` is `values` mapped through `normalize_spelling`.
        """
        index_by_key = {normalize_spelling(name): i for i, name in enumerate(self.categories)}
        indices = keys.map(index_by_key).to_numpy(float)
        unknown_values = values[np.isnan(indices) & ~keys.isin(_NUMERIC_MISSING_TOKENS)].unique()
        if len(unknown_values):
            log.warning(
                "'%s' was never %s in training, so such a value counts as missing. The training "
                "categories are %s.",
                self.name,
                format_truncated_list(unknown_values, 4),
                format_truncated_list(self.categories),
            )
        return indices

    def _encode_numbers(self, values: pd.Series, keys: pd.Series) -> np.ndarray:
        """Return `values` as numbers, with NaN for missing values and missing-value codes.

        `keys` is `values` mapped through `normalize_spelling`.
        """
        number_by_key = {}
        for key in keys.unique():
            measurement = parse_measurement(key)
            if measurement.unit in ("", self.unit or "y"):
                number_by_key[key] = measurement.value
        numbers = keys.map(number_by_key).to_numpy(float)
        invalid_values = values[np.isnan(numbers) & ~keys.isin(_NUMERIC_MISSING_TOKENS)]
        if len(invalid_values):
            examples = (f"{value[:40]!r} for {row}" for row, value in invalid_values.items())
            unit = f" in {self.unit}" if self.unit else ""
            raise InputError(
                f"The column '{self.name}' must contain numbers{unit}, but has "
                f"{format_truncated_list(examples, 4)}. Replace each value with a number or an "
                "empty cell.",
                code="non_numeric_covariate",
            )
        is_code = np.isin(numbers, self.codes)
        if is_code.any():
            log.warning(
                "In '%s', %s is interpreted as a missing-value code.",
                self.name,
                format_truncated_list(values[is_code].unique()),
            )
        return np.where(is_code, np.nan, numbers)


def encode_covariates(columns: Sequence[ClinicalColumn], covariates: pd.DataFrame) -> np.ndarray:
    """Return the normalised `covariates` as a matrix [n, columns], encoded by `columns`."""
    values = [column.encode_values(covariates[column.name]) for column in columns]
    return np.reshape(values, (len(columns), len(covariates))).T


def assign_subgroups(
    name: str,
    values: pd.Series,
    patients: np.ndarray | None = None,
    codes: tuple[int, ...] | None = None,
) -> pd.Categorical:
    """Return the subgroup (category, grade or quartile) of each of the normalised `values`.

    `codes` are the missing-value codes of a fitted model's column, or None to infer the codes.
    """
    column = ClinicalColumn.from_values(name, values, patients)
    if codes is not None:
        column = column._replace(codes=codes)
    encoded = pd.Series(column.encode_values(values))
    if column.categories:
        subgroups = _merge_rare_categories(
            pd.Categorical.from_codes(encoded.fillna(-1).astype(int), column.categories)
        )
    else:
        subgroups = _group_numbers(encoded, values)
    return subgroups.add_categories(MISSING).fillna(MISSING).remove_unused_categories()


def _merge_rare_categories(subgroups: pd.Categorical) -> pd.Categorical:
    """Return `subgroups` with all but the `_MAX_SUBGROUP_COUNT` largest categories merged."""
    counts = subgroups.value_counts().sort_values(kind="stable")
    rare_categories = counts.index[:-_MAX_SUBGROUP_COUNT]
    if len(rare_categories):
        merged_name = f"{len(rare_categories)} others"
        subgroups = subgroups.add_categories(merged_name)
        subgroups[subgroups.isin(rare_categories)] = merged_name
    return subgroups


def _group_numbers(numbers: pd.Series, texts: pd.Series) -> pd.Categorical:
    """Return the subgroup name of each of `numbers`, binned by value or by quartile.

    A bin with a single value is named by that value's most frequent spelling in `texts`.
    """
    bins = numbers if numbers.nunique() <= _MAX_GRADE_COUNT else _assign_quartiles(numbers)
    names = {}
    for key, bin_numbers in numbers.groupby(bins):
        if bin_numbers.nunique() > 1:
            names[key] = f"{bin_numbers.min():g} to {bin_numbers.max():g}"
        else:
            names[key] = texts.iloc[bin_numbers.index].mode()[0]
    return pd.Categorical(bins.map(names), list(dict.fromkeys(names.values())))


def _assign_quartiles(numbers: pd.Series) -> pd.Series:
    """Return the quartile index of each of `numbers`. Equal numbers always get the same index."""
    edges = numbers.quantile([0.25, 0.5, 0.75], interpolation="lower")
    edges = edges.clip(upper=numbers[numbers < numbers.max()].max())
    return pd.Series(np.searchsorted(edges, numbers)).where(numbers.notna())


def _find_missing_codes(values: pd.Series, patients: np.ndarray | None) -> tuple[int, ...]:
    """Return the `_MISSING_CODES` that encode a missing value among the normalised `values`.

    A code must lie outside the interval of the other numbers by more than the interval's width, or
    be negative when no other number is. The code 99 must also occur in `values` without a unit.
    `patients` [n] identifies the patient of each value, and None means one patient per value.
    """
    numbers = np.array([parse_measurement(value).value for value in values.unique()])
    valid_numbers = np.setdiff1d(numbers[~np.isnan(numbers)], _MISSING_CODES)
    if len(valid_numbers) < 2:
        return ()
    low, high, value_range = valid_numbers[0], valid_numbers[-1], np.ptp(valid_numbers)
    lower_limit = 0 if low >= 0 else low - value_range
    patients = np.arange(len(values)) if patients is None else patients
    min_patients = max(_MIN_CODED_PATIENTS, _MIN_CODED_FRACTION * len(np.unique(patients)))
    codes = [code for code in _MISSING_CODES if not lower_limit <= code <= high + value_range]
    patient_count = len(np.unique(patients[(values == str(_AMBIGUOUS_CODE)).to_numpy()]))
    if patient_count < (1 if high < _MAX_GRADE else min_patients):
        codes = [code for code in codes if code != _AMBIGUOUS_CODE]
    return tuple(codes)
