"""The cross-validated error of a k-nearest-neighbour classifier for a population of masks.

The distances for a mask are one matrix product over the selected columns. Sorting and `top_k` are
slow on a CPU, so the low bits of each distance are replaced by the row index, and the k nearest
rows are found as k successive minima. At least 11 mantissa bits remain, and smaller differences are
treated as ties.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbc.runtime.devices import get_accelerator_memory_bytes, is_on_cpu, use_full_precision
from jbc.runtime.padding import pad_to, round_to_bucket, round_up
from jbc.selection.folds import Fold, compute_validation_weights, sample_balanced

# A fold's training and validation sets are each subsampled to at most this many rows, which bounds
# the quadratic cost of the distance matrix.
MAX_ROWS = 2048
# The number of column counts for which the distance product is compiled on a CPU. Each mask uses
# the smallest one that fits its selected columns.
_WIDTH_COUNT = 5
# The fraction of accelerator memory available to one copy of the intermediate arrays.
_MEMORY_FRACTION = 1 / 32


class KnnCost(NamedTuple):
    """The padded fold data and the methods that compute the cross-validated k-NN error of masks.

    There are F folds, each with d columns, r training rows and m validation rows. `neighbors` and
    `slots` are index ranges whose lengths pass k and the maximum mask size as static shapes.
    """

    train: Array  # [F, d, r]
    train_labels: Array  # [F, r], −1 for padding
    validation: Array  # [F, d, m]
    validation_labels: Array  # [F, m]
    validation_weights: Array  # [F, m]
    neighbors: Array  # [k]
    slots: Array  # [maximum number of columns in a mask]

    def compute_errors(self, masks: Array, smooth: bool) -> Array:
        """Return the balanced error of each of `masks` [masks, d].

        With `smooth`, a row's error is the fraction of the row's neighbours that have another
        label.
        """
        columns = jnp.argsort(~masks, axis=1, stable=True)[:, : len(self.slots)]
        is_used = jnp.take_along_axis(masks, columns, axis=1)
        fold_count = len(self.train)

        def find_labels(task: Array) -> Array:
            mask, fold = jnp.divmod(task, fold_count)
            return self._find_neighbor_labels(fold, columns[mask], is_used[mask])

        tasks = jnp.arange(len(masks) * fold_count)
        votes = lax.map(find_labels, tasks, batch_size=self._choose_batch_size(len(tasks)))
        votes = votes.reshape(len(masks), fold_count, *votes.shape[1:])
        is_valid, is_correct = votes >= 0, votes == self.validation_labels[None, :, None]
        if smooth:
            accuracy = jnp.mean(is_correct, axis=2, where=is_valid, dtype=jnp.float32)
        else:
            # Majority vote, with ties resolved in favour of the lowest label.
            support = jnp.sum(
                (votes[:, :, :, None] == votes[:, :, None]) & is_valid[:, :, None], axis=3
            )
            is_majority = support == jnp.max(support, axis=2, keepdims=True)
            prediction = jnp.min(votes, axis=2, where=is_majority, initial=np.iinfo(np.int32).max)
            accuracy = (prediction == self.validation_labels[None]).astype(jnp.float32)
        return jnp.sum((1 - accuracy) * self.validation_weights[None], axis=(1, 2))

    def _choose_batch_size(self, task_count: int) -> int | None:
        """Return how many of `task_count` distance matrices to compute at a time.

        The result is None on a CPU, where sequential evaluation keeps one matrix in the cache.
        """
        if is_on_cpu():
            return None
        train_rows, validation_rows = self.train.shape[2], self.validation.shape[2]
        task_bytes = 4 * (
            train_rows * validation_rows + len(self.slots) * (train_rows + validation_rows)
        )
        memory_budget = _MEMORY_FRACTION * get_accelerator_memory_bytes()
        return int(np.clip(memory_budget // task_bytes, 1, task_count))

    def _find_neighbor_labels(self, fold: Array, columns: Array, is_used: Array) -> Array:
        """Return the labels [k, m] of the nearest neighbours of the validation rows of `fold`."""
        labels = self.train_labels[fold]
        max_width = len(columns)

        @use_full_precision()
        def compute_distance_keys(width: int) -> Array:
            train = jnp.where(is_used[:width, None], self.train[fold, columns[:width]], 0)
            validation = jnp.where(is_used[:width, None], self.validation[fold, columns[:width]], 0)
            train_norm = jnp.where(labels >= 0, jnp.sum(train**2, axis=0), 1e30)
            distance = (
                train_norm[:, None]
                + jnp.sum(validation**2, axis=0)[None]
                + train.T @ (-2 * validation)
            )
            # Positive normal floats have the same order as their bit patterns; 1e-30 avoids
            # subnormals.
            bits = lax.bitcast_convert_type(jnp.abs(distance) + 1e-30, jnp.int32)
            rows = jnp.arange(len(labels), dtype=jnp.int32)[:, None]
            return lax.bitcast_convert_type((bits & ~row_bits) | rows, jnp.float32)

        row_bits = np.int32((1 << (len(labels) - 1).bit_length()) - 1)
        step = round_up(-(-max_width // _WIDTH_COUNT), 32) if is_on_cpu() else max_width
        branches = [
            partial(compute_distance_keys, width) for width in range(step, max_width + step, step)
        ]
        keys = lax.switch((jnp.sum(is_used) - 1) // step, branches)
        # XLA computes the minimum of floats several times faster than that of integers.
        nearest = [jnp.min(keys, axis=0, keepdims=True)]
        while len(nearest) < len(self.neighbors):
            nearest.append(jnp.min(jnp.where(keys > nearest[-1], keys, np.inf), 0, keepdims=True))
        return labels[lax.bitcast_convert_type(jnp.concatenate(nearest), jnp.int32) & row_bits]


def build_knn_cost(
    standardized: np.ndarray,
    labels: np.ndarray,
    folds: list[Fold],
    width: int,
    neighbors: int,
    max_features: int,
    rng: np.random.Generator,
) -> KnnCost:
    """Build the k-NN cost, padded to `width` columns, for masks of up to `max_features` columns."""
    folds = [
        Fold(*(sample_balanced(rows, labels, MAX_ROWS, rng) for rows in fold)) for fold in folds
    ]
    train_rows = round_to_bucket(max(neighbors, *(len(fold.train) for fold in folds)), 128)
    validation_rows = round_to_bucket(max(len(fold.validation) for fold in folds), 64)
    labels = labels.astype(np.int32)
    fold_arrays = [
        (
            pad_to(standardized[fold.train].T, width, train_rows),
            pad_to(labels[fold.train], train_rows, constant_values=-1),
            pad_to(standardized[fold.validation].T, width, validation_rows),
            pad_to(labels[fold.validation], validation_rows),
            pad_to(weights, validation_rows),
        )
        for fold, weights in zip(folds, compute_validation_weights(labels, folds), strict=True)
    ]
    arrays = [np.stack(field) for field in zip(*fold_arrays, strict=True)]
    arrays += [np.arange(neighbors), np.arange(min(width, round_to_bucket(max_features, 16)))]
    return KnnCost(*jax.device_put(arrays))
