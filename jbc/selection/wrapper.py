"""The swarm search over feature masks: a compiled loop, or a Python loop for a host cost."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbc import swarm
from jbc.runtime.padding import pad_to
from jbc.runtime.progress import track_progress
from jbc.runtime.traces import cache_trace
from jbc.selection.costs import Cost, compute_padded_width
from jbc.selection.options import SelectionOptions
from jbc.swarm.evaluation import create_sharded_evaluator

HostCost = Callable[[np.ndarray], np.ndarray]
"""An untraced Python function that returns the error of each mask in [population, columns].

The columns include padding.
"""

# GWO and AGWOA have binary variants. The positions of the other optimisers are thresholded at 0.5.
_BINARY_SETTINGS: dict[str, dict[str, Any]] = {
    "gwo": {"transfer": "s-shaped"},
    "agwoa": {"transfer": "s-shaped", "adaptive": False},
}


class SearchHistory(NamedTuple):
    """The masks that a search evaluated, with each mask's error and size-penalised cost."""

    masks: np.ndarray  # [steps, population, d]
    errors: np.ndarray  # [steps, population]
    costs: np.ndarray  # [steps, population]


def search_masks(
    cost: Cost | HostCost,
    probabilities: np.ndarray,
    max_features: int,
    options: SelectionOptions,
    key: Array,
    rng: np.random.Generator,
) -> SearchHistory:
    """Search for masks that minimise the size-penalised `cost`, and return the `SearchHistory`.

    Each mask selects 1 to `max_features` columns. `probabilities` contains each column's inclusion
    probability in the initial population, and the columns must be sorted by decreasing probability.
    """
    column_count = len(probabilities)
    width = compute_padded_width(len(probabilities))
    start = (rng.random((options.population, column_count)) < probabilities).astype(float)
    if options.optimizer not in _BINARY_SETTINGS:
        start = (start + rng.random(start.shape)) / 2
    optimizer = swarm.create(
        options.optimizer,
        population=options.population,
        steps=options.steps,
        weights=(1 - options.size_weight, options.size_weight),
        **_BINARY_SETTINGS.get(options.optimizer, {}),
    )
    start = pad_to(start.astype(np.float32), len(start), width)
    if callable(cost):
        masks, errors = _search_on_host(optimizer, cost, start, column_count, max_features, key)
    else:
        outputs = _search(optimizer, options.smooth, cost, start, column_count, max_features, key)
        masks, errors = jax.device_get(outputs)
    fractions = masks.sum(axis=2) / column_count
    return SearchHistory(
        masks[..., :column_count], errors, np.stack([errors, fractions], -1) @ optimizer.weights
    )


def to_masks(positions: Array, max_features: Array | int) -> Array:
    """Threshold `positions` at 0.5, and repair each mask to contain 1 to `max_features` columns.

    An oversized mask is truncated to the first `max_features` selected columns, and an empty mask
    is changed to select column 0.
    """
    masks = positions > 0.5
    masks &= jnp.cumsum(masks, axis=1, dtype=jnp.int32) <= max_features
    is_empty = ~jnp.any(masks, axis=1, keepdims=True)
    return masks | (is_empty & (jnp.arange(masks.shape[1]) == 0)[None])


@partial(jax.jit, static_argnums=(0, 1))
@cache_trace
def _search(
    optimizer: swarm.Optimizer,
    smooth: bool,
    cost: Cost,
    start: Array,
    column_count: Array,
    max_features: Array,
    key: Array,
) -> tuple[Array, Array]:
    """Run the search in one `lax.scan`, and return the masks and errors of every step."""
    evaluate = create_sharded_evaluator(
        lambda masks, cost: cost.compute_errors(masks, smooth), batched=True
    )

    def step(state: swarm.State, _: None) -> tuple[swarm.State, tuple[Array, Array]]:
        masks = to_masks(state.proposals, max_features)
        errors = evaluate(masks, (cost,))
        return _update_search(optimizer, state, masks, errors, column_count), (masks, errors)

    state = _init_search(optimizer, key, start, column_count)
    _, outputs = lax.scan(step, state, length=optimizer.steps)
    return outputs


def _search_on_host(
    optimizer: swarm.Optimizer,
    cost: HostCost,
    start: np.ndarray,
    column_count: int,
    max_features: int,
    key: Array,
) -> tuple[np.ndarray, np.ndarray]:
    """Run the search in a Python loop, and return the masks and errors of every step."""
    repair, update = jax.jit(to_masks), jax.jit(_update_search, static_argnums=0)
    state = _init_search(optimizer, key, start, column_count)
    masks = []
    errors = []
    for _ in track_progress(range(optimizer.steps), "Selecting features"):
        masks.append(np.asarray(repair(state.proposals, max_features)))
        errors.append(cost(masks[-1]))
        state = update(optimizer, state, masks[-1], errors[-1], column_count)
    return np.array(masks), np.array(errors)


def _init_search(
    optimizer: swarm.Optimizer, key: Array, start: Any, column_count: Array | int
) -> swarm.State:
    """Return the initial search state for the population `start`.

    The columns of `start` from index `column_count` onwards are padding.
    """
    # The upper bound of a padding column is 0, so it is never selected.
    upper = (jnp.arange(start.shape[1]) < column_count).astype(jnp.float32)
    return optimizer.init(key, jnp.zeros_like(upper), upper, start)


def _update_search(
    optimizer: swarm.Optimizer, state: swarm.State, masks: Array, errors: Array, column_count: Array
) -> swarm.State:
    """Return the next `state`, for two objectives: `errors` and the column fraction of `masks`."""
    fractions = jnp.sum(masks, axis=1, dtype=jnp.float32) / column_count
    # The optimiser receives the repaired positions, because those are the ones that were evaluated.
    positions = jnp.where(masks == (state.proposals > 0.5), state.proposals, 1 - state.proposals)
    return optimizer.tell(state, positions, jnp.stack([errors, fractions], 1))
