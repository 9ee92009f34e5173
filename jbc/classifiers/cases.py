"""The training cases of a head, and the inner folds for validation on held-out patients."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array
from scipy import special

from jbc.classifiers.scaling import Scaling
from jbc.encoders.feature_set import FeatureSet

TEMPERATURES = 2.0 ** np.arange(-1, 8.5, 0.5, dtype=np.float32)
"""The candidate softmax temperatures. Validation selects the temperature of lowest loss."""
MIN_LOSS_GAIN = 0.01
"""The decrease in validation log-loss that a candidate must exceed to count as an improvement."""
_CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class Cases:
    """The features, targets and patients of a set of labelled cases."""

    features: FeatureSet
    targets: np.ndarray
    """The class indices, [n, labels], or -1 where unknown. The last column is the primary label."""
    patients: np.ndarray
    """The patient indices, [n]. A case with an unknown patient has a unique index."""
    groups: np.ndarray
    """The split group (patient or appearance cluster) of each case, [n]. No split divides a group.
    """
    classes: int

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def labels(self) -> np.ndarray:
        """The class indices of the primary label, [n]."""
        return self.targets[:, -1]

    def take(self, rows: np.ndarray) -> Self:
        """Return the cases that the indices or boolean mask `rows` select."""
        return replace(
            self,
            features=self.features.take(rows),
            targets=self.targets[rows],
            patients=self.patients[rows],
            groups=self.groups[rows],
        )

    def compute_weights(self, row_mask: np.ndarray, patient_balance: float) -> np.ndarray:
        """Return class-balanced sample weights [n, labels], with mean 1 within `row_mask`.

        Rows outside `row_mask` have weight 0. If `patient_balance` is 1, the patients within a
        class also have equal total weights.
        """
        weights = np.zeros(self.targets.shape, np.float32)
        for column, targets in enumerate(self.targets.T):
            is_labelled = row_mask & (targets >= 0)
            if is_labelled.any():
                labels = targets[is_labelled]
                patient_class_ids = self.patients[is_labelled] * self.classes + labels
                case_counts = np.bincount(patient_class_ids)[patient_class_ids]
                raw_weights = case_counts ** -float(patient_balance)
                raw_weights /= np.bincount(labels, raw_weights)[labels]
                weights[is_labelled, column] = raw_weights / raw_weights.mean()
        return weights


class ValidationScores(NamedTuple):
    """The validation loss and scores of each candidate, at the temperature of lowest loss."""

    loss: np.ndarray
    """The class-balanced log-loss, [candidates], or infinity where training diverged."""
    temperature: np.ndarray
    log_probabilities: np.ndarray
    """The log-probabilities of the primary label, [candidates, validation cases, classes]."""


@dataclass(frozen=True)
class InnerFolds:
    """The inner cross-validation folds, each a subset of the training rows and feature columns.

    One model is fitted per fold, and only the last fold's model is saved. In cross-validation, the
    last fold trains on every case.
    """

    cases: Cases
    scaling: Scaling
    training_mask: np.ndarray
    """Whether each fold trains on each case, [folds, n]. A fold validates on the other cases."""
    column_mask: np.ndarray
    """Whether each fold may use each column of `vectors`, [folds, D]."""
    patient_balance: float
    key: Array
    memo: dict[str, Any] = field(default_factory=dict, init=False)
    """Intermediate results that a head reuses across the candidates of one search."""

    @cached_property
    def vectors(self) -> np.ndarray:
        """The scaled input vectors of the cases, [n, D]."""
        return self.scaling.apply(self.cases.features)

    @cached_property
    def weights(self) -> np.ndarray:
        """The training sample weights, [folds, n, labels]."""
        return np.stack(
            [self.cases.compute_weights(mask, self.patient_balance) for mask in self.training_mask]
        )

    @cached_property
    def validation_rows(self) -> np.ndarray:
        """The indices of the cases that at least one fold validates on."""
        return np.flatnonzero(~self.training_mask.all(0))

    @cached_property
    def _validation_weights(self) -> np.ndarray:
        validation_mask = np.isin(np.arange(len(self.cases)), self.validation_rows)
        return self.cases.compute_weights(validation_mask, self.patient_balance)[validation_mask]

    def drop_validation(self) -> Self:
        """Return a copy with only the last fold, training on all cases without validation."""
        return replace(
            self,
            training_mask=np.ones_like(self.training_mask[-1:]),
            column_mask=self.column_mask[-1:],
        )

    def collapse_to_binary(self, malignant: np.ndarray) -> Self | None:
        """Return a copy with binary targets: 1 for the classes in the mask `malignant`, else 0.

        Return None unless there are several malignant classes and at least one other class.
        """
        if not 1 < malignant.sum() < len(malignant):
            return None
        targets = malignant[self.cases.targets].astype(int)
        return replace(self, cases=replace(self.cases, targets=targets, classes=2))

    def evaluate(self, log_probs: np.ndarray) -> ValidationScores:
        """Return each candidate's validation scores at the temperature of lowest loss.

        `log_probs` has the shape [candidates, TEMPERATURES, validation_rows, labels, classes].
        """
        weights = self._validation_weights
        one_hot = self.cases.targets[self.validation_rows, :, None] == np.arange(self.cases.classes)
        target_weights = one_hot * weights[..., None] / weights.sum()
        losses = -np.einsum("ptnlk,nlk->pt", log_probs, target_weights)
        losses = np.where(np.isfinite(losses), losses, np.inf)
        best_indices = losses.argmin(1)
        best_log_probs = log_probs[np.arange(len(best_indices)), best_indices, :, -1]
        return ValidationScores(
            losses.min(1), TEMPERATURES[best_indices], best_log_probs.astype(np.float64)
        )

    def is_significantly_better(
        self, candidate: ValidationScores, reference: ValidationScores
    ) -> bool:
        """Return whether `candidate` lowers the loss significantly and by over `MIN_LOSS_GAIN`.

        The test is a one-sided paired t-test against `reference`, clustered by patient. With few
        patients, a branch that only adds noise lowers the loss in about half of all runs.
        """
        labels = self.cases.labels[self.validation_rows]
        groups = self.cases.groups[self.validation_rows]
        patient_count = len(np.unique(groups))
        if patient_count < 2:
            return False
        differences = candidate.log_probabilities - reference.log_probabilities
        gains = differences[0, np.arange(len(labels)), labels]
        weights = self._validation_weights[:, -1] / self._validation_weights[:, -1].sum()
        mean_gain = weights @ gains
        standard_error = np.linalg.norm(np.bincount(groups, weights * (gains - mean_gain)))
        standard_error *= np.sqrt(patient_count / (patient_count - 1))
        critical_value = special.stdtrit(patient_count - 1, _CONFIDENCE_LEVEL)
        return bool(mean_gain > max(MIN_LOSS_GAIN, critical_value * standard_error))
