"""Expand a manifest row whose path is a directory into one row per image in that directory."""

import os
import re
from pathlib import Path

import pandas as pd

from jbc.data.bags import BAG
from jbc.data.discovery import find_images

DIRECTORY_BAG = "/"
"""The placeholder bag name of a directory's images, used until the series are identified."""
BAG_SUFFIX = "bag_suffix"
"""The name of the column of "#L" or "#R" suffixes that split a directory's bag by breast."""


def expand_directories(root: Path, rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with one row per image for each `path` that is a directory under `root`.

    The new rows are in natural sort order, and copy the index and the other values of the source
    row. The row of a directory without images is unchanged, and is later reported as unreadable.
    """
    # Unlike Path.is_dir, os.path.isdir does not raise on a name that is too long.
    directories = {path for path in rows["path"].unique() if os.path.isdir(root / path)}  # noqa: PTH112
    if not directories:
        return rows
    images_by_directory = {directory: _list_images(root, directory) for directory in directories}
    bags = rows.get(BAG, pd.Series("", rows.index))
    expanded = rows.assign(
        path=[images_by_directory.get(path) or [path] for path in rows["path"]],
        **{BAG: bags.mask((bags == "") & rows["path"].isin(directories), DIRECTORY_BAG)},
    )
    return expanded.explode("path").astype({"path": str})


def _list_images(root: Path, directory: str) -> list[str]:
    """Return the images in `root / directory` in natural order, as paths relative to `root`."""
    paths = (
        Path(directory, image.relative_to(root / directory)).as_posix()
        for image in find_images(root / directory)
    )
    return sorted(paths, key=_get_natural_sort_key)


def _get_natural_sort_key(path: str) -> list[str]:
    """Return a key that sorts `9.png` before `10.png`."""
    return [token.zfill(20) if token.isdecimal() else token for token in re.split(r"(\d+)", path)]
