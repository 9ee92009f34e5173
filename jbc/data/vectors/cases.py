"""Read and write an archive with one feature vector per case.

The array `vectors` has the shape [cases, columns]. Other arrays, such as `label` and `patient`,
have one value per case.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from jbc.data.bag_grouping import join_bag_columns
from jbc.data.bags import BAG, BAG_KEYWORDS, SLIDE
from jbc.data.csv.identifier_columns import find_identifier_columns
from jbc.data.csv.parsing import normalize_column_name
from jbc.data.dataset import FINDINGS, DataOptions, Dataset
from jbc.data.labels import SPLIT_NAMES, normalize_spelling
from jbc.data.row_identifiers import add_identifiers
from jbc.data.vectors.archives import MAX_MAGNITUDE, pack_arrays, read_arrays, read_attributes
from jbc.data.vectors.provenance import (
    UNKNOWN_PROVENANCE,
    FeatureProvenance,
    parse_provenance,
    require_provenance,
)
from jbc.errors import InputError, format_suggestion, format_truncated_list

_VECTORS, _COLUMNS, _CONFIG = "vectors", "columns", "config"
_OPTIONAL_ARRAYS = ("split_group", "part", "subtype", "magnification", *FINDINGS)
_STANDARD_ARRAYS = (
    *(_VECTORS, _COLUMNS, _CONFIG, "id", "path", "label", "patient", "site", SLIDE),
    *_OPTIONAL_ARRAYS,
)


def pack_vectors(
    cases: pd.DataFrame,
    vectors: pd.DataFrame,
    config: str,
    suffix: str,
    provenance: FeatureProvenance = UNKNOWN_PROVENANCE,
) -> bytes:
    """Serialize feature vectors as the content of an archive.

    Args:
        cases: The metadata of each case. Each column becomes an array.
        vectors: The features [cases, columns], which are stored as float32.
        config: The text of the configuration that produced the vectors.
        suffix: The file extension, which selects NPZ or HDF5.
        provenance: The encoder and tile scale, which are stored as attributes.
    """
    arrays = {_VECTORS: vectors.to_numpy(np.float32), _COLUMNS: np.array(list(vectors), str)}
    arrays |= {name: np.array(values.tolist()) for name, values in cases.items()}
    return pack_arrays({**arrays, _CONFIG: np.array([config])}, suffix, provenance)


def make_column_names(column_count: int) -> np.ndarray:
    """Return the default feature names `x1`, `x2`, and so on."""
    return np.char.mod("x%d", np.arange(1, column_count + 1))


def read_vectors(path: Path, options: DataOptions) -> Dataset:
    """Return the archive `path` as a labelled data set.

    The column options in `options`, such as `label_column`, refer to array names in the archive.
    """
    archive = _VectorArchive.read(path)
    cases = _read_cases(archive, options)

    ignored_indices = archive.get_column_indices(options.ignore_columns)
    if missing := _format_missing(options.ignore_columns, ignored_indices):
        raise InputError(
            f"data.ignore_columns names columns that {path} lacks: {missing}.",
            code="unknown_column",
        )
    columns = tuple(np.delete(archive.columns, ignored_indices).tolist())
    table = archive.get_features(np.delete(np.arange(len(archive.columns)), ignored_indices))
    dataset = Dataset(
        "rows of vectors",
        cases,
        table=table,
        columns=columns,
        feature_provenance=read_archive_provenance(path),
    )
    used_arrays = [
        *_STANDARD_ARRAYS,
        *(options.label_column, options.patient_column, options.site_column),
        *options.bag_column.split(","),
    ]
    if unused := sorted(archive.arrays.keys() - set(map(normalize_column_name, used_arrays))):
        return dataset.add_note(f"These arrays are not used: {format_truncated_list(unused)}.")
    return dataset


def read_archive_provenance(path: Path) -> FeatureProvenance:
    """Return the encoder and tile scale that the attributes of the archive `path` record."""
    return parse_provenance(read_attributes(path, _VECTORS))


def read_named_vectors(
    path: Path, columns: Sequence[str], expected: FeatureProvenance = UNKNOWN_PROVENANCE
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the `id` and `path` of each case in the archive, and the features [n, `columns`].

    Raises:
        InputError: If a column is missing, or the archive's provenance conflicts with `expected`.
    """
    archive = _VectorArchive.read(path)
    require_provenance(expected, read_archive_provenance(path), path)
    cases = archive.get_case_names()
    indices = archive.get_column_indices(columns)
    if missing := _format_missing(columns, indices):
        raise InputError(
            f"The model was trained on columns that {path} lacks: {missing}. Embed these images "
            "with the same encoders as the training data.",
            code="missing_feature_columns",
        )
    return cases, archive.get_features(indices)


def read_vector_patients(path: Path, options: DataOptions) -> pd.Series:
    """Return the patient id of each case in the archive `path`."""
    return _VectorArchive.read(path).get_strings(options.patient_column or "patient")


def read_vector_bags(path: Path, options: DataOptions, model_bag_column: str) -> pd.DataFrame:
    """Return the `id`, `path` and `bag` of each case in the archive `path`.

    `model_bag_column` is the `--bag` value with which the model was trained, and is used if
    `options.bag_column` is empty and the archive contains every array that the value names.
    """
    archive = _VectorArchive.read(path)
    bag_option = options.bag_column
    if not bag_option and all(map(archive.has_array, model_bag_column.split(","))):
        bag_option = model_bag_column
    bags = archive.get_bag_names(bag_option)
    return archive.get_case_names().assign(**{BAG: "" if bags is None else bags})


@dataclass(frozen=True)
class _VectorArchive:
    """The validated arrays and feature names of an NPZ or HDF5 vector archive."""

    path: Path
    arrays: dict[str, np.ndarray]
    """Maps each normalized array name to the array."""
    columns: list[str]
    """The name of each column of `vectors`."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the archive at `path`, after validating the arrays `vectors` and `columns`."""
        stored_arrays = read_arrays(path)
        stored_names = format_truncated_list(stored_arrays)
        arrays = {normalize_column_name(name): array for name, array in stored_arrays.items()}
        if len(arrays) < len(stored_arrays):
            raise InputError(
                f"{path} has arrays whose names differ only in case or spacing: {stored_names}. "
                "Rename the duplicates.",
                code="duplicate_array_name",
            )
        vectors = arrays.get(_VECTORS)
        if vectors is None:
            raise InputError(
                f"{path} has no array '{_VECTORS}' with one row per case, as jbc embed writes. The "
                f"file has {stored_names or 'no arrays'}. To use one file per slide, list the "
                "files in a manifest, or use class directories.",
                code="missing_vectors_array",
            )
        if vectors.ndim != 2 or not vectors.size or vectors.dtype.kind not in "biuf":
            raise InputError(
                f"{path}: '{_VECTORS}' must be a numeric array [cases, columns], but is "
                f"{vectors.dtype} of shape {vectors.shape}.",
                code="invalid_array_shape",
            )
        column_count = vectors.shape[1]
        names = arrays.get(_COLUMNS, make_column_names(column_count)).astype(str)
        has_valid_shape = names.shape == (column_count,)
        if not has_valid_shape or len(set(map(normalize_column_name, names))) < column_count:
            raise InputError(
                f"{path}: '{_COLUMNS}' must contain {column_count} unique names, one for each "
                f"column of '{_VECTORS}', but has shape {names.shape} and "
                f"{len(set(map(normalize_column_name, names.flat)))} unique names.",
                code="invalid_column_names",
            )
        return cls(path, arrays, names.tolist())

    @property
    def case_count(self) -> int:
        return len(self.arrays[_VECTORS])

    def has_array(self, name: str) -> bool:
        return normalize_column_name(name) in self.arrays

    def get_strings(self, name: str) -> pd.Series:
        """Return the array `name` as one string per case, with 7.0 as "7" and NaN as ""."""
        if not self.has_array(name):
            raise InputError(
                f"{self.path} has no array '{name}'. {format_suggestion(name, self.arrays)}",
                code="unknown_array",
            )
        values = self.arrays[normalize_column_name(name)]
        valid_shapes = ((self.case_count,), (self.case_count, 1))
        if values.shape not in valid_shapes or values.dtype.kind not in "Ubiuf":
            raise InputError(
                f"{self.path}: '{name}' must have a string or a number for each of the "
                f"{self.case_count} vectors, but is {values.dtype} of shape {values.shape}.",
                code="invalid_array_shape",
            )
        strings = pd.Series(values.ravel().astype(str)).str.strip()
        if values.dtype.kind == "f":
            strings = strings.str.removesuffix(".0")
        # NumPy converts the missing values of a data frame to these strings.
        return strings.mask(strings.isin(["nan", "<NA>"]), "")

    def get_bag_names(self, bag_option: str) -> pd.Series | None:
        """Return the bag of each case from the arrays in `bag_option`, or else from `slide`."""
        if bag_option.casefold() in BAG_KEYWORDS or not (bag_option or self.has_array(SLIDE)):
            return None
        return join_bag_columns(
            [self.get_strings(name) for name in (bag_option or SLIDE).split(",")]
        )

    def get_case_names(self) -> pd.DataFrame:
        """Return the `id` (by default the one-based row number) and `path` of each case."""
        if self.has_array("id"):
            ids = self.get_strings("id")
            self.require_valid_rows(ids != "", "id", "is empty", code="missing_value")
        else:
            ids = pd.Series(np.arange(1, self.case_count + 1).astype(str))
        paths = self.get_strings("path") if self.has_array("path") else ""
        return pd.DataFrame({"id": ids, "path": paths})

    def get_column_indices(self, names: Sequence[str]) -> np.ndarray:
        """Return the index in `columns` of each of `names`, or -1 for an absent name."""
        keys = pd.Index(map(normalize_column_name, self.columns))
        return keys.get_indexer([normalize_column_name(name) for name in names])

    def get_features(self, column_indices: np.ndarray) -> np.ndarray:
        """Return the columns of `vectors` at `column_indices` as floats.

        Raise `InputError` if any selected value is not finite.
        """
        features = self.arrays[_VECTORS].take(column_indices, axis=1)
        is_finite = (np.abs(features) < np.float64(MAX_MAGNITUDE)).all(axis=1)
        self.require_valid_rows(
            is_finite, _VECTORS, "is not a finite number", code="non_finite_feature"
        )
        return features.astype(np.promote_types(features.dtype, np.float32), copy=False)

    def require_valid_rows(
        self, is_valid: pd.Series | np.ndarray, name: str, problem: str, *, code: str
    ) -> None:
        """Raise `InputError` with `code` if `is_valid` is false for rows of the array `name`."""
        row_numbers = np.flatnonzero(~np.asarray(is_valid)) + 1
        if len(row_numbers):
            raise InputError(
                f"{self.path}: '{name}' {problem} in row {format_truncated_list(row_numbers)}.",
                code=code,
            )


def _read_cases(archive: _VectorArchive, options: DataOptions) -> pd.DataFrame:
    """Return the id, label, patient and other metadata of each case in `archive`."""
    cases = archive.get_case_names()
    label_array = options.label_column or "label"
    labels = archive.get_strings(label_array)
    if (labels == "").all():
        raise InputError(
            f"{archive.path}: '{label_array}' is empty in every row. Specify the label array with "
            "--label NAME.",
            code="empty_label_column",
        )
    # `resolve_classes` drops and counts the cases whose label is a missing-value token.
    cases["label"] = labels.replace("", "NA")

    for field, requested in (("patient", options.patient_column), ("site", options.site_column)):
        if requested and requested.casefold() != "none":
            cases[field] = archive.get_strings(requested)
        elif not requested and archive.has_array(field):
            cases[field] = archive.get_strings(field)
    cases["patient"] = cases.get("patient", "")
    for name in filter(archive.has_array, _OPTIONAL_ARRAYS):
        cases[name] = archive.get_strings(name)
    bags = archive.get_bag_names(options.bag_column)
    if bags is not None:
        cases[BAG] = bags
    if options.has_independent_cases:
        # The split groups were derived from the patient ids, which `--patient none` disables.
        cases = cases.drop(columns="split_group", errors="ignore")

    if "part" in cases:
        cases["part"] = cases["part"].map(normalize_spelling).map(SPLIT_NAMES)
        archive.require_valid_rows(
            cases["part"].notna(),
            "part",
            "is not train, validation or test",
            code="invalid_split_name",
        )
    for name in cases.filter(FINDINGS):
        is_flag = cases[name].isin(["1", "0", "-1"])
        archive.require_valid_rows(is_flag, name, "is not 1, 0 or -1", code="invalid_finding")
        cases[name] = cases[name].astype(int)

    per_case_arrays = [name for name, array in archive.arrays.items() if array.size == len(cases)]
    identifier_columns = find_identifier_columns(per_case_arrays, archive.get_strings)
    return add_identifiers(cases, identifier_columns, archive.get_strings, 1)


def _format_missing(names: Sequence[str], indices: np.ndarray) -> str:
    """Return the `names` with a negative entry in `indices` as comma-separated text, or ""."""
    missing = [repr(name) for name, index in zip(names, indices, strict=True) if index < 0]
    return format_truncated_list(missing, 3)
