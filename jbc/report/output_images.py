"""Name and write one output image for each input image, without overwriting any file."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from jbc.errors import InputError, format_truncated_list


def build_output_names(paths: Sequence[Path], frame_numbers: Sequence[int]) -> list[str]:
    """Return a unique NAME.png for each of `paths`, or NAME-frameN.png for a frame number N > 0.

    Equal names are prefixed with their directory's name, and then numbered if still equal. Names
    are compared without case, as some file systems do.
    """
    stems = [_build_stem(path, number) for path, number in zip(paths, frame_numbers, strict=True)]
    stem_counts = Counter(stem.casefold() for stem in stems)
    used_stems = {stem for stem, count in stem_counts.items() if count == 1}
    names = []
    for path, stem in zip(paths, stems, strict=True):
        if stem_counts[stem.casefold()] > 1:
            stem = _make_unique(f"{path.parent.resolve().name}-{stem}", used_stems)
            used_stems.add(stem.casefold())
        names.append(f"{stem}.png")
    return names


def require_unused_paths(output_directory: Path, names: Sequence[str]) -> None:
    """Raise `InputError` unless each of `names` can be created in `output_directory`."""
    for directory in {(output_directory / name).parent for name in names}:
        if os.path.lexists(directory) and not directory.is_dir():
            raise InputError(
                f"{directory} exists and is not a directory. Choose another output directory.",
                code="output_not_a_directory",
            )
    existing_names = [name for name in names if os.path.lexists(output_directory / name)]
    if existing_names:
        raise InputError(
            f"{output_directory} already contains {format_truncated_list(existing_names, 3)}, and "
            "jbc never overwrites a file. Choose another output directory.",
            code="output_exists",
        )


def save_png(image: Image.Image, path: Path) -> None:
    """Write `image` to `path`. Raise `FileExistsError` if the file exists."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        image.save(file, "PNG", compress_level=1)


def _build_stem(path: Path, frame_number: int) -> str:
    """Return the name of `path` without its suffix, followed by any `frame_number`."""
    # DICOM files are often named by a UID such as 1.2.840.7, whose last number is not a suffix.
    stem = path.name if path.suffix[1:].isdigit() else path.stem
    return f"{stem}-frame{frame_number}" if frame_number else stem


def _make_unique(stem: str, used_stems: set[str]) -> str:
    """Return the first of STEM, STEM-2, STEM-3, ... that is not in `used_stems`, ignoring case."""
    candidate, number = stem, 1
    while candidate.casefold() in used_stems:
        number += 1
        candidate = f"{stem}-{number}"
    return candidate
