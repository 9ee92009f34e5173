"""Detect masks and lesion crops that are stored as DICOM images, as in CBIS-DDSM.

File names such as 1-1.dcm carry no information, so the detection uses headers and pixel values.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from jbc.data.discovery.companions import MASKS_CATEGORY, Companions
from jbc.data.discovery.mask_names import pair_masks, tokenize_name
from jbc.errors import InputError
from jbc.io.dicom.display import read_modality_values
from jbc.io.dicom.header import Header, read_header, validate_image_header
from jbc.io.images.pixels import translate_decoder_errors

_CROPS_CATEGORY = "DICOM crops of lesions whose full images are present"
_MASK_WORDS = {"mask", "masks", "seg", "segmentation", "segmentations", "roi", "label", "labels"}
_CROP_WORDS = {"crop", "crops", "cropped"}
# CBIS-DDSM appends the lesion's number to the full image's patient id and directory name.
_LESION_SUFFIX = re.compile(r"_\d+(\.dcm)?$")
_MAX_LABEL_COUNT = 32
_SAMPLE_COUNT, _SAMPLE_BYTES = 8, 8192
_MIN_MASK_COMPRESSION_RATIO = 8


class _Instance(NamedTuple):
    """The properties of one DICOM file. The defaults describe an image that is not a mask."""

    path: Path
    patient: str = ""
    series: str = ""
    shape: tuple[int, int] = (0, 0)
    modality: str = ""
    words: frozenset[str] = frozenset()
    """The tokens of the series description, the file name and the parent directory's name."""
    uid: str = ""
    source_uids: frozenset[str] = frozenset()
    is_slice: bool = False
    value_count: int = _MAX_LABEL_COUNT + 1
    """The number of distinct pixel values. Counting stops above `_MAX_LABEL_COUNT`."""


def find_dicom_companions(paths: Iterable[Path]) -> Companions:
    """Return the masks and crops among DICOM `paths`, with each mask paired to a full image."""
    instances = [_read_instance(path) for path in paths]
    instances_by_series = defaultdict(list)
    for instance in instances:
        instances_by_series[instance.path.parent, instance.series].append(instance)
    has_images = any(instance.value_count > _MAX_LABEL_COUNT for instance in instances)
    masks = [
        mask
        for series in instances_by_series.values()
        for mask in _select_masks(series, has_images)
    ]
    companions = Companions(set(), {}, {})
    companions.add_masks({mask.path: MASKS_CATEGORY for mask in masks})

    images_by_patient = defaultdict(list)
    for instance in instances:
        if instance.path not in companions.categories and not instance.is_slice:
            images_by_patient[instance.patient].append(instance)

    def get_patient_images(instance: _Instance) -> list[_Instance]:
        patients = dict.fromkeys([instance.patient, _LESION_SUFFIX.sub("", instance.patient)])
        return [image for patient in patients for image in images_by_patient[patient]]

    for crop in instances:
        if crop.patient and crop.words & _CROP_WORDS and crop.path not in companions.categories:
            images = [image for image in get_patient_images(crop) if not image.words & _CROP_WORDS]
            if any(_fits_inside(crop, image) for image in images):
                companions.categories[crop.path] = _CROPS_CATEGORY
    for mask in masks:
        images = get_patient_images(mask)
        full_image = None if mask.modality == "SEG" else _find_full_image(mask, images)
        if full_image:
            companions.mask_pairs.setdefault(full_image.path, []).append(mask.path)
            crops = [image.path for image in images if _is_crop(image, mask, full_image)]
            companions.categories.update(dict.fromkeys(crops, _CROPS_CATEGORY))
    return companions


def _read_instance(path: Path) -> _Instance:
    """Return the `_Instance` for the DICOM file `path`.

    A corrupt file is treated as an image, so that the error is reported during pixel decoding.
    """
    with suppress(InputError), translate_decoder_errors(""), path.open("rb") as stream:
        header = read_header(stream)
        tags = header.tags
        description = f"{tags.get('SeriesDescription') or ''} {path.parent.name} {path.stem}"
        instance = _Instance(
            path,
            patient=str(tags.get("PatientID") or ""),
            series=str(tags.get("SeriesInstanceUID") or ""),
            shape=(int(tags.Rows), int(tags.Columns)),
            modality=str(tags.get("Modality") or ""),
            words=frozenset(tokenize_name(description)),
            uid=str(tags.get("SOPInstanceUID") or ""),
            source_uids=frozenset(
                str(item.get("ReferencedSOPInstanceUID"))
                for item in tags.get("SourceImageSequence") or ()
            ),
            is_slice="ImagePositionPatient" in tags,
        )
        frame_count = validate_image_header(tags)
        if "TotalPixelMatrixColumns" in tags or not _may_be_label_map(stream, header, frame_count):
            return instance
        values: set[float] = set()
        for index in range(frame_count):
            values.update(
                np.unique(np.nan_to_num(read_modality_values(stream, header, index))).tolist()
            )
            if len(values) > _MAX_LABEL_COUNT:
                break
        return instance._replace(value_count=len(values))
    return _Instance(path)


def _may_be_label_map(stream: BinaryIO, header: Header, frame_count: int) -> bool:
    """Return False if the compression ratio or a sample of the bytes rules out a label map.

    The check rejects nearly every acquired image without decoding the pixels.
    """
    byte_count = stream.seek(0, os.SEEK_END) - header.pixel_data_offset
    if header.inflated or header.syntax.is_compressed:
        pixel_count = header.tags.Rows * header.tags.Columns * frame_count
        return bool(byte_count < _SAMPLE_BYTES + pixel_count / _MIN_MASK_COMPRESSION_RATIO)
    byte_values: set[int] = set()
    for index in range(1, _SAMPLE_COUNT):
        stream.seek(header.pixel_data_offset + byte_count * index // _SAMPLE_COUNT)
        byte_values.update(stream.read(_SAMPLE_BYTES))
        if len(byte_values) > 2 * _MAX_LABEL_COUNT:
            return False
    return True


def _select_masks(series: list[_Instance], has_images: bool) -> list[_Instance]:
    """Return the masks among the instances of one `series`.

    An instance is a mask if the modality is SEG, or if `words` includes one of `_MASK_WORDS` and
    there are at most `_MAX_LABEL_COUNT` pixel values. A binary instance is also a mask if
    `has_images` is true, which means that the dataset contains a continuous-tone image.
    """
    max_value_count = max(instance.value_count for instance in series)
    masks = []
    for instance in series:
        is_described = bool(instance.words & _MASK_WORDS)
        # Blank slices occur in both image volumes and mask volumes, so a slice is classified by the
        # maximum value count of the series.
        value_count = max_value_count if instance.is_slice else instance.value_count
        if (
            instance.modality == "SEG"
            or (is_described and value_count <= _MAX_LABEL_COUNT)
            or (has_images and value_count == 2)
        ):
            masks.append(instance)
    return masks


def _find_full_image(mask: _Instance, images: list[_Instance]) -> _Instance | None:
    """Return the image in `images` that `mask` annotates, or None if there is no unique match.

    Among the images with the mask's shape, the match is selected by the mask's SourceImageSequence,
    else by the nearest directory, else by file name.
    """
    candidates = {image.path: image for image in images if image.shape == mask.shape}
    if referenced := [image for image in candidates.values() if image.uid in mask.source_uids]:
        return referenced[0] if len(referenced) == 1 else None
    depths = {path: _count_shared_directories(mask.path, path) for path in candidates}
    max_depth = max(depths.values(), default=0)
    nearest = [path for path, depth in depths.items() if depth == max_depth]
    if len(nearest) > 1:
        nearest = list(pair_masks(nearest, [mask.path]).masks)
    return candidates[nearest[0]] if nearest else None


def _count_shared_directories(mask_path: Path, image_path: Path) -> float:
    """Return the number of leading directories that `mask_path` and `image_path` share.

    A directory that differs only by the mask's lesion suffix, as CASE_1 from CASE, adds 0.5.
    """
    depth = 0
    for mask_name, image_name in zip(mask_path.parent.parts, image_path.parent.parts, strict=False):
        if mask_name != image_name:
            return depth + 0.5 * (_LESION_SUFFIX.sub("", mask_name) == image_name)
        depth += 1
    return depth


def _fits_inside(crop: _Instance, image: _Instance) -> bool:
    return crop.modality == image.modality and bool(np.less(crop.shape, image.shape).all())


def _is_crop(image: _Instance, mask: _Instance, full_image: _Instance) -> bool:
    """Return whether `image` is a crop of `full_image` around the lesion of `mask`.

    Size alone is not sufficient, because another view may come from a smaller detector.
    """
    if not _fits_inside(image, full_image):
        return False
    crop_depth = _count_shared_directories(mask.path, image.path)
    is_stored_with_mask = crop_depth > _count_shared_directories(mask.path, full_image.path)
    is_small = 4 * np.prod(image.shape) <= np.prod(mask.shape)
    return bool(is_stored_with_mask or (is_small and image.path.parent == mask.path.parent))
