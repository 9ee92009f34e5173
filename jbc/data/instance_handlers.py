"""The steps of loading that depend on the `InstanceType`: images, feature rows or vector files."""

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np
import pandas as pd

from jbc.data.csv.parsing import normalize_column_name
from jbc.data.dataset import DECODING_MARKER, DataOptions, Dataset, InstanceType
from jbc.data.identities import read_dicom_headers
from jbc.data.image_cases import ScannedDataset, scan_image_cases
from jbc.data.links import (
    find_components,
    find_linked_groups,
    link_duplicate_images,
    link_equal_values,
)
from jbc.data.vectors.manifests import has_vector_files, load_vector_files
from jbc.data.volumes.cases import select_representative_rows
from jbc.io.tiling import TilingRequirements
from jbc.runtime.fingerprints import compute_fingerprint


class InstanceHandler(ABC):
    """The interface for scanning instances of one `InstanceType` and comparing their content."""

    def read_headers(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with any patient identities from the file headers added."""
        return dataset

    @abstractmethod
    def scan(
        self, dataset: Dataset, options: DataOptions, tiles: TilingRequirements
    ) -> ScannedDataset:
        """Return the readable instances of `dataset` with fingerprints, and the read errors."""

    @abstractmethod
    def link_content(self, dataset: Dataset, is_unknown: pd.Series) -> list[np.ndarray]:
        """Return edge lists [2, n] between the cases whose content implies the same patient.

        `is_unknown` marks the cases that have no patient id.
        """

    @abstractmethod
    def find_duplicates(self, cases: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the rows of `cases` to compare, and a group index per row.

        Duplicates have the same group index.
        """

    def add_merge_note(self, dataset: Dataset, merged_count: int) -> Dataset:
        """Return `dataset` with a note that `merged_count` patient ids were merged by content."""
        return dataset.add_note(
            f"{merged_count} patient ids share an image with another id, and are merged with it."
        )


class _ImageHandler(InstanceHandler):
    """Handles images and slides, which are compared by pixel digest and perceptual hash."""

    def read_headers(self, dataset: Dataset) -> Dataset:
        return read_dicom_headers(dataset)

    def scan(
        self, dataset: Dataset, options: DataOptions, tiles: TilingRequirements
    ) -> ScannedDataset:
        # The readers of manifests and directories list every file as an image.
        if has_vector_files(dataset):
            return _VectorFileHandler().scan(dataset, options, tiles)
        return scan_image_cases(dataset, options, tiles)

    def link_content(self, dataset: Dataset, is_unknown: pd.Series) -> list[np.ndarray]:
        # The frames of a file, and the files of an anonymised DICOM study, belong to one patient.
        containers = dataset.cases.filter(["path", "study"])[is_unknown]
        edges = [link_equal_values(values) for _, values in containers.items()]
        return [link_duplicate_images(dataset.cases), *edges]

    def find_duplicates(self, cases: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        # The lesions and frames of one file are not duplicates of each other.
        rows = select_representative_rows(cases)
        return rows, find_components([link_duplicate_images(cases)], len(cases))[rows.index]


class _FeatureHandler(InstanceHandler):
    """The base handler for precomputed features, which are compared by fingerprint."""

    def link_content(self, dataset: Dataset, is_unknown: pd.Series) -> list[np.ndarray]:
        # Two patients may have the same row of coarse measurements, but not the same tile vectors.
        is_comparable = is_unknown | (dataset.instance_features is not None)
        return [link_equal_values(dataset.cases["fingerprint"][is_comparable])]

    def find_duplicates(self, cases: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        return cases, find_linked_groups(cases["fingerprint"])


class _RowHandler(_FeatureHandler):
    """Handles the rows of a feature table, which are already in memory."""

    def scan(
        self, dataset: Dataset, options: DataOptions, tiles: TilingRequirements
    ) -> ScannedDataset:
        return ScannedDataset(add_row_fingerprints(dataset), {}, [])

    def add_merge_note(self, dataset: Dataset, merged_count: int) -> Dataset:
        """Return `dataset` unchanged, since only split groups merge the patient ids of rows."""
        return dataset


class _VectorFileHandler(_FeatureHandler):
    """Handles files that each contain the tile vectors of one slide."""

    def scan(
        self, dataset: Dataset, options: DataOptions, tiles: TilingRequirements
    ) -> ScannedDataset:
        dataset = replace(dataset, instance_type=InstanceType.VECTOR_FILE)
        dataset, errors = load_vector_files(dataset)
        if len(dataset.cases):
            dataset = add_row_fingerprints(dataset)
        return ScannedDataset(dataset, errors, [])


_HANDLERS: dict[InstanceType, InstanceHandler] = {
    InstanceType.IMAGE: _ImageHandler(),
    InstanceType.SLIDE: _ImageHandler(),
    InstanceType.ROW: _RowHandler(),
    InstanceType.VECTOR_FILE: _VectorFileHandler(),
}


def get_instance_handler(dataset: Dataset) -> InstanceHandler:
    """Return the handler for the instances of `dataset`."""
    return _HANDLERS[dataset.instance_type]


def add_row_fingerprints(dataset: Dataset) -> Dataset:
    """Return `dataset` with the column `fingerprint`, a hash of each row of `dataset.table`.

    The hash is independent of the column order.
    """
    column_order = np.argsort([normalize_column_name(name) for name in dataset.columns])
    rows = np.asarray(dataset.table)[:, column_order]
    # Saved runs identify a row by its float32 values. Columns whose variation is lost in float32
    # are hashed into a suffix, so that rows that differ only there are not duplicates.
    float32_rows = rows.astype(np.float32)
    lossy_rows = rows[:, np.abs(rows - float32_rows).max(axis=0) > 1e-3 * rows.std(axis=0)]
    lossy_rows = lossy_rows[:, np.ptp(lossy_rows, axis=0) > 0]
    fingerprints = []
    for float32_row, lossy_row in zip(float32_rows, lossy_rows, strict=True):
        fingerprint = compute_fingerprint(float32_row.tobytes())
        if lossy_row.size:
            fingerprint += DECODING_MARKER + compute_fingerprint(lossy_row.tobytes())
        fingerprints.append(fingerprint)
    return dataset.assign(fingerprint=fingerprints)
