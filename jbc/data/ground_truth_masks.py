"""Attach ground-truth masks to the cases of a data set, and validate and decode the masks."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from jbc.data.dataset import MASKS, DataOptions, Dataset
from jbc.data.discovery import DirectoryScan
from jbc.data.discovery.companions import MASKS_CATEGORY
from jbc.data.discovery.mask_names import pair_masks
from jbc.data.mask_templates import expand_mask_template
from jbc.data.mask_values import require_known_foreground, select_foreground
from jbc.errors import InputError, format_truncated_list
from jbc.io.images import ImageRef, decode_image
from jbc.io.label_maps import read_label_map
from jbc.io.lesions import Lesion, get_frame
from jbc.io.mask_syntax import MaskValue
from jbc.runtime.fingerprints import compute_fingerprint
from jbc.runtime.threads import map_in_threads

log = logging.getLogger(__name__)


class UnusableMaskError(InputError):
    """Raised if a ground-truth mask is unreadable or incompatible with the image.

    Args:
        message: The text for the user, which names the file.
        reason: A plural verb phrase that completes the note "N images ...". The phrase must not
            contain a path, which may identify a patient.
        code: The identifier of the cause.
    """

    def __init__(self, message: str, reason: str, *, code: str) -> None:
        super().__init__(message, code=code)
        self.reason = reason


def add_masks(
    dataset: Dataset, masks: Mapping[str, Sequence[str]], options: DataOptions
) -> Dataset:
    """Return `dataset` with a column of mask paths, or unchanged if no case has a mask.

    `masks` maps each image path to a list of mask paths. All paths are relative to `dataset.root`.
    """
    case_masks = [tuple(masks.get(path, ())) for path in dataset.cases["path"]]
    if not any(case_masks):
        return dataset
    masks_by_image = {path: masks[path] for path in dataset.cases["path"] if masks.get(path)}
    mask_count = sum(len(set(paths)) for paths in masks_by_image.values())
    dataset = replace(dataset, mask_values=options.mask_values).assign(**{MASKS: case_masks})
    return dataset.add_note(f"{mask_count} masks are paired with {len(masks_by_image)} images.")


def apply_mask_option(scan: DirectoryScan, root: Path, options: DataOptions) -> DirectoryScan:
    """Return `scan` with the detected masks replaced by the masks that `options.mask` specifies."""
    if options.masks_disabled:
        return scan._replace(masks=[], mask_pairs={})
    if not (options.mask and scan.images):
        return scan
    pairs = expand_mask_template(options.mask, root, scan.images)
    masks = {mask for paths in pairs.values() for mask in paths}
    images = [image for image in scan.images if image not in masks]
    skipped_counts = scan.skipped_counts + Counter({MASKS_CATEGORY: len(scan.images) - len(images)})
    return scan._replace(
        images=images, skipped_counts=skipped_counts, masks=[*masks], mask_pairs=pairs
    )


def add_scanned_masks(dataset: Dataset, scan: DirectoryScan, options: DataOptions) -> Dataset:
    """Return `dataset` with the masks of `scan` added.

    Masks that are absent from `scan.mask_pairs` are paired with images by file name.
    """

    def get_relative_path(path: Path) -> str:
        return Path(os.path.relpath(path, dataset.root)).as_posix()

    unpaired_masks = set(scan.masks).difference(*scan.mask_pairs.values())
    pairs = pair_masks(scan.images, unpaired_masks).masks if unpaired_masks else {}
    unpaired_masks = unpaired_masks.difference(*pairs.values())
    pairs |= {image: [*paths, *pairs.get(image, ())] for image, paths in scan.mask_pairs.items()}
    relative_pairs = {
        get_relative_path(image): [get_relative_path(path) for path in paths]
        for image, paths in pairs.items()
    }
    dataset = add_masks(dataset, relative_pairs, options)
    if unpaired_masks:
        return dataset.add_note(
            f"{len(unpaired_masks)} masks match no unique image by name, and are not used."
        )
    return dataset


def check_mask_values(dataset: Dataset) -> None:
    """Raise `AmbiguousMaskError` if the masks of `dataset` do not determine the foreground."""
    require_known_foreground(chain.from_iterable(list_case_masks(dataset)), dataset.mask_values)


def list_case_masks(dataset: Dataset) -> list[list[Path]]:
    """Return the paths of the mask files of each case in `dataset`."""
    case_masks = dataset.cases.get(MASKS, [()] * len(dataset.cases))
    return [[dataset.root / name for name in names] for names in case_masks]


def drop_unusable_masks(dataset: Dataset) -> Dataset:
    """Return `dataset` without the unusable masks, and with notes that list the affected cases.

    The affected cases remain in the data set, without a mask. Each note is logged as a warning.
    """
    if not dataset.has_masks:
        return dataset
    check_mask_values(dataset)

    def get_failure_reason(case: tuple[list[Path], ImageRef]) -> str:
        mask_paths, image = case
        if not mask_paths:
            return "have no mask"
        try:
            read_mask(mask_paths, image, dataset.mask_values)
        except UnusableMaskError as error:
            return error.reason
        return ""

    cases = dataset.cases
    masks_and_images = zip(list_case_masks(dataset), dataset.image_refs, strict=True)
    reasons = np.array(list(map_in_threads(get_failure_reason, masks_and_images)))
    for reason in filter(None, np.unique(reasons)):
        case_ids = cases["id"][reasons == reason]
        dataset = dataset.add_note(
            f"{len(case_ids)} images {reason}, so they are excluded from segmentation training and "
            f"evaluation: {format_truncated_list(case_ids)}."
        )
        log.warning(dataset.notes[-1])
    usable_masks = [
        () if reason else paths for reason, paths in zip(reasons, cases[MASKS], strict=True)
    ]
    return dataset.assign(**{MASKS: usable_masks})


def has_masks(dataset: Dataset) -> np.ndarray:
    """Return a boolean array [n] of whether each case in `dataset` has a mask."""
    return np.array([bool(paths) for paths in list_case_masks(dataset)], bool)


def hash_masks(dataset: Dataset) -> str:
    """Return a fingerprint of the content of all mask files. Call `drop_unusable_masks` first."""
    fingerprints = [
        [compute_fingerprint(file.read_bytes()) for file in paths]
        for paths in list_case_masks(dataset)
    ]
    return compute_fingerprint(repr(fingerprints).encode())


def read_mask(
    files: Sequence[Path], image: ImageRef, mask_values: tuple[MaskValue, ...] = ()
) -> np.ndarray:
    """Return the union of the mask `files` as a boolean array [H, W] of the size of `image`.

    If `image` is a `Lesion`, the union is cropped to the lesion's crop box. Validate the whole set
    of masks with `require_known_foreground` first.
    """
    frame = get_frame(image)
    if frame.number:
        raise UnusableMaskError(
            f"A mask requires a single-frame file, but the image is frame {frame.number} of a "
            "multi-frame file.",
            "are frames of a file with one mask",
            code="mask_for_multiple_frames",
        )
    width, height = decode_image(frame).image.size
    union = np.zeros((height, width), bool)
    for file in files:
        foreground = _read_foreground(file, mask_values)
        if foreground.shape != union.shape:
            raise UnusableMaskError(
                f"The ground-truth mask {file} is {foreground.shape[1]}×{foreground.shape[0]}, but "
                f"the image is {width}×{height}. Resize the mask to the size of the image.",
                "have a mask of another size",
                code="mask_size_mismatch",
            )
        union |= foreground
    if isinstance(image, Lesion):
        left, top, right, bottom = image.compute_crop_box(width, height)
        return union[top:bottom, left:right]
    return union


def _read_foreground(file: Path, mask_values: tuple[MaskValue, ...]) -> np.ndarray:
    """Return the boolean foreground [H, W] of the mask `file`, or raise `UnusableMaskError`."""
    try:
        return select_foreground(read_label_map(file), mask_values)
    except InputError as error:
        raise UnusableMaskError(
            str(error), "have a mask that is missing or unreadable", code=error.code
        ) from error
