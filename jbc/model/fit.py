"""Fit a model to images in memory, without a test subset, a cache or a run directory."""

from collections.abc import Sequence

import jax
import numpy as np
import pandas as pd

from jbc.classifiers.calibration import Population
from jbc.classifiers.cases import Cases
from jbc.config.resolution import resolve_config
from jbc.config.schema import Config
from jbc.config.summary import DatasetSummary, ImageSummary
from jbc.data.class_semantics import find_malignant_classes
from jbc.data.clinical.column import encode_covariates
from jbc.data.clinical.training import validate_clinical_columns
from jbc.data.scan import measure_sizes_and_colour
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.registry import build_extractor, get_feature_columns
from jbc.encoders.sampling import extract_with_restaining_sample
from jbc.io.images import ImageRef
from jbc.model.clinical_regression import add_clinical_features
from jbc.model.context import DevelopmentSet
from jbc.model.fold import fit_fold
from jbc.model.heads import build_head
from jbc.model.model import Model
from jbc.runtime.step_store import NULL_STEP_STORE, StepCheckpointStore
from jbc.splitting.splits import hold_out_patients


def fit_model(
    images: Sequence[ImageRef],
    targets: pd.Categorical,
    groups: np.ndarray,
    config: Config,
    *,
    covariates: pd.DataFrame | None = None,
    step_store: StepCheckpointStore = NULL_STEP_STORE,
) -> Model:
    """Return a one-fold model fitted to `images`.

    The last category of `targets` is the positive class. `groups` [n] is each image's patient
    index, and `covariates` are the normalised values of any clinical columns.
    """
    classes, labels = tuple(str(name) for name in targets.categories), targets.codes.astype(int)
    covariates = pd.DataFrame(index=range(len(labels))) if covariates is None else covariates
    clinical, _ = validate_clinical_columns(covariates, labels, groups, np.arange(len(labels)))
    sizes, in_colour = measure_sizes_and_colour(images)
    summary = DatasetSummary(images=ImageSummary(images, sizes, in_colour))
    config, trunks = resolve_config(config, summary)
    head, columns = build_head(config, trunks), get_feature_columns(config.encoder_options)
    sampling_order = np.random.default_rng(config.seed).permutation(len(images))
    features = FeatureSet.from_arrays(
        extract_with_restaining_sample(
            build_extractor(config.encoder_options, trunks), images, sampling_order
        )
    )
    features = add_clinical_features(features, encode_covariates(clinical, covariates))
    cases = Cases(features, labels[:, None], groups, groups, len(classes))
    malignant = np.isin(classes, find_malignant_classes(classes))
    population = Population.from_cases(cases, malignant & malignant[-1], config.decision)
    rng = np.random.default_rng(config.seed)
    validation_mask = hold_out_patients(labels, groups, config.split.validation, rng)
    categorical = [bool(column.categories) for column in clinical]
    development = DevelopmentSet(cases, validation_mask, columns, population, categorical)
    fold, _ = fit_fold(development, head, config, jax.random.key(config.seed), step_store)
    return Model(config, classes, columns, True, trunks, (fold,), population, clinical=clinical)
