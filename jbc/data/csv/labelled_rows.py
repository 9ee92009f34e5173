"""Drop or mark the rows of a table whose label is missing."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from jbc.data.ambiguity import build_ambiguity_error, format_option
from jbc.data.class_semantics import find_diseased_classes
from jbc.data.csv.parsing import Table
from jbc.data.dataset import DataOptions
from jbc.data.missing_labels import find_missing_labels, format_label_counts
from jbc.errors import InputError, format_truncated_list


def drop_unlabelled_rows(
    table: Table, label_headers: Sequence[str], options: DataOptions
) -> tuple[Table, str]:
    """Return `table` without the unlabelled rows, and a note that lists the dropped rows."""
    columns = table.find_columns(label_headers) or table.find_columns(["malignant"])
    if not columns or options.task == "masks" or "{label" in options.pattern.casefold():
        return table, ""
    requested_classes = (*options.classes, options.positive)
    masks = [find_missing_labels(table.get_ids(column), requested_classes) for column in columns]
    is_missing = pd.concat(masks, axis=1).all(axis=1)
    labels = table.get_ids(columns[0])
    if not options.classes:
        _require_unambiguous_none(table, columns[0], labels[~is_missing])
    if not is_missing.any():
        return table, ""
    counts = format_label_counts(labels[is_missing])
    if is_missing.all():
        raise InputError(
            f"{table.path}: '{columns[0]}' is missing in every row ({counts}). Specify the label "
            "column with --label COLUMN.",
            code="empty_label_column",
        )
    note = (
        f"{is_missing.sum()} rows have no label in '{columns[0]}' and are excluded ({counts}): "
        f"row {format_truncated_list(labels.index[is_missing])}."
    )
    return replace(table, rows=table.rows[~is_missing].dropna(axis=1, how="all")), note


def mark_unlabelled_rows(table: Table, label_headers: Sequence[str]) -> Table:
    """Return `table` with "unlabelled" for each missing label, for commands that need no labels."""
    labels = {}
    for column in table.find_columns(label_headers):
        values = table.get_strings(column)
        labels[column] = values.mask(find_missing_labels(values), "unlabelled")
    return replace(table, rows=table.rows.assign(**labels))


def select_rows_of_labelled_images(
    full_table: Table, labelled_rows: pd.Index, path_columns: Sequence[str]
) -> Table:
    """Return the rows of `full_table` whose `path_columns` equal those of a row in `labelled_rows`.

    A row that only lists an additional mask for a labelled image needs no label.
    """
    keys = pd.MultiIndex.from_arrays([full_table.get_strings(column) for column in path_columns])
    is_selected = keys.isin(keys[full_table.rows.index.isin(labelled_rows)])
    return replace(full_table, rows=full_table.rows[is_selected].dropna(axis=1, how="all"))


def _require_unambiguous_none(table: Table, column: str, labels: pd.Series) -> None:
    """Raise `InputError` if "none" in `labels` may be a missing value or the no-lesion class."""
    is_none = labels.str.casefold() == "none"
    if not is_none.any():
        return
    other_classes = sorted(labels[~is_none].unique())
    if len(other_classes) < 2 or not find_diseased_classes(other_classes):
        return
    token = labels[is_none].iloc[0]
    raise build_ambiguity_error(
        f"{table.path}: '{column}' is '{token}' in {is_none.sum()} rows, which may be a missing "
        "value or a class.",
        {
            format_option("--classes", ",".join(other_classes)): f"the '{token}' rows are excluded",
            format_option("--classes", ",".join([token, *other_classes])): f"'{token}' is a class",
        },
        code="ambiguous_none_label",
    )
