"""Read a prepared TFDS image-classification dataset, inferring the role of each feature."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow_datasets as tfds

from jbc.data.breakhis import parse_breakhis_patients
from jbc.data.csv.columns import LABEL_HEADERS, PATIENT_HEADERS, SPECIMEN_HEADERS
from jbc.data.csv.parsing import normalize_column_name
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.labels import SPLIT_NAMES
from jbc.data.tfds.export import export_images, get_original_files
from jbc.data.tfds.prepared import find_prepared
from jbc.errors import InputError, format_suggestion, format_truncated_list

Features = dict[str, tfds.features.FeatureConnector]
"""The leaf features of a TFDS dataset, keyed by storage key, such as "meta/patient_id"."""
_LABEL_NAMES = (*LABEL_HEADERS, "pathology")
_FILE_NAME_NAMES = ("file name", "filename", "image/filename", "path", "file", "id")
_DIAGNOSES_BY_SEVERITY = ("malignant", "benign")
_CBIS_DDSM = "curated_breast_imaging_ddsm"


def read_tfds(name: str, options: DataOptions) -> Dataset | Path:
    """Export the images of the dataset `name` to the cache, and return the `Dataset`.

    For a dataset from `jbc.data.tfds.builders`, the result is instead the path of the restored
    source directory, which the BreaKHis or MIAS reader then reads.
    """
    info = find_prepared(name).info
    source = f"tfds:{info.full_name}"
    single_features: Features = {}
    sequence_features: Features = {}
    for key, feature, in_sequence in _iter_leaf_features(info.features):
        (sequence_features if in_sequence else single_features)[key] = feature
    supervised_keys = [
        key if isinstance(key, str) else "" for key in info.supervised_keys or ("", "")
    ]
    image_key = _choose_image_key(single_features, supervised_keys[0], source)
    if get_original_files(info) is not None:
        return export_images(info, image_key, False, ["file_name"])[0]

    all_features = single_features | sequence_features
    metadata = {key: feature for key, feature in all_features.items() if _is_metadata(feature)}
    scalar_keys = [key for key in metadata if key in single_features]
    label_key = _choose_label_key(metadata, single_features, supervised_keys[1], options, source)
    patient_key = _choose_patient_key(scalar_keys, options, source)
    is_float = single_features[image_key].np_dtype == np.float32
    root, examples = export_images(info, image_key, is_float, metadata)
    if not examples:
        raise InputError(f"{source} has no examples.", code="empty_dataset")

    def read_column(key: str) -> pd.Series:
        feature = metadata[key]
        return pd.Series([_format_value(feature, row["values"][key], key) for row in examples])

    cases = pd.DataFrame(examples, columns=["path", "split"]).assign(label=read_column(label_key))
    file_name_key = _find_key(scalar_keys, _FILE_NAME_NAMES)
    file_names = read_column(file_name_key) if file_name_key else cases["path"]
    cases["id"] = file_names if file_names.is_unique and file_names.all() else cases["path"]
    if patient_key:
        cases["patient"] = read_column(patient_key)
        note = f"The labels are the feature '{label_key}', the patients '{patient_key}'."
    else:
        cases["patient"] = parse_breakhis_patients(file_names).fillna("")
        note = f"The labels are the feature '{label_key}'."
    dataset = Dataset(f"images of {source}", cases, root).add_note(note)
    if not patient_key:
        specimen_keys = [key for key in scalar_keys if _find_key([key], SPECIMEN_HEADERS)]
        dataset = _add_surrogate_patients(
            dataset, info.name, file_names, map(read_column, specimen_keys)
        )
    return _apply_splits(_drop_unlabelled(dataset, source))


def _iter_leaf_features(
    feature: Any, key: str = "", in_sequence: bool = False
) -> Iterator[tuple[str, Any, bool]]:
    """Yield (storage key, leaf feature, whether inside a `Sequence`) for each leaf of `feature`."""
    if isinstance(feature, tfds.features.FeaturesDict):
        for name, child in feature.items():
            yield from _iter_leaf_features(child, f"{key}/{name}".removeprefix("/"), in_sequence)
    elif isinstance(feature, tfds.features.Sequence):
        yield from _iter_leaf_features(feature.feature, key, in_sequence=True)
    else:
        yield key, feature, in_sequence


def _is_metadata(feature: Any) -> bool:
    """Return whether `feature` is a scalar class label, string or integer."""
    is_scalar = isinstance(feature, tfds.features.Tensor) and feature.shape == ()
    return is_scalar and np.dtype(feature.np_dtype).kind != "f"


def _find_key(keys: Iterable[str], names: Iterable[str]) -> str | None:
    """Return the key in `keys` that matches the earliest of `names`, or None.

    A name matches a whole key, or the key's last "/"-separated component.
    """
    keys_by_name = {normalize_column_name(key.rpartition("/")[2]): key for key in keys}
    keys_by_name |= {normalize_column_name(key.replace("/", " ")): key for key in keys}
    for name in names:
        if key := keys_by_name.get(normalize_column_name(name.replace("/", " "))):
            return key
    return None


def _resolve_key(keys: list[str], name: str, source: str) -> str:
    """Return the key that matches `name`. Raise `InputError` if there is none."""
    if key := _find_key(keys, [name]):
        return key
    raise InputError(
        f"{source} has no feature '{name}'. {format_suggestion(name, keys)}",
        code="unknown_tfds_feature",
    )


def _choose_image_key(features: Features, supervised_key: str, source: str) -> str:
    """Return `supervised_key`, or else "image", or else the key of the only `Image` feature."""
    keys = [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]
    if key := _find_key(keys, [supervised_key, "image"]):
        return key
    if len(keys) == 1:
        return keys[0]
    raise InputError(
        f"{source} must have exactly one Image feature, or supervised_keys that select an Image "
        f"feature, but has {len(keys)} Image features among {format_truncated_list(features)}.",
        code="ambiguous_image_feature",
    )


def _choose_label_key(
    metadata: Features,
    single_features: Features,
    supervised_key: str,
    options: DataOptions,
    source: str,
) -> str:
    """Return the key of the label feature.

    The precedence is `--label`, `supervised_key`, `_LABEL_NAMES`, and the only `ClassLabel`
    feature.
    """
    if options.label_column:
        return _resolve_key(list(metadata), options.label_column, source)
    if key := _find_key(metadata, [supervised_key, *_LABEL_NAMES]):
        return key
    class_keys = [
        key
        for key, feature in single_features.items()
        if isinstance(feature, tfds.features.ClassLabel)
    ]
    if len(class_keys) == 1:
        return class_keys[0]
    raise InputError(
        f"The label feature of {source} is ambiguous. Pass --label NAME. The class, text "
        f"and integer features are {format_truncated_list(metadata) or 'none'}.",
        code="ambiguous_label_feature",
    )


def _choose_patient_key(keys: list[str], options: DataOptions, source: str) -> str | None:
    if options.patient_column:
        return _resolve_key(keys, options.patient_column, source)
    return _find_key(keys, PATIENT_HEADERS)


def _format_value(feature: Any, values: list[Any], key: str) -> str:
    """Return one example's `values` of `feature` as a single string, or "" if all are missing.

    If the values are the diagnoses of several lesions, the result is the most severe diagnosis.
    Other conflicting values raise an `InputError` that names `key`.
    """
    if isinstance(feature, tfds.features.ClassLabel):
        indices = sorted(value for value in set(values) if value >= 0)
        names = [feature.int2str(index) if feature.num_classes else str(index) for index in indices]
    else:
        names = sorted({str(value).strip() for value in values} - {"-1"})
    if len(names) < 2:
        return names[0] if names else ""
    for diagnosis in _DIAGNOSES_BY_SEVERITY:
        for name in names:
            if name.casefold().startswith(diagnosis):
                return name
    raise InputError(
        f"An image has several values of '{key}' ({format_truncated_list(names)}), but exactly one "
        "is required.",
        code="multivalued_tfds_feature",
    )


def _add_surrogate_patients(
    dataset: Dataset, name: str, file_names: pd.Series, specimen_columns: Iterable[pd.Series]
) -> Dataset:
    """Return `dataset` with specimen ids as patient ids, unless patient ids are already present.

    The ids come from the first of `specimen_columns` that has repeated values.
    """
    if name == _CBIS_DDSM:  # Its patches are named STUDY/SERIES/PATCH.
        specimen_columns = [file_names.str.split("/").str[0]]
    specimen_ids = next(
        (ids for ids in specimen_columns if ids[ids != ""].duplicated().any()), None
    )
    if specimen_ids is None or dataset.cases["patient"].any():
        return dataset
    return dataset.assign(patient=specimen_ids).add_note(
        "The dataset has no patient ids, so each slide or mammogram is treated as one patient. If "
        "a patient has several, data leakage inflates the scores of a new split."
    )


def _drop_unlabelled(dataset: Dataset, source: str) -> Dataset:
    has_label = (dataset.cases["label"] != "").to_numpy()
    if not has_label.any():
        raise InputError(
            f"No example of {source} has a label. Select another feature with --label NAME.",
            code="empty_label_column",
        )
    if has_label.all():
        return dataset
    note = f"{np.sum(~has_label)} images have no label and are excluded."
    return dataset.take(has_label).add_note(note)


def _apply_splits(dataset: Dataset) -> Dataset:
    """Return `dataset` with the TFDS splits as `part`, if a training and a held-out split exist."""
    splits = dataset.cases.pop("split")
    parts = splits.str.casefold().map(SPLIT_NAMES)
    if parts.nunique() < 2 or not (parts == "train").any():
        if splits.nunique() < 2:
            return dataset
        names = format_truncated_list(splits.unique())
        return dataset.add_note(f"The dataset's splits ({names}) are pooled and split again.")
    dataset = dataset.assign(part=parts).take(parts.notna().to_numpy())
    if excluded := format_truncated_list(splits[parts.isna()].unique()):
        return dataset.add_note(f"These splits of the dataset are excluded: {excluded}.")
    return dataset
