"""The heads that gradient descent trains, on frozen features or jointly with a trunk.

An optional branch is retained only if it significantly lowers the loss on held-out patients.
"""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jbc import swarm
from jbc.classifiers.cases import InnerFolds
from jbc.classifiers.head import (
    Head,
    HeadFit,
    HeadState,
    LinearWeights,
    OptionValues,
    Report,
    build_cross_validation_mask,
)
from jbc.classifiers.network import Batch, Network
from jbc.classifiers.scaling import Scaling
from jbc.classifiers.training import Training, stack_hyperparameters
from jbc.classifiers.training_checkpoints import EpochResult, TrainingCheckpointer
from jbc.encoders.feature_keys import FIRST_VIEW_MAPS
from jbc.encoders.feature_set import FeatureSet
from jbc.errors import InputError
from jbc.nn.weights import Variables
from jbc.runtime.randomness import create_numpy_rng
from jbc.runtime.step_store import StepCheckpointStore
from jbc.runtime.traces import cache_trace

log = logging.getLogger(__name__)
# A mean training loss of at least this value counts as divergence. A classifier at chance level has
# a mean loss of about 1.
_DIVERGED_LOSS = 100
_DIVERGENCE_HINT = "Lower training.learning_rate."
_OPTIMIZER_DIMENSIONS = {
    "learning_rate": swarm.Log(1e-4, 1e-2),
    "weight_decay": swarm.Log(1e-6, 1e-2),
}
_FROZEN_SPACE = swarm.Space(
    {**_OPTIMIZER_DIMENSIONS, "l2": swarm.Log(0.1, 1e4), "fuzzy_width": swarm.Log(0.25, 4)}
)
_FINE_TUNING_SPACE = swarm.Space(
    {**_OPTIMIZER_DIMENSIONS, "batch_size": swarm.Choice([32, 64, 128])}
)
_GRID_FOLD_COUNT = 5
_MIN_CURVES_FOR_PRUNING = 3


@dataclass(frozen=True)
class NetworkHead(Head):
    """The head of FS-ResNet: a linear probe, an optional cascaded block and a fuzzy layer."""

    table = "training"

    def build_module(self, class_count: int, cascade: bool) -> Network:
        """Return the Flax module, omitting the cascaded block if `cascade` is false."""
        options = self.network if cascade else self.network.model_copy(update={"cascade_width": 0})
        return Network(options, class_count, trunk=self.trunk.trunk if self.trunk else None)

    def build_training(self, folds: InnerFolds, cascade: bool = True) -> Training:
        """Return the training loop for `folds`.

        With frozen trunks, the network includes the cascaded block only if `cascade` is true.
        """
        has_maps = bool(self.trunk) or (cascade and FIRST_VIEW_MAPS in folds.cases.features)
        network = self.build_module(folds.cases.classes, has_maps)
        trunk_variables = self.trunk.variables if self.trunk else None
        return Training(network, self.training, folds, trunk_variables or None)

    def fit(self, folds: InnerFolds, step_store: StepCheckpointStore) -> HeadFit:
        state, validation, report = self.fit_with_validation(folds, step_store)
        return HeadFit(self.refit(state, report["epoch"], folds, step_store), validation, report)

    def fit_with_validation(self, folds: InnerFolds, step_store: StepCheckpointStore) -> HeadFit:
        """Train with early stopping, and return the fit at the epoch of lowest validation loss.

        If training starts from a linear probe, the probe is returned unless the best epoch has a
        significantly lower loss.
        """
        training = self.build_training(folds)
        initial, best, history = _train(training, TrainingCheckpointer(step_store, "validation"))
        has_cascade, branches = bool(training.network.options.cascade_width), []
        if training.starts_linear:
            is_improved = folds.is_significantly_better(best.validation, initial.validation)
            trained_loss = min((entry["validation_loss"] for entry in history[1:]), default=None)
            if self.trunk:
                branches = [_describe_branch("trained trunk", is_improved, trained_loss, initial)]
            elif has_cascade:
                branches = [_describe_branch("cascaded block", is_improved, trained_loss, initial)]
                if not is_improved:
                    has_cascade, initial = False, self._fit_linear_probe(folds)
            if not is_improved:
                best = initial
        state = {
            "scaling": folds.scaling._asdict(),
            "classes": folds.cases.classes,
            "cascade": has_cascade,
            "trained": bool(best.epoch),
            "variables": _extract_final_variables(best.variables),
            "temperature": np.asarray(best.validation.temperature[0]),
        }
        report = {"branches": branches, "history": history, "epoch": best.epoch}
        return HeadFit(state, best.validation, report)

    def refit(
        self, state: HeadState, epoch: int, folds: InnerFolds, step_store: StepCheckpointStore
    ) -> HeadState:
        """Return `state` with weights retrained on every case for `epoch` epochs.

        `state` is returned unchanged if `training.refit` is false, or if the last fold already
        trains on every case.
        """
        if not self.training.refit or folds.training_mask[-1].all():
            return state
        training = self.build_training(folds.drop_validation())
        variables = training.train_until_epoch(epoch, TrainingCheckpointer(step_store, "refit"))
        return state | {"variables": _extract_final_variables(variables)}

    def predict_log_probs(self, state: HeadState, features: FeatureSet) -> np.ndarray:
        score_batch = partial(_score_batch, temperature=state["temperature"])
        return self._map_batches(score_batch, state, features).astype(float)

    def embed(self, state: HeadState, features: FeatureSet) -> np.ndarray:
        """Return the input of the final layer for the cases in `features`, [n, D]."""
        return self._map_batches(_embed_batch, state, features)

    def get_used_columns(self, state: HeadState) -> np.ndarray:
        return np.array([row.any() for row in self._get_input_kernel(state)])

    def get_linear_weights(self, state: HeadState) -> LinearWeights | None:
        return LinearWeights(**state["variables"]["params"]["scoring"]["dense"])

    def get_required_features(self, state: HeadState) -> frozenset[str]:
        names = Scaling.from_state(state).get_source_features(self.get_used_columns(state))
        image_feature = self._rebuild_module(state).image_feature
        return names | {image_feature} if image_feature else names

    def choose_feature_columns(
        self, with_features: InnerFolds, without_features: InnerFolds
    ) -> tuple[InnerFolds, list[Report]]:
        """Return the folds with or without the selected features, and a report of the comparison.

        `with_features` is chosen if the features significantly improve the linear probe. With a
        trained trunk, `with_features` is chosen without a comparison.
        """
        if self.trunk:
            return with_features, []
        candidate = self._fit_linear_probe(with_features)
        reference = self._fit_linear_probe(without_features)
        is_improved = with_features.is_significantly_better(
            candidate.validation, reference.validation
        )
        candidate_loss = float(candidate.validation.loss[0])
        comparison = _describe_branch("selected features", is_improved, candidate_loss, reference)
        return with_features if is_improved else without_features, [comparison]

    @property
    def space(self) -> swarm.Space:
        return _FINE_TUNING_SPACE if self.trunk else _FROZEN_SPACE

    def evaluate_candidates(
        self, candidates: Sequence[OptionValues], folds: InnerFolds, step_store: StepCheckpointStore
    ) -> list[float]:
        curves = folds.memo.setdefault("curves", [])
        if self.trunk:
            for values in candidates:
                head = self.replace_options({**values, "warmup_epochs": 1})
                train = partial(head._train_with_pruning, folds, curves)
                curves.append(step_store.get_or_compute(f"candidate-{len(curves)}", train))
        else:
            train_all = partial(self._train_candidates, folds, candidates)
            curves += step_store.get_or_compute(f"candidate-{len(curves)}", train_all)
        # The options of the grid do not affect the linear probe, so all would tie at epoch 0.
        first_epoch = 1 if "optimizer" in candidates[0] and not self.trunk else 0
        return [min(curve[first_epoch:] or curve) for curve in curves[-len(candidates) :]]

    def build_grid(
        self, folds: InnerFolds, key: Array
    ) -> tuple[list[InnerFolds], list[list[OptionValues]]]:
        """Return five-fold cross-validation folds, and the FS-ResNet paper's grid of candidates."""
        rng = create_numpy_rng(key)
        training_mask = build_cross_validation_mask(folds.cases, _GRID_FOLD_COUNT, rng)[:-1]
        # Frozen heads train all folds in one program, whereas trunks train one fold at a time.
        masks = np.split(training_mask, len(training_mask) if self.trunk else 1)
        # Feature selection has used these folds' patients, but that favours no grid point.
        grid_folds = [
            replace(folds, training_mask=mask, column_mask=folds.column_mask[[-1] * len(mask)])
            for mask in masks
            if not mask.all()
        ]
        steps = [
            [
                {"optimizer": optimizer, "batch_size": batch_size, "learning_rate": learning_rate}
                for learning_rate in (1e-4, 1e-3, 1e-2)
            ]
            for optimizer in ("adam", "sgd", "rmsprop")
            for batch_size in (32, 64, 128)
        ]
        return grid_folds, steps

    def _train_candidates(
        self, folds: InnerFolds, candidates: Sequence[OptionValues]
    ) -> list[list[float]]:
        """Train all `candidates` in one program, and return a validation loss curve per candidate.

        A curve has one loss per epoch. The cascaded block is omitted, because one copy per
        candidate would be too expensive.
        """
        heads = [self.replace_options(values) for values in candidates]
        hyperparameters = stack_hyperparameters(head.training for head in heads)
        results = heads[0].build_training(folds, cascade=False).iter_checkpoints(hyperparameters)
        results = itertools.islice(results, self.tuning_epochs + 1)
        return np.array([result.validation.loss for result in results]).T.tolist()

    def _train_with_pruning(
        self, folds: InnerFolds, previous_curves: list[list[float]]
    ) -> list[float]:
        """Fine-tune this head's trunk, and return the validation loss after each epoch.

        Training stops once the best loss exceeds the median of `previous_curves` at that epoch.
        """
        curve: list[float] = []
        results = self.build_training(folds).iter_checkpoints()
        for result in itertools.islice(results, self.tuning_epochs):
            curve.append(float(result.validation.loss[0]))
            best_losses = [min(previous[: len(curve)]) for previous in previous_curves]
            if len(best_losses) >= _MIN_CURVES_FOR_PRUNING and min(curve) > np.median(best_losses):
                break
        return curve

    def _fit_linear_probe(self, folds: InnerFolds) -> EpochResult:
        return next(self.build_training(folds, cascade=False).iter_checkpoints())

    def _rebuild_module(self, state: HeadState) -> Network:
        return self.build_module(int(state["classes"]), bool(state["cascade"]))

    def _get_input_kernel(self, state: HeadState) -> np.ndarray:
        return state["variables"]["params"]["scoring"]["dense"]["kernel"]

    def _map_batches(
        self,
        function: Callable[[Network, Variables, Batch], Array],
        state: HeadState,
        features: FeatureSet,
    ) -> np.ndarray:
        """Apply `function` to each batch of `features`, and return one output row per case."""
        network, variables = self._rebuild_module(state), jax.device_put(state["variables"])
        vectors, rows = Scaling.from_state(state).apply(features), np.arange(len(features))
        batches = network.iter_batches(vectors, features, rows)
        outputs = [function(network, variables, batch) for batch in batches]
        return np.concatenate(outputs)[: len(rows)]


@dataclass(frozen=True)
class MlpHead(NetworkHead):
    """A multilayer perceptron with one hidden layer and a softmax output."""

    def build_module(self, class_count: int, cascade: bool) -> Network:
        options = self.network.model_copy(update={"fuzzy": False, "cascade_width": 0})
        trunk = self.trunk.trunk if self.trunk else None
        return Network(options, class_count, self.classifier.hidden, trunk)

    def choose_feature_columns(
        self, with_features: InnerFolds, without_features: InnerFolds
    ) -> tuple[InnerFolds, list[Report]]:
        return with_features, []

    def get_linear_weights(self, state: HeadState) -> None:
        return None

    def _get_input_kernel(self, state: HeadState) -> np.ndarray:
        return state["variables"]["params"]["hidden"]["kernel"]


class _TrainingSummary(NamedTuple):
    """The first epoch, best epoch and history of a training run, ignoring non-finite losses."""

    initial: EpochResult
    best: EpochResult
    history: list[Report]


def _train(training: Training, checkpointer: TrainingCheckpointer) -> _TrainingSummary:
    """Run `training` to completion, and return the first epoch, the best epoch and the history.

    Raise `InputError` if no epoch has a finite validation loss.
    """
    initial, best, history, diverged_epochs = None, None, [], []
    labels = training.folds.cases.labels[training.folds.validation_rows]
    for result in training.iter_checkpoints(checkpointer=checkpointer):
        # The negated comparison is also true for NaN.
        if result.epoch and not result.training_loss[0] < _DIVERGED_LOSS:
            diverged_epochs.append(result.epoch)
        loss = float(result.validation.loss[0])
        if np.isfinite(loss):
            history.append(_describe_epoch(result, labels))
            initial = initial or result
            if best is None or loss < best.validation.loss[0]:
                best = result
    if initial is None or best is None:
        raise InputError(
            "Training diverged: no epoch had a finite validation loss with "
            f"training.learning_rate={training.options.learning_rate:g}. {_DIVERGENCE_HINT}",
            code="training_diverged",
        )
    if diverged_epochs:
        log.warning(
            "Training diverged by epoch %d, so the model may be inaccurate. %s",
            diverged_epochs[0],
            _DIVERGENCE_HINT,
        )
    return _TrainingSummary(initial, best, history)


def _describe_epoch(result: EpochResult, validation_labels: np.ndarray) -> Report:
    """Return the history entry for `result`: the epoch number, losses and balanced accuracy."""
    training_loss = float(result.training_loss[0])
    is_correct = result.validation.log_probabilities[0].argmax(1) == validation_labels
    recalls = [
        is_correct[validation_labels == label].mean() for label in np.unique(validation_labels)
    ]
    return {
        "epoch": result.epoch,
        "training_loss": training_loss if np.isfinite(training_loss) else None,
        "validation_loss": float(result.validation.loss[0]),
        "balanced_accuracy": np.mean(recalls),
    }


def _extract_final_variables(variables: Variables) -> Variables:
    """Return the first candidate's last fold from `variables` [candidates, folds, ...]."""
    final_variables = jax.tree.map(lambda leaf: np.array(np.asarray(leaf)[0, -1]), variables)
    # A fold that trains on every case has no validation loss that would reveal divergence.
    leaves = jax.tree.leaves(final_variables)
    non_finite_count = sum(not np.isfinite(leaf).all() for leaf in leaves)
    if non_finite_count:
        raise InputError(
            f"Training diverged: {non_finite_count} of the network's {len(leaves)} weight arrays "
            f"contain NaN or infinity. {_DIVERGENCE_HINT}",
            code="non_finite_weights",
        )
    return final_variables


def _describe_branch(
    name: str, is_retained: bool, loss_with: float | None, reference: EpochResult
) -> Report:
    """Return the report that compares the validation loss with and without the branch `name`."""
    loss_without = float(reference.validation.loss[0])
    return {"name": name, "kept": is_retained, "loss_with": loss_with, "loss_without": loss_without}


@partial(jax.jit, static_argnames="network")
@cache_trace
def _score_batch(network: Network, variables: Variables, batch: Batch, temperature: Array) -> Array:
    logits: Any = network.apply(variables, batch)
    return network.score(variables["params"], logits, temperature, network.options.fuzzy)


@partial(jax.jit, static_argnames="network")
def _embed_batch(network: Network, variables: Variables, batch: Batch) -> Any:
    return network.apply(variables, batch, headless=True)
