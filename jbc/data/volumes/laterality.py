"""Read the laterality (left or right breast) of an image from the DICOM header or the path."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jbc.io.dicom.acquisition import TOMOGRAPHIC_MODALITIES
from jbc.io.dicom.display import get_functional_group
from jbc.io.dicom.header import is_dicom, read_header
from jbc.io.frames import open_file
from jbc.io.images import nifti

SIDES = ("L", "R")
_VIEW = r"(?:x?cc[lm]?|mlo?|lmo?)"
_VIEW_NAME = re.compile(rf"(?<![a-z])(?:[lr]|left|right)?{_VIEW}(?![a-z])", re.IGNORECASE)
_SIDE_NAMES = {
    side: re.compile(
        rf"(?i:(?<![a-z])(?:{word}(?:breast)?|{side}t|(?:{side}|{word})[\W_]?{_VIEW}"
        rf"|(?!xccl){_VIEW}[\W_]?{side})(?![a-z]))"
        # A lower-case letter counts only at the end, since r_3_c_4 is a tile's row and column.
        rf"|(?<![A-Za-z]){side}(?![A-Za-z0-9])|(?<![A-Za-z]){side.lower()}$"
    )
    for side, word in zip(SIDES, ("left", "right"), strict=True)
}


class ImageLaterality(NamedTuple):
    """The laterality of an image, and whether the image is a mammogram or tomographic."""

    side: str
    """The imaged breast: "L", "R", "B" (bilateral, according to the header) or "" (unknown)."""
    is_mammogram: bool = False
    is_tomographic: bool = False
    """Whether the image is MR, CT, PET or NIfTI, whose field of view may contain both breasts."""


def parse_side(name: str) -> str:
    """Return "L" or "R" for a `name` such as `L_CC` or `left`, or "" for no side or both sides."""
    sides = [side for side, pattern in _SIDE_NAMES.items() if pattern.search(name)]
    return sides[0] if len(sides) == 1 else ""


def read_laterality(file: Path, directory: Path) -> ImageLaterality:
    """Return the laterality of `file`, from the header or else from the path below `directory`."""
    header = _read_header_laterality(file)
    stem = file.name.removesuffix(".gz").rsplit(".", 1)[0]
    names = [stem, *reversed(file.relative_to(directory).parts[:-1])]
    named_side = next(filter(None, map(parse_side, names)), "")
    if header:
        return header._replace(side=header.side or named_side)
    return ImageLaterality(named_side, bool(_VIEW_NAME.search(stem)), nifti.has_nifti_suffix(file))


def _read_header_laterality(file: Path) -> ImageLaterality | None:
    """Return the laterality in the DICOM header of `file`, or None without a readable header.

    A corrupt file is reported later, during pixel decoding.
    """
    with suppress(Exception), open_file(file) as stream:
        if not is_dicom(stream):
            return None
        tags = read_header(stream).tags
        code = (
            tags.get("ImageLaterality")
            or get_functional_group(tags, 0, "FrameAnatomySequence").get("FrameLaterality")
            or tags.get("Laterality")
        )
        side = str(code or "").strip().upper()[:1]
        if side not in (*SIDES, "B"):
            side = parse_side(str(tags.get("SeriesDescription") or ""))
        modality = tags.get("Modality")
        return ImageLaterality(side, modality == "MG", modality in TOMOGRAPHIC_MODALITIES)
    return None
