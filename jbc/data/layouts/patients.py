"""Select the grouping that identifies the patients, or list the candidates if several may."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jbc.data.layouts.groupings import FEW_GROUPS, MANY_GROUPS, Grouping, combine_codes
from jbc.data.layouts.instance_indices import find_competing_ids, has_index_name

# The minimum fractions of cases with a repeated value for a plausible and for a conclusive patient
# id. Random numbers in file names rarely repeat this often.
_PLAUSIBLE_REPEAT_FRACTION = 0.1
_CONCLUSIVE_REPEAT_FRACTION = 0.3


class PatientInference(NamedTuple):
    """The result of `infer_patients`. If both fields are empty, the patients are unknown."""

    selected: Grouping | None = None
    """The grouping that identifies the patients, or None if no grouping is conclusive."""
    candidates: tuple[Grouping, ...] = ()
    """The groupings among which the user must choose, if none is selected."""


def infer_patients(groupings: Iterable[Grouping], splits: pd.Series | None) -> PatientInference:
    """Return the grouping that identifies the patients, or else the candidate `groupings`.

    Args:
        groupings: The candidates, in left-to-right order in the path or table.
        splits: The predefined split of each case, if there is one.
    """
    groupings = list(groupings)
    plausible = _deduplicate(g for g in groupings if _can_be_patients(g, splits))
    # Directories S1 to S4 in every class are batches, or the patients of a very small dataset.
    small_groupings = [
        grouping
        for grouping in groupings
        if grouping.is_directory
        and 2 < grouping.count <= FEW_GROUPS
        and grouping.has_digits
        and grouping not in plausible
        and not (grouping.is_pure or grouping.describes_images)
    ]
    if not plausible:
        return PatientInference(candidates=tuple(small_groupings))

    best, is_conclusive = _select_best(plausible)
    # A group with over a third of the cases is a common prefix of some names, not a patient.
    is_imbalanced = best.count >= MANY_GROUPS and 3 * best.sizes.max() > len(best.codes)
    if is_imbalanced and not (best.id_type or best.is_directory):
        is_conclusive = False
    competing_ids = find_competing_ids(best, groupings)
    if is_conclusive and not competing_ids and not has_index_name(best):
        return PatientInference(selected=best)
    candidates = _deduplicate([*small_groupings, *plausible, *competing_ids])
    return PatientInference(candidates=tuple(candidates))


def find_coarser_groupings(patients: Grouping, groupings: Iterable[Grouping]) -> list[Grouping]:
    """Return the `groupings` that are coarser than `patients` and may also be patient ids."""
    return _deduplicate(g for g in groupings if _is_coarser_id(g, patients))


def _is_coarser_id(grouping: Grouping, patients: Grouping) -> bool:
    if grouping.count <= FEW_GROUPS or patients.contains(grouping) or grouping.describes_images:
        return False
    is_pure = grouping.deduplicate_by(patients).is_pure
    if grouping.is_counter and not is_pure and not grouping.contains(patients):
        return False
    if grouping.is_person:
        return True
    if not grouping.contains(patients) or grouping.is_date:
        return False
    if not grouping.has_digits:
        # Values without digits may be surnames or lesion types. Only surnames form this many
        # groups.
        return grouping.count >= 2 * MANY_GROUPS and is_pure
    if grouping.component and grouping.count > (1 - _PLAUSIBLE_REPEAT_FRACTION) * patients.count:
        return False
    is_counter_component = grouping.component is not None and grouping.is_counter
    return is_pure or (FEW_GROUPS * grouping.count >= patients.count and not is_counter_component)


def _select_best(plausible: list[Grouping]) -> tuple[Grouping, bool]:
    """Return the most likely patient grouping in `plausible`, and whether the choice is certain."""
    strongest_type = max(grouping.id_type for grouping in plausible)
    if strongest_type:
        named = [grouping for grouping in plausible if grouping.id_type == strongest_type]
        best = min(named, key=lambda grouping: grouping.count)
    elif pure := [grouping for grouping in plausible if grouping.is_pure]:
        best = pure[0]
    else:
        return _select_best_impure(plausible)
    best_index = plausible.index(best)
    has_alternative = any(
        _is_alternative(other, best, precedes=index < best_index)
        for index, other in enumerate(plausible)
        if other is not best
    )
    return best, _is_conclusive(best) and not has_alternative


def _select_best_impure(plausible: list[Grouping]) -> tuple[Grouping, bool]:
    """Return the most likely patient grouping in `plausible`, and whether the choice is certain.

    No grouping in `plausible` is pure: each has groups that contain several classes. Both tile
    numbers and patients with tiles of several classes produce such groups.
    """
    best, *alternatives = (
        [grouping for grouping in plausible if not grouping.is_counter]
        or [grouping for grouping in plausible if grouping.is_directory]
        or plausible
    )
    # A counter to the right of `best` numbers a patient's images, but a counter to the left of
    # `best` may be the patient id.
    alternatives += plausible[: plausible.index(best)]
    alternatives += [other for other in plausible if other is not best and other.contains(best)]
    alternatives += [other for other in plausible if best.count < min(other.count, MANY_GROUPS)]
    return best, not alternatives and _is_conclusive_across_classes(best)


def _can_be_patients(grouping: Grouping, splits: pd.Series | None) -> bool:
    """Return whether the group sizes and the classes of `grouping` are plausible for patients."""
    labels = grouping.labels
    split_codes = np.zeros_like(labels) if splits is None else pd.factorize(splits)[0]
    if grouping.is_person:
        has_repeats = grouping.compute_repeat_fraction(split_codes) > 0
        return grouping.is_directory or (grouping.count > 1 and has_repeats)
    has_repeats = grouping.compute_repeat_fraction() > 0
    if grouping.count < 2 or not (grouping.is_directory or has_repeats):
        return False
    if grouping.describes_images:
        return False
    if grouping.id_type:
        return grouping.count > FEW_GROUPS or grouping.is_pure

    strata = combine_codes(labels, split_codes)
    stratified_codes = combine_codes(grouping.codes, strata)
    if has_repeats and stratified_codes.max() == strata.max():
        return False  # The class and the split determine the group.
    if grouping.is_pure:
        class_count = len(pd.unique(labels))
        if has_repeats and grouping.count <= class_count:
            return False
        # In Cancer7 and Non-Cancer7, the token "Non" is shared by a class, not by a patient.
        is_repeated = np.bincount(stratified_codes)[stratified_codes] > 1
        is_class_token = (
            grouping.sizes.max() >= MANY_GROUPS
            and len(np.unique(grouping.codes[is_repeated])) < class_count
        )
        if is_class_token and not grouping.is_directory:
            return False
    elif grouping.count <= FEW_GROUPS:
        return grouping.is_directory and grouping.is_counter and grouping.names[0].isdigit()

    # File numbering restarts in each class and split, so only repeats within a stratum count.
    repeat_fraction = grouping.compute_repeat_fraction(strata)
    return (
        grouping.is_directory
        or repeat_fraction >= _PLAUSIBLE_REPEAT_FRACTION
        or (grouping.purity > 0.9 and repeat_fraction * len(labels) >= FEW_GROUPS)
        or (grouping.compute_repeat_fraction(split_codes) > 0.9 and not grouping.is_counter)
    )


def _deduplicate(groupings: Iterable[Grouping]) -> list[Grouping]:
    """Return one of `groupings` per distinct partition, choosing the highest `_rank_evidence`."""
    by_partition: dict[bytes, Grouping] = {}
    for grouping in groupings:
        key = pd.factorize(grouping.codes)[0].tobytes()
        if key not in by_partition or _rank_evidence(grouping) > _rank_evidence(by_partition[key]):
            by_partition[key] = grouping
    return list(by_partition.values())


def _rank_evidence(grouping: Grouping) -> tuple[int, ...]:
    """Return a sort key for the evidence that `grouping` identifies patients.

    In descending priority, the key compares the `id_type`, and whether the grouping is a directory
    level, a whole column, or an id with a constant prefix.
    """
    members = grouping.component.members if grouping.component else ()
    is_variable = [len(member.unique_values) > 1 for member in members]
    has_constant_prefix = bool(members) and is_variable[-1] and not any(is_variable[:-1])
    return grouping.id_type, grouping.is_directory, not grouping.component, has_constant_prefix


def _is_conclusive(best: Grouping) -> bool:
    """Return whether `best` has enough evidence to be used as the patients without `--patient`.

    `best` must have an `id_type`, or groups that each contain mostly one class.
    """
    if best.id_type or best.is_directory:
        return True
    if not best.component or best.is_date:
        return False
    if best.compute_repeat_fraction(best.labels) < _CONCLUSIVE_REPEAT_FRACTION:
        return False
    return best.count > FEW_GROUPS if best.has_digits else best.count >= MANY_GROUPS


def _is_conclusive_across_classes(best: Grouping) -> bool:
    """Return whether `best`, whose groups mix classes, can be used without `--patient`."""
    if not best.component or best.column or best.is_date:
        return False
    if best.is_counter:
        is_numeric = all(name.isdigit() for name in best.names)
        min_count = FEW_GROUPS + 1 if is_numeric else MANY_GROUPS
        return best.is_directory and best.count >= min_count
    # Two-digit values such as ages and minutes also repeat in every class.
    has_short_names = max(map(len, best.names)) < 3
    has_repeats = best.compute_repeat_fraction(best.labels) >= _CONCLUSIVE_REPEAT_FRACTION
    if not (best.is_directory or (has_repeats and not has_short_names)):
        return False
    return best.count >= MANY_GROUPS and (best.has_digits or not best.spans_all_classes)


def _is_alternative(other: Grouping, best: Grouping, precedes: bool) -> bool:
    """Return whether `other` is as likely as `best` to identify the patients.

    `precedes` is whether `other` is to the left of `best` in the path or table.
    """
    if best.contains(other):
        return not best.id_type and other.is_pure and not _is_subdivision(other, best)
    if other.contains(best):
        if best.is_person:
            is_similar = other.is_pure or FEW_GROUPS * other.count >= best.count
            return other.has_digits and other.count > FEW_GROUPS and is_similar
        # The directories B_1 and M_1 are two patients, although they share the number 1.
        return not (best.is_directory and other.is_counter and _is_same_level(other, best))
    if other.is_pure or other.id_type:
        if best.is_directory and best.has_digits and other.is_counter_within(best):
            return False  # `other` numbers the files in each directory.
        has_repeats = other.compute_repeat_fraction() > 0
        return has_repeats and (other.is_directory or other.count > FEW_GROUPS)
    # `best` may be a slice index, which is pure if all tumours lie at a similar depth.
    if best.id_type or not precedes:
        return False
    min_count = FEW_GROUPS + 1 if other.is_directory and other.has_digits else MANY_GROUPS
    return other.count >= min_count and (other.is_directory or not other.is_counter)


def _is_subdivision(finer: Grouping, best: Grouping) -> bool:
    """Return whether `finer` identifies the slides, series or files within each group of `best`."""
    if not best.has_digits or not finer.component or not best.component:
        return False
    if not finer.compute_repeat_fraction():
        return not _is_same_level(finer, best)
    if best.is_directory:
        return not finer.is_directory
    extends_prefix = len(finer.component.slots) > 1 and best.component.slots[0] == 0
    return _is_same_level(finer, best) and extends_prefix and not finer.is_directory


def _is_same_level(first: Grouping, second: Grouping) -> bool:
    """Return whether both groupings are components of the same directory name or file name."""
    if not (first.component and second.component):
        return False
    return first.component.level == second.component.level
