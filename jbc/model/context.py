"""The inputs from which the stages and branches of one fold are fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jbc.classifiers.calibration import Population
from jbc.classifiers.cases import Cases, InnerFolds
from jbc.classifiers.head import Head, Report
from jbc.classifiers.scaling import Scaling
from jbc.config.schema import Config
from jbc.encoders.feature_set import FeatureSet
from jbc.model.linear_models import RidgeEnsemble
from jbc.runtime.randomness import create_numpy_rng
from jbc.runtime.step_store import StepCheckpointStore

# The values that are folded into a fold's random key. Changing one changes every run's scores.
_INNER_FOLDS_STREAM, TUNING_STREAM, _SHARED_RNG_STREAM, MIL_POOLING_STREAM = range(4)


class DevelopmentSet(NamedTuple):
    """The training and validation cases of one fold, without the test cases."""

    cases: Cases
    validation: np.ndarray
    """A boolean mask [n] of the validation subset."""
    columns: Sequence[str]
    """The names of the columns of the `FEATURES` array."""
    population: Population
    categorical: Sequence[bool] = ()
    """Whether each clinical column is categorical."""


class InnerFoldKeys(NamedTuple):
    """The random keys for splitting the inner folds, selecting features and training the head."""

    split: Array
    selection: Array
    training: Array

    @classmethod
    def from_fold_key(cls, key: Array) -> Self:
        """Return the three random keys derived from the `key` of an outer fold."""
        return cls(*jax.random.split(jax.random.fold_in(key, _INNER_FOLDS_STREAM), 3))


@dataclass(frozen=True)
class FitContext:
    """The data and settings that a stage is fitted on.

    A feature stage returns a copy with new features or inner folds, which later stages receive.
    """

    development: DevelopmentSet
    """The training and validation cases with their encoder outputs, before any stage."""
    folds: InnerFolds
    """The cases as transformed by the preceding stages, with the inner-fold assignment."""
    head: Head
    """The classifier head that `classifier.kind` selects."""
    config: Config
    key: Array
    """The random key of the outer fold."""
    rng: np.random.Generator
    """The random generator shared by all stages, so each draw affects the later stages."""
    step_store: StepCheckpointStore
    report: Report
    """The fold's entry in `details.json`, to which stages add JSON values."""
    ridge_ensemble: RidgeEnsemble | None = field(default=None, kw_only=True)
    """The inputs of the robust branch's head, which the stain projection stage sets."""

    @classmethod
    def create(
        cls,
        development: DevelopmentSet,
        head: Head,
        config: Config,
        key: Array,
        step_store: StepCheckpointStore,
    ) -> Self:
        """Split `development` into inner folds, and return the context of the first stage."""
        folds = split_inner_folds(development.cases, development.validation, head, config, key)
        rng = create_numpy_rng(jax.random.fold_in(key, _SHARED_RNG_STREAM))
        return cls(development, folds, head, config, key, rng, step_store, {"branches": []})

    @property
    def features(self) -> FeatureSet:
        """The features of all development cases, after the preceding stages."""
        return self.folds.cases.features

    @property
    def validation_cases(self) -> Cases:
        """The cases that have out-of-fold scores, in the row order of `BranchScores`."""
        return self.folds.cases.take(self.folds.validation_rows)

    def replace_features(self, features: FeatureSet) -> Self:
        """Return a copy with the features of `folds.cases` replaced by `features`."""
        cases = replace(self.folds.cases, features=features)
        return replace(self, folds=replace(self.folds, cases=cases))


def split_inner_folds(
    cases: Cases, validation_mask: np.ndarray, head: Head, config: Config, key: Array
) -> InnerFolds:
    """Return `cases` split by patient into the inner folds that `head` requires.

    The result has an empty `scaling` and `column_mask`, which later stages set.
    """
    keys = InnerFoldKeys.from_fold_key(key)
    training_mask = head.build_training_mask(cases, validation_mask, create_numpy_rng(keys.split))
    patient_balance = config.training.patient_balance
    return InnerFolds(
        cases, Scaling(), training_mask, training_mask[:, :0], patient_balance, keys.training
    )
