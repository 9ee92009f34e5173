"""Read patient ids from DICOM headers, and pseudonymise paths and ids that contain identifiers."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from jbc.data.bags import BAG
from jbc.data.dataset import EVALUATION_MASKS, MASKS, Dataset
from jbc.data.identifier_matcher import IdentifierMatcher
from jbc.data.labels import SPLIT_NAMES
from jbc.data.links import find_linked_groups
from jbc.data.patient_ids import normalize_patient_id
from jbc.data.pseudonyms import ORIGINAL_PATIENT, get_original_patients, replace_path_parts
from jbc.io.dicom import Identity, read_identity
from jbc.io.lesions import format_case_names
from jbc.runtime.fingerprints import compute_fingerprint

PRIVATE_COLUMNS = (
    "file",
    "header_id",
    "header_key",
    "header_person",
    "study",
    ORIGINAL_PATIENT,
    MASKS,
    EVALUATION_MASKS,
)
"""The columns that must not be written to any output, even as unkeyed hashes."""
_MIN_PATIENTS_PER_CLASS = 3
_PathParts: TypeAlias = tuple[str, ...]


def read_dicom_headers(dataset: Dataset) -> Dataset:
    """Return `dataset` with DICOM identity columns, and with pseudonymised paths and case ids.

    These new columns are hashes: `header_id`, `header_key` (the normalised id), `header_person`
    (the id and the birth date) and `study`. The column `file` stores the real path, and `private`
    is true where the source's patient id contains an identifier.
    """
    cases, files = dataset.cases, dataset.files
    identities_by_file = {file: read_identity(file) for file in dict.fromkeys(files)}
    if not any(identities_by_file.values()):
        return dataset
    headers = [identities_by_file[file] or Identity() for file in files]
    matcher = IdentifierMatcher(header.identifiers for header in headers)
    source_ids = cases["patient"].str.casefold()
    private_ids = _find_private_ids(cases["patient"], headers, matcher)
    # The name of a file without a DICOM header, such as a PNG, may contain an identifier of the
    # file's patient.
    identities = [
        header if header.identifiers else private_ids.get(source_id, header)
        for source_id, header in zip(source_ids, headers, strict=True)
    ]
    cases = _add_header_hashes(cases.assign(file=cases["path"]), headers)
    pseudonyms = _build_path_pseudonyms(
        dataset.root, _find_private_entries(cases, identities, matcher)
    )
    cases = _pseudonymize_paths(cases, pseudonyms).assign(private=source_ids.isin(private_ids))
    if dataset.from_directories:
        labels = {parts[-1]: pseudonym for parts, pseudonym in pseudonyms.items()}
        cases["label"] = cases["label"].replace(labels)
    if BAG in cases:
        cases[BAG] = _pseudonymize_bags(cases, identities, matcher)
    dataset = replace(dataset, cases=cases)
    if not pseudonyms:
        return dataset
    return dataset.add_note(
        f"{len(pseudonyms)} file or directory names contain an identifier from a DICOM header. "
        "They are shown as hidden-N, the Nth entry of their directory in sorted order."
    )


def assign_header_patients(dataset: Dataset, from_headers: bool) -> Dataset:
    """Return the scanned `dataset` with patients merged by equal DICOM or source patient ids.

    If `from_headers` is false, the headers are ignored, but private ids are still pseudonymised.
    """
    if not dataset.has_dicom_headers:
        return dataset
    cases = dataset.cases
    if not from_headers:
        cases = cases.assign(header_id="", header_key="", header_person="", study="")
    source_ids, has_header_id = cases["patient"], cases["header_id"] != ""
    # The source patient id of a PNG may equal the header id in the same patient's DICOM files.
    source_keys = get_original_patients(cases, "patient").map(normalize_patient_id).map(_hash_text)
    keys = cases["header_key"].where(has_header_id, source_keys)
    groups = find_linked_groups(keys, source_ids)
    if dataset.from_directories and _merges_too_many_patients(groups, keys, cases["label"]):
        # The subdirectories are views, sites or batches, and not patients.
        source_ids, groups = source_ids.mask(has_header_id, ""), find_linked_groups(keys)
        notes = tuple(note for note in dataset.notes if note != dataset.patient_source_note)
        dataset = replace(dataset, notes=notes)

    is_replaced = cases["private"] | (source_ids == "") | (has_header_id & dataset.from_directories)
    # A pseudonym derives from file contents, because a hash of an id is reversible by enumeration.
    pseudonyms = "patient-" + cases["fingerprint"].groupby(groups).transform("min").str[:10]
    public_ids = source_ids.mask(is_replaced).groupby(groups).transform("first")
    cases = cases.assign(patient=public_ids.fillna(pseudonyms).where(keys != "", ""))
    header_notes = _describe_header_patients(cases[has_header_id], source_ids[has_header_id])
    return replace(dataset, cases=cases, notes=(*dataset.notes, *header_notes))


def _merges_too_many_patients(groups: np.ndarray, keys: pd.Series, labels: pd.Series) -> bool:
    """Return whether merging patients into `groups` leaves too few patients in some class.

    The minimum is `_MIN_PATIENTS_PER_CLASS`. The result is False if a class already has too few
    patients according to the header ids `keys` alone.
    """
    group_count = pd.Series(groups).groupby(labels).nunique().min()
    key_count = keys.groupby(labels).nunique().min()
    return bool(group_count < _MIN_PATIENTS_PER_CLASS <= key_count)


def _describe_header_patients(cases: pd.DataFrame, source_ids: pd.Series) -> list[str]:
    """Return notes on how the DICOM patient ids of `cases` were merged with `source_ids`."""
    if cases.empty:
        return []
    id_count, patient_count = cases["header_id"].nunique(), cases["patient"].nunique()
    notes = [f"DICOM headers name {id_count} patients, whose ids are not recorded."]
    if patient_count < id_count:
        notes[0] += f" Those listed as one patient are merged, leaving {patient_count}."
    source_id_counts = source_ids[source_ids != ""].groupby(cases["header_key"]).nunique()
    conflict_count = (source_id_counts > 1).sum()
    if conflict_count:
        notes.append(
            f"{conflict_count} DICOM patient ids are listed under several patients, which are "
            "merged. If an anonymiser assigned them one id, set data.header_patients=false."
        )
    return notes


def _find_private_ids(
    source_ids: pd.Series, headers: Sequence[Identity], matcher: IdentifierMatcher
) -> dict[str, Identity]:
    """Return the DICOM identity of each patient id that must be pseudonymised.

    The keys are the patient ids in `headers`, and the case-folded `source_ids` in which `matcher`
    finds an identifier for any of the id's files.
    """
    private_ids = {
        source_id.casefold(): header
        for source_id, header in zip(source_ids, headers, strict=True)
        if matcher(source_id, header.identifiers)
    }
    return private_ids | {header.patient: header for header in headers if header.patient}


def _add_header_hashes(cases: pd.DataFrame, headers: Sequence[Identity]) -> pd.DataFrame:
    """Return `cases` with the hash columns header_id, header_key, header_person and study."""
    persons = [header.patient + header.birth_date if header.patient else "" for header in headers]
    return cases.assign(
        header_id=[_hash_text(header.patient) for header in headers],
        header_key=[_hash_text(normalize_patient_id(header.patient)) for header in headers],
        header_person=[_hash_text(person) for person in persons],
        study=[_hash_text(header.study_uid) for header in headers],
    )


def _find_private_entries(
    cases: pd.DataFrame, identities: Sequence[Identity], matcher: IdentifierMatcher
) -> set[_PathParts]:
    """Return the path prefixes in `cases` whose last component contains a patient identifier."""
    # If the tree has no class directories, a label with only one patient may be the name of that
    # patient's directory.
    has_one_patient = cases.groupby("label")["header_id"].transform("nunique") == 1
    class_names = set(cases["label"][~has_one_patient])
    entries = set()
    for path, identity in zip(cases["path"], identities, strict=True):
        parts = Path(path).parts
        for depth, name in enumerate(parts, 1):
            is_public = name in class_names or name.casefold() in SPLIT_NAMES
            if not is_public and matcher(name, identity.identifiers):
                entries.add(parts[:depth])
    return entries


def _build_path_pseudonyms(root: Path, entries: Iterable[_PathParts]) -> dict[_PathParts, str]:
    """Map each path in `entries`, relative to `root`, to the pseudonym "hidden-N".

    N is the entry's one-based index in the sorted listing of the parent directory, so that a user
    with access to the data can locate the entry.
    """
    names_by_parent = defaultdict(set)
    for parts in entries:
        names_by_parent[parts[:-1]].add(parts[-1])
    pseudonyms = {}
    for parent, private_names in names_by_parent.items():
        all_names = set(private_names)
        with suppress(OSError), os.scandir(root.joinpath(*parent)) as listing:
            all_names |= {entry.name for entry in listing if not entry.name.startswith(".")}
        for number, name in enumerate(sorted(all_names), 1):
            if name in private_names:
                pseudonyms[(*parent, name)] = f"hidden-{number}"
    return pseudonyms


def _pseudonymize_paths(cases: pd.DataFrame, pseudonyms: Mapping[_PathParts, str]) -> pd.DataFrame:
    """Return `cases` with `pseudonyms` applied to the column `path`, and the case ids updated."""

    def pseudonymize_path(path: str) -> str:
        parts = Path(path).parts
        replaced = replace_path_parts(parts, pseudonyms)
        return path if replaced == parts else Path(*replaced).as_posix()

    renamed = cases.assign(path=cases["path"].map(pseudonymize_path))
    is_unchanged = renamed["path"] == cases["path"]
    return renamed.assign(id=cases["id"].where(is_unchanged, format_case_names(renamed)))


def _pseudonymize_bags(
    cases: pd.DataFrame, identities: Sequence[Identity], matcher: IdentifierMatcher
) -> pd.Series:
    """Return each case's bag name, or the bag's first path if the name contains an identifier."""
    bags = cases[BAG]
    private_bags = {
        bag
        for bag, identity in zip(bags, identities, strict=True)
        if matcher(bag, identity.identifiers)
    }
    return bags.mask(bags.isin(private_bags), cases["path"].groupby(bags).transform("first"))


def _hash_text(text: str) -> str:
    """Return the fingerprint of `text`, or "" if `text` is empty."""
    return compute_fingerprint(text.encode(errors="replace")) if text else ""
