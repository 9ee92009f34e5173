"""List the images in files, directories, manifests, bytes, arrays and Pillow images."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from jbc.data.bags import BAG
from jbc.data.csv.parsing import is_table_file
from jbc.data.csv.unlabelled import read_manifest_images
from jbc.data.dataset import SOURCE, DataOptions, Dataset
from jbc.data.discovery import scan_directory
from jbc.data.mias import find_ground_truth_table, read_mias
from jbc.data.sources.spec import InputSpec, VolumeHandling, list_source_paths
from jbc.data.volumes.cases import group_unlabelled_volumes
from jbc.errors import InputError
from jbc.io.frames import Frame, make_image_source
from jbc.io.images import ImageRef, from_pillow, list_frame_numbers
from jbc.io.lesions import Lesion, Origin, format_case_name, get_frame

log = logging.getLogger(__name__)


def read_image_source(source: Any, options: DataOptions, spec: InputSpec) -> Dataset:
    """Return one case for each frame or lesion in `source`, reading only file headers.

    A case's id is the file path, or the one-based index for an in-memory image, followed by any
    frame number and lesion position, as in `a.dcm#2`.
    """
    items = _expand_source(source, options, spec.origin)
    item_order, volume_names = np.arange(len(items)), None
    if spec.volumes is not VolumeHandling.IGNORE and spec.lesion is None:
        as_bags = spec.volumes is VolumeHandling.GROUP_SLICES
        item_order, items, volume_names = group_unlabelled_volumes(items, options, as_bags)
    images: list[ImageRef] = []
    item_indices: list[int] = []
    for index in item_order.tolist():
        frames = _list_frames(items[index], options)
        images += frames
        item_indices += [index] * len(frames)
    if not images:
        raise InputError(
            f"The source (of type {type(source).__name__}) contains no images. Pass at least one "
            "image.",
            code="no_images",
        )
    if spec.lesion is not None:
        images = [_build_lesion(images, spec.lesion, spec.origin or "top-left")]

    paths, ids = [], []
    for index, image in zip(item_indices, images, strict=True):
        file = get_frame(image).file
        paths.append(str(file) if isinstance(file, Path) else "")
        ids.append(format_case_name(paths[-1] or str(index + 1), image))
    cases = pd.DataFrame({"id": ids, "path": paths, SOURCE: pd.Series(images, dtype=object)})
    cases[BAG] = "" if volume_names is None else list(volume_names[item_indices])
    return Dataset("$instances", cases)


def _expand_source(source: Any, options: DataOptions, origin: Origin | None) -> list[ImageRef]:
    """Return the images of `source`, reading every table with the template `options.path`."""
    if isinstance(source, pd.DataFrame):
        return _read_manifest(source, options, origin)
    if not options.path:
        return _expand_item(source, options, origin)
    paths = list_source_paths(source)
    if not paths or not all(is_table_file(path) for path in paths):
        raise InputError(
            f"--path {options.path} locates the images of a table, but an input is not a table. "
            "Pass only tables, or remove --path.",
            code="inapplicable_option",
        )
    return _expand_item(paths, options, origin)


def _expand_item(item: Any, options: DataOptions, origin: Origin | None) -> list[ImageRef]:
    """Recursively flatten `item` into files, arrays, frames and lesions."""
    if isinstance(item, Lesion | Frame):
        return [item]
    if isinstance(item, bytes | bytearray | memoryview):
        return [bytes(item)]
    if isinstance(item, str | os.PathLike):
        path = Path(item)
        if path.is_dir():
            return _expand_directory(path, origin)
        return _read_manifest(path, options, origin) if is_table_file(path) else [path]
    if isinstance(item, Image.Image):
        return [from_pillow(item)]
    if len(getattr(item, "shape", ())) > 1:
        array = np.asarray(item)
        is_single_image = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (1, 3, 4))
        return [array] if is_single_image else list(array)
    if not isinstance(item, Iterable):
        raise InputError(
            f"The source must contain image paths or arrays, not {type(item).__name__}.",
            code="invalid_source_type",
        )
    return [image for child in item for image in _expand_item(child, options, origin)]


def _read_manifest(
    table: Path | pd.DataFrame, options: DataOptions, origin: Origin | None
) -> list[ImageRef]:
    return read_manifest_images(
        table, origin or "top-left", options.path, options.laterality_column
    )


def _expand_directory(directory: Path, origin: Origin | None) -> list[ImageRef]:
    """Return the images under `directory`, or the mini-MIAS lesions there if `origin` is set."""
    scan = scan_directory(directory)
    for note in scan.notes:
        log.info("%s: %s", directory, note)
    if origin and find_ground_truth_table(directory, scan.images) is not None:
        return read_mias(directory, scan.images, DataOptions()).image_refs
    if not scan.images:
        raise InputError(
            f"Found no images in {directory}: the directory is empty or has only other files.",
            code="no_images",
        )
    return list(scan.images)


def _list_frames(image: ImageRef, options: DataOptions) -> list[ImageRef]:
    """Return a reference to each frame of `image`, with the decoding settings of `options`."""
    frame = get_frame(image)
    numbers = [frame.number]
    if not frame.number and not isinstance(frame.file, np.ndarray):
        with suppress(InputError):  # An unreadable file is reported when it is decoded.
            numbers = list_frame_numbers(frame.file)
    bits = frame.bits or (options.bits if isinstance(options.bits, int) else 0)
    as_stored = frame.as_stored or options.dicom_as_stored
    frames = [
        make_image_source(frame.file, number, bits, as_stored, frame.mpp, frame.window)
        for number in numbers
    ]
    if isinstance(image, Lesion):
        return [replace(image, source_image=source_image) for source_image in frames]
    return list(frames)


def _build_lesion(images: Sequence[ImageRef], position: Sequence[float], origin: Origin) -> Lesion:
    """Return the lesion at `position` (x, y, radius) in the only item of `images`."""
    image = images[0]
    if len(images) > 1 or isinstance(image, Lesion) or np.shape(position) != (3,):
        raise InputError(
            "--lesion requires x,y,radius and exactly one whole image, but got "
            f"--lesion {position} and an image count of {len(images)}. To score several lesions, "
            "use a manifest with the columns path,x,y,radius.",
            code="invalid_lesion",
        )
    x, y, radius = position
    return Lesion(image, x, y, radius, origin)
