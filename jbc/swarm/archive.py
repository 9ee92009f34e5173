"""A fixed-capacity Pareto archive with the adaptive grid of MOGWO (Mirjalili et al. 2016)."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbc.swarm.random_streams import RandomStreams

# The number of grid cells per objective, and the grid's margin as a fraction of the cost range.
_GRID_DIVISIONS = 10
_GRID_INFLATION = 0.1


class Front(NamedTuple):
    """An archive of mutually non-dominated positions, which approximates the Pareto front.

    Args:
        positions: The positions [n, ...], structured like the bounds or as a dictionary of values.
        costs: The value of each objective, [n, objectives].
        valid: A boolean mask [n] that is false for padding rows. `minimize` removes the padding,
            except under `jit` or `vmap`.

    Example:
        >>> from jbc import swarm
        >>> front = swarm.minimize(lambda x: (x[0], 1 - x[0]), [0], [1], steps=2, archive=5).front
        >>> front.positions.shape, front.costs.shape
        ((5, 1), (5, 2))
    """

    positions: Array
    costs: Array
    valid: Array


def create_empty_front(capacity: int, position: Array, objective_count: int) -> Front:
    """Create an archive of `capacity` padding rows, each a copy of `position` [D]."""
    return Front(
        jnp.tile(position, (capacity, 1)),
        jnp.full((capacity, objective_count), jnp.inf, position.dtype),
        jnp.zeros(capacity, bool),
    )


def dominates(first: Array, second: Array) -> Array:
    """Return whether `first` Pareto-dominates `second`, with the objectives on the last axis."""
    return jnp.all(first <= second, axis=-1) & jnp.any(first < second, axis=-1)


def find_non_dominated(costs: Array) -> Array:
    """Return a mask of the finite, non-dominated, unique rows of `costs` [n, M]."""
    order = jnp.arange(len(costs))
    no_worse = jnp.array(True)
    takes_precedence = order[:, None] < order[None]
    for column in costs.T:
        no_worse &= column[:, None] <= column[None]
        takes_precedence |= column[:, None] < column[None]
    return jnp.all(jnp.isfinite(costs), axis=1) & ~jnp.any(no_worse & takes_precedence, axis=0)


def _match_grid_cells(costs: Array, valid: Array) -> Array:
    """Return a mask [n, n] that is true at (i, j) if member j is valid and in the grid cell of i.

    The grid spans the `costs` of the `valid` members.
    """
    same_cell = valid[None]
    for column in costs.T:
        low = jnp.min(column, where=valid, initial=jnp.inf)
        span = jnp.maximum(jnp.max(column, where=valid, initial=-jnp.inf) - low, 1e-12)
        cell = jnp.floor(
            ((column - low) / span + _GRID_INFLATION)
            * (_GRID_DIVISIONS / (1 + 2 * _GRID_INFLATION))
        )
        same_cell &= cell[:, None] == cell[None]
    return same_cell


def _compute_log_crowding(same_cell: Array) -> Array:
    """Return the logarithm of the number of valid members in each member's grid cell."""
    return jnp.log(jnp.maximum(jnp.sum(same_cell, axis=1, dtype=jnp.float32), 1))


def draw_leaders(front: Front, wolf_count: int, pressure: float, streams: RandomStreams) -> Array:
    """Draw three leaders for each of `wolf_count` wolves, as indices [3, wolf_count] into `front`.

    A grid cell with n members has weight n^−`pressure`. A wolf's leaders are distinct unless the
    archive has fewer than three members.
    """
    log_weight = -(pressure + 1) * _compute_log_crowding(
        _match_grid_cells(front.costs, front.valid)
    )
    scores = log_weight[None] + streams.draw_gumbel("leaders", (wolf_count, len(log_weight)))
    scores = jnp.where(front.valid[None], scores, -jnp.inf)
    draws = []
    for _ in range(3):
        draws.append(jnp.argmax(scores, axis=1))
        scores = jnp.where(
            jnp.arange(len(log_weight))[None] == draws[-1][:, None], -jnp.inf, scores
        )
    return jnp.stack(draws)[jnp.arange(3) % jnp.maximum(jnp.sum(front.valid), 1)]


def update_archive(
    front: Front, positions: Array, costs: Array, pressure: float, streams: RandomStreams
) -> tuple[Front, Array]:
    """Return `front` merged with `positions` and `costs`, and a mask of the accepted rows."""
    capacity = len(front.valid)
    costs = jnp.concatenate([front.costs, costs])
    valid = _prune(costs, find_non_dominated(costs), capacity, pressure, streams)
    order = jnp.argsort(~valid, stable=True)[:capacity]
    merged = Front(
        jnp.concatenate([front.positions, positions])[order],
        jnp.where(valid[:, None], costs, jnp.inf)[order],
        valid[order],
    )
    return merged, valid[capacity:]


def _prune(
    costs: Array, valid: Array, capacity: int, pressure: float, streams: RandomStreams
) -> Array:
    """Return the mask `valid`, reduced to at most `capacity` members by random removal.

    `pressure` biases removal towards crowded grid cells. The member that minimises each objective
    is never removed.
    """
    same_cell = _match_grid_cells(costs, valid)
    order = jnp.arange(len(valid))
    extreme_indices = jnp.argmin(jnp.where(valid[:, None], costs, jnp.inf), axis=0)
    is_extreme = jnp.any(order[:, None] == extreme_indices[None], axis=1)

    def remove_member(iteration: Array, valid: Array) -> Array:
        gumbel = RandomStreams(
            streams.seed + iteration.astype(jnp.uint32), streams.step
        ).draw_gumbel("prune", valid.shape)
        scores = (pressure - 1) * _compute_log_crowding(same_cell & valid[None]) + gumbel
        return valid & (order != jnp.argmax(jnp.where(valid & ~is_extreme, scores, -jnp.inf)))

    return lax.fori_loop(0, jnp.sum(valid) - capacity, remove_member, valid)
