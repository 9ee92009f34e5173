"""Load the input of any command as a `Dataset`: read, scan and group the cases."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from jbc.data.bag_grouping import group_into_bags
from jbc.data.builtin import read_wisconsin
from jbc.data.csv.parsing import is_table_file
from jbc.data.csv.tables import read_csv
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.demo import read_demo
from jbc.data.duplicates import group_duplicates
from jbc.data.identities import PRIVATE_COLUMNS
from jbc.data.image_cases import ScannedDataset, crop_image_sizes
from jbc.data.instance_handlers import get_instance_handler
from jbc.data.labels import require_positive_class, require_trainable_classes, resolve_classes
from jbc.data.pseudonyms import pseudonymize_identifiers
from jbc.data.read import read_dataset
from jbc.data.sources.assemble import assemble_dataset
from jbc.data.sources.spec import InputSpec
from jbc.errors import InputError, format_truncated_list
from jbc.io.frames import UnreadableImageError
from jbc.io.tiling import TilingRequirements

log = logging.getLogger(__name__)
DataSource: TypeAlias = str | Path | pd.DataFrame
"""A source that can supply labels: a directory, a file, `tfds:NAME` or a data frame."""
_NO_TILING_REQUIREMENTS = TilingRequirements()


def load_dataset(
    source: Any,
    options: DataOptions,
    *,
    require_labels: bool = True,
    require_positive: bool = True,
    tiles: TilingRequirements = _NO_TILING_REQUIREMENTS,
    spec: InputSpec | None = None,
) -> Dataset:
    """Load `source` as a `Dataset`, and log how it was interpreted.

    Without `spec`, the cases are read, scanned, and grouped by patient and bag, in preparation
    for splitting. With `spec`, the cases are only listed, in source order and without labels: no
    pixel is decoded and no duplicate is searched for.

    Args:
        source: A `DataSource`, or None for the built-in data. With `spec`, `source` may also be
            an image path, encoded image bytes, an array or a Pillow image, or a list of sources.
        options: How to interpret `source`.
        require_labels: Whether to drop unlabelled cases and require at least two classes.
        require_positive: Whether the positive class must be known. False if a model defines the
            positive class.
        tiles: The tiling requirements. An incompatible slide is treated as unreadable.
        spec: The inputs that an existing model expects.

    Raises:
        InputError: If `source` is invalid or ambiguous, or has unreadable files that
            `options.skip_unreadable` does not allow.
    """
    if spec is not None:
        return assemble_dataset(source, options, spec)
    dataset = read_cases(source, options, require_labels)
    require_positive = require_labels and require_positive
    if require_labels:
        require_trainable_classes(dataset)
    if require_positive:
        require_positive_class(dataset)
    dataset, errors, _ = scan_cases(dataset, options, tiles)
    dataset = _skip_unreadable(dataset, errors, options, require_labels)
    dataset = group_cases(crop_image_sizes(dataset), options)

    log.info(_describe_classes(dataset))
    if require_positive:
        log.info("The positive class is %s.", dataset.positive)
    for note in dataset.notes:
        log.info(note)
    return dataset


def read_cases(source: DataSource | None, options: DataOptions, require_labels: bool) -> Dataset:
    """Return the instances of `source`, with identifiers pseudonymised and classes resolved."""
    dataset = read_source(source, options, require_labels)
    dataset = get_instance_handler(dataset).read_headers(dataset)
    return resolve_classes(pseudonymize_identifiers(dataset), options, require_labels)


def scan_cases(dataset: Dataset, options: DataOptions, tiles: TilingRequirements) -> ScannedDataset:
    """Return the readable instances of `dataset` with fingerprints, and the read errors."""
    return get_instance_handler(dataset).scan(dataset, options, tiles)


def group_cases(dataset: Dataset, options: DataOptions) -> Dataset:
    """Return `dataset` with patients and duplicates merged into split units, and bags formed."""
    return group_into_bags(group_duplicates(dataset), options)


def read_source(
    source: DataSource | None, options: DataOptions, require_labels: bool = True
) -> Dataset:
    """Dispatch `source` to the reader of its format, which returns one case per instance."""
    if isinstance(source, pd.DataFrame):
        return read_csv(source, options, require_labels)
    if options.clinical_columns and not is_table_file(Path(source or "")):
        raise InputError(
            f"The clinical columns {format_truncated_list(options.clinical_columns)} must come "
            f"from a table, but the source is {source or 'the built-in data'}. List the images in "
            "a CSV file with the clinical columns and the columns path, label and patient.",
            code="clinical_columns_require_table",
        )
    if source is not None:
        return read_dataset(Path(source), options, require_labels)
    if options.builtin == "wisconsin":
        return read_wisconsin()
    log.info("No DATA given, so using synthetic images.")
    return read_demo(options)


def hash_dataset(dataset: Dataset) -> str:
    """Return the SHA-256 digest of the cases and feature names, excluding `PRIVATE_COLUMNS`."""
    public_columns = dataset.cases.drop(columns=list(PRIVATE_COLUMNS), errors="ignore")
    text = public_columns.to_csv() + repr(dataset.columns)
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _skip_unreadable(
    dataset: Dataset,
    errors: Mapping[str, UnreadableImageError],
    options: DataOptions,
    require_labels: bool,
) -> Dataset:
    """Return `dataset` with a note that lists the read `errors` of the excluded files.

    Raise one `InputError` with all `errors` instead if `options.skip_unreadable` is false, if no
    case remains, or if `require_labels` is set and a class has no readable file.
    """
    if not errors:
        return dataset
    remaining_labels = set(dataset.cases["label"])
    empty_classes = [name for name in dataset.classes if name not in remaining_labels]
    loses_class = require_labels and bool(empty_classes)
    if not options.skip_unreadable or dataset.cases.empty or loses_class:
        hint = "Replace or remove each unreadable file."
        if loses_class:
            hint += (
                f" No readable file remains in the class {format_truncated_list(empty_classes)}."
            )
        elif not empty_classes:
            hint += " To exclude the unreadable files, pass --skip-unreadable."
        messages = [str(error) for error in errors.values()]
        raise InputError("\n".join([*messages, hint]), code="unreadable_files")
    classes = tuple(name for name in dataset.classes if name in remaining_labels)
    details = ", ".join(f"{path} ({error.reason})" for path, error in errors.items())
    return replace(dataset, classes=classes).add_note(
        f"{len(errors)} unreadable files are excluded (data.skip_unreadable): {details}."
    )


def _describe_classes(dataset: Dataset) -> str:
    """Return the log line with the number of cases and of split units in each class."""
    unit = "groups" if (dataset.cases["own_patient"] == "").any() else "patients"
    descriptions = []
    for label, name in enumerate(dataset.classes):
        groups = dataset.groups[dataset.labels == label]
        descriptions.append(f"{len(groups)} {name or 'unlabelled'} from {len(set(groups))} {unit}")
    return f"{len(dataset.cases)} {dataset.description}: {', '.join(descriptions)}."
