"""Apply the results of the image scan to a data set: frames, bit depths, hashes and sizes."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jbc.data.dataset import DECODING_MARKER, DataOptions, Dataset, InstanceType
from jbc.data.identities import assign_header_patients
from jbc.data.scan import ImageMetadata, scan_images
from jbc.data.volumes.cases import (
    assign_volume_bags,
    get_volume_mask,
    keep_central_slice_hashes,
    list_blank_ids,
)
from jbc.errors import InputError, format_truncated_list
from jbc.io.frames import UnreadableImageError
from jbc.io.lesions import Lesion, format_case_names
from jbc.io.slides.files import get_dicom_slide_key
from jbc.io.tiling import SlideScales, TilingRequirements
from jbc.runtime.threads import map_in_threads

# An image that uses this many bits fewer than the assumed depth is reduced to at most 16 grey
# levels.
_DARK_BIT_DEFICIT = 4
# If at most this fraction of the images is nearly black, those images are assumed to be dark, and
# not to have a lower bit depth.
_MAX_DARK_FRACTION = 0.02


class ScannedDataset(NamedTuple):
    """The result of opening every file of a data set."""

    dataset: Dataset
    """The readable instances. A multi-frame file has one case per frame."""
    errors: dict[str, UnreadableImageError]
    """Maps the pseudonymised path of each unreadable file to the read error."""
    blank_ids: list[str]
    """The ids of the images and volumes that have a single pixel value."""


def scan_image_cases(
    dataset: Dataset, options: DataOptions, tiles: TilingRequirements
) -> ScannedDataset:
    """Return `dataset` with image metadata added, the read errors and the ids of blank images.

    Each image is decoded once, unless the metadata is already cached.
    """
    dataset = assign_volume_bags(_drop_repeated_dicom_slides(dataset), options)
    metadata = _scan_files(dataset, options, tiles)
    paths = dataset.cases["path"]
    # The errors are rebuilt with the pseudonymised paths.
    errors = {
        paths[row]: UnreadableImageError(error.reason, dataset.root / paths[row], code=error.code)
        for row, error in metadata.errors.items()
    }
    dataset = dataset.take(metadata.rows).assign(
        fingerprint=metadata.fingerprints,
        pixels=metadata.pixel_digests,
        signature=metadata.perceptual_hashes,
    )
    if dataset.cases.empty:
        return ScannedDataset(dataset, errors, [])
    slide_mpps = tuple(mpp for mpp in metadata.slide_mpps.tolist() if mpp)
    dataset = replace(
        dataset,
        instance_type=InstanceType.SLIDE if slide_mpps else InstanceType.IMAGE,
        image_sizes=metadata.sizes,
        bit_depth=metadata.bits,
        slide_mpps=slide_mpps,
        in_colour=metadata.in_colour,
        traits=metadata.traits,
        half_descriptors=metadata.half_descriptors,
    )
    if options.bits == "auto":
        _require_uniform_depth(dataset, metadata)
    dataset = keep_central_slice_hashes(_add_bit_depths(_add_frames(dataset, metadata), metadata))
    dataset = _add_intensity_steps(dataset, metadata, options.dicom_as_stored)
    blank_ids = list_blank_ids(dataset.cases, metadata.is_blank)
    if blank_ids:
        dataset = dataset.add_note(
            f"{len(blank_ids)} images are blank: {format_truncated_list(blank_ids, 4)}."
        )
    use_headers = options.header_patients and not options.has_independent_cases
    return ScannedDataset(assign_header_patients(dataset, use_headers), errors, blank_ids)


def crop_image_sizes(dataset: Dataset) -> Dataset:
    """Return `dataset` with each lesion's entry in `image_sizes` replaced by the crop size.

    A lesion outside the image bounds raises an error.
    """
    if dataset.image_sizes is None or not dataset.has_lesions:
        return dataset
    sizes, paths = dataset.image_sizes.copy(), dataset.cases["path"]
    for row, image in enumerate(dataset.image_refs):
        if isinstance(image, Lesion):
            # An out-of-bounds error must quote the pseudonymised path.
            lesion = replace(image, source_image=dataset.root / paths[row])
            left, top, right, bottom = lesion.compute_crop_box(*sizes[row, ::-1])
            sizes[row] = bottom - top, right - left
    return replace(dataset, image_sizes=sizes)


def _scan_files(dataset: Dataset, options: DataOptions, tiles: TilingRequirements) -> ImageMetadata:
    """Return the `ImageMetadata` of the files of `dataset`, scanned with `options` and `tiles`."""
    bits: int | None
    if options.bits == "auto":
        bits = None
    elif options.bits == "each":
        bits = 0
    else:
        bits = options.bits
    files = dataset.files
    scales = SlideScales(list(dataset.cases.get("mpp", ())), options.mpp, tiles.mpp)
    windows = dict(zip(files, dataset.cases.get("window", ()), strict=False))
    return scan_images(files, bits, options.dicom_as_stored, scales, windows, tiles.keep_pen)


def _drop_repeated_dicom_slides(dataset: Dataset) -> Dataset:
    """Return `dataset` with one file per DICOM slide and label.

    A manifest may list each pyramid level of a slide as a separate file.
    """
    if not dataset.has_dicom_headers:
        return dataset
    cases = dataset.cases
    slides = pd.Series(list(map_in_threads(get_dicom_slide_key, dataset.files)), cases.index)
    is_repeat = cases[["label"]].assign(slide=slides).duplicated() & slides.notna()
    if not is_repeat.any():
        return dataset
    return dataset.take(~is_repeat.to_numpy()).add_note(
        f"{is_repeat.sum()} files are further parts of DICOM slides, and each slide counts once."
    )


def _add_frames(dataset: Dataset, metadata: ImageMetadata) -> Dataset:
    """Return `dataset` with the column `frame`, and frame numbers in multi-frame files' ids."""
    is_frame = metadata.frames > 0
    if not is_frame.any():
        return dataset
    cases = dataset.cases.assign(frame=metadata.frames)
    ids = cases["id"].mask(is_frame, format_case_names(cases))
    dataset = dataset.assign(frame=metadata.frames, id=ids)
    is_separate_frame = is_frame & ~get_volume_mask(cases)
    if not is_separate_frame.any():
        return dataset
    return dataset.add_note(
        f"{cases['path'][is_separate_frame].nunique()} files hold {is_separate_frame.sum()} "
        "frames. Each frame is an image with its file's label, and a split never separates the "
        "frames of a file."
    )


def _find_dark_images(metadata: ImageMetadata) -> np.ndarray:
    """Return a mask of the images that are nearly black at the assumed depth `metadata.bits`."""
    used_bits = metadata.filled_bits
    return (used_bits > 0) & (used_bits <= metadata.bits - _DARK_BIT_DEFICIT)


def _require_uniform_depth(dataset: Dataset, metadata: ImageMetadata) -> None:
    """Raise `InputError` if the inferred bit depth would make many images nearly black."""
    dark_ids = dataset.cases["id"][_find_dark_images(metadata) & ~metadata.is_blank]
    if len(dark_ids) > max(1, _MAX_DARK_FRACTION * np.count_nonzero(metadata.filled_bits)):
        raise InputError(
            f"The images declare no bit depth. At the inferred depth of {metadata.bits} bits, "
            f"{len(dark_ids)} images are nearly black: {format_truncated_list(dark_ids, 4)}. Pass "
            "--set data.bits=each if the data set mixes depths, or --set "
            f"data.bits={metadata.bits} if the listed images are dark.",
            code="ambiguous_bit_depth",
        )


def _add_bit_depths(dataset: Dataset, metadata: ImageMetadata) -> Dataset:
    """Return `dataset` with the assumed bit depth of the images that declare no depth.

    A shared depth is stored in the column `bits`, and appended to those images' fingerprints.
    """
    is_undeclared, cases = metadata.filled_bits > 0, dataset.cases
    if not is_undeclared.any():
        return dataset
    summary = f"{is_undeclared.sum()} images do not declare their bit depth"
    if not metadata.bits:
        return dataset.add_note(f"{summary}, and it is inferred per image (data.bits).")
    marked_fingerprints = cases["fingerprint"] + f"{DECODING_MARKER}{metadata.bits}"
    dataset = dataset.assign(
        bits=np.where(is_undeclared, metadata.bits, 0),
        fingerprint=cases["fingerprint"].mask(is_undeclared, marked_fingerprints),
    ).add_note(f"{summary}, and are read as {metadata.bits}-bit (data.bits).")
    dark_ids = cases["id"][_find_dark_images(metadata)]
    if dark_ids.empty:
        return dataset
    return dataset.add_note(
        f"{len(dark_ids)} of them are then nearly black: {format_truncated_list(dark_ids, 4)}. "
        "If the data set mixes depths, set data.bits=each."
    )


def _add_intensity_steps(dataset: Dataset, metadata: ImageMetadata, as_stored: bool) -> Dataset:
    """Return `dataset` with a note that lists the intensity conversions to 8 bits.

    If `as_stored` is set, the column `as_stored` is added, and DICOM fingerprints get a suffix.
    """
    if as_stored:
        suffixes = np.where(metadata.is_dicom, f"{DECODING_MARKER}stored", "").tolist()
        fingerprints = dataset.cases["fingerprint"] + suffixes
        dataset = dataset.assign(as_stored=True, fingerprint=fingerprints)
    step_counts = Counter(steps for steps in metadata.intensity_steps if steps).most_common()
    if not step_counts:
        return dataset
    details = "; ".join(f"{count} × {steps}" for steps, count in step_counts)
    return dataset.add_note(f"Intensity conversions to 8 bits: {details}.")
