"""Match the laterality (left or right breast) of each manifest row with the row's images."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jbc.data.ambiguity import build_ambiguity_error, format_option
from jbc.data.class_semantics import split_words
from jbc.data.csv.parsing import Table, has_column, is_table_file
from jbc.data.volumes.directories import BAG_SUFFIX, expand_directories
from jbc.data.volumes.laterality import SIDES, ImageLaterality, parse_side, read_laterality
from jbc.errors import InputError, format_truncated_list

NO_LATERALITY = "none"
_BOTH, _INVALID = "B", "?"
_STANDARD_VIEWS_PER_BREAST = 2
_MAX_DISTINCT_VALUES = 16
_VALUE_PATTERNS = {
    "L": re.compile(r"(l|lt|left)( (breast|side))?"),
    "R": re.compile(r"(r|rt|right)( (breast|side))?"),
    _BOTH: re.compile(r"b|both( breasts)?|bilat(eral)?|l ?r|r ?l|left( and)? right|right left"),
    "": re.compile(r"|n ?a|nan|null|none|u|unknown|unspecified|negative|not \w+"),
}
_COLUMN_NAME = re.compile(r"\b(laterality|side|left ?(or )?right|right ?(or )?left|l ?r)\b")
_WEAK_COLUMN_NAME = re.compile(r"breast|lat")


class MatchedRows(NamedTuple):
    """The result of `match_laterality`: the retained manifest rows, and notes for the user."""

    rows: pd.DataFrame
    """The rows, indexed by table row number, which repeats for the images of one directory."""
    notes: tuple[str, ...] = ()


def match_laterality(
    table: Table, rows: pd.DataFrame, requested_column: str = "", label_column: str = ""
) -> MatchedRows:
    """Return `rows` with each directory expanded to the images that match the row's laterality.

    `rows` is returned unchanged if the table has no laterality column, or no image is affected.

    Args:
        table: The manifest.
        rows: The `path`, and optionally the `label` and `patient`, of each row of `table`.
        requested_column: `data.laterality_column`. If `table` has no such column, which is
            allowed in prediction, the laterality column is detected automatically.
        label_column: `data.label_column`, whose name may refer to one breast.
    """
    if requested_column.casefold() == NO_LATERALITY:
        return MatchedRows(rows)
    explicit_columns = table.find_columns([requested_column])
    columns = explicit_columns or find_laterality_columns(table)
    if not (columns or parse_side(label_column)):
        return MatchedRows(rows)
    root = table.path.parent
    images = expand_directories(root, rows)
    row_paths = rows["path"][images.index].to_numpy()
    in_directory = row_paths != images["path"].to_numpy()
    if not (in_directory.any() or "label" in rows):
        return MatchedRows(rows)
    lateralities = [
        read_laterality(root / path, root / row_path if is_inside else (root / path).parent)
        for path, row_path, is_inside in zip(images["path"], row_paths, in_directory, strict=True)
    ]
    image_sides = np.array([laterality.side for laterality in lateralities], object)
    column = columns[0] if explicit_columns else _select_column(table, columns)
    if not column:
        if _has_both_sides(row_paths, image_sides).any():
            raise _build_ambiguous_column_error(table, columns)
        return MatchedRows(rows)
    sides = _parse_column(table, column)
    row_sides = sides[images.index].to_numpy(object)
    _require_mammogram_sides(table, column, images.index, row_sides, lateralities)
    if not np.isin(image_sides, SIDES).any():
        return MatchedRows(rows, notes=_describe_unknown_sides(column, in_directory))

    if in_directory.any() or explicit_columns:
        _require_valid_sides(table, column, sides)
    is_excluded = np.where(
        in_directory,
        _find_contralateral_images(row_paths, row_sides, lateralities),
        _find_copied_labels(images, row_sides, lateralities),
    )
    if not (in_directory.any() or is_excluded.any()):
        return MatchedRows(rows)
    is_one_breast = in_directory & (row_sides != "") & np.isin(image_sides, SIDES)
    images[BAG_SUFFIX] = np.where(is_one_breast, "#" + image_sides, "")
    return _drop_excluded_images(table, column, images, is_excluded, in_directory)


def find_laterality_columns(table: Table) -> list[str]:
    """Return the columns whose name or whose values suggest a laterality."""
    columns = []
    for column in table.rows:
        if _COLUMN_NAME.search(" ".join(split_words(column))):
            columns.append(column)
        elif column in table.text_columns and table.rows[column].nunique() <= _MAX_DISTINCT_VALUES:
            sides = set(_parse_column(table, column))
            if _INVALID not in sides and not sides.isdisjoint(SIDES):
                columns.append(column)
    return columns


def get_used_columns(table: Table, rows: pd.DataFrame, requested_column: str) -> list[str]:
    """Return the laterality column that `match_laterality` used for `rows` as a list, or []."""
    if BAG_SUFFIX not in rows:
        return []
    explicit_columns = table.find_columns([requested_column])
    return explicit_columns or [_select_column(table, find_laterality_columns(table))]


def is_unique_per_breast(table: Table, column: str) -> bool:
    """Return whether no two rows have the same value in `column` and the same laterality."""
    key_columns = dict.fromkeys([column, *find_laterality_columns(table)])
    return not table.rows.duplicated([*key_columns]).any()


def require_laterality_column(paths: Iterable[Path], column: str) -> None:
    """Raise `InputError` unless `column` is "", "none", or a column of every table in `paths`."""
    if column.casefold() in ("", NO_LATERALITY):
        return
    table_paths = [path for path in paths if is_table_file(path)]
    if not table_paths:
        raise InputError(
            f"--laterality {column} requires a table with that column, but no input is a table. "
            "Pass a manifest, or remove --laterality.",
            code="laterality_without_table",
        )
    for path in table_paths:
        if not has_column(path, column):
            raise InputError(
                f"{path} has no column '{column}', which --laterality specifies.",
                code="unknown_column",
            )


def _require_valid_sides(table: Table, column: str, sides: pd.Series) -> None:
    table.require_valid_rows(
        sides != _INVALID,
        column,
        "is not left, right or both",
        f"Use L, R or B, or pass --laterality {NO_LATERALITY} to use every image.",
        code="invalid_laterality",
    )


def _drop_excluded_images(
    table: Table,
    column: str,
    images: pd.DataFrame,
    is_excluded: np.ndarray,
    in_directory: np.ndarray,
) -> MatchedRows:
    """Return the `images` outside the mask `is_excluded`, after checking for label conflicts.

    `in_directory` marks the images that come from an expanded directory.
    """
    matches, in_directory = images[~is_excluded], in_directory[~is_excluded]
    if matches.empty:
        raise InputError(
            f"{table.path}: no image has the laterality in '{column}' ({len(images)} images "
            "checked). Pass --laterality COLUMN to match another column, or "
            f"--laterality {NO_LATERALITY} to use every image.",
            code="no_matching_laterality",
        )
    _require_one_label(table, column, matches[in_directory])
    # A bilateral volume matches the rows of both breasts, and is kept once.
    is_duplicate = matches.duplicated().to_numpy() & in_directory
    return MatchedRows(matches[~is_duplicate], _describe_matches(column, images, matches))


def _parse_column(table: Table, column: str) -> pd.Series:
    """Return the laterality in `column` for each row of `table`.

    Each value is "L", "R", `_BOTH`, `_INVALID`, or "" if the cell is missing.
    """
    values, sides = table.get_strings(column), {}
    for value in values.unique():
        text = " ".join(split_words(value))
        matching_sides = (side for side, regex in _VALUE_PATTERNS.items() if regex.fullmatch(text))
        sides[value] = next(matching_sides, _INVALID)
    return values.map(sides)


def _select_column(table: Table, columns: Sequence[str]) -> str:
    """Return the laterality column among `columns`, or "" if none qualifies or several conflict."""
    columns_by_sides: dict[tuple[str, ...], str] = {}
    for column in columns:
        name, sides = " ".join(split_words(column)), _parse_column(table, column)
        is_named = _COLUMN_NAME.search(name) or _WEAK_COLUMN_NAME.fullmatch(name)
        if is_named and sides.isin([*SIDES, _BOTH]).any():
            columns_by_sides.setdefault(tuple(sides), column)
    return next(iter(columns_by_sides.values())) if len(columns_by_sides) == 1 else ""


def _build_ambiguous_column_error(table: Table, columns: Sequence[str]) -> InputError:
    """Return the error that asks the user to choose the laterality column among `columns`."""
    choices = {}
    for column in columns:
        if _parse_column(table, column).isin(SIDES).any():
            values = format_truncated_list(table.get_strings(column).unique(), 4)
            choices[format_option("--laterality", column)] = f"a row labels one breast ({values})"
    if not choices:
        choices["--laterality COLUMN"] = "a row labels one breast; first add a column of L and R"
    choices[f"--laterality {NO_LATERALITY}"] = "a row labels the images of both breasts together"
    return build_ambiguity_error(
        f"The directories that {table.path} lists contain images of both breasts, and the "
        "laterality of each row's label is ambiguous.",
        choices,
        code="ambiguous_laterality_column",
    )


def _is_any_in_group(flags: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Return, for each element, whether any element with the same `keys` is true in `flags`."""
    return pd.Series(flags).groupby([*keys]).transform("any").to_numpy(bool)


def _has_both_sides(directories: np.ndarray, image_sides: np.ndarray) -> np.ndarray:
    """Return, for each image, whether the image's directory has both a left and a right image."""
    has_left = _is_any_in_group(image_sides == "L", directories)
    return has_left & _is_any_in_group(image_sides == "R", directories)


def _find_contralateral_images(
    directories: np.ndarray, row_sides: np.ndarray, lateralities: Sequence[ImageLaterality]
) -> np.ndarray:
    """Return a mask of the images whose laterality is, or may be, opposite to `row_sides`."""
    image_sides, _, is_tomographic = map(np.array, zip(*lateralities, strict=True))
    names_one_side = np.isin(row_sides, SIDES)
    is_opposite = names_one_side & np.isin(image_sides, SIDES) & (image_sides != row_sides)
    is_uncertain = names_one_side & (image_sides == "") & _is_any_in_group(is_opposite, directories)
    # Scanners also tag bilateral MR with one side, so a volume is excluded only if its directory
    # has volumes of both sides.
    has_both_volumes = _has_both_sides(directories, np.where(is_tomographic, image_sides, ""))
    return np.where(is_tomographic, is_opposite & has_both_volumes, is_opposite | is_uncertain)


def _find_copied_labels(
    images: pd.DataFrame, row_sides: np.ndarray, lateralities: Sequence[ImageLaterality]
) -> np.ndarray:
    """Return a mask of the `images` whose row has the side and label of the opposite breast.

    Such rows result from joining a table of breasts to a list of files on the patient id only.
    """
    if "label" not in images:
        return np.zeros(len(images), bool)
    image_sides, _, is_tomographic = map(np.array, zip(*lateralities, strict=True))
    is_comparable = np.isin(row_sides, SIDES) & np.isin(image_sides, SIDES) & ~is_tomographic
    keys = [images[name].to_numpy(str) for name in ("label", "patient") if name in images]
    has_match = _is_any_in_group(is_comparable & (image_sides == row_sides), row_sides, *keys)
    return is_comparable & (image_sides != row_sides) & has_match


def _require_mammogram_sides(
    table: Table,
    column: str,
    row_numbers: pd.Index,
    row_sides: np.ndarray,
    lateralities: Sequence[ImageLaterality],
) -> None:
    """Raise `InputError` if a one-breast row has more than two mammograms of unknown side."""
    image_sides, is_mammogram, _ = map(np.array, zip(*lateralities, strict=True))
    has_side = _is_any_in_group(image_sides != "", row_numbers.to_numpy())
    counts = row_numbers[is_mammogram & ~has_side & np.isin(row_sides, SIDES)].value_counts()
    ambiguous_rows = counts.index[counts > _STANDARD_VIEWS_PER_BREAST].sort_values()
    if len(ambiguous_rows):
        raise InputError(
            f"{table.path}: '{column}' specifies one breast in row "
            f"{format_truncated_list(ambiguous_rows)}, but each listed row has more than "
            f"{_STANDARD_VIEWS_PER_BREAST} mammograms with no laterality in the header or file "
            "name. List each breast's files, or pass "
            f"--laterality {NO_LATERALITY} to use every image.",
            code="unknown_image_laterality",
        )


def _require_one_label(table: Table, column: str, images: pd.DataFrame) -> None:
    """Raise `InputError` if a path has different labels in several rows of `images`."""
    if "label" not in images:
        return
    labels = images["label"].str.casefold().groupby(images["path"].to_numpy())
    conflicts = images.index[labels.transform("nunique").to_numpy() > 1].unique()
    if len(conflicts):
        raise InputError(
            f"{table.path}: rows {format_truncated_list(conflicts)} assign different labels to the "
            f"same images. The rows have the same '{column}', or the images are bilateral or have "
            "no laterality. Use one row per image, or list each breast's files in separate rows.",
            code="conflicting_breast_labels",
        )


def _describe_matches(column: str, images: pd.DataFrame, matches: pd.DataFrame) -> tuple[str, ...]:
    """Return notes that count the `images` absent from `matches`, and list the unmatched rows."""
    excluded_count = images["path"].nunique() - matches["path"].nunique()
    notes = [
        f"The column '{column}' is matched with each image's laterality: {excluded_count} images "
        f"that do not show the row's breast are excluded. --laterality {NO_LATERALITY} keeps them."
    ]
    unmatched_rows = images.index.difference(matches.index)
    if len(unmatched_rows):
        notes.append(
            f"These rows have no image of their breast: {format_truncated_list(unmatched_rows)}."
        )
    return tuple(notes)


def _describe_unknown_sides(column: str, in_directory: np.ndarray) -> tuple[str, ...]:
    note = f"No image has a laterality to match '{column}', so each row uses its whole directory."
    return (note,) if in_directory.any() else ()
