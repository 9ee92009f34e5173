"""Determine the bag of each instance from a source's tables, paths and volumes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jbc.data.bag_grouping import get_parent_directories, require_consistent_bags
from jbc.data.bags import BAG, BY_DIRECTORY, BY_PATIENT
from jbc.data.csv.unlabelled import read_row_bags
from jbc.data.dataset import DataOptions, Dataset, InstanceType
from jbc.data.directories import extract_pattern_fields
from jbc.data.sources.patients import find_patients, make_paths_relative
from jbc.data.sources.spec import get_table_root, list_source_paths, list_source_tables
from jbc.data.vectors import is_archive
from jbc.data.vectors.cases import read_vector_bags
from jbc.data.volumes.directories import BAG_SUFFIX, DIRECTORY_BAG, expand_directories
from jbc.errors import InputError


def find_bag_names(
    source: Any, dataset: Dataset, options: DataOptions, default_column: str
) -> pd.Series:
    """Return the bag name of each case of `dataset`, or "" for a case that is in no bag.

    `source` is the input from which `dataset` was listed. `default_column` is the model's
    `data.bag_column`, which applies if `options.bag_column` is empty. A slice that no rule assigns
    to a bag defaults to the volume name.
    """
    cases, keyword = dataset.cases, (options.bag_column or default_column).casefold()
    empty_names = pd.Series("", cases.index)
    volume_names = cases.get(BAG, empty_names)
    if options.bags_disabled:
        return empty_names
    if keyword == "none":
        return volume_names
    if keyword == BY_DIRECTORY:
        return get_parent_directories(cases["path"])
    if keyword == BY_PATIENT:
        required_by = "--bag patient" if options.bag_column else ""
        patients = find_patients(source, dataset, options, required_by)
        return patients.mask(patients == "", volume_names)

    if dataset.instance_type is InstanceType.ROW:
        tables = [source] if isinstance(source, pd.DataFrame) else list_source_paths(source)
        names = _read_bag_columns(tables, options, default_column, lists_files=False)[BAG]
        return names.set_axis(cases.index) if len(names) == len(cases) else empty_names
    rows = _read_bag_columns(list_source_tables(source), options, default_column, lists_files=True)
    return _match_file_bags(source, cases["path"], rows, volume_names, options.pattern)


def _match_file_bags(
    source: Any, paths: pd.Series, rows: pd.DataFrame, volume_names: pd.Series, pattern: str
) -> pd.Series:
    """Return the bag name of each of `paths`.

    The name is looked up in the manifest `rows`, then with `pattern`, and then in `volume_names`.
    """
    rows = rows[~rows.index.duplicated()]
    names = paths.map(rows[BAG]).astype(object)
    unlisted_paths = paths[names.isna() & (paths != "")]
    if pattern and len(unlisted_paths):
        root, relative_paths = make_paths_relative(unlisted_paths, source)
        names = names.fillna(extract_pattern_fields(pattern, relative_paths, root).get(BAG, ""))
    suffixes = paths.map(rows[BAG_SUFFIX]).astype(object).fillna("").astype(str)
    directory_names = volume_names.mask(
        volume_names == "", get_parent_directories(paths) + suffixes
    )
    names = names.mask(names == DIRECTORY_BAG, directory_names)
    return names.mask(names == "").fillna(volume_names).astype(str)


def _read_bag_columns(
    tables: Sequence[Path | pd.DataFrame],
    options: DataOptions,
    default_column: str,
    lists_files: bool,
) -> pd.DataFrame:
    """Return the columns `BAG` and `BAG_SUFFIX` of `tables`, indexed by path if `lists_files`."""
    if not tables:
        if options.bag_column:
            raise InputError(
                f"--bag {options.bag_column} names a table's column, but no input is a table. Pass "
                "--bag folder or --bag patient, or use {bag} in --pattern.",
                code="inapplicable_option",
            )
        return pd.DataFrame(columns=[BAG, BAG_SUFFIX], dtype=str)
    results = []
    for table in tables:
        if isinstance(table, Path) and is_archive(table):
            rows = read_vector_bags(table, options, default_column)
        else:
            rows = read_row_bags(table, options, default_column, lists_files)
        rows = rows.reset_index(drop=True)
        is_named = ~rows[BAG].isin(["", DIRECTORY_BAG])
        require_consistent_bags(rows[BAG].where(is_named, ""), rows.filter(["patient"]))
        if len(tables) > 1:
            # Two tables may use the same name for different slides.
            rows[BAG] = rows[BAG].mask(is_named, f"{table}#" + rows[BAG])
        if lists_files:
            root = get_table_root(table)
            rows = expand_directories(root, rows)
            rows = rows.set_axis([str(root / path) for path in rows["path"]])
        results.append(rows.reindex(columns=[BAG, BAG_SUFFIX], fill_value=""))
    return pd.concat(results)
