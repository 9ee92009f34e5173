"""Detect a slice, tile or frame index that would otherwise be inferred as the patient id."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jbc.data.layouts.groupings import FEW_GROUPS, Grouping

_NUMBERED_NAME = re.compile(r"(\D*)(\d{1,9})(\D*)")
_INDEX_PREFIX = re.compile(r"(.*[\W_])?(slice|slc|sl|tile|patch|frame|instance|z)[\W_]*")
_GENERIC_PREFIX = re.compile(r"(.*[\W_])?(image|img|im|scan|[fist])?[\W_]*")
_SPECIMEN_PREFIX = re.compile(r".*(slide|wsi|sample|specimen|study|exam|series|video|clip)[\W_]*")
# The median gap between an index's values is at most this many steps.
_MAX_INDEX_GAP = 3
# Numbers with a common step of this size are pixel coordinates.
_MIN_COORDINATE_STEP = 16


def find_competing_ids(candidate: Grouping, groupings: Sequence[Grouping]) -> list[Grouping]:
    """Return the `groupings` that would be the patients if `candidate` were an instance index.

    An index resembles a patient id if each class has a different range of slice numbers, and the
    patients are numbered within each class.
    """
    if not _can_be_index(candidate):
        return []
    return [
        grouping
        for grouping in groupings
        if _can_be_crossed_id(grouping, candidate) and not _is_index_within(grouping, candidate)
    ]


def has_index_name(grouping: Grouping) -> bool:
    """Return whether `grouping` may be an instance index and has names such as `slice40`."""
    return _has_prefix(grouping, _INDEX_PREFIX) and _can_be_index(grouping)


def _can_be_index(grouping: Grouping) -> bool:
    """Return whether `grouping` may be a slice, tile or frame index.

    The names of an index are a dense range of numbers, in which consecutive numbers mostly have
    the same class.
    """
    numbers = _parse_numbers(grouping)
    if numbers is None or grouping.id_type or _has_prefix(grouping, _SPECIMEN_PREFIX):
        return False
    if grouping.is_directory and not _has_prefix(grouping, _INDEX_PREFIX):
        return False
    gaps = np.diff(np.sort(numbers))
    is_dense = np.median(gaps) <= _MAX_INDEX_GAP * np.gcd.reduce(gaps)
    return bool(is_dense) and not _has_interleaved_classes(grouping, numbers)


def _has_interleaved_classes(grouping: Grouping, numbers: np.ndarray) -> bool:
    """Return whether groups sorted by `numbers` alternate in class about as in a random order.

    If `numbers` are a slice index, each class occupies a contiguous range, so changes are rare.
    """
    if not grouping.is_pure:
        return False
    class_counts = pd.crosstab(grouping.codes, grouping.labels).to_numpy()[: grouping.count]
    classes = class_counts.argmax(axis=1)[np.argsort(numbers)]
    change_count = np.count_nonzero(np.diff(classes))
    expected_count = len(classes) * (1 - np.sum((np.bincount(classes) / len(classes)) ** 2))
    return bool(change_count >= len(np.unique(classes)) and change_count > expected_count / 2)


def _can_be_crossed_id(grouping: Grouping, candidate: Grouping) -> bool:
    """Return whether `grouping` may be patient ids, with `candidate` an index shared by patients.

    Neither grouping may be nested in the other.
    """
    if grouping.count <= 2 or grouping.compute_repeat_fraction(grouping.labels) < 0.5:
        return False
    if grouping.contains(candidate) or candidate.contains(grouping):
        return False
    if grouping.describes_images or _has_prefix(grouping, _INDEX_PREFIX):
        return False
    if _has_several_variable_slots(grouping):
        return False
    if grouping.count <= FEW_GROUPS:
        return grouping.is_counter
    numbers = _parse_numbers(grouping)
    return numbers is None or np.gcd.reduce(np.diff(numbers)) < _MIN_COORDINATE_STEP


def _is_index_within(grouping: Grouping, candidate: Grouping) -> bool:
    """Return whether `grouping` is an image index within each group of `candidate`."""
    if _has_prefix(candidate, _INDEX_PREFIX):
        return False
    numbers = _parse_numbers(candidate)
    is_gapless = numbers is not None and len(np.unique(np.diff(np.sort(numbers)))) == 1
    # Patients may be numbered serially across classes: 1 to 12 benign, and 13 to 24 malignant.
    is_serial = is_gapless and candidate.purity == 1
    if is_serial and candidate.is_counter:
        return True
    if not grouping.is_counter_within(candidate):
        return False
    return is_serial or not _has_prefix(candidate, _GENERIC_PREFIX)


def _has_several_variable_slots(grouping: Grouping) -> bool:
    components = grouping.component.subcomponents if grouping.component else []
    return (
        len({component.slots[-1] for component in components if len(component.unique_values) > 1})
        > 1
    )


def _has_prefix(grouping: Grouping, prefix: re.Pattern[str]) -> bool:
    match = _NUMBERED_NAME.fullmatch(grouping.names[0])
    return bool(match and prefix.fullmatch(match[1]))


def _parse_numbers(grouping: Grouping) -> np.ndarray | None:
    """Return the number in each of `grouping.names`, or None unless only the numbers differ."""
    matches = [match for name in grouping.names if (match := _NUMBERED_NAME.fullmatch(name))]
    affixes = {(match[1], match[3]) for match in matches}
    if grouping.count < 2 or len(matches) < grouping.count or len(affixes) > 1:
        return None
    return np.array([int(match[2]) for match in matches])
