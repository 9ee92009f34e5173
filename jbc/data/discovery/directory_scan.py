"""Classify each file under a directory as a case, a mask, or a file to skip."""

import os
import re
from collections import Counter
from collections.abc import Set
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jbc.data.discovery.companions import Companions
from jbc.data.discovery.dicom_masks import find_dicom_companions
from jbc.data.discovery.mask_content import ImageContent, classify_content
from jbc.data.discovery.mask_names import parse_name
from jbc.data.discovery.masks import find_masks
from jbc.data.discovery.nnunet import find_nnunet_companions
from jbc.data.discovery.overlays import (
    OVERLAY_WORDS,
    OVERLAYS_CATEGORY,
    find_named_overlays,
    find_unnamed_overlays,
)
from jbc.errors import format_truncated_list
from jbc.io import dicom, slides
from jbc.io.images import nifti
from jbc.io.images.formats import is_image_file
from jbc.runtime.directories import walk_directory

# A file with one of these suffixes is a case even if it is unreadable, so that it is reported.
_IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jp2", ".tif", ".tiff", ".bmp", ".pgm", ".ppm", ".webp"),
    *slides.SLIDE_SUFFIXES,
}
_DICOM_SUFFIXES = {".dcm", ".dicom"}
_HDF5_SUFFIXES = {".h5", ".hdf5"}
_SYSTEM_NAMES = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "ehthumbs.db", "desktop.ini"}
# A suffix must be short and start with a letter, so that no date or UID is displayed as one.
_DISPLAYABLE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{0,4}(\.(gz|bz2|xz|zst))?$")
_SLIDE_PHOTOGRAPH_STEM = re.compile(r"(^|[\W_])(label|macro|overview|thumbnail)$", re.IGNORECASE)
_SLIDE_PHOTOGRAPHS_CATEGORY = "label or overview photographs of slides"
_RAW_DUPLICATES_CATEGORY = "raw duplicates of processed mammograms"
_SLIDE_LEVELS_CATEGORY = "lower-resolution levels of DICOM slides"
_MAX_LISTED_CATEGORIES = 20


class DirectoryScan(NamedTuple):
    """The files under a directory, classified as images, masks, feature files or skipped files."""

    images: list[Path]
    """The files that are cases, in sorted order."""
    skipped_counts: Counter[str]
    """The number of skipped files by category. Paths may identify patients, and so are omitted."""
    masks: list[Path]
    """The paths of the 2D masks, excluding NIfTI masks, which training does not support."""
    vector_files: list[Path]
    """The HDF5 feature files, which `skipped_counts` includes if `images` is not empty."""
    mask_pairs: dict[Path, list[Path]]
    """The masks of each image, for pairs that a directory layout or a DICOM header determines.

    Masks that must be paired by file name are not included.
    """

    @property
    def notes(self) -> tuple[str, ...]:
        """A tuple with one sentence that lists `skipped_counts`, or () if no file was skipped."""
        if not self.skipped_counts:
            return ()
        counts = sorted(self.skipped_counts.items(), key=lambda item: (-item[1], item[0]))
        descriptions = [f"{category} ({count})" for category, count in counts]
        return (f"Skipped: {format_truncated_list(descriptions, _MAX_LISTED_CATEGORIES)}.",)


def find_images(directory: Path) -> list[Path]:
    """Return the sorted paths of the image files under `directory` that are cases."""
    return scan_directory(directory).images


def scan_directory(directory: Path) -> DirectoryScan:
    """Return the classification of all files under `directory`, searched recursively."""
    skip_reasons: dict[Path, str] = {}
    dicom_roles: dict[Path, dicom.Role] = {}
    images, vector_files = [], []
    for path, walk_skip_reason in list(walk_directory(directory, _get_skip_reasons)):
        reason = walk_skip_reason or _classify_file(path, dicom_roles)
        if not reason:
            images.append(path)
            continue
        skip_reasons[path] = reason
        if path.suffix.lower() in _HDF5_SUFFIXES and not (walk_skip_reason or path in dicom_roles):
            vector_files.append(path)
    skip_reasons |= dict.fromkeys(dicom.find_raw_duplicates(dicom_roles), _RAW_DUPLICATES_CATEGORY)
    slide_levels = dicom.find_coarser_slide_levels(dicom_roles)
    skip_reasons |= dict.fromkeys(slide_levels, _SLIDE_LEVELS_CATEGORY)
    images = sorted(path for path in images if path not in skip_reasons)

    companions = _find_companions(directory, images, dicom_roles.keys())
    skip_reasons |= companions.categories
    images = [path for path in images if path not in skip_reasons]
    skip_reasons |= dict.fromkeys(_find_slide_photographs(images), _SLIDE_PHOTOGRAPHS_CATEGORY)
    images = [path for path in images if path not in skip_reasons]
    if not images:
        for path in vector_files:
            del skip_reasons[path]
    return DirectoryScan(
        images=images,
        skipped_counts=Counter(skip_reasons.values()),
        masks=sorted(mask for mask in companions.masks if not nifti.has_nifti_suffix(mask)),
        vector_files=sorted(vector_files),
        mask_pairs={
            image: masks
            for image, masks in companions.mask_pairs.items()
            if not nifti.has_nifti_suffix(image)
        },
    )


def list_mask_files(directory: Path) -> list[Path]:
    """Return the sorted image files under a `directory` of masks, excluding any overlays."""
    files = []
    for path, skip_reason in sorted(walk_directory(directory, _get_skip_reasons)):
        if skip_reason or _classify_file(path, {}):
            continue
        has_overlay_word = parse_name(path, len(directory.parts)).words & OVERLAY_WORDS
        if not has_overlay_word or classify_content(path) is not ImageContent.CONTINUOUS_TONE:
            files.append(path)
    return files


def _get_skip_reasons(entries: list[Path]) -> dict[Path, str]:
    """Return the skip category of each hidden, system, MRXS data or run path among `entries`."""
    mirax_directories = {slides.find_mirax_directory(path) for path in entries}
    reasons = {}
    for path in entries:
        if path.name.startswith(".") or path.name.lower() in _SYSTEM_NAMES:
            reasons[path] = "hidden or system files and directories"
        elif not os.path.isdir(path):  # noqa: PTH112
            continue
        elif path in mirax_directories:
            reasons[path] = "data directories of MRXS slides"
        elif _is_run_directory(path):
            reasons[path] = "run directories"
    return reasons


def _is_run_directory(directory: Path) -> bool:
    """Return whether `directory` is the output of a run, whose figures must not become cases."""
    is_finished_run = (directory / "splits.csv").exists() and (directory / "figures").is_dir()
    return is_finished_run or (directory / "unfinished/identity.json").exists()


def _classify_file(path: Path, dicom_roles: dict[Path, dicom.Role]) -> str:
    """Return the category under which `path` is skipped, or "" if the file is an image.

    The role of a DICOM file is added to `dicom_roles`.
    """
    suffix = path.suffix.lower()
    if suffix in _IMAGE_SUFFIXES or nifti.has_nifti_suffix(path):
        return ""
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as stream:
            if dicom.is_dicom(stream):
                role = dicom_roles[path] = dicom.read_role(stream)
                if role.is_non_image_object or path.name.lower() == "dicomdir":
                    return "DICOM objects that are not images"
                return _SLIDE_PHOTOGRAPHS_CATEGORY if role.is_slide_photograph else ""
            if is_image_file(stream):
                return ""
    if suffix in _DICOM_SUFFIXES:
        return ""
    match = _DISPLAYABLE_SUFFIX.search(path.name.lower())
    return f"{match[0]} files" if match else "other files"


def _find_companions(root: Path, images: list[Path], dicom_paths: Set[Path]) -> Companions:
    """Return the masks, crops, overlays and additional channels among `images` under `root`."""
    companions = find_nnunet_companions(images)
    dicom_companions = find_dicom_companions(path for path in images if path in dicom_paths)
    companions.masks.update(dicom_companions.masks)
    companions.categories.update(dicom_companions.categories)
    companions.mask_pairs.update(dicom_companions.mask_pairs)

    categories, get_content = companions.categories, cache(classify_content)
    names = [parse_name(path, len(root.parts)) for path in images if path not in categories]
    categories.update(dict.fromkeys(find_named_overlays(names, get_content), OVERLAYS_CATEGORY))
    names = [name for name in names if name.path not in categories]
    companions.add_masks(find_masks(names, get_content))
    names = [name for name in names if name.path not in categories]
    categories.update(dict.fromkeys(find_unnamed_overlays(names, get_content), OVERLAYS_CATEGORY))
    return companions


def _find_slide_photographs(images: list[Path]) -> list[Path]:
    """Return the `images` that are named as a slide's label, macro image or thumbnail.

    The result is empty if every image has such a name, because a dataset may consist of overviews.
    """
    photographs = [
        path
        for path in images
        if _SLIDE_PHOTOGRAPH_STEM.search(path.stem) and not slides.is_whole_slide(path)
    ]
    return photographs if len(photographs) < len(images) else []
