"""Choose the label column of a table, and read the labels and the per-finding flags."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jbc.data.ambiguity import build_ambiguity_error, format_class_counts, format_option
from jbc.data.class_semantics import find_diseased_classes
from jbc.data.csv.columns import is_id_header, is_integer_valued
from jbc.data.csv.numerals import find_decimal_marks
from jbc.data.csv.parsing import Table
from jbc.data.dataset import FINDINGS
from jbc.data.labels import normalize_spelling, standardize_spelling
from jbc.data.missing_labels import find_missing_labels
from jbc.errors import InputError, format_truncated_list

_MAX_SUGGESTED_CLASSES = 10
_MAX_SUGGESTED_COLUMNS = 8
_FINDING_FLAGS = {
    **dict.fromkeys(["1", "1.0", "true", "yes", "y"], 1),
    **dict.fromkeys(["0", "0.0", "false", "no", "n"], 0),
    "": -1,
}
# The value of the `malignant` flag that contradicts each label.
_CONTRADICTING_FLAGS = {"malignant": 0, "benign": 1, "normal": 1}


def has_complete_labels(table: Table, label_headers: Sequence[str]) -> bool:
    """Return whether a column named in `label_headers` has a label in every row."""
    columns = table.find_columns(label_headers)
    return any(not find_missing_labels(table.get_ids(column)).any() for column in columns)


def read_labels(table: Table, label_headers: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """Return a frame of the `label` and any `FINDINGS` of each row, and the label column's name.

    If no column is named in `label_headers`, the labels are derived from the `malignant` flag.
    """
    cases = _read_findings(table)
    if column := _choose_label_column(table, table.find_columns(label_headers)):
        labels = table.get_validated_ids(column)
        if "malignant" in cases:
            contradicting_flags = labels.map(normalize_spelling).map(_CONTRADICTING_FLAGS)
            table.require_valid_rows(
                cases["malignant"] != contradicting_flags,
                column,
                "contradicts 'malignant'",
                code="conflicting_label_columns",
            )
        return cases.assign(label=labels), column
    column = table.find_column(["malignant"])
    if not column:
        raise _build_missing_label_error(table)
    table.require_valid_rows(cases["malignant"] >= 0, column, "is empty", code="missing_value")
    return cases.assign(label=np.where(cases["malignant"], "malignant", "not malignant")), column


def _read_findings(table: Table) -> pd.DataFrame:
    """Return the `FINDINGS` columns of `table` as 1 (present), 0 (absent) or -1 (unknown)."""
    findings = pd.DataFrame(index=table.rows.index)
    for finding in FINDINGS:
        if column := table.find_column([finding]):
            values = table.get_strings(column).str.casefold()
            findings[finding] = values.mask(find_missing_labels(values), "").map(_FINDING_FLAGS)
            table.require_valid_rows(
                findings[finding].notna(), column, "is not 1, 0 or empty", code="invalid_finding"
            )
    return findings


def _choose_label_column(table: Table, columns: list[str]) -> str | None:
    """Return the label column among `columns`, or None. Text is preferred to numeric codes.

    Raises:
        InputError: If the columns do not partition the rows into the same classes.
    """
    if len(columns) < 2:
        return next(iter(columns), None)
    selected, *others = sorted(
        columns, key=lambda column: find_decimal_marks(table.get_strings(column).iloc[0])
    )
    choices = " or ".join(format_option("--label", column) for column in columns)
    for other in others:
        pairs = pd.DataFrame(
            {name: standardize_spelling(table.get_strings(name)) for name in (selected, other)}
        )
        # The most frequent pairs define a one-to-one mapping between the two columns' classes.
        frequent_pairs = pairs.value_counts().reset_index(name="").drop_duplicates(selected)
        class_mapping = frequent_pairs.drop_duplicates(other).set_index(selected)[other]
        table.require_valid_rows(
            pairs[selected].map(class_mapping) == pairs[other],
            other,
            f"disagrees with '{selected}'",
            f"Correct the listed rows, or select the label column with {choices}.",
            code="conflicting_label_columns",
        )
    return selected


def _build_missing_label_error(table: Table) -> InputError:
    """Return an error that suggests the categorical columns of `table` as the label column."""
    populated_rows = table.rows.loc[:, table.rows.notna().mean() > 0.5]
    candidates = {
        column: table.get_ids(column)
        for column in populated_rows
        if 1 < populated_rows[column].nunique() <= _MAX_SUGGESTED_CLASSES
        and is_integer_valued(np.nan_to_num(table.get_numbers(column)))
        and not is_id_header(column)
    }
    if not candidates:
        return InputError(
            f"{table.path} has no non-empty label column. Name the column 'label', or pass "
            "--label COLUMN. The table's columns, separated by commas, semicolons or tabs, are "
            f"{format_truncated_list(table.rows)}.",
            code="missing_label_column",
        )
    ranked = sorted(
        candidates, key=lambda name: not find_diseased_classes(candidates[name].unique())
    )
    choices = {
        format_option("--label", column): format_class_counts(candidates[column])
        for column in ranked[:_MAX_SUGGESTED_COLUMNS]
    }
    return build_ambiguity_error(
        f"{table.path} has no non-empty column named 'label'.",
        choices,
        code="ambiguous_label_column",
    )
