"""Attach the direct identifiers in each table row to the cases, for later pseudonymisation."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from jbc.data.csv.headers import normalize_column_name
from jbc.data.csv.identifier_columns import IdentifierType
from jbc.errors import InputError
from jbc.io.dicom.identity import PLACEHOLDER_PATTERN

IDENTIFIERS = "identifiers"
"""The name of the temporary column of `RowIdentifiers`, which pseudonymisation removes."""
_DATE_FORMATS = ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%Y%d%m", "%d%b%Y")


@dataclass(frozen=True, repr=False)
class RowIdentifiers:
    """The direct identifiers of one table row.

    Equality and hashing use only `search_terms`, so that pandas can find duplicate rows.
    """

    row_number: int = field(compare=False)
    values: Mapping[str, str] = field(compare=False)
    """The row's value in each identifier column, keyed by the normalised column name."""
    search_terms: tuple[str, ...]
    """The strings to search for: each of `values`, with components and alternative spellings."""
    table_terms: tuple[tuple[str, ...], ...] = field(compare=False)
    """The search terms of every identifier value in the table, including the excluded rows."""

    def __repr__(self) -> str:
        """Return a constant, so that no message prints an identifier and duplicate rows match."""
        return "<identifiers>"


def add_identifiers(
    cases: pd.DataFrame,
    columns: Mapping[str, IdentifierType],
    read_column: Callable[[str], pd.Series],
    row_offset: int = 0,
) -> pd.DataFrame:
    """Return `cases` with the column `IDENTIFIERS`, or unchanged if `columns` is empty.

    `columns` lists the identifier columns, and `read_column` returns a column's values as text.
    Both that result and `cases` are indexed by table row number minus `row_offset`.
    """
    if not columns:
        return cases
    table = pd.DataFrame({column: read_column(column) for column in columns})
    terms_by_value = {
        column: {value: _list_search_terms(value, columns[column]) for value in values.unique()}
        for column, values in table.items()
    }
    table_terms = tuple(terms for mapping in terms_by_value.values() for terms in mapping.values())
    table = table.loc[cases.index]
    keys, identifiers = [normalize_column_name(column) for column in columns], []
    for row_number, row in zip(table.index + row_offset, table.to_numpy(), strict=True):
        row_terms: list[str] = []
        for column, value in zip(columns, row, strict=True):
            row_terms += terms_by_value[column][value]
        values = dict(zip(keys, row, strict=True))
        identifiers.append(RowIdentifiers(int(row_number), values, tuple(row_terms), table_terms))
    return cases.assign(**{IDENTIFIERS: identifiers})


def reject_identifier_covariates(
    with_columns: Sequence[str], columns: Mapping[str, IdentifierType]
) -> None:
    """Raise `InputError` if any of the covariates `with_columns` is among the identifier `columns`.

    A model stores the categories and the range of each covariate, which would disclose identifiers.
    """
    keys = set(map(normalize_column_name, columns))
    for column in with_columns:
        if normalize_column_name(column) in keys:
            raise InputError(
                f"The column '{column}' is a direct identifier, which a model must not learn from "
                f"or store. Remove '{column}' from --with. Replace a birth date with an age.",
                code="identifier_covariate",
            )


def _list_search_terms(value: str, identifier_type: IdentifierType) -> tuple[str, ...]:
    """Return the forms in which the identifier `value` may appear in a path or an id."""
    if PLACEHOLDER_PATTERN.fullmatch(value):
        return ()
    if identifier_type is IdentifierType.NAME:
        return (value, *re.findall(r"[^\W\d_]+", value))
    if identifier_type is IdentifierType.BIRTH_DATE:
        date = pd.to_datetime(value, errors="coerce", format="mixed")
        return (value,) if pd.isna(date) else (value, *map(date.strftime, _DATE_FORMATS))
    # A file name may omit the prefix or the leading zeros of an id such as MRN-0012345.
    numbers = re.findall(r"\d{5,}", value)
    return (value, *numbers, *(number.lstrip("0") for number in numbers))
