"""The state that training and searching share: the data set, the splits and the encoded cases."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jbc.classifiers.calibration import Population
from jbc.classifiers.cases import Cases
from jbc.classifiers.head import Report
from jbc.config.mask_resolution import choose_mask_network
from jbc.config.resolution import add_dataset_notes, load_and_summarise, resolve_config
from jbc.config.resolved import ResolvedConfig
from jbc.config.schema import Config
from jbc.config.summary import DatasetSummary, MaskSummary
from jbc.config.tile_resolution import choose_tile_kind
from jbc.data.clinical.column import ClinicalColumn, encode_covariates
from jbc.data.clinical.training import fit_clinical_columns, get_covariates
from jbc.data.dataset import EVALUATION_MASKS, MASKS, Dataset
from jbc.data.ground_truth_masks import drop_unusable_masks, hash_masks
from jbc.data.load import DataSource, hash_dataset
from jbc.encoders.feature_keys import PIXELS
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.registry import build_extractor, get_feature_columns
from jbc.encoders.sampling import extract_with_restaining_sample
from jbc.encoders.tile_notes import describe_tiles
from jbc.errors import InputError, format_truncated_list
from jbc.evaluation.metrics import Outcomes
from jbc.io.lesions import compute_max_crop_size
from jbc.model.clinical_regression import add_clinical_features
from jbc.model.context import DevelopmentSet
from jbc.model.fold import FoldModel, fit_fold
from jbc.model.heads import build_head
from jbc.model.model import Model
from jbc.model.stages.feature_selection import build_column_mask
from jbc.model.tuning import get_search_space
from jbc.nn.trunks import LoadedTrunk
from jbc.runs.distributed import synchronize_errors
from jbc.runs.result_tables import build_cases, collect_outcomes
from jbc.runtime.step_store import NULL_STEP_STORE, StepCheckpointStore
from jbc.segmentation.defaults import can_learn_masks
from jbc.segmentation.pooling import add_ground_truth_masks
from jbc.splitting.partition import partition_dataset
from jbc.splitting.splits import Split

log = logging.getLogger(__name__)
_NOT_MALIGNANT = "not malignant"


@dataclass(frozen=True)
class Experiment:
    """A loaded data set, with the cross-validation splits, the resolved config and the trunks."""

    dataset: Dataset
    splits: list[Split]
    """The training, validation and test rows of each fold of each cross-validation repeat."""
    config: ResolvedConfig
    trunks: tuple[LoadedTrunk, ...]
    """The loaded backbones, in the order that `TrunkSet.stored_order` defines."""
    summary: DatasetSummary = field(default_factory=DatasetSummary, kw_only=True)
    """The properties of `dataset` from which the defaults in `config` were resolved."""
    clinical: tuple[ClinicalColumn, ...] = field(default=(), kw_only=True)
    """The encoding of each clinical covariate, fitted on the training rows."""

    @classmethod
    @synchronize_errors()
    def prepare(cls, data: DataSource | None, config: Config) -> Self:
        """Load and split `data`, resolve `config`, and return the experiment.

        This raises every `InputError` that can be detected before feature extraction.
        """
        _validate_classifier_config(config)
        dataset, summary = load_and_summarise(data, config)
        if config.network.two_labels:
            dataset = _convert_to_two_labels(dataset)
        dataset, splits = partition_dataset(
            dataset, config.split, config.data, config.seen, config.seed
        )
        dataset, clinical = fit_clinical_columns(dataset, config.data, list_training_rows(splits))
        dataset, summary = _resolve_mask_training(dataset, splits, config, summary)
        resolved_config, trunks = resolve_config(config, summary)
        experiment = cls(
            dataset, splits, resolved_config, trunks, summary=summary, clinical=clinical
        )
        # This raises if selection.keep names an unknown column.
        build_column_mask(resolved_config.selection.keep, experiment.columns)
        return experiment

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The names of the table's columns, or of the handcrafted image features."""
        return self.dataset.columns or get_feature_columns(self.config.encoder_options)

    @cached_property
    def training_rows(self) -> np.ndarray:
        """The sorted indices of the cases on which at least one fold is fitted."""
        return list_training_rows(self.splits)

    @property
    def learns_masks(self) -> bool:
        """Whether each fold trains a mask head on the ground-truth masks."""
        return self.summary.masks is not None

    @property
    def is_tiled(self) -> bool:
        """Whether each image is encoded as a bag of tiles."""
        return self.config.tiles.on

    @property
    def has_single_images(self) -> bool:
        """Whether each case is one whole image, as opposed to features, tiles or a bag."""
        return self.dataset.has_images and not (self.is_tiled or self.dataset.is_grouped)

    def replace_config_values(self, values: Mapping[str, Any]) -> Self:
        """Return a copy of this experiment whose resolved config has `values`, by dotted key."""
        config = ResolvedConfig.from_config(self.config.with_values(values), self.summary)
        return replace(self, config=config)

    def get_fold_key(self, fold_number: int) -> Array:
        """Return the PRNG key of the one-based `fold_number`. Searches and controls use 0."""
        return jax.random.fold_in(jax.random.key(self.config.seed), fold_number)

    def get_identity(self, command: str) -> dict[str, Any]:
        """Return the values that must be unchanged for a run of `command` to be resumed."""
        identity: dict[str, Any] = {
            "command": command,
            "data set": hash_dataset(self.dataset),
            "set of trunk weights": [trunk.hash for trunk in self.trunks],
        }
        if self.learns_masks:
            identity["set of masks"] = hash_masks(self.dataset)
        for table_name, values in self.config.model_dump().items():
            identity[f"'{table_name}' config"] = values
        return identity

    def encode(self) -> "EncodedExperiment":
        """Return the experiment with all features extracted, the slowest step for images."""
        dataset, config = self.dataset, self.config
        if dataset.has_images:
            features = self._extract_image_features()
            notes = describe_tiles(config.tiles, dataset.cases["id"], features)
            dataset = add_dataset_notes(dataset, notes)
        else:
            features = FeatureSet.from_table(dataset.features)
        if self.learns_masks:
            features = add_ground_truth_masks(features, dataset)
        if features.ragged:
            dataset = dataset.add_bag_sizes(features.sizes)
        covariates = get_covariates(dataset, config.data.with_columns)
        features = add_clinical_features(features, encode_covariates(self.clinical, covariates))
        cases = build_cases(dataset, features)
        if config.network.two_labels:
            targets = np.column_stack([dataset.cases["benign"].astype(int), cases.targets])
            cases = replace(cases, targets=targets)
        return EncodedExperiment(
            dataset,
            self.splits,
            config,
            self.trunks,
            cases,
            summary=self.summary,
            clinical=self.clinical,
        )

    def _extract_image_features(self) -> FeatureSet:
        """Return the encoder outputs for the images and for a restained training sample."""
        extractor = build_extractor(self.config.encoder_options, self.trunks, self.learns_masks)
        height, width = extractor.size
        log.info("Extracting features at %d×%d pixels.", width, height)
        fingerprints = self.dataset.fingerprints
        # Ordering by fingerprint makes the samples of different seeds overlap, and hit the cache.
        preferred_rows = np.array(sorted(self.training_rows, key=lambda row: fingerprints[row]))
        arrays = extract_with_restaining_sample(
            extractor, self.dataset.case_refs, preferred_rows, fingerprints
        )
        return FeatureSet.from_arrays(arrays)


@dataclass(frozen=True)
class EncodedExperiment(Experiment):
    """An experiment with extracted features, from which folds can be fitted."""

    cases: Cases
    """The features, targets and groups of every case of `dataset`."""

    @cached_property
    def population(self) -> Population:
        """The class prevalence over the training rows of all folds.

        All folds use this value, because the prevalence of one fold's training set is
        anticorrelated
        with the prevalence of that fold's test set.
        """
        is_malignant = np.isin(self.dataset.classes, self.dataset.malignant)
        return Population.from_cases(
            self.cases.take(self.training_rows), is_malignant, self.config.decision
        )

    @property
    def trains_trunk(self) -> bool:
        """Whether each fit trains a trunk on the pixels."""
        return PIXELS in self.cases.features

    @property
    def allows_parallel_fits(self) -> bool:
        """Whether several folds may be fitted concurrently.

        It is False for trunk training and for bags, where one fit saturates the cores and memory.
        """
        return not (self.trains_trunk or self.cases.features.ragged)

    def get_development_set(self, split: Split) -> DevelopmentSet:
        """Return the training and validation cases of `split`."""
        rows = split.development
        is_validation = np.isin(rows, split.validation)
        is_categorical = [bool(column.categories) for column in self.clinical]
        return DevelopmentSet(
            self.cases.take(rows), is_validation, self.columns, self.population, is_categorical
        )

    def fit(
        self, split: Split, key: Array, step_store: StepCheckpointStore = NULL_STEP_STORE
    ) -> tuple[FoldModel, Report]:
        """Fit one fold on the development set of `split`, and return the fold model and report.

        Checkpoints are saved in `step_store`.
        """
        head = build_head(self.config, self.trunks)
        return fit_fold(self.get_development_set(split), head, self.config, key, step_store)

    def fit_and_test(self, split: Split, key: Array) -> Outcomes:
        """Fit a temporary fold on `split`, and return the outcomes of the test cases."""
        fold, _ = self.fit(split, key)
        scores = self.build_model([fold]).score(self.cases.features.take(split.test))
        return collect_outcomes(self.dataset, [(split.test, scores)])

    def build_model(self, folds: Sequence[FoldModel]) -> Model:
        """Return a `Model` of the fitted `folds`, with this experiment's config, classes and
        trunks.
        """
        dataset = self.dataset
        lesion_origin = dataset.origin if dataset.has_lesions else None
        return Model(
            self.config,
            dataset.classes,
            self.columns,
            dataset.has_images,
            self.trunks,
            tuple(folds),
            self.population,
            lesion_origin,
            clinical=self.clinical,
            largest_crop=compute_max_crop_size(dataset.unbagged.cases),
            feature_provenance=dataset.feature_provenance,
        )


def list_training_rows(splits: Sequence[Split]) -> np.ndarray:
    """Return the sorted indices of the cases in the development set of any of `splits`."""
    return np.unique(np.concatenate([split.development for split in splits]))


def _validate_classifier_config(config: Config) -> None:
    """Raise `InputError` if `config` has no classifier, or has options that the head rejects."""
    if config.data.task == "masks":
        raise InputError(
            "This command requires a classifier, but the config has data.task=masks, which trains "
            "only a segmentation network. Use jbc train, or pass another --config.",
            code="classifier_config_required",
        )
    head = build_head(config)
    if config.tuning.optimizer != "none":
        get_search_space(head)


def _resolve_mask_training(
    dataset: Dataset, splits: Sequence[Split], config: Config, summary: DatasetSummary
) -> tuple[Dataset, DatasetSummary]:
    """Return `dataset` and `summary`, updated for whether a mask head can be trained.

    If a mask head can be trained, `summary` includes the mask statistics. Otherwise the
    ground-truth masks are used only for evaluation, and a note in `dataset` states the reason.
    """
    if not dataset.has_masks:
        return dataset, summary
    reason = _find_mask_config_obstacle(config, summary)
    if reason is None:
        dataset = drop_unusable_masks(dataset)
        reason = "too few patients have one"
        if all(can_learn_masks(dataset, split.development) for split in splits):
            masks = MaskSummary.from_dataset(dataset, splits[0].development)
            if choose_mask_network(config.masks, masks) == "tokens":
                return dataset, replace(summary, masks=masks)
            reason = "they are unsuitable for lesion pooling; --config segment trains on them"
    dataset = replace(dataset, cases=dataset.cases.rename(columns={MASKS: EVALUATION_MASKS}))
    note = f"The ground-truth masks are excluded from training: {reason}."
    return add_dataset_notes(dataset, [note]), summary


def _find_mask_config_obstacle(config: Config, summary: DatasetSummary) -> str | None:
    """Return the reason why `config` trains no mask head on this data, or None."""
    if summary.images and choose_tile_kind(config, summary.images):
        return "the images are tiled; --set tiles.kind=none resizes them and trains on the masks"
    if not (summary.images and config.disable_unsupported_robust_branch().robust.on):
        return "robust.trunk is none"
    if not config.masks.learn:
        return "masks.learn is false"
    return None


def _convert_to_two_labels(dataset: Dataset) -> Dataset:
    """Return `dataset` with a binary malignancy label, and the column "benign" as second label."""
    class_names = dataset.cases["label"].str.casefold()
    if not dataset.has_column("benign"):
        unknown_classes = sorted(set(class_names) - {"benign", "malignant", "normal"})
        if unknown_classes:
            raise InputError(
                "network.two_labels requires the classes benign, malignant and normal, but the "
                f"data has {format_truncated_list(unknown_classes)}. Rename the classes, or pass "
                "a manifest with the columns benign and malignant.",
                code="two_labels_unknown_classes",
            )
        dataset = dataset.assign(benign=(class_names == "benign").astype(int))
    if dataset.positive.casefold() != "malignant":
        raise InputError(
            "network.two_labels requires the positive class malignant, but data.positive is "
            f"'{dataset.positive}'. Set data.positive=malignant or network.two_labels=false.",
            code="two_labels_requires_malignant_positive",
        )
    if len(dataset.classes) == 2:
        return dataset
    labels = dataset.cases["label"].where(class_names == "malignant", _NOT_MALIGNANT)
    return replace(dataset.assign(label=labels), classes=(_NOT_MALIGNANT, dataset.positive))
