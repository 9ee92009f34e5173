"""Detect the patients that a search or a model has used, storing only hashes of ids and images."""

import hashlib
import hmac
import os
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import Field

from jbc.data.csv.parsing import normalize_column_name
from jbc.data.dataset import DECODING_MARKER, Dataset
from jbc.data.patient_ids import list_lookup_keys, list_recorded_keys
from jbc.data.perceptual_hash import PERCEPTUAL_HASH_PATTERN, find_matching_pairs
from jbc.data.pseudonyms import list_patient_aliases
from jbc.errors import InputError, format_truncated_list
from jbc.options import Options
from jbc.runtime.fingerprints import compute_fingerprint
from jbc.runtime.secret import SECRET_VARIABLE, read_secret
from jbc.runtime.threads import map_in_threads

_HASH_LENGTH = 20
_SECRET_ID_SEPARATOR = ":"
"""The separator between the secret's identifier and the HMAC in a stored patient hash."""

MatchingIds = Literal["ask", "same", "other"]


def resolve_matching_ids(same_patients: bool, other_patients: bool) -> MatchingIds:
    """Convert the flags `--same-patients` and `--other-patients` to a value of `matching_ids`."""
    if same_patients and other_patients:
        raise InputError(
            "--same-patients and --other-patients are mutually exclusive. Pass only one.",
            code="conflicting_patient_flags",
        )
    if same_patients:
        return "same"
    return "other" if other_patients else "ask"


class Overlap(NamedTuple):
    """The result of comparing a data set with a `TrainingSetRecord`."""

    seen: np.ndarray
    """A boolean mask of the cases in the data set whose patient is in the record."""
    notes: tuple[str, ...]
    """Messages for the user about the overlap checks that could not be performed."""


class TrainingSetRecord(Options):
    """The `[seen]` table of a config or a run: hashes of the data used for fitting."""

    patients: tuple[str, ...] = Field(
        (), description="Keyed hashes of the patient ids that a search used."
    )
    cases: tuple[str, ...] = Field(
        (), description="Hashes of the files, pixels or table rows that a search used."
    )
    signatures: tuple[Annotated[str, Field(pattern=PERCEPTUAL_HASH_PATTERN)], ...] = Field(
        (), description="Perceptual hashes of the images that a search used."
    )
    columns: tuple[str, ...] = Field(
        (), description="The column names of the feature table that a search used."
    )
    matching_ids: MatchingIds = Field(
        "ask", description="Whether a match by id alone denotes the same or another patient."
    )

    def add_cases(self, dataset: Dataset, rows: np.ndarray) -> Self:
        """Return a copy with the `rows` of `dataset` added and `matching_ids` reset."""
        cases = dataset.take(rows).unbagged.cases
        ids = {
            *_hash_header_column(cases, "header_id"),
            *_hash_header_column(cases, "header_key"),
        } - {""}
        for patient_id in set(pd.concat(list_patient_aliases(cases))) - {""}:
            ids.update(_hash_keys(list_recorded_keys(patient_id)))
        contents = {*self.cases, *_get_content_hashes(cases), *cases.get("pixels", ())} - {""}
        return type(self)(
            patients=(*self.patients, *ids),
            cases=tuple(sorted(contents)),
            signatures=tuple(sorted({*self.signatures, *cases.get("signature", ())} - {""})),
            columns=dataset.columns or self.columns,
        ).apply_secret()

    def apply_secret(self) -> Self:
        """Return a copy of the record in which every patient hash is keyed with the user's secret.

        Runs of formats 1 and 2 stored hashes without a key.
        """
        unkeyed = {digest for digest in self.patients if _SECRET_ID_SEPARATOR not in digest}
        if not unkeyed:
            return self
        patients = {*self.patients, *_apply_secret(unkeyed)} - unkeyed
        return self.model_copy(update={"patients": tuple(sorted(patients))})

    def find_overlap(self, dataset: Dataset, subject: str = "The model") -> Overlap:
        """Return an `Overlap` that marks the cases of `dataset` whose patient is in this record.

        `subject` names the model or search at the start of each message.

        Raises:
            InputError: If a patient matches only by id, and `matching_ids` is "ask". Two
                institutions may use the same ids for different patients.
        """
        instances = dataset.unbagged
        is_seen, notes = self._find_instance_overlap(instances, subject)
        seen_patients = instances.cases["patient"][is_seen]
        return Overlap(dataset.cases["patient"].isin(seen_patients).to_numpy(), notes)

    def require_external_data(self, dataset: Dataset) -> None:
        """Raise `InputError` if most images of `dataset` are re-encoded training images."""
        cases = dataset.unbagged.cases
        same_file = _get_content_hashes(cases).isin(self.cases).to_numpy()
        is_reencoded = self._match_content(cases, same_file) & ~same_file
        if self.matching_ids == "ask" and 2 * is_reencoded.sum() > len(cases):
            raise InputError(
                f"{is_reencoded.sum()} of these {len(cases)} images are re-encoded duplicates of "
                f"training images: {format_truncated_list(cases['id'][is_reencoded], 3)}. "
                "Pass external data, or --same-patients to use only the other images.",
                code="reencoded_training_data",
            )

    def require_recognisable(self, dataset: Dataset) -> None:
        """Raise `InputError` if recorded rows cannot be matched because `dataset.columns` changed.

        A row without a verifiable patient id is identified only by the hash of the feature values.
        """
        recorded = set(map(normalize_column_name, self.columns))
        current = set(map(normalize_column_name, dataset.columns))
        if recorded.isdisjoint(current) or recorded == current or self.matching_ids == "other":
            return
        has_ids = self.patients and (dataset.cases["own_patient"] != "").all()
        if not has_ids or self._has_foreign_secret():
            raise InputError(
                "The search that produced this config used a table with different columns "
                f"({format_truncated_list(sorted(recorded ^ current), 4)}), so the search's rows "
                "cannot be distinguished from new rows. Use the same columns, or pass "
                "--other-patients if the data has different patients.",
                code="search_columns_changed",
            )

    def _find_instance_overlap(self, instances: Dataset, subject: str) -> Overlap:
        """Return an `Overlap` of the `instances` whose patient is recorded, by content or by id."""
        cases, groups = instances.cases, instances.groups
        same_file = _get_content_hashes(cases).isin(self.cases).to_numpy()
        by_content = np.isin(groups, groups[self._match_content(cases, same_file)])
        if not self.patients or self.matching_ids == "other":
            return Overlap(by_content, ())

        noun = instances.nouns.cases
        by_id = np.isin(groups, groups[self._match_ids(cases)])
        # A matching blank image confirms an id only if the patient has no other file.
        is_ambiguous = by_id & ~by_content & np.isin(groups, groups[~same_file])
        if is_ambiguous.any() and self.matching_ids == "ask":
            names = cases["patient"][is_ambiguous].unique()
            raise InputError(
                f"{subject} used the ids of {len(names)} of these patients "
                f"({format_truncated_list(names, 4)}), but none of those patients' {noun}. If the "
                "ids denote different patients, pass --other-patients to include the patients in "
                "the test. If the ids denote the same patients, pass --same-patients to exclude "
                "the patients from the test.",
                code="ambiguous_patient_overlap",
            )
        return Overlap(by_content | by_id, self._describe_unchecked_ids(cases, subject, noun))

    def _describe_unchecked_ids(
        self, cases: pd.DataFrame, subject: str, noun: str
    ) -> tuple[str, ...]:
        """Return notes on the `cases` whose ids cannot be compared with this record."""
        notes = []
        limitation = f"Only duplicates of its training {noun} can be detected."
        if (cases["own_patient"] == "").any():
            notes.append(f"{subject} may have used patients who have no id here. {limitation}")
        if (cases["own_patient"] != "").any() and self._has_foreign_secret():
            notes.append(
                f"{subject} hashed its patient ids with a different secret from this machine's, so "
                f"ids cannot be checked. {limitation} Set {SECRET_VARIABLE} to that secret."
            )
        return tuple(notes)

    def _match_content(self, cases: pd.DataFrame, same_file: np.ndarray) -> np.ndarray:
        """Return a mask of the `cases` that duplicate a recorded row or non-blank image."""
        if "pixels" not in cases:
            return same_file
        is_exact = (cases["pixels"] != "") & (same_file | cases["pixels"].isin(self.cases))
        hashes = pd.Series(cases["signature"][cases["signature"] != ""].unique())
        matches = hashes.iloc[find_matching_pairs(hashes, self.signatures)[0]]
        return (is_exact | cases["signature"].isin(matches)).to_numpy()

    def _match_ids(self, cases: pd.DataFrame) -> np.ndarray:
        """Return a mask of the `cases` whose DICOM patient id, or any alias, is recorded."""
        # Runs of format 2 hashed an id together with the birth date.
        header_columns = ("header_person", "header_id", "header_key")
        hashes = np.array([_hash_header_column(cases, column) for column in header_columns])
        patients = set(self.apply_secret().patients)
        distinct = sorted(set(hashes.flat) - {""})
        pairs = zip(distinct, _apply_secret(distinct), strict=True)
        recorded_hashes = [unkeyed for unkeyed, keyed in pairs if keyed in patients]
        aliases = pd.concat(list_patient_aliases(cases), axis=1, ignore_index=True)
        recorded_ids = [
            patient_id
            for patient_id in set(aliases.to_numpy().flat) - {""}
            if not patients.isdisjoint(_apply_secret(_hash_keys(list_lookup_keys(patient_id))))
        ]
        by_header = pd.DataFrame(hashes.T).isin(recorded_hashes).any(axis=1).to_numpy()
        return by_header | aliases.isin(recorded_ids).any(axis=1).to_numpy()

    def _has_foreign_secret(self) -> bool:
        """Return whether any patient hash was keyed with a secret other than the current secret."""
        secret_id = _apply_secret([""])[0].partition(_SECRET_ID_SEPARATOR)[0]
        return any(
            not digest.startswith(secret_id)
            for digest in self.patients
            if _SECRET_ID_SEPARATOR in digest
        )


def _get_content_hashes(cases: pd.DataFrame) -> pd.Series:
    """Return the fingerprints of `cases` without the suffix of decoding settings."""
    return cases["fingerprint"].map(lambda text: text.partition(DECODING_MARKER)[0])


def _apply_secret(hashes: Iterable[str]) -> list[str]:
    """Return the HMAC of each of `hashes`, prefixed with an identifier of the secret."""
    secret = os.fsencode(read_secret())

    def compute_hmac(text: str) -> str:
        return hmac.digest(secret, text.encode(), "sha256").hex()[:_HASH_LENGTH]

    secret_id = compute_hmac("name of the secret")[:8]
    return [secret_id + _SECRET_ID_SEPARATOR + compute_hmac(digest) for digest in hashes]


@cache
def _compute_scrypt_hash(key: str) -> str:
    """Return the scrypt hash of `key`. scrypt slows enumeration of ids even if the secret leaks."""
    return hashlib.scrypt(key.encode(), salt=b"jbc patient", n=2**13, r=8, p=1).hex()[:_HASH_LENGTH]


def _hash_header_column(cases: pd.DataFrame, column: str) -> pd.Series:
    """Return the scrypt hash of each value in `cases[column]`, or "" if empty or absent."""
    keys = cases.get(column, pd.Series("", cases.index))
    distinct_keys = sorted(set(keys) - {""})
    hashes = dict(
        zip(distinct_keys, map_in_threads(_compute_scrypt_hash, distinct_keys), strict=True)
    )
    return keys.map({"": "", **hashes})


def _hash_keys(keys: Iterable[str]) -> list[str]:
    return [compute_fingerprint(key.encode(errors="replace")) for key in keys]
