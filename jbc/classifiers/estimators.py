"""The adapter that implements the `Head` interface for an `EstimatorSpec`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from scipy.special import log_softmax

from jbc import swarm
from jbc.classifiers.cases import TEMPERATURES, InnerFolds, ValidationScores
from jbc.classifiers.estimator_spec import EstimatorSpec, State, TrainingSample
from jbc.classifiers.head import Head, HeadFit, HeadState, OptionValues, Report
from jbc.classifiers.network_heads import NetworkHead
from jbc.classifiers.scaling import Scaling
from jbc.encoders.feature_set import FeatureSet
from jbc.runtime.step_store import StepCheckpointStore
from jbc.runtime.threads import raise_if_cancelled


@dataclass(frozen=True)
class EstimatorHead(Head):
    """A head that fits the estimator `spec` on the scaled feature vectors.

    If `trunk` is set, a `NetworkHead` trains the trunk first, and `spec` is fitted on the resulting
    embeddings.
    """

    spec: EstimatorSpec

    def fit(self, folds: InnerFolds, step_store: StepCheckpointStore) -> HeadFit:
        state, vectors, report = self._fit_embedding(folds, step_store)
        validation = self._cross_validate(folds, vectors)
        if self.trunk and self.training.refit:
            state = self._network_head.refit(state, report["epoch"], folds, step_store)
            folds = folds.drop_validation()
            vectors = self._compute_vectors(state, folds.cases.features)
        estimator = self._fit_fold(folds, vectors, len(folds.training_mask) - 1)
        if "convergence" in estimator:
            report = report | {"convergence": estimator.pop("convergence").tolist()}
        temperature = np.asarray(validation.temperature[0])
        state = state | {"estimator": estimator, "temperature": temperature}
        return HeadFit(state, validation, report)

    def predict_log_probs(self, state: HeadState, features: FeatureSet) -> np.ndarray:
        logits = self._compute_logits(state["estimator"], self._compute_vectors(state, features))
        return log_softmax(logits / state["temperature"], axis=-1)[:, None]

    def get_used_columns(self, state: HeadState) -> np.ndarray:
        column_count = len(Scaling.from_state(state).mean)
        return np.isin(np.arange(column_count), state["estimator"]["columns"])

    def get_required_features(self, state: HeadState) -> frozenset[str]:
        names = Scaling.from_state(state).get_source_features(self.get_used_columns(state))
        if self.trunk:
            names |= self._network_head.get_required_features(state)
        return names

    @property
    def space(self) -> swarm.Space | None:
        return self.spec.space

    def evaluate_candidates(
        self, candidates: Sequence[OptionValues], folds: InnerFolds, step_store: StepCheckpointStore
    ) -> list[float]:
        def compute_loss(head: EstimatorHead) -> float:
            _, vectors, _ = self._fit_embedding(folds, step_store)
            return float(head._cross_validate(folds, vectors).loss[0])

        # A swarm that has converged proposes the same candidate repeatedly.
        cached_losses = folds.memo.setdefault("losses", {})
        heads = [self.replace_options(values) for values in candidates]
        for head in heads:
            if head.classifier not in cached_losses:
                cached_losses[head.classifier] = step_store.get_or_compute(
                    f"candidate-{len(cached_losses)}", partial(compute_loss, head)
                )
        return [cached_losses[head.classifier] for head in heads]

    @property
    def _network_head(self) -> NetworkHead:
        """The head that trains the trunk."""
        return NetworkHead(
            self.classifier, self.network, self.training, self.tuning_epochs, self.trunk
        )

    def _compute_vectors(self, state: HeadState, features: FeatureSet) -> np.ndarray:
        """Return the estimator's input [n, D]: the trunk's embedding, or the scaled features."""
        if self.trunk:
            return self._network_head.embed(state, features)
        return Scaling.from_state(state).apply(features)

    def _fit_embedding(
        self, folds: InnerFolds, step_store: StepCheckpointStore
    ) -> tuple[HeadState, np.ndarray, Report]:
        """Return the embedding's state, the estimator's inputs [n, D] and the training report.

        A trainable trunk is trained first. The result is cached in `folds.memo`.
        """
        if "vectors" not in folds.memo:
            state, report = {"scaling": folds.scaling._asdict()}, Report()
            if self.trunk:
                state, _, report = self._network_head.fit_with_validation(folds, step_store)
            vectors = self._compute_vectors(state, folds.cases.features)
            folds.memo["vectors"] = state, vectors, report
        return folds.memo["vectors"]

    def _fit_fold(self, folds: InnerFolds, vectors: np.ndarray, fold_index: int) -> State:
        """Return the estimator fitted on the rows and columns of `vectors` in fold `fold_index`."""
        raise_if_cancelled()
        cases, row_mask = folds.cases, folds.training_mask[fold_index]
        # The columns of a trained trunk follow those in `column_mask`, and are always used.
        excluded_columns = np.flatnonzero(~folds.column_mask[fold_index])
        columns = np.delete(np.arange(vectors.shape[1]), excluded_columns)
        sample = TrainingSample(
            vectors[np.ix_(row_mask, columns)],
            cases.labels[row_mask],
            folds.weights[fold_index, row_mask, -1],
            cases.groups[row_mask],
        )
        key = jax.random.fold_in(folds.key, fold_index)
        return {**self.spec.fit(sample, self.classifier, key), "columns": columns}

    def _compute_logits(self, estimator: State, vectors: np.ndarray) -> np.ndarray:
        return self.spec.apply(estimator, vectors[:, estimator["columns"]]).astype(np.float64)

    def _cross_validate(self, folds: InnerFolds, vectors: np.ndarray) -> ValidationScores:
        """Return the out-of-fold validation scores of the estimator on `vectors` [n, D]."""
        logits = np.zeros((len(vectors), folds.cases.classes))
        for fold_index, validation_mask in enumerate(~folds.training_mask):
            if validation_mask.any():
                estimator = self._fit_fold(folds, vectors, fold_index)
                logits[validation_mask] = self._compute_logits(estimator, vectors[validation_mask])
        scaled_logits = logits[folds.validation_rows] / TEMPERATURES[:, None, None]
        return folds.evaluate(log_softmax(scaled_logits, axis=-1)[None, :, :, None])
