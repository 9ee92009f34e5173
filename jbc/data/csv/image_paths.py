"""Build the image path of each row from `--path`: a column, or a template such as `{id}.png`."""

import fnmatch
import glob
import os
import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.csv.parsing import Table
from jbc.errors import InputError

IMAGE_EXTENSION = re.compile(
    r"\.(png|jpe?g|jp2|tiff?|bmp|p[gp]m|webp|gif|dcm|dicom|svs|ndpi|mrxs|scn|nii(\.gz)?"
    r"|h5|hdf5)$",
    re.IGNORECASE,
)
SOURCE_EXTENSION = re.compile(
    rf"{IMAGE_EXTENSION.pattern}|\.(bif|czi|isyntax|qptiff|svslide|vms|vmu|vsi|pt)$", re.IGNORECASE
)
"""The regular expression for an image or slide extension at the end of an id, as in `a.svs`.

A file that is derived from the source, such as `a.h5`, has a different extension.
"""
_OME_EXTENSION = re.compile(r"\.ome\.tiff?$", re.IGNORECASE)
_FIELD = re.compile(r"\{([^{}]*)\}")
_NORMALIZED_PATH = re.compile(r"[^/.:][^/:]*(/[^/.][^/]*)*")
_SAMPLE_SIZE = 20


def list_template_columns(template: str) -> list[str]:
    """Return the `{field}` names in `template`, or `[template]` for a plain column name."""
    if not template:
        return []
    return _FIELD.findall(template) or [template]


def build_paths(table: Table, template: str) -> pd.Series:
    """Return `template` filled in for each row, as paths relative to the table's directory.

    If a path does not exist, the template is filled in again without the values' image extensions.
    For example, `{slide_id}.h5` with the value `a.svs` resolves to `a.h5` if `a.h5` exists and
    `a.svs.h5` does not.
    """
    paths = _fill_template(table, template)
    if not _FIELD.search(template):
        return paths
    columns = map(table.resolve_column, list_template_columns(template))
    values = pd.DataFrame({column: table.get_strings(column) for column in columns})
    for extension in (SOURCE_EXTENSION, _OME_EXTENSION):
        stems = values.replace(extension, "", regex=True)
        retried_paths = paths[(stems != values).any(axis=1) & (stems != "").all(axis=1)]
        retried_rows = retried_paths.index[~_check_existence(table, retried_paths)]
        if len(retried_rows):
            stem_paths = _fill_template(replace(table, rows=stems.loc[retried_rows]), template)
            paths.update(stem_paths[_check_existence(table, stem_paths)])
    return paths


def estimate_existing_fraction(table: Table, template: str) -> float:
    """Return the fraction of sampled rows for which `template` resolves to an existing file."""
    try:
        paths = build_paths(sample_rows(table, list_template_columns(template)), template)
    except InputError:
        return 0
    return float(np.mean(_check_existence(table, paths)))


def sample_rows(table: Table, names: list[str]) -> Table:
    """Return a table of the columns `names`, with about 20 evenly spaced complete rows."""
    rows = table.rows[table.find_columns(names)].dropna()
    step = max(1, len(rows) // _SAMPLE_SIZE)
    return Table(table.path, rows.iloc[::step], table.number_format)


def _check_existence(table: Table, paths: pd.Series) -> np.ndarray:
    """Return a boolean mask of the `paths` that are files."""
    # Unlike Path.is_file, os.path.isfile does not raise on a name that is too long.
    return np.array([os.path.isfile(table.path.parent / path) for path in paths], bool)  # noqa: PTH113


def _fill_template(table: Table, template: str) -> pd.Series:
    """Return each row's path: `template` with the row's values and with `*` expanded."""
    tokens = _FIELD.split(template) if _FIELD.search(template) else ["", template, ""]
    literals = tokens[::2]
    columns = [table.resolve_column(name) for name in tokens[1::2]]
    has_wildcard = "*" in "".join(literals)
    paths = pd.Series(literals[0], table.rows.index, str)
    for column, literal in zip(columns, literals[1:], strict=True):
        # "Copy as path" on Windows encloses the path in quotes.
        values = table.get_nonempty_strings(column).str.strip('"')
        is_valid = ~values.str.contains("\0", regex=False)
        table.require_valid_rows(
            is_valid, column, "is not a valid path (contains a NUL character)", code="invalid_path"
        )
        if has_wildcard:
            values = values.map(glob.escape)
        paths = paths + values + literal
    paths = paths.str.replace("\\", "/")
    root = table.path.parent.resolve()
    if has_wildcard:
        paths = _expand_wildcards(table, paths, root, columns[-1])
    return paths.map(lambda path: _make_relative(path, root))


def _expand_wildcards(table: Table, patterns: pd.Series, root: Path, column: str) -> pd.Series:
    """Return the single path under `root` that matches each of the glob `patterns`.

    A pattern without a match is returned unchanged, and is later reported as an unreadable file.
    A pattern with several matches raises an `InputError` that names `column`.
    """

    @cache
    def list_directory(directory: str) -> list[str]:
        try:
            return sorted(entry.name for entry in os.scandir(root / directory))
        except OSError:
            return []

    matches = patterns.map(lambda pattern: _match_glob(pattern, root, list_directory) or [pattern])
    table.require_valid_rows(
        matches.map(len) == 1,
        column,
        "matches several files",
        "Change --path to match one file per row.",
        code="ambiguous_path_template",
    )
    return matches.str[0].astype(str)


def _match_glob(pattern: str, root: Path, list_directory: Callable[[str], list[str]]) -> list[str]:
    """Return the paths under `root` that match `pattern`.

    `glob.glob` would scan a directory once per row. `list_directory` returns a cached, sorted
    listing, in which the literal prefix of each path component is found by binary search.
    """
    directories = [""]
    for component in pattern.split("/"):
        prefix = re.split(r"[*?[]", component)[0]
        children = []
        for directory in directories:
            names = [component] if prefix == component else list_directory(directory)
            for name in fnmatch.filter(_select_by_prefix(names, prefix), component):
                # As in a shell, a leading wildcard does not match a hidden file.
                if prefix or not name.startswith("."):
                    children.append(f"{directory}{name}/")
        directories = children
    return [path.removesuffix("/") for path in directories if os.path.lexists(root / path)]


def _select_by_prefix(sorted_names: list[str], prefix: str) -> list[str]:
    start = stop = bisect_left(sorted_names, prefix)
    while stop < len(sorted_names) and sorted_names[stop].startswith(prefix):
        stop += 1
    return sorted_names[start:stop]


def _make_relative(path: str, root: Path) -> str:
    """Return `path` relative to `root`, so that a run directory records no absolute paths."""
    # Most paths are already normalized, and constructing a Path for each row is slow.
    if _NORMALIZED_PATH.fullmatch(path):
        return path
    if Path(path).is_absolute():
        path = os.path.relpath(path, root)
    return Path(path).as_posix()
