"""Enumerate the groupings of a table's rows that may be patient ids."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from jbc.data.ambiguity import (
    NO_PATIENTS_READING,
    build_ambiguity_error,
    format_option,
    format_patient_count,
)
from jbc.data.breakhis import parse_breakhis_patients
from jbc.data.csv.columns import (
    ID_HEADERS,
    LABEL_HEADERS,
    PATH_HEADERS,
    PATIENT_HEADERS,
    SPECIMEN_HEADERS,
    SPLIT_HEADERS,
    can_group_patients,
    is_id_header,
    is_integer_valued,
    is_patient_header,
)
from jbc.data.csv.identifier_columns import IdentifierType, find_identifier_columns
from jbc.data.csv.label_leakage import compute_column_aucs
from jbc.data.csv.parsing import Table
from jbc.data.labels import encode_labels
from jbc.data.layouts.classes import find_split_level
from jbc.data.layouts.components import PathLayout
from jbc.data.layouts.groupings import FEW_GROUPS, MANY_GROUPS, Grouping, IdType
from jbc.errors import InputError

_ID_FORMAT = re.compile(r"[^\W\d_]+[\s_-]?\d{2,}\S*|[\w.-]{8,}")
# An id with several components, such as P07_3 or TCGA-A1-0001_x256.
_COMPOUND_ID = re.compile(r"(?=.*\d)(?=.*_|.*[^\W\d])[\w.-]+")
_SAMPLE_SIZE = 200
# A table with more integer columns than this contains count features, which are not searched.
_MAX_INTEGER_COLUMNS = 50
# The minimum value of a long numeric id. Sizes in pixels, years and counts are smaller.
_MIN_LONG_ID = 10_000


def find_person_number_columns(table: Table) -> list[str]:
    """Return the columns that contain a per-person number, such as a medical record number."""
    types = find_identifier_columns(table.rows, table.get_ids)
    return [column for column in types if types[column] is IdentifierType.PERSON_NUMBER]


class PatientSearch:
    """A search for patient ids among a table's columns and the components of ids and paths.

    Args:
        table: The table to search.
        cases: The `label` and the `path` of each row.
        path_source: The column or template from which the paths were built, or "".
    """

    def __init__(self, table: Table, cases: pd.DataFrame, path_source: str) -> None:
        self.labels = encode_labels(cases["label"])
        self._table = table
        self._paths = cases["path"]
        self._path_source = path_source
        self._layouts: dict[str, PathLayout] = {}

    def list_groupings(self, patient_column: str = "") -> list[Grouping]:
        """Return the candidate patient groupings, excluding the grouping by `patient_column`."""
        # The rows of one image, such as its lesions, are always assigned to the same split.
        files = Grouping(self._paths, self.labels)
        return [
            grouping
            for grouping in self._iter_groupings(patient_column)
            if grouping.is_person or not files.contains(grouping)
        ]

    def get_path_splits(self) -> pd.Series | None:
        """Return each path's split directory, such as `train`, or None if there is no such level.

        Call `list_groupings` first. The splits are needed because file numbering may restart in
        each split, even if the table has no split column.
        """
        layout = self._layouts.get(self._path_source)
        level = find_split_level(layout) if layout else None
        return level.values if level else None

    def format_patient_option(self, grouping: Grouping) -> str:
        """Return the command-line option that selects `grouping` as the patients."""
        if not grouping.component:
            return format_option("--patient", grouping.column)
        pattern = self._layouts[grouping.column].build_pattern({"patient": grouping.component})
        if grouping.column == self._path_source:
            return format_option("--pattern", pattern)
        return format_option("--patient", f"{grouping.column}:{pattern}")

    def build_error(self, groupings: list[Grouping]) -> InputError:
        """Return the error that asks the user to choose the patients among `groupings`."""
        # Example ids would write direct identifiers to the log of a batch job.
        has_identifiers = find_identifier_columns(self._table.rows, self._table.get_ids)
        choices = {}
        for grouping in groupings:
            ids = grouping.values
            choices[self.format_patient_option(grouping)] = (
                f"{ids[ids != ''].nunique()} patients"
                if has_identifiers
                else format_patient_count(ids)
            )
        return build_ambiguity_error(
            f"The patient ids of the {len(self.labels)} rows of {self._table.path} are ambiguous.",
            choices | NO_PATIENTS_READING,
            code="ambiguous_patient_column",
        )

    def _iter_groupings(self, patient_column: str) -> Iterator[Grouping]:
        """Yield the groupings by id, text and integer columns, then by id and path components."""
        table = self._table
        id_types, other_columns = self._classify_columns(patient_column)
        id_groupings = [self._group_by(column, id_type) for column, id_type in id_types.items()]
        for grouping in id_groupings:
            # A few generic ids that are spread over the classes identify readers or scanners.
            is_clustered = grouping.count > FEW_GROUPS and _is_clustered(grouping)
            if grouping.id_type or grouping.count >= MANY_GROUPS or is_clustered:
                yield grouping

        text_columns = [c for c in other_columns if np.isnan(table.get_numbers(c)).mean() > 0.5]
        yield from filter(_has_id_values, map(self._group_by, text_columns))

        if patient_column:
            references = [self._group_by(patient_column)]
        else:
            references = [grouping for grouping in id_groupings if grouping.id_type]
        coarsest = min(references, key=lambda grouping: grouping.count, default=None)
        numeric_columns = pd.Index(other_columns).difference(text_columns, sort=False)
        yield from self._iter_integer_groupings(numeric_columns, coarsest)

        for column in [patient_column] if patient_column else [*id_types, *text_columns]:
            values = table.get_strings(column)
            has_id_header = bool(patient_column or id_types.get(column))
            if _is_compound_id(values, has_id_header) and not values.equals(self._paths):
                yield from self._group_by_components(column, values.str.replace("\\", "/"))
        if self._path_source and parse_breakhis_patients(self._paths.head(1)).isna().all():
            yield from self._group_by_components(self._path_source, self._paths)

    def _classify_columns(self, patient_column: str) -> tuple[dict[str, IdType], list[str]]:
        """Return the columns, other than `patient_column`, that may identify patients.

        The first result maps each column with an id header to its `IdType`. The second lists the
        remaining candidate columns.
        """
        table = self._table
        role_columns = table.find_columns(
            [*LABEL_HEADERS, *SPLIT_HEADERS, *PATH_HEADERS, self._path_source, patient_column]
        )
        person_numbers = find_person_number_columns(table)
        person_columns = table.find_columns([*person_numbers, *PATIENT_HEADERS])
        specimen_columns = table.find_columns([*SPECIMEN_HEADERS, *ID_HEADERS])
        id_types, other_columns = {}, []
        for column in table.rows:
            is_candidate = column in person_numbers or can_group_patients(column)
            if column in role_columns or not is_candidate:
                continue
            if column in person_columns or is_patient_header(column):
                id_types[column] = IdType.PERSON
            elif column in specimen_columns:
                id_types[column] = IdType.SPECIMEN
            elif is_id_header(column):
                id_types[column] = IdType.NONE
            else:
                other_columns.append(column)
        return id_types, other_columns

    def _group_by(self, column: str, id_type: IdType = IdType.NONE) -> Grouping:
        return Grouping(
            self._table.get_ids(column), self.labels, column=column, header_type=id_type
        )

    def _group_by_components(self, column: str, values: pd.Series) -> list[Grouping]:
        """Split `values` as paths, and return a grouping for each component."""
        layout = self._layouts[column] = PathLayout(values)
        return [
            Grouping(component.values, self.labels, component, column)
            for component in layout.components
        ]

    def _iter_integer_groupings(
        self, columns: Iterable[str], reference: Grouping | None
    ) -> Iterator[Grouping]:
        """Yield a grouping for each integer column in `columns` that is likely to contain ids.

        Ages, grades and counts are rejected. `reference` is the coarsest grouping that is known to
        be an id, if any.
        """
        integer_columns = [c for c in columns if is_integer_valued(self._table.get_numbers(c))]
        if len(integer_columns) > _MAX_INTEGER_COLUMNS:
            return
        for column in integer_columns:
            numbers, grouping = self._table.get_numbers(column), self._group_by(column)
            # An age repeats in all rows of one study, which is no evidence that it is an id.
            sample = grouping.deduplicate_by(reference) if reference else grouping
            if sample.count <= FEW_GROUPS or sample.compute_repeat_fraction() < 0.5:
                continue
            # A count feature may predict the class as well as a patient id does, but its relation
            # to the class is monotonic.
            is_monotonic = compute_column_aucs(numbers[:, None], self.labels)[0] > 0.8
            is_pure = sample.purity > 0.75 and not is_monotonic
            is_uniform_counter = not reference and sample.is_counter and not np.ptp(sample.sizes)
            is_long_id = _are_long_ids(numbers) and not grouping.is_date
            has_id_values = is_pure or is_uniform_counter or is_long_id
            if sum([has_id_values, sample.is_contiguous, sample.count >= MANY_GROUPS]) >= 2:
                yield grouping


def _is_compound_id(values: pd.Series, has_id_header: bool) -> bool:
    """Return whether a component of `values` may be a patient id.

    Without an id header, the values must be unique and have the format of a compound id.
    """
    sample = values.head(_SAMPLE_SIZE)
    if has_id_header:
        return not sample.str.isdigit().all()
    is_date = Grouping(sample, np.zeros(len(sample), int)).is_date
    return all(map(_COMPOUND_ID.fullmatch, sample)) and not is_date and values.is_unique


def _are_long_ids(numbers: np.ndarray) -> bool:
    """Return whether `numbers` are serial numbers, or are too sparse to repeat by chance."""
    value_range = np.ptp(numbers)
    is_serial = 10 * value_range < numbers.min()
    is_sparse = value_range > 10 * len(numbers)
    return bool(numbers.min() >= _MIN_LONG_ID and (is_serial or is_sparse))


def _is_clustered(grouping: Grouping) -> bool:
    """Return whether the rows of each group are adjacent, or mostly have the same class."""
    return grouping.is_contiguous or grouping.is_pure


def _has_id_values(grouping: Grouping) -> bool:
    """Return whether the group names of `grouping` resemble ids, not categories such as grades."""
    if grouping.is_person:
        return True
    if grouping.count <= FEW_GROUPS or grouping.is_date or grouping.compute_repeat_fraction() < 0.5:
        return False
    sample = grouping.names[:_SAMPLE_SIZE]
    has_id_format = grouping.has_digits and all(map(_ID_FORMAT.fullmatch, sample))
    if grouping.count < MANY_GROUPS:
        return has_id_format and _is_clustered(grouping)
    has_long_names = sum(map(len, sample)) >= 3 * len(sample)
    return has_id_format or grouping.is_counter or (has_long_names and _is_clustered(grouping))
