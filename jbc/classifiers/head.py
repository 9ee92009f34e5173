"""The interface of a classification head, which maps a case's features to class scores."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array

from jbc import swarm
from jbc.classifiers.cases import Cases, InnerFolds, ValidationScores
from jbc.classifiers.scaling import Scaling
from jbc.config.classifier import ClassifierOptions
from jbc.config.network import NetworkOptions
from jbc.config.training import TrainingOptions
from jbc.encoders.feature_set import FeatureSet
from jbc.errors import InputError
from jbc.nn.trunks import LoadedTrunk
from jbc.runtime.step_store import NULL_STEP_STORE, StepCheckpointStore
from jbc.splitting.splits import build_inner_folds

HeadState = dict[str, Any]
"""The fitted parameters of a head, as nested dictionaries of arrays that a run can save."""
Report = dict[str, Any]
"""JSON values that describe a fit, for `details.json`."""
OptionValues = dict[str, Any]
"""The hyperparameters of one candidate, by option name."""


class HeadFit(NamedTuple):
    """The result of `Head.fit`."""

    state: HeadState
    validation: ValidationScores
    report: Report


class LinearWeights(NamedTuple):
    """The linear layer that maps a head's input vector to its logits."""

    kernel: np.ndarray
    """The weight matrix [D, labels, classes].

    The rows of the scaled features precede the rows of a trained trunk's embedding.
    """
    bias: np.ndarray
    """The offset that is added to the logits, [labels, classes]."""


@dataclass(frozen=True)
class Head(ABC):
    """A classifier's options and methods. The fitted parameters are passed as a `HeadState`.

    The scores of a head assume that all classes are equally frequent.
    """

    table: ClassVar[str] = "classifier"
    """The name of the field, "classifier" or "training", whose options `space` tunes."""

    classifier: ClassifierOptions
    network: NetworkOptions
    training: TrainingOptions
    tuning_epochs: int
    trunk: LoadedTrunk | None
    """The trunk to train and the trunk's initial weights, or None if all trunks are frozen."""

    @abstractmethod
    def fit(self, folds: InnerFolds, step_store: StepCheckpointStore) -> HeadFit:
        """Fit every fold. Return the last fold's state, and the out-of-fold validation scores."""

    @abstractmethod
    def predict_log_probs(self, state: HeadState, features: FeatureSet) -> np.ndarray:
        """Return the log-probabilities of the cases in `features`, [n, labels, classes]."""

    @abstractmethod
    def get_required_features(self, state: HeadState) -> frozenset[str]:
        """Return the names of the features that prediction must extract."""

    def get_used_columns(self, state: HeadState) -> np.ndarray:
        """Return whether each column of the scaled input vector affects the scores, [D]."""
        return np.ones(Scaling.from_state(state).scale.shape[-1], bool)

    def get_linear_weights(self, state: HeadState) -> LinearWeights | None:
        """Return the final linear layer, used for attribution, or None if the head has none."""
        return None

    @property
    def space(self) -> swarm.Space | None:
        """The search space of the tunable options, or None if there are none."""
        return None

    def evaluate_candidates(
        self, candidates: Sequence[OptionValues], folds: InnerFolds, step_store: StepCheckpointStore
    ) -> list[float]:
        """Return the validation loss of each of `candidates`.

        A search calls this method repeatedly with the same `folds`, so `folds.memo` can cache
        results.
        """
        return [
            float(self.replace_options(values).fit(folds, NULL_STEP_STORE).validation.loss[0])
            for values in candidates
        ]

    def build_grid(
        self, folds: InnerFolds, key: Array
    ) -> tuple[list[InnerFolds], list[list[OptionValues]]] | None:
        """Return a head-specific grid search, or None to use a regular grid over `space`.

        The result is the folds whose losses are averaged, and the candidates of each search step.
        """
        return None

    def replace_options(self, values: OptionValues) -> Self:
        """Return a copy of this head with validated `values` in the options that `table` names."""
        options = getattr(self, self.table)
        return replace(self, **{self.table: type(options)(**options.model_dump() | values)})

    def build_training_mask(
        self, cases: Cases, validation_mask: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the `InnerFolds.training_mask` for `cases`.

        A head on frozen features is cross-validated. Cross-validation is too expensive with a
        trained trunk, which uses the single split `validation_mask` [n] instead.
        """
        if self.trunk:
            return ~validation_mask[None]
        return build_cross_validation_mask(cases, self.training.inner_folds, rng)

    def choose_feature_columns(
        self, with_features: InnerFolds, without_features: InnerFolds
    ) -> tuple[InnerFolds, list[Report]]:
        """Choose between the folds `with_features` and `without_features`.

        Return the chosen folds, and a report of each comparison that was made. The default is
        `with_features`, without a comparison.
        """
        return with_features, []


def build_cross_validation_mask(
    cases: Cases, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the training masks [folds, n] of `fold_count` patient-grouped folds.

    An additional, final fold trains on every case.
    """
    validation_masks = build_inner_folds(cases.labels, cases.groups, fold_count, rng)
    if not validation_masks.any():
        raise InputError(
            "Too few patients for cross-validation: holding out any of the "
            f"{len(np.unique(cases.groups))} patients or groups would remove a class "
            "from the training set. Add patients, or exclude the rarest classes with --classes.",
            code="too_few_patients_for_inner_folds",
        )
    return np.vstack([~validation_masks, np.ones(len(cases), bool)])
