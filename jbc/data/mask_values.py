"""Select the foreground labels of masks, and raise an error if `--mask-value` is required."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage

from jbc.data.ambiguity import format_option
from jbc.errors import InputError, format_truncated_list
from jbc.io.label_maps import (
    LabelMap,
    find_distinct_labels,
    format_label,
    match_labels,
    read_label_map,
)
from jbc.io.mask_syntax import MaskValue
from jbc.io.nnunet import read_label_names
from jbc.runtime.threads import map_in_threads

# An instance map has at least this many objects, and most of its labels are connected.
_MIN_INSTANCE_COUNT, _MIN_CONNECTED_FRACTION = 10, 0.8
# The masks are reported as possibly inverted if the mean non-zero area fraction and the mean
# non-zero border fraction both exceed these limits.
_MAX_AREA_FRACTION, _MAX_BORDER_FRACTION = 0.5, 0.6
# If the other masks' mean non-zero border fraction is at most this value, a mask whose whole border
# is non-zero is considered inverted.
_MAX_OBJECT_BORDER_FRACTION = 0.05
_MAX_LISTED_VALUES = 24


class AmbiguousMaskError(InputError):
    """Raised if the foreground values of the ground-truth masks cannot be determined."""


class _MaskSummary(NamedTuple):
    """The label statistics of one mask file."""

    path: Path
    label_fractions: dict[int, float]
    border_fraction: float
    """The fraction of the border pixels that are non-zero."""
    is_instance_map: bool
    has_requested_value: bool

    @property
    def nonzero_label_count(self) -> int:
        return len(self.label_fractions.keys() - {0})


def select_foreground(label_map: LabelMap, mask_values: tuple[MaskValue, ...]) -> np.ndarray:
    """Return a boolean mask [H, W] of the pixels of `label_map` that match `mask_values`.

    If `mask_values` is empty, all non-zero pixels are foreground.
    """
    if mask_values:
        return np.isin(label_map.labels, match_labels(label_map, mask_values))
    return np.asarray(label_map.labels != 0)


def require_known_foreground(paths: Iterable[Path], mask_values: tuple[MaskValue, ...]) -> None:
    """Raise `AmbiguousMaskError` if the foreground of the masks at `paths` is ambiguous.

    The masks are evaluated as a set, since one file may lack a class or lie inside a tumour.
    Unreadable files are ignored here, and are reported by `read_mask`.
    """

    def summarize(path: Path) -> _MaskSummary | None:
        with suppress(InputError):
            return _summarize_mask(path, mask_values)
        return None

    summaries = [summary for summary in map_in_threads(summarize, sorted({*paths})) if summary]
    if not any(summary.nonzero_label_count for summary in summaries):
        return
    if ambiguity := _find_ambiguity(summaries, mask_values):
        code, cause = ambiguity
        raise AmbiguousMaskError(f"{cause} {_describe_choices(summaries)}", code=code)


def _summarize_mask(path: Path, mask_values: tuple[MaskValue, ...]) -> _MaskSummary:
    """Return the label statistics of the mask file at `path`."""
    label_map = read_label_map(path)
    labels = label_map.labels
    distinct_labels = find_distinct_labels(labels)
    if len(distinct_labels) <= _MAX_LISTED_VALUES:
        counts = np.array([np.count_nonzero(labels == label) for label in distinct_labels])
    else:
        counts = np.unique(labels, return_counts=True)[1]
    fractions = dict(zip(distinct_labels.tolist(), (counts / labels.size).tolist(), strict=True))
    border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    is_instance_map = distinct_labels[counts.argmax()] == 0 and _has_connected_labels(
        labels, len(distinct_labels) - 1
    )
    has_requested_value = bool(mask_values and match_labels(label_map, mask_values))
    return _MaskSummary(path, fractions, np.mean(border != 0), is_instance_map, has_requested_value)


def _has_connected_labels(labels: np.ndarray, label_count: int) -> bool:
    """Return whether the label image `labels` is an instance map, with one label per object.

    `label_count` must be at least `_MIN_INSTANCE_COUNT`, and at least `_MIN_CONNECTED_FRACTION` of
    the labels must each form a single connected component.
    """
    if label_count < _MIN_INSTANCE_COUNT:
        return False
    components = skimage.measure.label(labels, background=0)
    first_pixels = np.unique(components, return_index=True)[1][1:]
    component_counts = np.unique(labels.ravel()[first_pixels], return_counts=True)[1]
    return bool(np.mean(component_counts == 1) >= _MIN_CONNECTED_FRACTION)


def _find_ambiguity(
    summaries: list[_MaskSummary], mask_values: tuple[MaskValue, ...]
) -> tuple[str, str] | None:
    """Return (error code, explanation) if the foreground is ambiguous, or else None."""
    if mask_values:
        if any(summary.has_requested_value for summary in summaries):
            return None
        return "mask_value_not_found", (
            f"No mask has the value {format_truncated_list(mask_values)} (data.mask_values)."
        )
    if any(summary.is_instance_map for summary in summaries):
        return None
    multi_valued = [summary.path for summary in summaries if summary.nonzero_label_count > 1]
    if multi_valued:
        return "multiple_mask_values", (
            f"{len(multi_valued)} of {len(summaries)} masks, such as {multi_valued[0]}, have "
            "several non-zero values, which may denote background, another class or an ignored "
            "region."
        )
    area_fraction = np.mean([1 - summary.label_fractions.get(0, 0) for summary in summaries])
    border_fraction = np.mean([summary.border_fraction for summary in summaries])
    if area_fraction > _MAX_AREA_FRACTION and border_fraction > _MAX_BORDER_FRACTION:
        return "nonzero_mask_background", (
            f"The masks, such as {summaries[0].path}, are non-zero over {area_fraction:.0%} of the "
            f"area and {border_fraction:.0%} of the border, so 0 may be the foreground."
        )
    if inverted_paths := _find_inverted_masks(summaries):
        return "inconsistent_mask_polarity", (
            f"{len(inverted_paths)} of {len(summaries)} masks are non-zero along the whole "
            f"border, unlike the other masks: {format_truncated_list(inverted_paths, 3)}. Save "
            "each inverted mask again with 0 as the background."
        )
    return None


def _find_inverted_masks(summaries: list[_MaskSummary]) -> list[Path]:
    """Return the paths of the masks that appear inverted, having only non-zero border pixels.

    The result is empty unless the other masks in `summaries` have almost no non-zero border pixels.
    """
    object_border_fractions = [
        summary.border_fraction
        for summary in summaries
        if summary.nonzero_label_count and summary.border_fraction < 1
    ]
    if not object_border_fractions:
        return []
    if np.mean(object_border_fractions) > _MAX_OBJECT_BORDER_FRACTION:
        return []
    # A mask without any 0 may be a crop from inside a tumour.
    return [
        summary.path
        for summary in summaries
        if summary.border_fraction == 1 and 0 in summary.label_fractions
    ]


def _describe_choices(summaries: list[_MaskSummary]) -> str:
    """Return text that lists each mask value and pixel fraction, and explains `--mask-value`."""
    totals: Counter[int] = Counter()
    for summary in summaries:
        totals.update(summary.label_fractions)
    # In the nnU-Net layout, a mask is DATASET/labelsTr/CASE.png.
    label_names = read_label_names(summaries[0].path.parent.parent)
    descriptions = []
    for label, total in sorted(totals.items()):
        name_prefix = f"{label_names[label]!r}, " if label in label_names else ""
        descriptions.append(f"{format_label(label)} ({name_prefix}{total / len(summaries):.1%})")
    # The most frequent label is probably the background, so the example uses the second.
    example_label, _ = totals.most_common(2)[-1]
    example = format_option("--mask-value", format_label(example_label))
    return (
        "The mask values, with their fractions of the pixels, are "
        f"{format_truncated_list(descriptions, _MAX_LISTED_VALUES)}. Specify the foreground values "
        f"with --mask-value N[,N] (data.mask_values), as in {example}, or pass --mask none to use "
        "no masks."
    )
