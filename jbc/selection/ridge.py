"""The cross-validated error of a class-balanced ridge classifier for a population of masks.

Each fold's Gram matrix is computed once. The normal equations of a mask use that matrix with the
excluded rows and columns set to zero, so the conjugate gradient method solves all masks together,
with one matrix product per iteration.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbc.runtime.devices import use_full_precision
from jbc.runtime.padding import pad_to, round_to_bucket
from jbc.selection.folds import Fold, compute_balanced_weights, compute_validation_weights

_MAX_ITERATIONS = 200
_SIGMOID_SLOPE = 4.0


class RidgeCost(NamedTuple):
    """The padded fold data and the methods that compute the cross-validated ridge error of masks.

    There are F folds, each with d columns, m validation rows and T targets. T is 1 for two classes,
    and otherwise the number of classes.
    """

    gram: Array  # [F, d, d], or its factor [F, rows, d] if d is much larger than rows
    moments: Array  # [F, T, d], the covariance of features and targets
    validation: Array  # [F, m, d], centred on the fold's training rows
    validation_labels: Array  # [F, m]
    validation_weights: Array  # [F, m]
    penalty: Array
    tolerance: Array  # The residual norm at convergence, relative to the right-hand side.

    @use_full_precision()
    def compute_scores(self, masks: Array) -> Array:
        """Return the decision values [F, masks, T, m] of the validation rows, for ±1 targets."""
        fold_count, target_count, _ = self.moments.shape
        masks = jnp.repeat(masks.astype(jnp.float32), target_count, axis=0)[None]
        moments = jnp.tile(self.moments, (1, masks.shape[1] // target_count, 1))
        coefficients = self._solve(masks, masks * moments)
        scores = jnp.einsum("fpd,fmd->fpm", coefficients, self.validation)
        return scores.reshape(fold_count, -1, target_count, scores.shape[-1])

    def compute_errors(self, masks: Array, smooth: bool) -> Array:
        """Return the balanced error of each of `masks` [masks, d].

        With `smooth`, a row's error is a sigmoid of the negative margin instead of the 0-1 loss.
        """
        scores = self.compute_scores(masks)
        labels = self.validation_labels[:, None]
        if scores.shape[2] == 1:
            margin = jnp.where(labels == 1, scores[:, :, 0], -scores[:, :, 0])
        else:
            is_true_class = labels[:, :, None] == jnp.arange(scores.shape[2]).reshape(1, 1, -1, 1)
            best_other_score = jnp.max(jnp.where(is_true_class, -jnp.inf, scores), axis=2)
            margin = (jnp.sum(jnp.where(is_true_class, scores, 0), axis=2) - best_other_score) / 2
        if smooth:
            row_errors = jax.nn.sigmoid(-_SIGMOID_SLOPE * margin)
        else:
            row_errors = jnp.where(margin > 0, 0.0, 1.0)
        return jnp.sum(row_errors * self.validation_weights[:, None], axis=(0, 2))

    def _multiply_by_gram(self, vectors: Array) -> Array:
        """Multiply `vectors` [F, p, d] by each fold's Gram matrix."""
        if self.gram.shape[1] < self.gram.shape[2]:
            vectors = jnp.einsum("fpd,frd->fpr", vectors, self.gram)
        return vectors @ self.gram

    def _solve(self, masks: Array, right_side: Array) -> Array:
        """Solve the masked ridge systems for `right_side` with batched conjugate gradients."""

        def compute_dot(first: Array, second: Array) -> Array:
            return jnp.sum(first * second, axis=-1, keepdims=True)

        threshold = self.tolerance**2 * compute_dot(right_side, right_side)

        def should_continue(carry: tuple[Array, ...]) -> Array:
            iteration, *_, norm = carry
            return (iteration < _MAX_ITERATIONS) & jnp.any(norm > threshold)

        def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            iteration, solution, residual, direction, norm = carry
            product = masks * self._multiply_by_gram(direction) + self.penalty * direction
            # A converged system is not updated, so a mask's solution is independent of the others.
            active = norm > threshold
            step_size = jnp.where(active, norm / compute_dot(direction, product), 0)
            solution, residual = solution + step_size * direction, residual - step_size * product
            new_norm = compute_dot(residual, residual)
            direction = residual + jnp.where(active, new_norm / norm, 0) * direction
            return iteration + 1, solution, residual, direction, new_norm

        start: tuple[Array, ...] = (
            jnp.array(0),
            jnp.zeros_like(right_side),
            right_side,
            right_side,
            compute_dot(right_side, right_side),
        )
        return lax.while_loop(should_continue, iterate, start)[1]


def encode_targets(labels: np.ndarray) -> np.ndarray:
    """Encode `labels` as ±1 targets [n, T]: one column for two classes, otherwise one per class."""
    count = labels.max() + 1
    return np.where(labels[:, None] == np.arange(1 if count == 2 else 0, count), 1, -1)


def to_weighted_least_squares(
    rows: np.ndarray, labels: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reduce class-balanced least squares with an intercept to ordinary least squares.

    `rows` is centred and scaled in place. Return `rows`, the scaled `targets` and the weighted mean
    of the rows. With balanced weights all targets have the same mean, so omitting the intercepts
    changes no prediction.
    """
    weights = compute_balanced_weights(labels)
    sqrt_weights = np.sqrt(weights)[:, None]
    mean = weights @ rows
    rows -= mean
    rows *= sqrt_weights
    return rows, sqrt_weights * targets.astype(np.float32), mean


def build_ridge_cost(
    standardized: np.ndarray,
    labels: np.ndarray,
    folds: list[Fold],
    width: int,
    penalty: float,
    tolerance: float = 0.01,
) -> RidgeCost:
    """Build the ridge cost of the `standardized` features, padded to `width` columns."""
    encoded = encode_targets(labels)
    train_rows = round_to_bucket(max(len(fold.train) for fold in folds), 256)
    validation_rows = round_to_bucket(max(len(fold.validation) for fold in folds), 256)
    fold_arrays = []
    fold_weights = compute_validation_weights(labels, folds)
    for (train, validation), weights in zip(folds, fold_weights, strict=True):
        factor, targets, mean = to_weighted_least_squares(
            standardized[train], labels[train], encoded[train]
        )
        if 2 * train_rows < width:
            gram = pad_to(factor, train_rows, width)
        else:
            gram = pad_to(factor.T @ factor, width, width)
        fold_arrays.append(
            (
                gram,
                pad_to(targets.T @ factor, targets.shape[1], width),
                pad_to(standardized[validation] - mean, validation_rows, width),
                pad_to(labels[validation].astype(np.int32), validation_rows),
                pad_to(weights, validation_rows),
            )
        )
    arrays = [np.stack(field) for field in zip(*fold_arrays, strict=True)]
    return RidgeCost(*jax.device_put([*arrays, np.float32(penalty), np.float32(tolerance)]))
