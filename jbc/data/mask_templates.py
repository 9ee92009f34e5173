"""Locate masks by `--mask TEMPLATE`: a path with {FIELD} and *, or a directory of masks."""

import fnmatch
import glob
import os
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from pathlib import Path

from jbc.data.ambiguity import format_option
from jbc.data.discovery import list_mask_files
from jbc.data.discovery.mask_names import pair_masks
from jbc.errors import InputError, format_truncated_list

FIELD = re.compile(r"\{([^{}]*)\}")
"""The regular expression that matches a template field, such as {stem}, and captures the name."""
PATH_FIELDS = ("stem", "parent")
"""The template fields derived from the image path: the file stem and the parent directory."""


def expand_mask_template(
    template: str,
    root: Path,
    images: Sequence[Path],
    row_fields: Sequence[Mapping[str, str]] | None = None,
) -> dict[Path, list[Path]]:
    """Map `images` to the mask files that match `template`, omitting images without a mask.

    Args:
        template: A mask path, absolute or relative to `root`. A template without a field is a
            directory or a glob pattern, whose files are paired with `images` by name.
        row_fields: For each image, the values of the fields other than `PATH_FIELDS`.
    """
    pattern = template.replace("\\", "/")
    pattern = pattern if Path(pattern).is_absolute() else f"./{pattern}"
    if FIELD.search(pattern):
        masks = _fill_fields(pattern, root, images, row_fields or [{}] * len(images))
    else:
        masks = _pair_by_name(pattern, root, images)
    if not masks:
        raise InputError(
            f"{format_option('--mask', template)} (data.mask) matches no mask under {root} for any "
            f"image, such as {images[0]}. Specify a table column, a template such as "
            "'masks/{stem}.png', or a directory of masks that are named after their images.",
            code="no_matching_masks",
        )
    return masks


def _pair_by_name(pattern: str, root: Path, images: Sequence[Path]) -> dict[Path, list[Path]]:
    """Map `images` to masks, paired by file name, in the directory or glob `pattern` in `root`."""
    if os.path.isdir(root / pattern):  # noqa: PTH112
        files = list_mask_files(root / pattern)
    else:
        files = [root / path for path in _list_glob_matches(pattern, root)]
    # The scan of `root` may have classified some of the masks as images.
    excluded = set(files) if set(images) - set(files) else set()
    masks, ambiguous = pair_masks([image for image in images if image not in excluded], files)
    if ambiguous:
        raise InputError(
            f"Each of these masks in {root / pattern} matches several images by name: "
            f"{format_truncated_list(ambiguous, 3)}. "
            "Pass a template to --mask, such as 'masks/{parent}/{stem}.png'.",
            code="ambiguous_mask_pairing",
        )
    return masks


def _fill_fields(
    pattern: str, root: Path, images: Sequence[Path], row_fields: Sequence[Mapping[str, str]]
) -> dict[Path, list[Path]]:
    """Map each of `images` to the files under `root` that match the template `pattern`.

    The template's fields are substituted from the image's path and the image's `row_fields` entry.
    """
    field_names = FIELD.findall(pattern)
    unknown_fields = [name for name in field_names if name not in (*PATH_FIELDS, *row_fields[0])]
    if unknown_fields:
        raise InputError(
            f"--mask has the unknown field {{{unknown_fields[0]}}}. Use {{stem}} for an image's "
            "name, {parent} for the image's directory, or the name of a table column.",
            code="unknown_mask_field",
        )
    listings: dict[str, list[str]] = {}
    masks: dict[Path, list[Path]] = {}
    for image, fields in zip(images, row_fields, strict=True):
        values = {"stem": image.stem, "parent": os.path.relpath(image.parent, root), **fields}
        if not all(values[name] for name in field_names):
            continue
        segments = FIELD.split(pattern)
        segments[1::2] = [values[name].replace("\\", "/") for name in field_names]
        for path in _find_files(root / "".join(segments), listings):
            if path != image and path not in masks.get(image, ()):
                masks.setdefault(image, []).append(path)
    return masks


def _find_files(pattern: Path, listings: dict[str, list[str]]) -> list[Path]:
    """Return the files that match `pattern`. `listings` caches each directory's sorted names."""
    if "*" not in str(pattern):
        return [pattern] if os.path.isfile(pattern) else []  # noqa: PTH113
    if "*" in str(pattern.parent):
        return [Path(path) for path in _list_glob_matches(str(pattern), Path())]
    directory = str(pattern.parent)
    if directory not in listings:
        listings[directory] = _list_glob_matches("*", pattern.parent)
    names, prefix = listings[directory], pattern.name.partition("*")[0]
    candidates = names[bisect_left(names, prefix) : bisect_left(names, prefix + "\U0010ffff")]
    return [pattern.parent / name for name in fnmatch.filter(candidates, _escape(pattern.name))]


def _list_glob_matches(pattern: str, root: Path) -> list[str]:
    return sorted(glob.glob(_escape(pattern), root_dir=root))  # noqa: PTH207


def _escape(pattern: str) -> str:
    """Escape all glob wildcards in `pattern` except *, since file names often contain brackets."""
    return "*".join(glob.escape(segment) for segment in pattern.split("*"))
