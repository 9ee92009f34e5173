"""Replace a table's direct identifiers with pseudonyms in the case data that a run records.

A pseudonym is the number of the first table row that contains the identifier. The number is not
computed from the identifier, so a pseudonym cannot be reversed by enumerating identifiers, and does
not depend on the user's secret key.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from jbc.data.bags import BAG
from jbc.data.clinical.values import COVARIATE_PREFIX
from jbc.data.dataset import Dataset
from jbc.data.identifier_matcher import IdentifierMatcher, normalize_identifier
from jbc.data.labels import SPLIT_NAMES, normalize_spelling
from jbc.data.row_identifiers import IDENTIFIERS, RowIdentifiers
from jbc.errors import format_truncated_list
from jbc.io.lesions import format_case_names
from jbc.runtime.secret import compute_keyed_hashes

ORIGINAL_PATIENT = "original_patient"
"""The column of each case's patient id before pseudonymisation, which is never written to a file.

The value is empty for a case whose id was not replaced.
"""
_MIN_SUBSTRING_LENGTH = 5
_KEYED_PSEUDONYM_LENGTH = 16
# The reader of feature files is chosen by these suffixes.
_RETAINED_SUFFIX = re.compile(r"\.(h5|hdf5)$", re.IGNORECASE)


def pseudonymize_identifiers(dataset: Dataset) -> Dataset:
    """Return `dataset` with paths, case ids, patients, bags and subgroups pseudonymised.

    The column `file` stores the real path.
    """
    if IDENTIFIERS not in dataset.cases:
        return dataset
    original = dataset.cases.drop(columns=IDENTIFIERS)
    pseudonymizer = _Pseudonymizer(dataset.cases[IDENTIFIERS].tolist())
    paths = pseudonymizer.replace_paths(original["path"], set(original["label"]))
    cases = original.assign(file=original.get("file", original["path"]), path=paths)
    if dataset.has_images:
        cases["id"] = original["id"].where(paths == original["path"], format_case_names(cases))
    else:
        cases["id"] = pseudonymizer.replace_ids(original["id"], "hidden")
    for column, prefix in {"patient": "patient", "split_group": "group", BAG: "bag"}.items():
        if column in cases:
            cases[column] = pseudonymizer.replace_ids(original[column], prefix)
    for column in cases.filter(regex=f"^({COVARIATE_PREFIX}|site$)"):
        cases[column] = pseudonymizer.replace_categories(original[column])
    is_replaced = cases["patient"] != original["patient"]
    cases[ORIGINAL_PATIENT] = original["patient"].where(is_replaced, "")
    notes = (
        *map(pseudonymizer.redact_text, dataset.notes),
        "These columns hold direct identifiers, which are not recorded: "
        f"{format_truncated_list(pseudonymizer.column_keys)}. A pseudonym ends in row-N, the first "
        "row of the table that has the value.",
    )
    return replace(dataset, cases=cases, notes=notes)


def get_original_patients(cases: pd.DataFrame, column: str = "own_patient") -> pd.Series:
    """Return `cases[column]` with the original patient ids substituted for the pseudonyms.

    The result contains identifiers, and must not be written to any output.
    """
    original_ids = _get_replaced_ids(cases)
    return cases[column].mask(original_ids != "", original_ids)


def compute_exported_patients(cases: pd.DataFrame) -> pd.Series:
    """Return the patient ids of `cases` for a feature file, with keyed hashes as the pseudonyms.

    Unlike a row number, a patient's keyed hash is the same in exports from different tables.
    """
    patients, original_ids = cases["own_patient"], _get_replaced_ids(cases)
    ids = sorted(set(original_ids) - {""})
    if not ids:
        return patients
    hashes = compute_keyed_hashes(f"pseudonym {_get_id_key(value)}" for value in ids)
    pseudonyms = [f"patient-{digest[:_KEYED_PSEUDONYM_LENGTH]}" for digest in hashes]
    exported = original_ids.map(dict(zip(ids, pseudonyms, strict=True)))
    return patients.mask(exported.notna(), exported)


def list_patient_aliases(cases: pd.DataFrame) -> list[pd.Series]:
    """Return the original and the exported patient ids of `cases`, for matching other data sets."""
    return [get_original_patients(cases), compute_exported_patients(cases)]


def replace_path_parts(
    parts: tuple[str, ...], pseudonyms: Mapping[tuple[str, ...], str]
) -> tuple[str, ...]:
    """Return the path components `parts` with the private components replaced.

    `pseudonyms` maps a path prefix to the replacement for the prefix's last component.
    """
    return tuple(pseudonyms.get(parts[:depth], name) for depth, name in enumerate(parts, 1))


def _get_replaced_ids(cases: pd.DataFrame) -> pd.Series:
    """Return the original patient id of each of `cases`, or "" if the id was not pseudonymised."""
    return cases.get(ORIGINAL_PATIENT, pd.Series("", cases.index))


class _Pseudonymizer:
    """Replaces the identifiers of `rows`. Each series argument has one value per row."""

    def __init__(self, rows: Sequence[RowIdentifiers]) -> None:
        self._rows = rows
        self._matches = IdentifierMatcher(rows[0].table_terms)
        self._digit_count = len(str(max(row.row_number for row in rows)))
        self.column_keys = list(rows[0].values)

    def replace_ids(self, ids: pd.Series, prefix: str) -> pd.Series:
        """Return `ids` with each private id replaced by a pseudonym that starts with `prefix`.

        An id is private if, in any row, the id contains an identifier or is a substring of an
        identifier.
        """
        pairs = {(value, row.search_terms) for value, row in zip(ids, self._rows, strict=True)}
        private = {value for value, terms in pairs if self._is_private(value, terms)}
        keys = ids.map(_get_id_key)
        is_private = keys.isin(keys[ids.isin(private)])
        return ids.mask(is_private, self._build_pseudonyms(keys, prefix))

    def replace_categories(self, values: pd.Series) -> pd.Series:
        """Return the categorical `values`, all pseudonymised if the column contains identifiers.

        Otherwise `values` is returned unchanged. A single match is not sufficient, because a
        surname may equal a category such as White.
        """
        is_filled = values != ""
        if str(values.name).removeprefix(COVARIATE_PREFIX) not in self.column_keys:
            match_count = sum(
                len(value) >= _MIN_SUBSTRING_LENGTH and self._matches(value)
                for value in values.unique()
            )
            distinct_count = values[is_filled].nunique()
            if 2 * match_count <= distinct_count or distinct_count <= 2:
                return values
        return values.mask(is_filled, self._build_pseudonyms(values.map(_get_id_key), "hidden"))

    def replace_paths(self, paths: pd.Series, class_names: set[str]) -> pd.Series:
        """Return `paths` with a pseudonym for each component that contains an identifier.

        Distinct paths remain distinct. Split names and `class_names` are never replaced.
        """
        public_names = {*map(normalize_spelling, class_names), *SPLIT_NAMES}
        split_paths = [tuple(re.split(r"[/\\]", path)) for path in paths]
        first_rows: dict[tuple[str, ...], int] = {}
        candidates = set()
        for parts, row in zip(split_paths, self._rows, strict=True):
            for depth in range(1, len(parts) + 1):
                first_rows.setdefault(parts[:depth], row.row_number)
                candidates.add((parts[:depth], row.search_terms))
        private = {
            parts
            for parts, terms in candidates
            if normalize_spelling(parts[-1]) not in public_names and self._matches(parts[-1], terms)
        }
        pseudonyms, use_counts = {}, Counter[tuple[tuple[str, ...], int]]()
        for parts, row_number in first_rows.items():
            if parts in private:
                # One row may list a directory, whose files then have the same row number.
                use_counts[parts[:-1], row_number] += 1
                index = use_counts[parts[:-1], row_number]
                name = self._format_pseudonym("hidden", row_number)
                suffix = _RETAINED_SUFFIX.search(parts[-1])
                name = name if index == 1 else f"{name}-{index}"
                pseudonyms[parts] = name + suffix[0] if suffix else name
        replaced = [
            _replace_parts(path, parts, pseudonyms)
            for path, parts in zip(paths, split_paths, strict=True)
        ]
        return pd.Series(replaced, paths.index, paths.dtype)

    def redact_text(self, text: str) -> str:
        """Return the note `text` with identifiers replaced by "hidden".

        A single-word identifier is replaced only inside a token that resembles a path or an id.
        """
        values = {value for row in self._rows for value in row.values.values() if " " in value}
        for value in sorted(values, key=len, reverse=True):
            text = text.replace(value, "hidden")

        def redact_token(token: re.Match[str]) -> str:
            is_path_or_id = re.search(r"[\d/_]|\.\w", token[0])
            return "hidden" if is_path_or_id and self._matches(token[0]) else token[0]

        return re.sub(r"[^\s,;:()'\"]+", redact_token, text)

    def _is_private(self, value: str, search_terms: tuple[str, ...]) -> bool:
        """Return whether `value` contains an identifier, or is a substring of `search_terms`."""
        if value in search_terms or self._matches(value, search_terms):
            return bool(value)
        # `--patient COLUMN:PATTERN` extracts a substring of a value.
        key = normalize_identifier(value)
        return len(key) >= _MIN_SUBSTRING_LENGTH and any(
            key in normalize_identifier(term) for term in search_terms
        )

    def _build_pseudonyms(self, keys: pd.Series, prefix: str) -> pd.Series:
        """Return a pseudonym for each of `keys`, from the first table row with that key."""
        row_numbers = pd.Series([row.row_number for row in self._rows], keys.index)
        first_rows = row_numbers.groupby(keys).transform("min")
        return first_rows.map(lambda row_number: self._format_pseudonym(prefix, row_number))

    def _format_pseudonym(self, prefix: str, row_number: int) -> str:
        """Return "PREFIX-row-N", with `row_number` zero-padded so that pseudonyms sort by row."""
        return f"{prefix}-row-{row_number:0{self._digit_count}}"


def _get_id_key(value: str) -> str:
    """Return the id `value` without punctuation, spaces and leading zeros, for comparison.

    For example, 043 476 5919 and 434765919 have the same key. Slashes in a bag name are kept.
    """
    key = "/".join(normalize_identifier(part) or part for part in value.split("/"))
    return re.sub(r"(?<!\d)0+(?=\d)", "", key)


def _replace_parts(
    path: str, parts: tuple[str, ...], pseudonyms: Mapping[tuple[str, ...], str]
) -> str:
    """Return `path` with `pseudonyms` applied to the components `parts`.

    A changed path is joined with "/". Any other path is returned verbatim.
    """
    replaced = replace_path_parts(parts, pseudonyms)
    return path if replaced == parts else "/".join(replaced)
