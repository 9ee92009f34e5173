"""ReliefF (Kononenko 1994): feature weights from each row's nearest neighbours in every class."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jbc.errors import InputError
from jbc.runtime.devices import is_on_cpu, use_full_precision
from jbc.runtime.padding import pad_to, round_to_bucket
from jbc.selection.table import scale_to_unit_range, validate_table

# The row count is padded to a multiple of this, which is also the batch size on an accelerator.
_ROW_MULTIPLE = 256


def relieff(features: ArrayLike, labels: ArrayLike, neighbors: int = 10) -> np.ndarray:
    """Compute the ReliefF weight of each feature (Kononenko 1994).

    The features are scaled to [0, 1], and each row's nearest rows of every class are found by
    Manhattan distance. A feature's weight is the mean absolute difference to the neighbours of
    other classes, weighted by class frequency, minus the mean absolute difference to the neighbours
    of the same class. The run time is quadratic in the number of rows.

    Args:
        features: A finite array [n, d].
        labels: The class label of each row [n], with at least two classes.
        neighbors: The number of neighbours per class. With two classes, 1 gives Relief.

    Returns:
        The weights [d] in [−1, 1]; a higher weight indicates a more relevant feature.

    Example:
        >>> from jbc import selection
        >>> features = [[0, 0], [0, 1], [1, 0], [1, 1]]
        >>> selection.relieff(features, [0, 0, 1, 1], neighbors=1).tolist()
        [1.0, -1.0]
    """
    features, labels = validate_table(features, labels)
    if neighbors < 1:
        raise InputError(f"neighbors must be at least 1, not {neighbors}.", code="invalid_count")
    if labels.max() == 0:
        raise InputError(
            f"ReliefF requires at least 2 classes, but all {len(labels)} entries of labels are "
            "the same class.",
            code="single_class",
        )
    rows, columns = features.shape
    padded_rows = round_to_bucket(rows, _ROW_MULTIPLE)
    total = _sum_weight_updates(
        pad_to(scale_to_unit_range(features), padded_rows, round_to_bucket(columns, 64)),
        pad_to(labels.astype(np.int32), padded_rows, constant_values=-1),
        (np.bincount(labels) / rows).astype(np.float32),
        min(neighbors, padded_rows),
    )
    return np.asarray(total)[:columns] / rows


@partial(jax.jit, static_argnums=3)
def _sum_weight_updates(scaled: Array, labels: Array, frequencies: Array, neighbors: int) -> Array:
    """Sum the ReliefF updates over the rows of `scaled`. Rows with label −1 are padding."""
    classes, rows = jnp.arange(len(frequencies)), jnp.arange(len(labels))
    members = labels[None] == classes[:, None]

    @use_full_precision()
    def compute_row_update(row: Array) -> Array:
        distance = jnp.sum(jnp.abs(scaled - scaled[row][None]), axis=1)
        candidates = members & (rows != row)[None]
        negative_distances, nearest = lax.top_k(
            jnp.where(candidates, -distance[None], -jnp.inf), neighbors
        )
        is_neighbor = jnp.isfinite(negative_distances).astype(jnp.float32)
        row_label = labels[row]
        class_weights = jnp.where(
            classes == row_label, -1, frequencies / (1 - frequencies[row_label])
        )
        neighbor_weights = (class_weights / jnp.maximum(jnp.sum(is_neighbor, axis=1), 1))[
            :, None
        ] * is_neighbor
        differences = jnp.abs(scaled[nearest.ravel()] - scaled[row][None])
        return jnp.where(row_label >= 0, neighbor_weights.ravel() @ differences, 0)

    return jnp.sum(
        lax.map(compute_row_update, rows, batch_size=None if is_on_cpu() else _ROW_MULTIPLE), axis=0
    )
