"""Build the classifier that a config names, and adapt each branch's classifier to one interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np

from jbc.classifiers.decision import normalise_log_probs
from jbc.classifiers.estimator_spec import EstimatorSpec
from jbc.classifiers.estimators import EstimatorHead
from jbc.classifiers.head import Head, HeadState, Report
from jbc.config.head_registry import HEADS
from jbc.config.schema import Config
from jbc.encoders.feature_set import FeatureSet
from jbc.errors import InputError
from jbc.model.context import TUNING_STREAM, FitContext
from jbc.model.linear_models import LinearTerm
from jbc.model.tuning import tune_head
from jbc.nn.trunks import LoadedTrunk


def build_head(config: Config, trunks: Sequence[LoadedTrunk] = ()) -> Head:
    """Return the head of `classifier.kind`. `trunks` are the loaded trunks of `config`, if any."""
    kind, network = config.classifier.kind, config.network
    entry = HEADS[kind]
    implementation = resolve_name(entry) if isinstance(entry, str) else entry
    trunk = trunks[0] if trunks and network.fine_tunes else None
    arguments = config.classifier, network, config.training, config.tuning.epochs, trunk
    if not isinstance(implementation, EstimatorSpec):
        return implementation(*arguments)
    if network.two_labels:
        raise InputError(
            "network.two_labels=true requires classifier.kind=network or classifier.kind=mlp, but "
            f"classifier.kind is {kind}. Change classifier.kind, or set "
            "network.two_labels=false.",
            code="two_labels_unsupported",
        )
    return EstimatorHead(*arguments, implementation)


class BranchHeadFit(NamedTuple):
    """The result of fitting a branch's head."""

    state: HeadState
    log_probs: np.ndarray
    """The out-of-fold log-probabilities [validation rows, classes] of the last label."""
    report: Report


class BranchHead(Protocol):
    """The classifier at the end of a branch. An instance stores options, but no fitted state."""

    def tune(self, context: FitContext) -> Self:
        """Return the head with the hyperparameters that are best on `context.folds`."""

    def fit(self, context: FitContext) -> BranchHeadFit:
        """Fit the head in each of `context.folds`, and return the state and out-of-fold scores."""

    def predict_log_probs(self, state: HeadState, features: FeatureSet) -> np.ndarray:
        """Return log-probabilities [n, labels, classes] that weight the classes equally."""

    def get_required_features(self, state: HeadState) -> frozenset[str]:
        """Return the names of the arrays that `predict_log_probs` reads."""


@dataclass(frozen=True)
class ConfiguredHead:
    """The head of the residual branch: the classifier of `classifier.kind`, tuned by `[tuning]`."""

    classifier: Head

    def tune(self, context: FitContext) -> Self:
        options = context.config.tuning
        context.report["tuning"] = {}
        if options.optimizer == "none":
            return self
        key = jax.random.fold_in(context.key, TUNING_STREAM)
        result = tune_head(self.classifier, context.folds, options, key, context.step_store)
        context.report["tuning"] = result._asdict()
        return type(self)(self.classifier.replace_options(result.values))

    def fit(self, context: FitContext) -> BranchHeadFit:
        state, validation, head_report = self.classifier.fit(context.folds, context.step_store)
        report = {"history": [], "epoch": None, **head_report}
        report["branches"] = context.report["branches"] + head_report.get("branches", [])
        report["temperature"] = float(validation.temperature[0])
        return BranchHeadFit(state, validation.log_probabilities[0], report)

    def predict_log_probs(self, state: HeadState, features: FeatureSet) -> np.ndarray:
        return self.classifier.predict_log_probs(state, features)

    def get_required_features(self, state: HeadState) -> frozenset[str]:
        return self.classifier.get_required_features(state)


@dataclass(frozen=True)
class RidgeHead:
    """The ridge head of the robust branch. The state has one `LinearTerm` per input array."""

    def tune(self, context: FitContext) -> Self:
        """Return the head unchanged, because a penalty tuned at one site may not suit another."""
        return self

    def fit(self, context: FitContext) -> BranchHeadFit:
        assert context.ridge_ensemble is not None, "StainProjectionStage must precede RidgeHead."
        terms, log_probs = context.ridge_ensemble.fit(context.folds)
        return BranchHeadFit(self.build_state(terms), log_probs, {})

    def predict_log_probs(self, state: HeadState, features: FeatureSet) -> np.ndarray:
        logits = [
            np.tensordot(features[name], term.kernel, 1) + term.bias
            for name, term in self.get_linear_weights(state).items()
        ]
        return normalise_log_probs(sum(logits))

    def get_required_features(self, state: HeadState) -> frozenset[str]:
        return frozenset(state)

    @staticmethod
    def get_linear_weights(state: HeadState) -> dict[str, LinearTerm]:
        """Return the `LinearTerm` of each input array in `state`, sorted by array name."""
        return {name: LinearTerm(**state[name]) for name in sorted(state)}

    @staticmethod
    def build_state(terms: Mapping[str, LinearTerm]) -> HeadState:
        """Return the state whose linear weights are `terms`."""
        return {name: term._asdict() for name, term in terms.items()}
