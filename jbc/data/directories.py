"""Read a directory tree whose paths encode each image's class, patient and predefined split."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.ambiguity import (
    NO_PATIENTS_READING,
    build_ambiguity_error,
    format_class_counts,
    format_option,
    format_patient_count,
)
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.labels import encode_labels, parse_split_name
from jbc.data.layouts.classes import find_label_components, has_diagnosis_names, resolve_split_level
from jbc.data.layouts.components import PARENT_LEVEL, PathComponent, PathLayout
from jbc.data.layouts.groupings import Grouping
from jbc.data.layouts.patients import PatientInference, infer_patients
from jbc.data.layouts.patterns import match_pattern
from jbc.errors import InputError, format_truncated_list
from jbc.io.dicom import read_identity


def read_class_directories(root: Path, images: list[Path], options: DataOptions) -> Dataset:
    """Return one case per image under `root`, parsed with `options.pattern` or an inferred pattern.

    Raises:
        InputError: If several patterns match the paths. The message lists the patterns.
    """
    paths = pd.Series([image.relative_to(root).as_posix() for image in images])
    if options.pattern:
        return _read_with_pattern(root, paths, options.pattern)
    layout = PathLayout(paths)
    split = resolve_split_level(root, layout, paths)
    if options.task == "masks":
        return _read_without_classes(root, paths, layout, split, options)
    label_candidates: list[PathComponent | None] = [*find_label_components(layout, split, options)]
    inferences = {
        label: _infer_patient_component(layout, label, split, images, options)
        for label in label_candidates or [None]
    }
    label, inference = next(iter(inferences.items()))
    if len(inferences) > 1 or inference.candidates:
        raise _build_layout_error(root, paths, layout, split, inferences)

    patient = inference.selected.component if inference.selected else None
    components = {"label": label, "part": split, "patient": patient}
    fields = _get_field_values(components)
    if inference.selected:
        fields["patient"] = inference.selected.values
    dataset = _build_dataset(root, paths, pd.DataFrame(fields, paths.index, dtype=str))
    if fields:
        dataset = dataset.add_note(_describe_pattern(layout.build_pattern(components)))
    if patient:
        dataset = _add_patient_source_note(dataset, patient.description)
    return dataset


def infer_path_patients(root: Path, paths: pd.Series, options: DataOptions) -> pd.Series:
    """Return the patient id parsed from each of `paths`, or "" if unknown.

    The paths do not need to contain class labels.
    """
    if options.pattern:
        fields = extract_pattern_fields(options.pattern, paths, root)
        return fields.reindex(index=paths.index, columns=["patient"])["patient"].fillna("")
    layout = PathLayout(paths)
    split = resolve_split_level(root, layout, paths)
    label = _find_diagnosis_component(layout, split, options)
    labels = encode_labels(label.values if label else pd.Series("", paths.index))
    groupings = _list_groupings(layout, label, split, labels)
    selected, candidates = infer_patients(groupings, split.values if split else None)
    if not (selected or label):
        # Without class directories, a directory level is used as the patient id if no other level
        # varies and the directory names are not image properties such as views.
        levels = [
            grouping
            for grouping in groupings
            if grouping.is_directory and grouping.count > 1 and not grouping.describes_images
        ]
        if len(levels) == 1 and all(candidate is levels[0] for candidate in candidates):
            selected = levels[0]
    return selected.values if selected else pd.Series("", paths.index)


def extract_pattern_fields(pattern: str, paths: pd.Series, source: Path) -> pd.DataFrame:
    """Return the fields of the `paths` that match `pattern`, with canonical split names.

    `source` names the directory or table in error messages.
    """
    fields = match_pattern(pattern, paths)
    if not len(fields):
        raise InputError(
            f"No path in {source} matches the pattern {pattern}. Change --pattern to match paths "
            f"such as {format_truncated_list(paths, 3)}.",
            code="pattern_mismatch",
        )
    if "part" not in fields:
        return fields
    invalid_names = [name for name in fields["part"].unique() if not parse_split_name(name)]
    if invalid_names:
        raise InputError(
            f"{{part}} in the pattern {pattern} must be train, validation or test, not "
            f"{format_truncated_list(invalid_names)}.",
            code="invalid_split_name",
        )
    return fields.assign(part=_parse_split_names(fields["part"]))


def has_header_patients(files: Iterable[Path], options: DataOptions) -> bool:
    """Return whether `options.header_patients` is set and all `files` have a DICOM patient id."""
    identities = (read_identity(file) for file in files)
    return options.header_patients and all(identity and identity.patient for identity in identities)


def _read_with_pattern(root: Path, paths: pd.Series, pattern: str) -> Dataset:
    """Return a data set of the `paths` that match `pattern`, with a note on excluded paths."""
    fields = extract_pattern_fields(pattern, paths, root)
    dataset = _build_dataset(root, paths[fields.index], fields).add_note(_describe_pattern(pattern))
    unmatched_paths = paths.drop(fields.index)
    if unmatched_paths.empty:
        return dataset
    note = f"{len(unmatched_paths)} images do not match the pattern and are excluded."
    # A DICOM file's path may contain a patient's name, and is not pseudonymised yet.
    if not any(read_identity(root / path) for path in unmatched_paths[:3]):
        note += f" {format_truncated_list(unmatched_paths, 3)}"
    return dataset.add_note(note)


def _read_without_classes(
    root: Path,
    paths: pd.Series,
    layout: PathLayout,
    split: PathComponent | None,
    options: DataOptions,
) -> Dataset:
    """Return a segmentation data set of `paths`, for which class labels are optional.

    Diagnosis names in the paths become labels, so that `--classes` can filter the cases.
    """
    label = _find_diagnosis_component(layout, split, options)
    patients = infer_path_patients(root, paths, options)
    fields = _get_field_values({"label": label, "part": split}) | {"patient": patients}
    dataset = _build_dataset(root, paths, pd.DataFrame(fields, dtype=str))
    if (patients == "").all():
        return dataset
    return _add_patient_source_note(dataset, f"the paths, as {patients[0]} from {paths[0]}")


def _add_patient_source_note(dataset: Dataset, source: str) -> Dataset:
    """Return `dataset` with a note that names `source` as the origin of the patient ids.

    The note is stored in both `notes` and `patient_source_note`.
    """
    note = f"The patients are taken from {source}."
    return replace(dataset.add_note(note), patient_source_note=note)


def _build_dataset(root: Path, paths: pd.Series, fields: pd.DataFrame) -> Dataset:
    """Return a data set with one case for each of `paths`, and `fields` as further columns."""
    cases = pd.DataFrame({"id": paths, "path": paths, "label": "", "patient": ""}).assign(**fields)
    if "part" in fields:
        cases["part"] = _parse_split_names(cases["part"])
    cases = cases.reset_index(drop=True)
    return Dataset("$instances in class directories", cases, root, from_directories=True)


def _describe_pattern(pattern: str) -> str:
    return f"The paths are read as {format_option('--pattern', pattern)}."


def _parse_split_names(names: pd.Series) -> pd.Series:
    return names.map({name: parse_split_name(name) for name in names.unique()})


def _get_field_values(components: Mapping[str, PathComponent | None]) -> dict[str, pd.Series]:
    return {field: component.values for field, component in components.items() if component}


def _find_diagnosis_component(
    layout: PathLayout, split: PathComponent | None, options: DataOptions
) -> PathComponent | None:
    """Return the first candidate label component whose values are diagnosis names, or None."""
    return next(filter(has_diagnosis_names, find_label_components(layout, split, options)), None)


def _infer_patient_component(
    layout: PathLayout,
    label: PathComponent | None,
    split: PathComponent | None,
    images: list[Path],
    options: DataOptions,
) -> PatientInference:
    """Return the selected or candidate patient components, with `label` as the class component."""
    if options.has_independent_cases:
        return PatientInference()
    labels = encode_labels(label.values if label else pd.Series("", range(len(images))))
    groupings = _list_groupings(layout, label, split, labels)
    inference = infer_patients(groupings, split.values if split else None)
    # An ambiguity is irrelevant with one class, which cannot be trained on, or with DICOM ids.
    if inference.candidates and (not labels.any() or has_header_patients(images, options)):
        return PatientInference()
    return inference


def _list_groupings(
    layout: PathLayout, label: PathComponent | None, split: PathComponent | None, labels: np.ndarray
) -> list[Grouping]:
    """Return one `Grouping` of the images per path component that could contain patient ids."""
    groupings = []
    for component in layout.components:
        if component in (label, split) or not _can_share_pattern(component, label):
            continue
        values = component.values
        if label and component.level == PARENT_LEVEL:
            # An image directly inside its class directory has no patient directory.
            values = values.mask(values == label.values, "")
        groupings.append(Grouping(values, labels, component))
    return groupings


def _can_share_pattern(component: PathComponent, label: PathComponent | None) -> bool:
    """Return whether one `--pattern` can extract both `component` and `label`."""
    if not label or component.level != label.level:
        return True
    if label.is_full_name:
        return False
    return component.is_full_name or component.separators == label.separators


def _build_layout_error(
    root: Path,
    paths: pd.Series,
    layout: PathLayout,
    split: PathComponent | None,
    inferences: Mapping[PathComponent | None, PatientInference],
) -> InputError:
    """Return an error that lists each plausible `--pattern` with class and patient counts."""
    choices = {}
    for label, (selected, candidates) in inferences.items():
        for grouping in dict.fromkeys([*candidates, selected, None]):
            patient = grouping.component if grouping else None
            pattern = layout.build_pattern({"label": label, "part": split, "patient": patient})
            fields = match_pattern(pattern, paths)
            fields = fields.reindex(columns=["label", "patient"], fill_value="")
            counts = [format_class_counts(fields["label"]), format_patient_count(fields["patient"])]
            if len(fields) < len(paths):
                counts.append(f"{len(paths) - len(fields)} images excluded")
            choices[format_option("--pattern", pattern)] = "; ".join(counts)
    if len(inferences) > 1:
        return build_ambiguity_error(
            f"The paths in {root} have {len(inferences)} components that could be the class label.",
            choices,
            code="ambiguous_path_layout",
        )
    return build_ambiguity_error(
        f"The paths in {root}, such as {paths[0]}, do not identify the patients unambiguously.",
        choices | NO_PATIENTS_READING,
        code="ambiguous_path_patients",
    )
