"""Load a labelled data set for external validation, excluding the model's training patients."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from jbc.config.resolution import derive_data_values, load_and_summarise
from jbc.config.schema import Config
from jbc.data.bags import BAG_KEYWORDS
from jbc.data.clinical.training import build_subgroups, get_covariates
from jbc.data.csv.parsing import has_column, is_table_file, normalize_column_name
from jbc.data.csv.unlabelled import read_covariate_columns
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.instance_handlers import add_row_fingerprints
from jbc.data.load import DataSource
from jbc.data.read import is_breakhis
from jbc.data.sources.spec import InputSpec
from jbc.data.vectors.provenance import require_provenance
from jbc.encoders.feature_set import FeatureSet
from jbc.errors import InputError, format_truncated_list
from jbc.model.clinical_regression import add_clinical_features
from jbc.model.input_adapters import create_input_adapter
from jbc.model.model import SINGLETON_BAGS_WARNING, Model
from jbc.runtime.ragged import RaggedArray
from jbc.splitting.training_record import MatchingIds, TrainingSetRecord

log = logging.getLogger(__name__)


def load_external_data(
    model: Model,
    record: TrainingSetRecord,
    data: DataSource,
    settings: Mapping[str, Any],
    matching_ids: MatchingIds,
) -> tuple[Dataset, Config]:
    """Load `data` in the classes and feature columns of `model`, without the patients in `record`.

    Args:
        model: The model to validate.
        record: The patients that `model` was trained or tuned on.
        data: The labelled source.
        settings: The `data.` keys that control how `data` is read.
        matching_ids: Whether a patient who matches `record` by id alone is the same person.

    Returns:
        The data set, and the model's config with the `data` options that were used to read it.
    """
    load_cases = _load_bags if model.input_spec.group_bags else _load_single_cases
    dataset, config = load_cases(model, data, settings)
    dataset = _align_classes(dataset, model, has_explicit_positive="data.positive" in settings)
    # An invalid subgroup column must fail now, and not after scoring.
    build_subgroups(dataset, config.data, model.clinical)
    options = config.data.model_dump(exclude={"positive", "glcm_before_resizing"})
    dataset = exclude_training_patients(dataset, record, matching_ids)
    return dataset, model.config.with_values({"data": options})


def encode_external_data(model: Model, dataset: Dataset) -> FeatureSet:
    """Return the features and covariates of a `dataset` from `load_external_data`."""
    covariates = model.encode_clinical_values(get_covariates(dataset, model.clinical_names))
    return add_clinical_features(create_input_adapter(model, dataset).encode(), covariates)


def is_encoded_as_bags(dataset: Dataset, model: Model) -> bool:
    """Return whether `encode_external_data` encodes each case of `dataset` as a bag of vectors."""
    return dataset.is_grouped or create_input_adapter(model, dataset).has_tiles


def exclude_training_patients(
    dataset: Dataset, record: TrainingSetRecord, matching_ids: MatchingIds
) -> Dataset:
    """Return `dataset` without the patients in `record`.

    Raise `InputError` if the exclusion removes every case, or reduces the data to one class.
    """
    record = record.model_copy(update={"matching_ids": matching_ids})
    record.require_external_data(dataset)
    is_seen, notes = record.find_overlap(dataset)
    for note in notes:
        log.warning(note)
        dataset = dataset.add_note(note)
    if not is_seen.any():
        return dataset
    seen_count = dataset.cases["patient"][is_seen].nunique()
    summary = f"The model has seen {seen_count} of these {dataset.split_unit}"
    if is_seen.all():
        raise InputError(
            f"{summary}, so none of the {len(is_seen)} cases can be tested. Evaluate on other "
            "patients.",
            code="no_unseen_patients",
        )
    if len(set(dataset.labels[~is_seen])) < min(2, len(dataset.classes)):
        raise InputError(
            f"{summary}, and the remaining {(~is_seen).sum()} cases have fewer than two classes. "
            "Evaluate on other patients.",
            code="too_few_unseen_classes",
        )
    note = f"{summary}, so they are excluded."
    log.info(note)
    return dataset.take(~is_seen).add_note(note)


def build_reader_config(config: Config, data: DataSource, settings: Mapping[str, Any]) -> Config:
    """Return the config that reads `data` for the model of `config`, overridden by `settings`."""
    invalid_keys = [key for key in settings if not key.casefold().startswith("data.")]
    if invalid_keys:
        raise InputError(
            "The model is already fitted, so only data. keys can be set, not "
            f"{format_truncated_list(invalid_keys)}.",
            code="model_setting_not_allowed",
        )
    source = data if isinstance(data, pd.DataFrame) else Path(data)
    inherited = {
        "data": _select_inherited_options(config.data, source),
        "tiles": config.tiles.model_dump() if config.tiles.on else {"kind": "none"},
        "preprocess.size": config.preprocess.size,
    }
    reader_config = Config().with_values({**inherited, **settings})
    covariate_names = config.data.with_columns
    expected_keys = {normalize_column_name(name) for name in covariate_names}
    if {normalize_column_name(name) for name in reader_config.data.with_columns} != expected_keys:
        raise InputError(
            "The model is already fitted, and was trained with "
            f"{format_truncated_list(covariate_names) or 'no clinical columns'}. Remove --with. "
            "To stratify the results by a column, pass --by.",
            code="covariates_not_changeable",
        )
    if covariate_names and (isinstance(source, pd.DataFrame) or is_table_file(source)):
        # This raises the more specific error if the table lacks a covariate.
        read_covariate_columns(source, covariate_names, None)
    return reader_config


def _load_single_cases(
    model: Model, data: DataSource, settings: Mapping[str, Any]
) -> tuple[Dataset, Config]:
    """Return a data set with one case per image or row of `data`, and the reader config.

    Any bags that `data` defines are ignored.
    """
    config = build_reader_config(model.config, data, settings)
    model.reject_bag_options(config.data)
    return _load_aligned_dataset(model, data, config.with_values({"data.bag_column": "none"}))


def _load_bags(
    model: Model, data: DataSource, settings: Mapping[str, Any]
) -> tuple[Dataset, Config]:
    """Return `data` as bags for `model`, and the reader config. Warn if all bags have size 1."""
    if model.config.data.laterality_column.casefold() == "none":
        # Disable laterality filtering: the row's label applies to a bag with images of both
        # breasts, although it does not apply to a single contralateral image.
        settings = {"data.laterality_column": "none", **settings}
    config = build_reader_config(model.config, data, settings)
    dataset, config = _load_aligned_dataset(model, data, config)
    if not is_encoded_as_bags(dataset, model):
        log.warning(SINGLETON_BAGS_WARNING)
        dataset = dataset.add_note(SINGLETON_BAGS_WARNING)
    return dataset, config


def _load_aligned_dataset(model: Model, data: DataSource, config: Config) -> tuple[Dataset, Config]:
    """Return `data` in the feature columns of `model`, and `config` with the derived options."""
    dataset, summary = load_and_summarise(data, config, require_positive=False)
    config = config.with_values(derive_data_values(summary))
    return _align_features(dataset, model.input_spec), config


def _select_inherited_options(options: DataOptions, source: Path | pd.DataFrame) -> dict[str, Any]:
    """Return the training data `options` that are reused to read `source`.

    Options that filter the cases are never reused.
    """
    inherited = options.model_dump(
        include={"origin", "dicom_as_stored", "join_phases", "with_columns"}
    )
    inherited["bits"] = "each" if options.bits == "auto" else options.bits
    for key in ("label_column", "patient_column", "laterality_column"):
        column = getattr(options, key)
        if column and has_column(source, column):
            inherited[key] = column
    bag_column = options.bag_column
    if bag_column.casefold() in BAG_KEYWORDS or (
        bag_column and all(has_column(source, name) for name in bag_column.split(","))
    ):
        inherited["bag_column"] = bag_column
    if options.task != "subtype" or (
        isinstance(source, Path) and is_breakhis(source, DataOptions())
    ):
        inherited["task"] = options.task
    return inherited


def _align_features(dataset: Dataset, spec: InputSpec) -> Dataset:
    """Return `dataset` with the feature columns of `spec`; raise `InputError` if incompatible."""
    columns = spec.feature_columns
    if dataset.has_images != (columns is None):
        expected = "images" if columns is None else "a table of features"
        raise InputError(
            f"This model requires {expected}, but the data is {dataset.description}.",
            code="input_type_mismatch",
        )
    if columns is None:
        return dataset
    require_provenance(spec.feature_provenance, dataset.feature_provenance, "the data")
    if dataset.has_vector_files and not (spec.group_bags and columns == dataset.columns):
        raise InputError(
            f"The input files contain bags of {len(dataset.columns)}-dimensional vectors, but the "
            f"model requires {'bags' if spec.group_bags else 'single rows'} with {len(columns)} "
            f"features: {format_truncated_list(columns, 2)}.",
            code="feature_shape_mismatch",
        )
    index_by_key = {normalize_column_name(name): i for i, name in enumerate(dataset.columns)}
    missing_columns = [name for name in columns if normalize_column_name(name) not in index_by_key]
    if missing_columns:
        raise InputError(
            "The data lacks columns that the model was trained on: "
            f"{format_truncated_list(missing_columns)}.",
            code="missing_feature_columns",
        )
    indices = [index_by_key[normalize_column_name(name)] for name in columns]
    return _select_columns(dataset, indices, columns)


def _select_columns(dataset: Dataset, indices: list[int], names: tuple[str, ...]) -> Dataset:
    """Return `dataset` with only the columns at `indices`, renamed to `names`.

    The fingerprints are recomputed.
    """
    features = dataset.features
    if isinstance(features, RaggedArray):
        table = features.means[:, indices]
        bags = RaggedArray(features.sizes, table, lambda bag: features.read(bag)[:, indices])
    else:
        table, bags = features[:, indices], None
    members = dataset.members and _select_columns(dataset.members, indices, names)
    dataset = replace(dataset, table=table, columns=names, instance_features=bags, members=members)
    return add_row_fingerprints(dataset)


def _align_classes(dataset: Dataset, model: Model, has_explicit_positive: bool) -> Dataset:
    """Return `dataset` relabelled with the classes of `model`, and a note on renamed classes."""
    mapping = _map_classes(dataset, model, has_explicit_positive)
    unknown_classes = [name for name, model_class in mapping.items() if not model_class]
    if unknown_classes:
        remedy = "Exclude those with --classes"
        if len(model.classes) == 2:
            remedy += f", or name the {model.classes[-1]} class with --positive"
        raise InputError(
            f"The model has the classes {format_truncated_list(model.classes)}, but the data also "
            f"has {format_truncated_list(unknown_classes)}. {remedy}.",
            code="unknown_class",
        )
    renamings = [
        f"{name} as {model_class}"
        for name, model_class in mapping.items()
        if name.casefold() != model_class.casefold()
    ]
    if renamings:
        dataset = dataset.add_note(
            f"The data's classes are mapped to the model's: {format_truncated_list(renamings)}."
        )
    return replace(
        dataset.assign(label=dataset.cases["label"].map(mapping)),
        classes=model.classes,
        positive=model.classes[-1],
        malignant=model.malignant_classes,
    )


def _map_classes(dataset: Dataset, model: Model, has_explicit_positive: bool) -> dict[str, str]:
    """Map each class of `dataset` to the matching class of `model`, or to "" if none matches."""
    is_binary = len(model.classes) == 2
    if is_binary and has_explicit_positive:
        return {name: model.classes[name == dataset.positive] for name in dataset.classes}
    if is_binary and model.malignant_classes and dataset.malignant:
        return {name: model.classes[name in dataset.malignant] for name in dataset.classes}
    class_by_key = {name.casefold(): name for name in model.classes}
    has_malignant = any(name.casefold() == "malignant" for name in dataset.classes)
    fallback = class_by_key.get("not malignant", "") if has_malignant else ""
    return {name: class_by_key.get(name.casefold(), fallback) for name in dataset.classes}
