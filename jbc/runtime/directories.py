"""Traverse a directory tree within a depth limit, following symbolic links."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from jbc.errors import InputError

MAX_DEPTH = 32
SYMLINK_LOOPS = "symbolic link loops"
# The maximum number of visits to one directory. Symbolic links with a common target can multiply
# the number of paths to that directory at every level.
_MAX_VISITS = 100


def walk_directory(
    root: Path, get_skip_reasons: Callable[[list[Path]], dict[Path, str]] = lambda _: {}
) -> Iterator[tuple[Path, str]]:
    """Yield (path, "") for each file under `root`, and (path, reason) for each skipped entry.

    `get_skip_reasons` receives the entries of one directory, and returns the reason for each entry
    to skip. A symbolic link that is circular or points to an ancestor directory is skipped with the
    reason `SYMLINK_LOOPS`.

    Raises:
        InputError: The tree is deeper than `MAX_DEPTH`, or links form a longer cycle.
    """
    visit_counts: Counter[Path] = Counter()

    def walk(directory: Path, real_ancestors: tuple[Path, ...]) -> Iterator[tuple[Path, str]]:
        real_directory = directory.resolve()
        visit_counts[real_directory] += 1
        if real_directory in real_ancestors or visit_counts[real_directory] > _MAX_VISITS:
            raise InputError(
                f"Symbolic links under {root} form a loop, or lead to one directory more than "
                f"{_MAX_VISITS} times, at {directory}. Remove the repeated links.",
                code="symlink_loop",
            )
        if len(real_ancestors) > MAX_DEPTH:
            raise InputError(
                f"{root} has directories nested deeper than the depth limit of {MAX_DEPTH} levels, "
                f"under {Path(*directory.parts[: len(root.parts) + 3])}. Move or flatten the "
                "nested directories.",
                code="directory_depth_exceeded",
            )
        entries = list(os.scandir(directory))
        paths = [Path(entry) for entry in entries]
        skip_reasons = get_skip_reasons(paths)
        for entry, path in zip(entries, paths, strict=True):
            if path in skip_reasons:
                yield path, skip_reasons[path]
            elif entry.is_symlink() and _is_loop(path, real_directory):
                yield path, SYMLINK_LOOPS
            elif _is_directory(entry):
                yield from walk(path, (*real_ancestors, real_directory))
            else:
                yield path, ""

    return walk(root, ())


def require_depth_limit(root: Path) -> None:
    """Raise `InputError` if the tree at `root` is deeper than `MAX_DEPTH`, ignoring symlinks."""

    def skip_links(paths: list[Path]) -> dict[Path, str]:
        return {path: "symbolic links" for path in paths if path.is_symlink()}

    if root.is_dir() and not root.is_symlink():
        list(walk_directory(root, skip_links))


def _is_directory(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a directory, or False for a link with an unreadable target."""
    if entry.is_symlink():
        return os.path.isdir(entry)  # noqa: PTH112
    return entry.is_dir()


def _is_loop(link: Path, real_parent: Path) -> bool:
    """Return whether `link` is circular, or resolves to `real_parent` or an ancestor directory."""
    try:
        target = os.path.realpath(link, strict=True)
    except OSError as error:
        return error.errno == errno.ELOOP
    return real_parent.is_relative_to(target)
