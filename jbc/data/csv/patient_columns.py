"""Read the patient id of each row of a table, from a patient column or by inference."""

from typing import NamedTuple

import pandas as pd

from jbc.data.breakhis import parse_breakhis_patients
from jbc.data.csv.columns import PATIENT_HEADER_TIERS, SPLIT_GROUP, is_patient_header
from jbc.data.csv.parsing import Table
from jbc.data.csv.patient_search import PatientSearch, find_person_number_columns
from jbc.data.dataset import DataOptions
from jbc.data.directories import has_header_patients
from jbc.data.layouts.groupings import FEW_GROUPS, Grouping, IdType
from jbc.data.layouts.patients import find_coarser_groupings, infer_patients
from jbc.data.layouts.patterns import match_pattern

# The first release wrote this id for a group of duplicate images whose patient was unknown.
_PLACEHOLDER_ID = r"unknown-\d+"
_UNKNOWN_ID = r"(?i)unknown|anon(ymous|ymi[sz]ed)?|none|-"


class Patients(NamedTuple):
    """The patient ids of a table's rows."""

    columns: pd.DataFrame
    """A frame with each row's id in the column `patient`, which is "" if the id is unknown.

    The frame also has the column `split_group` if the table has placeholder ids.
    """
    source: str = ""
    """The name of the table column that contains the ids, or "" if there is none."""
    note: str = ""


def parse_patient_option(table: Table, options: DataOptions) -> tuple[str, str]:
    """Return the column and the pattern of `--patient COLUMN[:PATTERN]`, with "" if absent."""
    name = "" if options.has_independent_cases else options.patient_column
    pattern = ""
    if "{" in name:
        name, _, pattern = name.partition(":")
    return (table.resolve_column(name) if name else ""), pattern


def read_patients(
    table: Table, cases: pd.DataFrame, path_source: str, options: DataOptions
) -> Patients:
    """Return the patient of each row of `table`.

    The sources are, in order: `--patient`, a column with a patient header, BreaKHis file names, and
    any other column or path component whose grouping of the rows is plausible for patients.

    Args:
        table: The table to read.
        cases: The `label`, the `path` and optionally the `part` of each row.
        path_source: The column or template from which the paths were built, or "".
        options: The options that select a patient column.

    Raises:
        InputError: If several columns or path components may be the patient id.
    """
    ids = pd.DataFrame({"patient": ""}, table.rows.index)
    if options.has_independent_cases:
        return Patients(ids)
    requested_column, pattern = parse_patient_option(table, options)
    if pattern:
        ids = ids.assign(patient=_extract_ids(table, requested_column, pattern))
        note = _format_note(f"part of the column '{requested_column}'")
        return Patients(ids, requested_column, note)

    column = requested_column or _find_patient_column(table)
    if column:
        ids = _read_ids(table, column)
    split_group_column = table.find_column([SPLIT_GROUP])
    if split_group_column:
        ids = ids.assign(split_group=table.get_strings(split_group_column))
    is_explicit = requested_column or split_group_column
    if (ids["patient"] == "").all():
        if is_explicit:
            return Patients(ids)
        return _infer_patient_ids(table, cases, ids, path_source, options)
    if not is_explicit:
        _reject_coarser_groupings(PatientSearch(table, cases, path_source), column, ids["patient"])
    return Patients(ids, column, _format_note(f"the column '{column}'"))


def _reject_coarser_groupings(search: PatientSearch, column: str, ids: pd.Series) -> None:
    """Raise `InputError` if a coarser grouping than the `ids` in `column` may be the patient id."""
    patients = Grouping(ids, search.labels, column=column, header_type=IdType.PERSON)
    if alternatives := find_coarser_groupings(patients, search.list_groupings(column)):
        raise search.build_error([patients, *alternatives])


def _infer_patient_ids(
    table: Table, cases: pd.DataFrame, ids: pd.DataFrame, path_source: str, options: DataOptions
) -> Patients:
    """Return `ids` with the `patient` column inferred from file names or other table columns."""
    breakhis_ids = parse_breakhis_patients(cases["path"])
    if breakhis_ids.notna().all():
        return Patients(ids.assign(patient=breakhis_ids), "", _format_note("BreaKHis's file names"))

    search = PatientSearch(table, cases, path_source)
    groupings = search.list_groupings()
    splits = cases["part"] if "part" in cases else search.get_path_splits()
    selected, candidates = infer_patients(groupings, splits)
    # The ambiguity is irrelevant if there is only one class, or if DICOM headers give the patients.
    if candidates and search.labels.any():
        files = (table.path.parent / path for path in cases["path"])
        if not (path_source and has_header_patients(files, options)):
            raise search.build_error(list(candidates))
    if not selected:
        return Patients(ids.assign(patient=breakhis_ids.fillna("")))

    if selected.component:
        note = _format_note(f"part of the column '{selected.column}'")
        note += f" That is {search.format_patient_option(selected)}."
    else:
        note = _format_note(f"the column '{selected.column}'")
    return Patients(ids.assign(patient=selected.values.astype(str)), selected.column, note)


def _find_patient_column(table: Table) -> str:
    """Return the column with the highest-priority patient header, or "" if there is none."""

    def is_complete(column: str) -> bool:
        return bool(table.rows[column].notna().all())

    primary_headers, *fallback_tiers = PATIENT_HEADER_TIERS
    nonstandard_columns = [c for c in table.rows if is_patient_header(c) and is_complete(c)]
    tiers = [
        table.find_columns(primary_headers),
        table.find_columns(["pid", "mrn"]),
        # Any column of medical record numbers has the priority of the header `mrn`, which is higher
        # than the priority of `case`.
        [column for column in find_person_number_columns(table) if is_complete(column)],
        *(table.find_columns(headers) for headers in fallback_tiers),
        # A choice among several nonstandard headers is left to inference from the values.
        nonstandard_columns if len(nonstandard_columns) == 1 else [],
    ]
    column = next((columns[0] for columns in tiers if columns), "")
    # A constant column is a placeholder, not an id.
    if column and len(table.rows) > FEW_GROUPS and table.get_strings(column).nunique() == 1:
        return ""
    return column


def _format_note(source: str) -> str:
    return f"The patients are taken from {source}."


def _read_ids(table: Table, column: str) -> pd.DataFrame:
    """Return the ids in `column` as `patient`, with any placeholder ids moved to `split_group`."""
    ids = table.get_validated_ids(column, allow_empty=bool(table.find_column([SPLIT_GROUP])))
    unique_ids = pd.Series(ids.unique())
    is_placeholder = ids.isin(unique_ids[unique_ids.str.fullmatch(_PLACEHOLDER_ID)])
    is_unknown = ids.isin(unique_ids[unique_ids.str.fullmatch(_UNKNOWN_ID)])
    columns = pd.DataFrame({"patient": ids.mask(is_placeholder | is_unknown, "")})
    if is_placeholder.any():
        columns[SPLIT_GROUP] = ids.where(is_placeholder, "")
    return columns


def _extract_ids(table: Table, column: str, pattern: str) -> pd.Series:
    """Return the `{patient}` field that `pattern` matches in each value of `column`."""
    fields = match_pattern(pattern, table.get_nonempty_strings(column).str.replace("\\", "/"))
    ids = fields.reindex(index=table.rows.index, columns=["patient"])["patient"]
    table.require_valid_rows(
        ids.notna(),
        column,
        f"does not match {pattern}",
        "The pattern must match every row and contain {patient}.",
        code="pattern_mismatch",
    )
    return ids
