"""Locate the ground-truth masks of the images that are passed to `jbc segment`."""

import os
from collections.abc import Sequence
from pathlib import Path

from jbc.data.csv.parsing import is_table_file
from jbc.data.csv.unlabelled import read_manifest_masks
from jbc.data.dataset import DataOptions
from jbc.data.discovery import list_mask_files, scan_directory
from jbc.data.discovery.mask_names import pair_masks
from jbc.data.discovery.masks import MASK_SUFFIX_PATTERN
from jbc.data.ground_truth_masks import apply_mask_option
from jbc.data.mask_templates import expand_mask_template
from jbc.errors import InputError, format_truncated_list

_MASK_EXTENSIONS = {".png", ".tif", ".tiff", ".bmp", ".pgm", ".jpg", ".jpeg"}


def find_ground_truth_masks(
    images: Sequence[Path], directory: Path | None
) -> dict[Path, list[Path]]:
    """Map each of `images` that has a ground-truth mask to the files whose union is that mask.

    Masks are named NAME_mask, NAME_mask_1 and so on. `directory` is searched recursively, and a
    mask in `directory` may also have the image's name. If `directory` is None, the images'
    directories are searched instead.
    """
    images = [image for image in images if not _has_mask_name(image)]
    if directory is None:
        return _find_adjacent_masks(images)
    if not directory.is_dir():
        raise InputError(
            f"--truth {directory} is not a directory. Pass the directory that contains the "
            "ground-truth masks.",
            code="ground_truth_not_a_directory",
        )
    image_paths = {image.resolve() for image in images}
    candidates = [path for path in list_mask_files(directory) if path.resolve() not in image_paths]
    matches, ambiguous_masks = pair_masks(images, candidates)
    masks = {}
    for image, paths in matches.items():
        # If NAME_mask files exist, a file with the image's name is a copy of the image.
        masks[image] = [path for path in paths if _has_mask_name(path)] or paths
        if len({path.parent for path in masks[image]}) > 1:
            ambiguous_masks.append(masks[image][0])
    if ambiguous_masks:
        raise InputError(
            "These ground-truth masks cannot be paired unambiguously with an image: "
            f"{format_truncated_list(ambiguous_masks)}. Organise the --truth directory in the same "
            "subdirectories as the images.",
            code="ambiguous_ground_truth_masks",
        )
    if images and not masks:
        name, stem = images[0].name, images[0].stem
        raise InputError(
            f"--truth {directory} contains no ground-truth mask for any input image. For {name}, "
            f"the expected file name is {stem}.png or {stem}_mask.png.",
            code="no_ground_truth_masks",
        )
    return masks


def locate_masks(
    paths: Sequence[Path], images: Sequence[Path], options: DataOptions
) -> dict[Path, list[Path]]:
    """Map each of `images` to its ground-truth mask files, for use when --truth is omitted.

    `paths` are the files, directories and manifests from which `images` were listed. Images without
    a mask are omitted.
    """
    if options.masks_disabled:
        return {}
    masks = {} if options.mask else find_ground_truth_masks(images, None)
    files = []
    for path in paths:
        if is_table_file(path):
            for image, mask_paths in read_manifest_masks(path, options).items():
                if any(map(os.path.isfile, mask_paths)):
                    masks[image] = mask_paths
        elif path.is_dir():
            # Matching any similar name would mistake an earlier output directory for ground truth.
            masks |= apply_mask_option(scan_directory(path), path, options).mask_pairs
        else:
            files.append(path)
    if files and options.mask:
        masks |= expand_mask_template(options.mask, Path(), files)
    return {image: masks[image] for image in images if image in masks}


def _find_adjacent_masks(images: Sequence[Path]) -> dict[Path, list[Path]]:
    """Map each of `images` to the matching NAME_mask files in the same directory."""
    candidates = [
        path
        for directory in {image.parent for image in images}
        for path in directory.glob("*")
        if _has_mask_name(path) and path.suffix.lower() in _MASK_EXTENSIONS
    ]
    return pair_masks(images, candidates).masks


def _has_mask_name(path: Path) -> bool:
    return bool(MASK_SUFFIX_PATTERN.search(path.stem))
