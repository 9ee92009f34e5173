"""Propose `--path` templates by matching a table's values with the image files near the table."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jbc.data.csv.columns import MASK_PATTERN, is_id_header
from jbc.data.csv.image_paths import IMAGE_EXTENSION, SOURCE_EXTENSION, estimate_existing_fraction
from jbc.data.csv.parsing import Table

_WORD = re.compile(r"[^\s_]+")
_NUMBER = re.compile(r"\d+")
# These limits bound the search time, even if the table is in a user's home directory.
_MAX_DIRECTORIES = 300
_MAX_ENTRIES_PER_DIRECTORY = 2000
_MAX_SUBDIRECTORIES = 20
_SAMPLED_FILES_PER_DIRECTORY = 5
_MAX_KEY_COLUMNS = 30
_MAX_TESTED_TEMPLATES = 40

_MIN_MATCHED_FRACTION = 0.8
_MIN_MATCHED_KEYS = 8
_SUFFICIENT_NUMERIC_KEYS = 200


class ImageSearchResult(NamedTuple):
    """The path templates and key columns that match a table's rows to image files."""

    templates: list[str]
    """The `--path` templates that resolve to an existing file for at least 80% of sampled rows."""
    key_columns: list[str]
    """The columns whose values occur in image file names or image directory names."""


class _ImageDirectory(NamedTuple):
    components: tuple[str, ...]
    """The components of the directory's path, relative to the table's directory."""
    image_names: list[str]


def find_nearby_images(table: Table) -> ImageSearchResult:
    """Return the templates and columns that match `table` to images below the table's directory."""
    directories = list(_iter_image_directories(table.path.parent))
    if not directories:
        return ImageSearchResult([], [])
    columns = [name for name, dtype in table.rows.dtypes.items() if dtype.kind != "f"]
    values = pd.DataFrame({name: table.get_strings(name) for name in columns[:_MAX_KEY_COLUMNS]})

    candidates: dict[str, None] = {}
    for column in values:
        if 2 * values[column].nunique() > len(values):
            candidates |= dict.fromkeys(_propose_templates(values, column, directories))
    ranked = sorted(candidates, key=lambda template: ("*" in template, -template.count("{")))
    templates = [
        template
        for template in ranked[:_MAX_TESTED_TEMPLATES]
        if estimate_existing_fraction(table, template) >= _MIN_MATCHED_FRACTION
    ]
    exact_templates = [template for template in templates if "*" not in template]

    name_keys = {
        key.lstrip("0")
        for directory in directories
        for name in (*directory.components, *directory.image_names)
        for key in _extract_keys(name)
    }
    key_columns = [column for column in values if _is_key_column(table, values[column], name_keys)]
    return ImageSearchResult(exact_templates or templates, key_columns)


def _propose_templates(
    values: pd.DataFrame, column: str, directories: list[_ImageDirectory]
) -> Iterator[str]:
    """Yield templates for the sampled images whose names contain a value of `values[column]`."""
    stems = values[column].str.replace(SOURCE_EXTENSION, "", regex=True)
    rows_by_key = dict(zip(stems, values.index, strict=True))
    rows_by_key.update(zip(values[column], values.index, strict=True))
    for components, names in directories:
        step = max(1, len(names) // _SAMPLED_FILES_PER_DIRECTORY)
        for name in names[::step]:
            key = next((key for key in _extract_keys(name) if key in rows_by_key), None)
            if key:
                row = values.loc[rows_by_key[key]].copy()
                row[column] = key
                yield from _build_templates(components, name, row, column)


def _extract_keys(file_name: str) -> list[str]:
    """Return the substrings of `file_name` that may be a table's key, most specific first."""
    stem = IMAGE_EXTENSION.sub("", file_name)
    tokens = re.split(r"[\s_-]", stem)
    return [file_name, stem, *_WORD.findall(stem), *tokens, *_NUMBER.findall(stem)]


def _build_templates(
    directories: tuple[str, ...], file_name: str, row: pd.Series, column: str
) -> Iterator[str]:
    """Yield candidate `--path` templates for the image `file_name` in `directories`.

    Substrings that equal a value of `row` become fields. `file_name` must contain `row[column]`.
    """
    fields_by_value = {value: f"{{{header}}}" for header, value in row.items()}

    def insert_fields(text: str) -> str:
        return _WORD.sub(lambda word: fields_by_value.get(word[0], word[0]), text)

    prefix, _, suffix = file_name.rpartition(row[column])
    extension = "".join(match[0] for match in IMAGE_EXTENSION.finditer(suffix))
    suffix = suffix.removesuffix(extension)
    field = f"{{{column}}}"
    stems = [prefix + field + suffix, insert_fields(prefix) + field + insert_fields(suffix)]
    if suffix:
        stems.append(f"{prefix}{field}{suffix[0]}*")
    templated_directories = [fields_by_value.get(name, name) for name in directories]
    for stem in stems:
        yield "/".join([*directories, stem + extension])
        yield "/".join([*templated_directories, stem + extension])


def _is_key_column(table: Table, values: pd.Series, name_keys: set[str]) -> bool:
    """Return whether a column's `values` match enough `name_keys` to be a key of the images."""
    column = str(values.name)
    # Small integers such as ages occur in any set of numbered files, so a number must be an id.
    if not (column in table.text_columns or values.is_unique or is_id_header(column)):
        return False
    keys = {value.lstrip("0") for value in values.unique()}
    # The search visits only part of a large dataset, so a fixed number of matches is sufficient.
    is_numeric_id = all(map(str.isdigit, keys)) and values.is_unique
    sufficient_count = _SUFFICIENT_NUMERIC_KEYS if is_numeric_id else _MIN_MATCHED_KEYS
    required_count = min(_MIN_MATCHED_FRACTION * len(keys), sufficient_count)
    return len(keys & name_keys) >= max(_MIN_MATCHED_KEYS, required_count)


def _iter_image_directories(root: Path) -> Iterator[_ImageDirectory]:
    """Yield the directories under `root` that contain images, in breadth-first order."""
    queue: deque[tuple[str, ...]] = deque([()])
    for _ in range(_MAX_DIRECTORIES):
        if not queue:
            return
        components = queue.popleft()
        with suppress(OSError), os.scandir(root.joinpath(*components)) as listing:
            entries = [
                entry
                for entry in islice(listing, _MAX_ENTRIES_PER_DIRECTORY)
                if not entry.name.startswith(".") and not MASK_PATTERN.search(entry.name)
            ]
            entries.sort(key=lambda entry: entry.name)
            subdirectories = [(*components, entry.name) for entry in entries if entry.is_dir()]
            queue.extend(subdirectories[:_MAX_SUBDIRECTORIES])
            image_names = [entry.name for entry in entries if IMAGE_EXTENSION.search(entry.name)]
            if image_names:
                yield _ImageDirectory(components, image_names)
