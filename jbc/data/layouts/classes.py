"""Infer which path components contain the class label and the predefined split."""

import re
from pathlib import Path

import pandas as pd

from jbc.data.class_semantics import find_diseased_classes, find_negation_pair, infer_diagnoses
from jbc.data.dataset import DataOptions
from jbc.data.labels import MAX_CLASSES, normalize_spelling, parse_split_name
from jbc.data.layouts.components import PARENT_LEVEL, PathComponent, PathLayout
from jbc.data.layouts.groupings import FEW_GROUPS, MANY_GROUPS, Grouping
from jbc.errors import InputError, format_truncated_list

# A level with more directories than this, and no recognized names, is more likely to be patients.
_MAX_UNRECOGNIZED_CLASSES = 10


def find_split_level(layout: PathLayout) -> PathComponent | None:
    """Return the first directory level that contains a split name such as `train` or `test`."""
    for level in layout.levels:
        names = level.unique_values
        if level.level >= 0 and len(names) <= MANY_GROUPS and any(map(parse_split_name, names)):
            return level
    return None


def resolve_split_level(root: Path, layout: PathLayout, paths: pd.Series) -> PathComponent | None:
    """Return the directory level of `layout` that contains the split names, or None.

    Raises:
        InputError: If an image is outside the split directories. The message quotes `root` and the
            relative `paths` of such images.
    """
    level = find_split_level(layout)
    if not level:
        return None
    has_split = level.values.isin(
        [name for name in level.values.unique() if parse_split_name(name)]
    )
    if not has_split.all():
        raise InputError(
            f"{root} has train, validation and test directories, but {(~has_split).sum()} images "
            f"are outside the split directories: {format_truncated_list(paths[~has_split])}. "
            "Move or remove the listed images, or select images with --pattern.",
            code="images_outside_splits",
        )
    return level


def find_label_components(
    layout: PathLayout, split_level: PathComponent | None, options: DataOptions
) -> list[PathComponent]:
    """Return every component of `layout` that may contain the class label.

    Components with recognized class names are preferred at any position in the path, and
    directories are preferred to file names. Several results mean that the label is ambiguous.
    """
    directories = [
        level for level in layout.levels if level.is_directory and level is not split_level
    ]
    varying = [level for level in directories if len(level.unique_values) > 1]
    if recognized := _select_recognized(varying, options):
        # In P7/0 the class is last, but in A/0 the class may be A, and 0 may be a patient.
        ancestors = (
            [] if _has_diagnosis_words(recognized[0]) else varying[: varying.index(recognized[0])]
        )
        alternatives = [
            level for level in ancestors if _can_be_classes(level, FEW_GROUPS) and all(level.values)
        ]
        return _drop_subdivisions([*alternatives, *recognized])

    unrecognized = [
        level
        for index, level in enumerate(varying)
        if level.level != PARENT_LEVEL
        and _can_be_classes(level, _MAX_UNRECOGNIZED_CLASSES)
        and (index == 0 or not _to_grouping(level).is_counter)
    ]
    # Digits in a file name are excluded, because tile indices 0 and 1 resemble class codes.
    name_components = [
        component
        for component in layout.components
        if not component.is_directory
        and not component.members
        and not "".join(component.unique_values[:3]).isdigit()
    ]
    if recognized := _select_recognized(name_components, options):
        return _drop_subdivisions([*unrecognized[:1], *recognized])

    constant = [level for level in directories if len(level.unique_values) == 1]
    for level in constant:
        if level.unique_values[0].isalpha() and infer_diagnoses(level.unique_values):
            return [level]
    return _drop_subdivisions(unrecognized) or varying[:1] or constant[:1]


def has_diagnosis_names(component: PathComponent) -> bool:
    """Return whether the values of `component` are diagnoses, as words or as codes such as B/M."""
    names = component.unique_values
    is_coded = bool(find_diseased_classes(names) or find_negation_pair(names))
    return _has_diagnosis_words(component) or (is_coded and not _is_numbered(component))


def _select_recognized(
    components: list[PathComponent], options: DataOptions
) -> list[PathComponent]:
    """Return the `components` whose values are recognized as class names.

    In descending priority, a component is recognized by the classes named in `options`, by
    diagnosis words, or by diagnosis codes such as B/M.
    """
    candidates = [c for c in components if 1 < len(c.unique_values) <= MAX_CLASSES]
    # Among the components with diagnoses, only those that label the most images are considered.
    missing_counts = {c: (c.values == "").sum() for c in candidates if has_diagnosis_names(c)}
    min_missing = min(missing_counts.values(), default=0)
    candidates = [c for c in candidates if missing_counts.get(c, 0) <= min_missing]

    classes = {normalize_spelling(name) for name in (*options.classes, options.positive) if name}
    requested = [
        component
        for component in candidates
        if classes and classes <= set(map(normalize_spelling, component.unique_values))
    ]
    with_words = [component for component in candidates if _has_diagnosis_words(component)]
    with_codes = [component for component in candidates if has_diagnosis_names(component)]
    return [c for c in with_words if c in requested] or requested or with_words or with_codes


def _has_diagnosis_words(component: PathComponent) -> bool:
    if _is_numbered(component):
        return False
    return any(infer_diagnoses([name]) for name in component.unique_values)


def _is_numbered(component: PathComponent) -> bool:
    """Return whether `component` has serial names such as `tumor_001`, which are not classes."""
    stems = {re.sub(r"\d+", "", name.casefold()) for name in component.unique_values}
    return len(component.unique_values) > max(FEW_GROUPS, len(stems))


def _can_be_classes(level: PathComponent, max_classes: int) -> bool:
    grouping = _to_grouping(level)
    return grouping.count <= max_classes and not (grouping.is_person or grouping.describes_images)


def _drop_subdivisions(components: list[PathComponent]) -> list[PathComponent]:
    """Return `components` without any component that subdivides the groups of an earlier component.

    For example, subtypes and patients subdivide classes.
    """
    groupings = [_to_grouping(component) for component in components]
    return [
        component
        for index, component in enumerate(components)
        if not any(earlier.contains(groupings[index]) for earlier in groupings[:index])
    ]


def _to_grouping(component: PathComponent) -> Grouping:
    """Return `component` as a `Grouping` in which all paths without a value form one group."""
    values = component.values.replace("", "/")
    return Grouping(values, pd.factorize(values)[0], component)
