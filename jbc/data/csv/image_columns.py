"""Classify a table as a manifest or a feature table, and find a manifest's image column."""

import os
import re
from collections import Counter

from jbc.data.ambiguity import build_ambiguity_error, format_option
from jbc.data.csv.columns import (
    IMAGE_ID_PATTERN,
    MASK_PATTERN,
    PATH_HEADERS,
    SPLIT_GROUP,
    TEXT_HEADERS,
    is_integer_valued,
)
from jbc.data.csv.image_paths import IMAGE_EXTENSION, estimate_existing_fraction, sample_rows
from jbc.data.csv.image_search import find_nearby_images
from jbc.data.csv.laterality import is_unique_per_breast
from jbc.data.csv.parsing import Table
from jbc.errors import InputError, format_truncated_list

_JBC_FEATURE_PREFIX = re.compile(r"(dwt|modwt|curvelet|shearlet|glcm|surf|nuclei|graph)_")
_MIN_JBC_FEATURE_COLUMNS = 10
# The minimum numbers of columns that indicate feature vectors and not clinical covariates: numbered
# columns with a common name, and numeric columns in total.
_MIN_NUMBERED_VECTOR_COLUMNS = 16
_MIN_VECTOR_COLUMNS = 100
_MIN_CONTINUOUS_COLUMNS = 3
_FEATURE_TABLE_OPTION = "--set data.csv=features"


def choose_image_column(
    table: Table, numeric_columns: list[str], require_images: bool = False
) -> str:
    """Return the column that lists the images of `table`, or "" for a feature table.

    A table whose rows appear to describe images is never read as a feature table by default.

    Args:
        table: The table to classify.
        numeric_columns: The columns that would be the features of a feature table.
        require_images: Whether the table is known to be a manifest.

    Raises:
        InputError: If several interpretations are possible, or the images cannot be located.
    """
    if not require_images and _is_jbc_feature_table(table, numeric_columns):
        return ""
    image_columns = find_image_columns(table)
    existing_columns = [name for name in image_columns if estimate_existing_fraction(table, name)]
    has_vectors = not require_images and _has_vector_columns(numeric_columns)
    if not has_vectors and (directory_column := find_directory_column(table)):
        return directory_column
    if all(table.rows[name].equals(table.rows[existing_columns[0]]) for name in existing_columns):
        existing_columns = existing_columns[:1]
    if len(existing_columns) == 1 and not has_vectors:
        return existing_columns[0]
    if has_vectors and not existing_columns:
        return ""

    feature_columns = [] if require_images else numeric_columns
    if existing_columns:
        raise _build_ambiguous_images_error(table, existing_columns, feature_columns)
    templates, key_columns = find_nearby_images(table)
    if templates:
        raise _build_ambiguous_images_error(table, templates, feature_columns)
    if image_columns and not feature_columns:
        return image_columns[0]  # The manifest reader reports the missing files.

    id_columns = [column for column in table.rows if IMAGE_ID_PATTERN.fullmatch(column)]
    reference_columns = image_columns or id_columns or key_columns
    continuous_count = sum(not is_integer_valued(table.get_numbers(c)) for c in numeric_columns)
    describes_images = reference_columns and continuous_count < _MIN_CONTINUOUS_COLUMNS
    if image_columns or not feature_columns or describes_images:
        raise _build_missing_images_error(table, reference_columns, feature_columns)
    return ""


def find_image_columns(table: Table) -> list[str]:
    """Return the columns whose values are image paths, excluding columns of masks.

    Columns with a header in `PATH_HEADERS` come first.
    """
    path_columns = table.find_columns(PATH_HEADERS)
    role_columns = table.find_columns(TEXT_HEADERS)
    image_columns = []
    for column in sorted(table.text_columns, key=lambda column: column not in path_columns):
        if IMAGE_EXTENSION.search(column):
            raise InputError(
                f"{table.path} has a file path instead of a header in the first row. "
                "Insert a first row with the header 'path'.",
                code="missing_header",
            )
        values = sample_rows(table, [column]).get_strings(column).str.strip('"')
        if values.map(IMAGE_EXTENSION.search).notna().mean() > 0.5:
            lists_images = True
        elif column in path_columns:
            lists_images = estimate_existing_fraction(table, column) > 0
        elif column in role_columns or values.str.contains(r"\.\D").any():
            lists_images = False
        else:  # DICOM files often have no extension.
            lists_images = estimate_existing_fraction(table, column) > 0.5
        if lists_images:
            image_columns.append(column)
    if non_mask_columns := [name for name in image_columns if not MASK_PATTERN.search(name)]:
        return non_mask_columns
    # A column such as roi_path lists crops, and not masks, if no other column lists images.
    return [name for name in image_columns if "mask" not in name.casefold()]


def find_directory_column(table: Table) -> str:
    """Return the path column that lists a different directory for each row, or "" if none does.

    The result is also "" if another column lists image files.
    """
    for column in table.find_columns(PATH_HEADERS):
        values = sample_rows(table, [column]).get_strings(column)
        paths = values.str.strip('"').str.replace("\\", "/")
        directory_count = sum(os.path.isdir(table.path.parent / path) for path in paths if path)  # noqa: PTH112
        if 2 * directory_count > len(paths) and is_unique_per_breast(table, column):
            other_columns = set(find_image_columns(table)) - {column}
            return column if all(map(MASK_PATTERN.search, other_columns)) else ""
    return ""


def _build_ambiguous_images_error(
    table: Table, templates: list[str], feature_columns: list[str]
) -> InputError:
    choices = {
        format_option("--path", template): f"{len(table.rows)} images" for template in templates
    }
    if feature_columns:
        choices[_FEATURE_TABLE_OPTION] = _describe_feature_model(feature_columns)
    return build_ambiguity_error(
        f"The rows of {table.path} describe images, but the value of --path is ambiguous.",
        choices,
        code="ambiguous_image_column",
    )


def _build_missing_images_error(
    table: Table, reference_columns: list[str], feature_columns: list[str]
) -> InputError:
    if reference_columns:
        column = reference_columns[0]
        problem = (
            f"The rows of {table.path} describe images ('{column}'), but list no existing file"
        )
    else:
        column = "COLUMN"
        problem = f"{table.path} has no column of image paths and no feature columns"
    example = format_option("--path", f"DIRECTORY/{{{column}}}.png")
    message = f"{problem}. Specify the paths relative to the table's directory, as in {example}."
    if feature_columns:
        model = _describe_feature_model(feature_columns)
        message += f" Alternatively, pass {_FEATURE_TABLE_OPTION} for {model}."
    return InputError(message, code="missing_image_column")


def _describe_feature_model(columns: list[str]) -> str:
    names = format_truncated_list(columns, 4)
    return f"a model of {len(columns)} columns ({names}), which reads no images"


def _is_jbc_feature_table(table: Table, numeric_columns: list[str]) -> bool:
    """Return whether `table` has the feature columns that `jbc features` or `jbc embed` writes."""
    if table.find_column([SPLIT_GROUP]) and _has_vector_columns(numeric_columns):
        return True
    jbc_columns = [column for column in numeric_columns if _JBC_FEATURE_PREFIX.match(column)]
    has_glcm = any(column.startswith("glcm_") for column in jbc_columns)
    return has_glcm or len(jbc_columns) >= _MIN_JBC_FEATURE_COLUMNS


def _has_vector_columns(numeric_columns: list[str]) -> bool:
    """Return whether `numeric_columns` are too numerous to be clinical covariates."""
    if len(numeric_columns) >= _MIN_VECTOR_COLUMNS:
        return True
    counts_by_stem = Counter(re.sub(r"\d+", "", column) for column in numeric_columns)
    return max(counts_by_stem.values(), default=0) >= _MIN_NUMBERED_VECTOR_COLUMNS
