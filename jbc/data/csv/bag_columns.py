"""Assign the rows of a table to bags, from the columns in `--bag` or from a `slide` column."""

import pandas as pd

from jbc.data.bag_grouping import describe_bag_conflict, join_bag_columns, require_consistent_bags
from jbc.data.bags import BAG, BAG_KEYWORDS, SLIDE
from jbc.data.csv.columns import PATIENT_HEADER_TIERS
from jbc.data.csv.parsing import Table
from jbc.data.dataset import DataOptions


def find_bag_columns(table: Table, bag_option: str) -> list[str]:
    """Return the columns that identify a bag, or [] if no column does.

    `bag_option` is the value of `--bag`: a keyword, comma-separated column names, or "" to use the
    `slide` column if `table` has one.
    """
    if bag_option.casefold() in BAG_KEYWORDS:
        return []
    if not bag_option:
        return table.find_columns([SLIDE])
    # A column name may contain a comma, so the unsplit value is tried first.
    if columns := table.find_columns([bag_option]):
        return columns
    return [table.resolve_column(name.strip()) for name in bag_option.split(",")]


def build_bag_names(table: Table, columns: list[str]) -> pd.Series:
    """Return the bag name of each row of `table`, joined from the row's values in `columns`."""
    return join_bag_columns([table.get_ids(column) for column in columns])


def require_one_patient_per_bag(table: Table, options: DataOptions) -> None:
    """Raise `InputError` if a bag requested with `--bag` has rows of several patients.

    Call this before patient inference, which would otherwise report the bag column as an
    alternative patient column.
    """
    if options.patient_column or not options.bag_column:
        return
    patient_columns = table.find_columns(PATIENT_HEADER_TIERS[0])
    if not patient_columns:
        return
    if bag_columns := find_bag_columns(table, options.bag_column):
        patients = table.get_ids(patient_columns[0]).to_frame("patient")
        require_consistent_bags(build_bag_names(table, bag_columns), patients)


def read_bags(
    table: Table, cases: pd.DataFrame, options: DataOptions
) -> tuple[pd.Series | None, str]:
    """Return the bag name of each row, or None if the rows form no bags, and a note for the user.

    Without `--bag`, a `slide` column defines bags only if some slide has several rows, and the rows
    of every slide have the same label, patient and split in `cases`.
    """
    if BAG in cases:
        return None, ""
    columns = find_bag_columns(table, options.bag_column)
    if not columns:
        return None, ""
    names = build_bag_names(table, columns)
    if options.bag_column:
        return names, ""
    if options.has_independent_cases or names[names != ""].is_unique:
        return None, ""
    if conflict := describe_bag_conflict(names, cases.filter(["label", "patient", "part"])):
        return None, f"Each row is scored separately, because some slides have {conflict}."
    return names, f"The bags are defined by the column '{columns[0]}'."
