"""Detect the format of a labelled source from the path, and call the matching reader."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from jbc.data import breakhis, mias
from jbc.data.bags import BAG_KEYWORDS
from jbc.data.csv.tables import read_csv
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.directories import read_class_directories
from jbc.data.discovery import find_images, scan_directory
from jbc.data.ground_truth_masks import add_scanned_masks, apply_mask_option
from jbc.data.vectors import is_archive, read_vectors
from jbc.errors import InputError, format_truncated_list


def read_dataset(path: Path, options: DataOptions, require_labels: bool = True) -> Dataset:
    """Return the `Dataset` at `path`, with one case per instance.

    The source may be BreaKHis, mini-MIAS, class directories, a table, a vector archive or
    `tfds:NAME`.
    """
    if is_archive(path):
        flags = {"--path": options.path, "--pattern": options.pattern}
        _reject_flags(flags, f"{path} is a vector archive, which lists no images.")
        return _apply_breakhis_options(read_vectors(path, options), path, options)
    location = _resolve_location(path, options)
    if isinstance(location, Dataset):
        _reject_breakhis_options(path, options)
        dataset = location
    elif location.is_dir():
        dataset = _read_directory(location, path, options)
    else:
        dataset = _apply_breakhis_options(
            read_csv(location, options, require_labels), path, options
        )
    return dataset.assign(patient="") if options.has_independent_cases else dataset


def is_breakhis(path: Path, options: DataOptions) -> bool:
    """Return whether `path` resolves to a directory that contains BreaKHis file names."""
    location = _resolve_location(path, options)
    if isinstance(location, Dataset) or not location.is_dir():
        return False
    return breakhis.has_breakhis_names(find_images(location))


def _read_directory(directory: Path, source: Path, options: DataOptions) -> Dataset:
    """Return a data set of the images or vector files under `directory`.

    `source` is the path to display in error messages.
    """
    column_flags = {
        "--path": options.path,
        "--label": options.label_column,
        "--patient": options.patient_column and not options.has_independent_cases,
        "--site": options.site_column,
        "--laterality": options.laterality_column not in ("", "none"),
        "--bag": options.bag_column.casefold() not in ("", *BAG_KEYWORDS),
    }
    _reject_flags(
        column_flags,
        f"{source} is a directory, not a table. Use --pattern, as in '{{label}}/{{patient}}/*'.",
    )
    scan = apply_mask_option(scan_directory(directory), directory, options)
    files = scan.images or scan.vector_files
    if not files:
        sentences = [
            f"Found no images in {source}: the directory is empty or has only other files.",
            *scan.notes,
            "Pass a BreaKHis tree, a mini-MIAS directory, one directory per class, or a CSV file.",
        ]
        raise InputError(" ".join(sentences), code="no_images")
    if breakhis.has_breakhis_names(files) and not options.pattern:
        dataset = breakhis.read_breakhis(directory, files, options)
    else:
        _reject_breakhis_options(source, options)
        if any(mias.MIAS_FILE_NAME.fullmatch(file.stem) for file in files):
            dataset = mias.read_mias(directory, files, options)
        else:
            dataset = read_class_directories(directory, files, options)
            dataset = breakhis.add_breakhis_patients(dataset)
    dataset = replace(dataset, notes=(*dataset.notes, *scan.notes))
    return add_scanned_masks(dataset, scan, options)


def _resolve_location(path: Path, options: DataOptions) -> Path | Dataset:
    """Return `path` if it exists, or else the exported directory or the cases of `tfds:NAME`."""
    if path.exists():
        return path
    scheme, _, name = path.as_posix().partition(":")
    if scheme.casefold() != "tfds":
        raise InputError(
            f"{path} does not exist. Pass a directory of images or a CSV file.",
            code="source_not_found",
        )
    if not find_spec("tensorflow_datasets"):
        raise InputError(
            f"{path} requires tensorflow-datasets. Install jbc with its tfds extra.",
            code="missing_dependency",
        )
    from jbc.data.tfds.cases import read_tfds

    flags = {"--path": options.path, "--pattern": options.pattern, "--site": options.site_column}
    _reject_flags(flags, f"{path} is a prepared TFDS data set.")
    if options.has_independent_cases:
        options = options.model_copy(update={"patient_column": ""})
    return read_tfds(name.strip("/ "), options)


def _reject_flags(flags: Mapping[str, object], reason: str) -> None:
    """Raise `InputError` with `reason` for the first of `flags` whose value is true."""
    for flag, value in flags.items():
        if value:
            raise InputError(f"{flag} does not apply: {reason}", code="inapplicable_option")


def _apply_breakhis_options(dataset: Dataset, path: Path, options: DataOptions) -> Dataset:
    """Return `dataset` with `data.task=subtype` and `data.magnifications` applied.

    `dataset` is a table or archive, and these options require the columns exported from BreaKHis.
    """
    if options.task == "subtype":
        if not dataset.has_column("subtype"):
            _reject_breakhis_options(path, options)
        dataset = dataset.assign(label=dataset.cases["subtype"])
    if not options.magnifications:
        return dataset
    if not dataset.has_column("magnification"):
        _reject_breakhis_options(path, options)
    is_selected = dataset.cases["magnification"].isin(
        [str(value) for value in options.magnifications]
    )
    if not is_selected.any():
        raise InputError(
            f"{path} has no image at magnification "
            f"{format_truncated_list(options.magnifications)}. Choose data.magnifications from "
            f"{format_truncated_list(dataset.cases['magnification'].unique())}.",
            code="magnification_not_found",
        )
    return dataset.take(is_selected.to_numpy())


def _reject_breakhis_options(path: Path, options: DataOptions) -> None:
    """Raise `InputError` if `options` set the BreaKHis-only subtype task or `magnifications`."""
    if options.task == "subtype" or options.magnifications:
        detail = (
            "read without --pattern" if options.pattern else f"but {path} is another source type"
        )
        raise InputError(
            "data.task=subtype and data.magnifications require a directory of BreaKHis file "
            f"names, {detail} (got data.task={options.task}, "
            f"data.magnifications={list(options.magnifications)}).",
            code="breakhis_required",
        )
