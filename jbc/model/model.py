"""`Model`, a fitted pipeline that loads, encodes, scores and tabulates new cases."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import compress
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import expit

from jbc.classifiers.calibration import Population
from jbc.classifiers.head import Head
from jbc.config.schema import Config
from jbc.data.bags import BAG, CaseRef, list_case_images
from jbc.data.clinical.column import ClinicalColumn, encode_covariates
from jbc.data.clinical.inputs import CovariateInput
from jbc.data.clinical.training import get_covariates
from jbc.data.clinical.values import build_missing_columns_error
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.load import load_dataset
from jbc.data.sources.spec import InputSpec, VolumeHandling
from jbc.data.vectors.provenance import FeatureProvenance
from jbc.encoders import Extractor
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.registry import build_extractor, enable_grid_outputs
from jbc.encoders.tile_notes import describe_damaged_tiles
from jbc.errors import InputError
from jbc.io.lesions import Origin
from jbc.model.chunks import EncodedChunk, ErrorHandler
from jbc.model.clinical_regression import CLINICAL, add_clinical_features
from jbc.model.encoder_shift import is_encoder_verified
from jbc.model.ensemble import score_folds
from jbc.model.fold import FoldModel
from jbc.model.heads import build_head
from jbc.model.input_adapters import create_input_adapter
from jbc.model.instances import compute_instance_attributions
from jbc.model.prediction_tables import (
    format_top_tiles,
    log_findings,
    tabulate_cases,
    tabulate_instances,
    tabulate_patients,
)
from jbc.model.scores import DAMAGED_TILES, Scores
from jbc.model.training_scale import require_training_scale
from jbc.nn.trunks import LoadedTrunk
from jbc.runtime.library_settings import apply_library_settings

log = logging.getLogger(__name__)
ChunkCallback: TypeAlias = Callable[[Sequence[int], FeatureSet, Scores], None]
"""A callback for one chunk's instance indices, and its cases' features and scores."""
SINGLETON_BAGS_WARNING = (
    "This model scores bags, but the input defines none, so each instance is a bag of one. Pass "
    "--bag COLUMN or --bag folder, or use {bag} in --pattern."
)
_POOLING_DESCRIPTIONS = {"mean": "the mean, in log-odds,", "max": "the highest"}


@dataclass(frozen=True, repr=False)
class Model:
    """A fitted classifier of images or feature rows, which `jbc.load` returns.

    It is immutable, and averages the models of all cross-validation folds of its run.

    Example:
        >>> model = jbc.load("runs/example")  # doctest: +SKIP
        >>> model.classes  # doctest: +SKIP
        ('benign', 'malignant')
    """

    config: Config
    """The resolved config of the run."""
    classes: tuple[str, ...]
    """The class names, with the positive class last."""
    columns: tuple[str, ...]
    """The names of the handcrafted features, or of the columns that an input table must have."""
    takes_images: bool
    """Whether the inputs are images, as opposed to feature rows or vector files."""
    trunks: tuple[LoadedTrunk, ...]
    """The trunks of `config.all_views`, then the robust branch's.

    A fine-tuned trunk has no variables here, since each fold stores separate weights.
    """
    folds: tuple[FoldModel, ...]
    population: Population
    lesion_origin: Origin | None = None
    """The origin of the lesion coordinates in training, or None if there were no lesions."""
    clinical: tuple[ClinicalColumn, ...] = ()
    """The covariates from `--with`, which every input must supply."""
    largest_crop: int = 0
    """The side in pixels of the largest lesion crop, or 0 unless all cases were lesions."""
    heatmap_scale: float | None = None
    """The attribution at which the heatmaps' colours saturate, or None if not measured."""
    keeps_grids: bool = False
    """Whether the extractor also outputs the trunks' feature grids, which heatmaps require."""
    feature_provenance: FeatureProvenance = field(default_factory=dict)
    """The encoder and tile scale of the feature files in training."""

    def __post_init__(self) -> None:
        if self.trunks and self.config.network.fine_tunes:
            tuned_trunk = self.trunks[0].drop_variables()
            object.__setattr__(self, "trunks", (tuned_trunk, *self.trunks[1:]))

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without cached properties (unpicklable compiled code)."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @apply_library_settings()
    def predict(
        self,
        cases: Any,
        *,
        by: Literal["case", "patient", "instance"] = "case",
        fold: int | None = None,
        lesion: Sequence[float] | None = None,
        origin: Origin | None = None,
        on_unreadable: ErrorHandler | None = None,
        pattern: str = "",
        path: str = "",
        patient: str = "",
        bag: str | Sequence[object] = "",
        columns: CovariateInput | None = None,
        on_scored: ChunkCallback | None = None,
    ) -> pd.DataFrame:
        """Score `cases`, and return the table that `jbc predict` writes.

        Args:
            cases: One source, or a list. A model of images accepts image files, their bytes,
                directories, manifests, arrays and Pillow images. A model of a table accepts its
                files or an array [n, columns]. Both accept a data frame.
            by: Whether a row of the result is a case, a patient, or an instance of a bag.
            fold: The one-based number of the only fold to use, as in `predictions.csv`. By
                default the folds' log-odds are averaged.
            lesion: The x, y and radius in pixels of a lesion in the only image of `cases`.
            origin: The origin of `lesion` and of a manifest's x,y: "top-left" or "bottom-left".
                It defaults to that of the training data, which is bottom-left for mini-MIAS.
            on_unreadable: Called with the error of each unreadable file, which is then skipped.
                Without it, the first error is raised.
            pattern: As `--pattern`: the fields of each path, such as the patient.
            path: As `--path`: a manifest's column or a template that locates the images.
            patient: As `--patient`: a table's column of patient ids.
            bag: As `--bag`, or a sequence with the bag name of each image or row.
            columns: The clinical covariates by name, each with one value or one per input. Any
                other that the model requires is read from the manifests.
            on_scored: Called after each chunk with the indices of its readable instances, and
                the features and scores of its cases.

        Returns:
            A data frame in input order, with the columns id and path (or patient), predicted,
            score, log_odds, confidence, refer and unfamiliar, among others. By instance, it has
            each instance's bag, id, path, log_odds and contribution.

        Example:
            >>> model.predict("new/", by="patient")[["patient", "score"]]  # doctest: +SKIP
              patient  score
            0     P01   0.93
        """
        if by not in ("case", "patient", "instance"):
            raise InputError(
                f"by must be 'case', 'patient' or 'instance', not '{by}'.", code="invalid_by_option"
            )
        rule = self.rule(fold)
        log.info(f"{rule['text']} {rule['patient_text']}" if by == "patient" else rule["text"])
        bag_column, bag_names = (bag, None) if isinstance(bag, str) else ("", bag)
        options = self._build_options(
            pattern=pattern, path=path, patient_column=patient, bag_column=bag_column
        )
        self.reject_bag_options(options, needs_bags=bag_names is not None or by == "instance")
        spec = replace(
            self.input_spec,
            origin=origin or self.lesion_origin,
            lesion=lesion,
            bag_names=bag_names,
            clinical_values=columns,
            require_patients=by == "patient",
        )
        dataset = self._load_cases(cases, options, spec)
        if by == "instance":
            return self._build_instance_table(dataset, fold, on_unreadable)
        scores, is_readable = self.score_dataset(dataset, fold, on_unreadable, on_scored)
        case_table = tabulate_cases(dataset, is_readable, scores, self.classes)
        log_findings(case_table)
        if by == "case":
            return case_table
        pooling = self.population.pooling
        return tabulate_patients(dataset, is_readable, scores, self.classes, pooling)

    def rule(self, fold: int | None = None) -> dict[str, Any]:
        """Return the decision rule, which converts a score to a predicted class.

        Args:
            fold: The one-based number of the only fold to use. By default all are averaged.

        Returns:
            A dictionary of `prevalence` (by class), `threshold` (None if the most probable class
            is predicted), `refer_below` (a confidence) and `patients` (the pooling), and of the
            sentences `text`, `referral_text` and `patient_text` that state them.

        Example:
            >>> model.rule()["threshold"]  # doctest: +SKIP
            0.5
        """
        positive, prevalences = self.classes[-1], self.population.prevalence[-1]
        calibrations = [fold_model.calibration for fold_model in self.get_folds(fold)]
        thresholds = [(item.threshold, item.patient_threshold) for item in calibrations]
        threshold, patient_threshold = expit(np.mean(thresholds, axis=0))
        refer_below = float(np.mean([item.refer_below for item in calibrations]))
        pooling = self.population.pooling
        patient_text = f"A patient gets {_POOLING_DESCRIPTIONS[pooling]} of their scores"
        if patient_threshold != threshold:
            patient_text += f", and is classified as {positive} from {patient_threshold:.4g}"
        return {
            "prevalence": dict(zip(self.classes, prevalences.tolist(), strict=True)),
            "threshold": float(threshold) if threshold < 1 else None,
            "refer_below": refer_below,
            "patients": pooling,
            "text": f"The score is the probability of {positive} where its prevalence is "
            f"{100 * prevalences[-1]:.3g}%. The prediction is "
            f"{_describe_prediction(self.classes, threshold)}. An out-of-distribution input gets "
            "no class.",
            "referral_text": _describe_referral(float(threshold), refer_below, len(prevalences)),
            "patient_text": f"{patient_text}.",
        }

    @property
    def size(self) -> tuple[int, int]:
        """The height and width in pixels to which the model resizes an image or a tile."""
        return self.extractor.size

    @property
    def malignant_classes(self) -> tuple[str, ...]:
        return tuple(compress(self.classes, self.population.malignant))

    @property
    def clinical_names(self) -> list[str]:
        return [column.name for column in self.clinical]

    @property
    def has_mask_head(self) -> bool:
        return bool(self.folds[0].mask_head)

    @property
    def takes_bags(self) -> bool:
        return bool(self.folds[0].pooling)

    @cached_property
    def input_spec(self) -> InputSpec:
        """The specification of the inputs that `load_dataset` must read for this model."""
        group_bags = self.takes_bags
        return InputSpec(
            feature_columns=None if self.takes_images else self.columns,
            feature_provenance=self.feature_provenance,
            volumes=VolumeHandling.GROUP_SLICES if group_bags else VolumeHandling.SEPARATE_SLICES,
            origin=self.lesion_origin,
            group_bags=group_bags,
            default_bag_column=self.config.data.bag_column,
            clinical_columns=tuple(self.clinical_names),
        )

    @cached_property
    def head(self) -> Head:
        return build_head(self.config, self.trunks)

    @cached_property
    def extractor(self) -> Extractor:
        """The extractor, restricted to the encoders whose outputs some fold requires."""
        keys = [key for fold in self.folds for key in fold.get_required_features(self.head)]
        extractor = build_extractor(self.config.encoder_options, self.trunks, self.has_mask_head)
        extractor = extractor.select_encoders(keys)
        return enable_grid_outputs(extractor) if self.keeps_grids else extractor

    @cached_property
    def grid_model(self) -> Self:
        """A version of this model whose extractor also outputs feature grids, for heatmaps."""
        return self if self.keeps_grids else replace(self, keeps_grids=True)

    def get_folds(self, fold: int | None) -> tuple[FoldModel, ...]:
        """Return the model of the one-based `fold`, or all fold models if `fold` is None."""
        if fold is None:
            return self.folds
        if not 1 <= fold <= len(self.folds):
            raise InputError(
                f"There is no fold {fold}: the run has folds 1 to {len(self.folds)}.",
                code="fold_out_of_range",
            )
        return (self.folds[fold - 1],)

    def replace_mpp(self, mpp: float | None) -> Self:
        """Return a copy that assumes `mpp` microns per pixel for images that declare no scale.

        If `mpp` is None, the scale of those images is estimated.
        """
        return replace(self, config=self.config.with_values({"data.mpp": mpp or 0}))

    def use_laterality_column(self, column: str) -> Self:
        """Return a copy that reads each row's breast laterality from the manifest's `column`."""
        return replace(self, config=self.config.with_values({"data.laterality_column": column}))

    def replace_prevalence(self, prevalence: float) -> Self:
        """Return a copy whose scores are calibrated for `prevalence` of the positive class."""
        config = self.config.with_values({"decision.prevalence": float(prevalence)})
        population = self.population.replace_prevalence(float(prevalence))
        shift = population.log_odds - self.population.log_odds
        folds = [fold.shift_log_odds(shift) for fold in self.folds]
        return replace(self, config=config, population=population, folds=tuple(folds))

    def reject_bag_options(self, options: DataOptions, needs_bags: bool = False) -> None:
        """Raise `InputError` if bags are requested, but the model was not trained on bags.

        Bags are requested by `options`, or if `needs_bags` is true.
        """
        if (needs_bags or options.bags_requested) and not self.input_spec.group_bags:
            raise InputError(
                "--bag and --by instance require a model of bags, but this model was not trained "
                "on bags and scores each image or row separately. To pool a patient's inputs into "
                "one score, pass --patient and --by patient.",
                code="bags_unsupported",
            )

    def load_source(self, source: Any, spec: InputSpec) -> Dataset:
        """Load `source` as a `Dataset` for `score_dataset`.

        `spec` is `input_spec`, with any values that are specific to this call.
        """
        return self._load_cases(source, self._build_options(), spec)

    def list_images(
        self, source: Any, lesion: Sequence[float] | None, origin: Origin | None, path: str = ""
    ) -> Dataset:
        """Return a data set with one case per image that `predict` reads, without covariates.

        The column `BAG` has the name of each slice's volume.
        """
        spec = replace(
            self.input_spec,
            origin=origin or self.lesion_origin,
            lesion=lesion,
            group_bags=False,
            clinical_columns=(),
        )
        return self._load_cases(source, self._build_options(path=path), spec)

    def encode(self, images: Sequence[CaseRef], fingerprints: Sequence[str] = ()) -> FeatureSet:
        """Return the features of all `images`. The cache is used if `fingerprints` is set."""
        for case in images:
            for image in list_case_images(case):
                require_training_scale(self.config, image)
        return FeatureSet.from_arrays(self.extractor(images, fingerprints))

    def encode_clinical_values(self, covariates: pd.DataFrame) -> np.ndarray:
        """Return the normalised `covariates` as the matrix [n, columns] that the folds expect."""
        return encode_covariates(self.clinical, covariates)

    def score(self, features: FeatureSet, fold: int | None = None) -> Scores:
        """Return the calibrated scores of `features` under `fold`, or averaged over all folds."""
        if self.clinical and CLINICAL not in features:
            raise build_missing_columns_error(self.clinical_names)
        is_verified = is_encoder_verified(features, self.feature_provenance, self.columns)
        folds, malignant = self.get_folds(fold), self.population.malignant
        return score_folds(folds, self.head, features, malignant, is_verified)

    def score_dataset(
        self,
        dataset: Dataset,
        fold: int | None = None,
        on_unreadable: ErrorHandler | None = None,
        on_scored: ChunkCallback | None = None,
    ) -> tuple[Scores, np.ndarray]:
        """Encode and score `dataset` in chunks. See `predict` for the other arguments.

        Returns:
            The scores of the cases that have a readable instance, and a mask [instances] of the
            readable instances.
        """
        chunk_scores, is_readable = [], np.zeros(len(dataset.case_indices), bool)
        for case_indices, instance_indices, features in self._encode_chunks(dataset, on_unreadable):
            scores = self.score(features, fold)
            if DAMAGED_TILES in scores.details:
                attributions = compute_instance_attributions(self, features, fold)
                top_tiles = format_top_tiles(features, attributions)
                scores = scores._replace(details={**scores.details, "top_tiles": top_tiles})
                ids = list(dataset.cases["id"].iloc[case_indices])
                for line in describe_damaged_tiles(ids, features):
                    log.warning(line)
            if on_scored:
                on_scored(instance_indices.tolist(), features, scores)
            chunk_scores.append(scores)
            is_readable[instance_indices] = True
        return Scores.concatenate(chunk_scores), is_readable

    def _build_options(self, **layout: Any) -> DataOptions:
        """Return `DataOptions` with the values in `layout` and the training decoding options."""
        inherited = {"bits", "dicom_as_stored", "join_phases", "laterality_column"}
        return DataOptions(**self.config.data.model_dump(include=inherited), **layout)

    def _load_cases(self, source: Any, options: DataOptions, spec: InputSpec) -> Dataset:
        """Return `source` as a `Dataset`, logging lesion handling and any missing bag names."""
        dataset = load_dataset(source, options, spec=spec)
        adapter = create_input_adapter(self, dataset)
        adapter.log_lesion_handling(spec.origin or "top-left")
        if spec.group_bags and spec.bag_names is None and not options.bags_disabled:
            # A slide's tiles form a complete bag, unless the training data grouped several slides.
            expects_bag_names = self.config.data.bags_requested or not adapter.has_tiles
            if expects_bag_names and (dataset.instances[BAG] == "").all():
                log.warning(SINGLETON_BAGS_WARNING)
        return dataset

    def _encode_chunks(
        self, dataset: Dataset, on_unreadable: ErrorHandler | None
    ) -> Iterator[EncodedChunk]:
        """Yield the features and covariates of the readable cases of `dataset`, in order."""
        covariates = self.encode_clinical_values(get_covariates(dataset, self.clinical_names))
        has_readable_case = False
        for chunk in create_input_adapter(self, dataset).encode_chunks(on_unreadable):
            has_readable_case = True
            features = add_clinical_features(chunk.features, covariates[chunk.case_indices])
            yield chunk._replace(features=features)
        if not has_readable_case:
            raise InputError(
                f"None of the {len(dataset.case_indices)} inputs could be read.",
                code="no_readable_input",
            )

    def _build_instance_table(
        self, dataset: Dataset, fold: int | None, on_unreadable: ErrorHandler | None
    ) -> pd.DataFrame:
        """Return the table of each instance's contribution to the log-odds of its bag."""
        adapter, tables = create_input_adapter(self, dataset), []
        for chunk in self._encode_chunks(dataset, on_unreadable):
            attributions = compute_instance_attributions(self, chunk.features, fold)
            tables.append(tabulate_instances(adapter, chunk, attributions))
        return pd.concat(tables, ignore_index=True)


def _describe_prediction(classes: Sequence[str], threshold: float) -> str:
    """Return a phrase that states which of `classes` is predicted at the score `threshold`.

    With more than two classes, a `threshold` of 1 always selects the most probable class.
    """
    fallback = classes[0] if len(classes) == 2 else "the most probable class"
    if threshold < 1 or len(classes) == 2:
        return f"{classes[-1]} if the score is at least {threshold:.4g}, and otherwise {fallback}"
    return fallback


def _describe_referral(threshold: float, refer_below: float, class_count: int) -> str:
    """Return the sentence that states which predictions `decide` refers for review."""
    if refer_below <= 0:
        return "Only such an input is referred for review."
    uncertain = f"a prediction whose confidence is below {refer_below:.3g}"
    if class_count == 2:
        odds_ratio = (1 + refer_below) / max(1 - refer_below, 1e-12)
        low = threshold / (threshold + (1 - threshold) * odds_ratio)
        high = threshold / (threshold + (1 - threshold) / odds_ratio)
        uncertain = f"a score between {low:.3g} and {high:.3g}"
    elif threshold == 1:
        uncertain = (
            f"a prediction whose two largest probabilities are less than {refer_below:.3g} apart"
        )
    return f"Such an input is referred for review, and so is {uncertain}."
