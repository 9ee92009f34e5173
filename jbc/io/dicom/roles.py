"""Classify DICOM files, to exclude reports, raw duplicates, slide labels and pyramid levels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jbc.io.dicom.header import is_non_image_object, read_header
from jbc.io.dicom.identity import read_identity

# The third value of ImageType for a slide's associated images (PS3.3, C.8.12.4.1.1).
_SLIDE_PHOTOGRAPH_TYPES = {"LABEL", "OVERVIEW", "THUMBNAIL"}


class Role(NamedTuple):
    """The DICOM header attributes that determine whether a file is used as a case.

    The default values describe an ordinary image, which is used as a case.
    """

    is_non_image_object: bool = False
    is_slide_photograph: bool = False
    is_raw: bool = False
    """Whether the file contains detector values (FOR PROCESSING), which are not for display."""
    exposure: tuple[str, ...] = ()
    """The modality, date, laterality and view, which are equal in a raw and a processed image."""
    slide_series_uid: str = ""
    """The series UID of a whole-slide image, which has one file for each level and photograph."""
    slide_width: int = 0


def read_role(stream: BinaryIO) -> Role:
    """Return the `Role` of the DICOM file in `stream`.

    A damaged file has the default role, so that the decoder later reports an unreadable image.
    """
    from pydicom.uid import UID

    try:
        tags = read_header(stream).tags
        image_type = tags.get("ImageType") or ()
        intent = tags.get("PresentationIntentType") or UID(str(tags.SOPClassUID)).name
        laterality = tags.get("ImageLaterality") or tags.get("Laterality")
        view = tags.get("ViewPosition") or "".join(
            str(code.get("CodeValue")) for code in tags.get("ViewCodeSequence") or ()
        )
        exposure = (tags.get("Modality"), tags.get("StudyDate"), laterality, view)
        series_uid = str(tags.get("SeriesInstanceUID") or "unnamed")
        slide_width = get_slide_width(tags)
        return Role(
            is_non_image_object=is_non_image_object(tags),
            is_slide_photograph=not _SLIDE_PHOTOGRAPH_TYPES.isdisjoint(image_type[2:3]),
            is_raw="FOR PROCESSING" in str(intent).upper(),
            exposure=tuple(str(value or "") for value in exposure),
            slide_series_uid=series_uid if slide_width else "",
            slide_width=slide_width,
        )
    except Exception:
        return Role()


def get_slide_width(tags: Any) -> int:
    """Return the width in pixels of a whole-slide level or photograph, or 0 for other objects."""
    from pydicom.uid import VLWholeSlideMicroscopyImageStorage

    if tags.SOPClassUID != VLWholeSlideMicroscopyImageStorage:
        return 0
    return int(tags.get("TotalPixelMatrixColumns") or 0)


def find_coarser_slide_levels(roles: Mapping[Path, Role]) -> list[Path]:
    """Return the paths of the whole-slide levels in `roles`, except each slide's finest level."""
    levels = [
        path
        for path, role in roles.items()
        if role.slide_series_uid and not role.is_slide_photograph
    ]
    levels.sort(key=lambda path: (roles[path].slide_width, path))
    finest_levels = {(path.parent, roles[path].slide_series_uid): path for path in levels}
    return sorted(set(levels) - set(finest_levels.values()))


def find_raw_duplicates(roles: Mapping[Path, Role]) -> list[Path]:
    """Return the raw images in `roles` that have a processed image of the same exposure."""
    images = {
        path: role
        for path, role in roles.items()
        if not (role.is_non_image_object or role.is_slide_photograph)
    }
    raw_paths = [path for path, role in images.items() if role.is_raw]
    if len(raw_paths) in (0, len(images)):
        return []

    def read_exposure_key(path: Path) -> tuple[object, ...]:
        identity = read_identity(path)
        subject = (identity.patient or identity.study_uid) if identity else ""
        return subject or path.parent, *images[path].exposure

    processed_keys = {read_exposure_key(path) for path, role in images.items() if not role.is_raw}
    return [path for path in raw_paths if read_exposure_key(path) in processed_keys]
