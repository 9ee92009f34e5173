"""A matrix adaptation evolution strategy (MA-ES), which AGWOA uses for a single objective.

The population consists of mirrored pairs, mean ± z·M with standard normal z. A weighted
recombination of the best positions updates the mean. M follows the update of Beyer and Sendhoff
(2017), which applies the covariance update of CMA-ES to a square root of the covariance, and so
needs no matrix decomposition. The difference between the weights of a pair estimates the slope
along the pair's direction, and the sum of the two weights estimates the curvature.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbc.runtime.devices import use_full_precision
from jbc.swarm.base import Evaluation

# Standard deviations after a restart and for the refinement, as fractions of the bounds' width.
_INITIAL_STD = 0.13
_REFINEMENT_STD = 0.01
# Recombining more parents would slow the convergence of a large population.
_MAX_PARENTS = 30
# Mirrored pairs partly cancel in the recombination, so the mean's step is scaled up.
_MEAN_STEP_GAIN = 1.7


class MatrixAdaptationState(NamedTuple):
    """The state of the evolution strategy for N positions with D coordinates.

    Attributes:
        mean: The mean [D] of the search distribution.
        transform: The matrix M [D, D], in units of the bounds' width.
        paths: The evolution paths [2, D] in z, for the step size and for the rank-one update.
        draws: The standard normal samples z, [pairs, D].
        offsets: The products z·M, [pairs, D].
        overshoot: Each position's squared distance outside the bounds [N], divided by the mean
            variance of the distribution.
        is_uniform: Whether the population was sampled uniformly, as at the start or a restart.
        converged_cost: The lowest cost at which an earlier restart converged.
        last_best_step: The last step whose population matched or improved the best cost.
    """

    mean: Array
    transform: Array
    paths: Array
    draws: Array
    offsets: Array
    overshoot: Array
    is_uniform: Array
    converged_cost: Array
    last_best_step: Array

    @classmethod
    def from_positions(cls, positions: Array) -> "MatrixAdaptationState":
        """Create the state for the uniformly sampled `positions` [N, D]."""
        (population, dimension), dtype = positions.shape, positions.dtype
        pairs = jnp.zeros(((population + 1) // 2, dimension), dtype)
        return cls(
            positions[0],
            jnp.eye(dimension, dtype=dtype),
            jnp.zeros((2, dimension), dtype),
            pairs,
            pairs,
            jnp.zeros(population, dtype),
            jnp.array(True),
            jnp.array(jnp.inf, dtype),
            jnp.zeros((), jnp.int32),
        )


@use_full_precision()
def update_matrix_adaptation(
    state: MatrixAdaptationState, evaluation: Evaluation, refinement_step: int
) -> tuple[Array, MatrixAdaptationState]:
    """Update the search distribution with `evaluation`; return the next population and state.

    At `refinement_step`, the distribution moves to the best position, unless a recent population
    matched or improved the best cost.
    """
    population, dimension = evaluation.positions.shape
    costs, dtype = evaluation.costs, evaluation.costs.dtype
    cost_ranks = _compute_ranks(costs)
    ranks = _compute_ranks(cost_ranks + 2 * population * state.overshoot)
    # The parent fraction starts at 0.8, which averages over local minima, and then decreases.
    parent_count = min(population, _MAX_PARENTS) * (0.8 - 0.45 * evaluation.progress)
    weights = _compute_recombination_weights(ranks, parent_count) * jnp.isfinite(costs)
    has_no_parents = jnp.sum(weights) == 0
    weights /= jnp.where(has_no_parents, 1, jnp.sum(weights))
    mean, transform, paths = _adapt_distribution(state, evaluation, ranks, weights)

    min_cost = jnp.min(costs)
    median_gap = jnp.sum(jnp.where(cost_ranks == population // 2, costs, 0)) - min_cost
    # Restart after convergence, or if the search is too slow to reach an earlier converged cost.
    rounding_error = jnp.finfo(dtype).eps * jnp.abs(evaluation.best_cost)
    tolerance = jnp.maximum(rounding_error, 1e-3 * (min_cost - state.converged_cost))
    has_converged = ~state.is_uniform & (median_gap <= tolerance)
    # The strategy is not elitist, so the region of an outlier or a `start` may remain unexplored.
    last_best_step = jnp.where(
        min_cost <= evaluation.best_cost, evaluation.step, state.last_best_step
    )
    is_best_neglected = last_best_step < refinement_step * 5 // 6
    should_refine = (evaluation.step == refinement_step) & is_best_neglected
    should_refine &= evaluation.best_cost < state.converged_cost - 16 * rounding_error

    mean = jnp.where(state.is_uniform, weights @ evaluation.positions, mean)
    mean = jnp.where(has_no_parents | should_refine, evaluation.best_position, mean)
    mean = mean.clip(evaluation.lower[0], evaluation.upper[0])
    should_reset = state.is_uniform | should_refine
    reset_std = jnp.where(should_refine, _REFINEMENT_STD, _INITIAL_STD)
    isotropic = reset_std * jnp.eye(dimension, dtype=dtype)
    transform = jnp.where(has_no_parents, state.transform / 2, transform)
    converged_cost = jnp.minimum(min_cost, state.converged_cost)
    state = state._replace(
        mean=mean,
        transform=jnp.where(should_reset, isotropic, transform),
        paths=jnp.where(should_reset, 0, paths),
        is_uniform=has_converged & ~should_refine,
        converged_cost=jnp.where(has_converged, converged_cost, state.converged_cost),
        last_best_step=last_best_step,
    )
    return _sample_population(state, evaluation)


def _sample_population(
    state: MatrixAdaptationState, evaluation: Evaluation
) -> tuple[Array, MatrixAdaptationState]:
    """Return a population of mirrored pairs, and `state` updated with the random samples.

    The population is uniform within the bounds if `state.is_uniform`, and otherwise Gaussian.
    """
    population, dimension = evaluation.positions.shape
    uniform = evaluation.draw_uniform("formation", state.draws.shape)
    draws = 2**0.5 * lax.erf_inv(2 * uniform - 1)
    offsets = draws @ state.transform
    proposals = state.mean[None] + _append_mirrored(offsets, population) * evaluation.width
    clipped = proposals.clip(evaluation.lower, evaluation.upper)
    excess = (proposals - clipped) / evaluation.safe_width
    variance = jnp.sum(state.transform**2) / dimension + jnp.finfo(evaluation.costs.dtype).tiny
    overshoot = jnp.sum(excess**2, axis=1) / variance
    proposals = _insert_boundary_probe(proposals, offsets, evaluation)
    uniform_proposals = (
        evaluation.lower + (0.5 + _append_mirrored(uniform - 0.5, population)) * evaluation.width
    )
    state = state._replace(
        draws=draws, offsets=offsets, overshoot=jnp.where(state.is_uniform, 0, overshoot)
    )
    return jnp.where(state.is_uniform, uniform_proposals, proposals), state


def _adapt_distribution(
    state: MatrixAdaptationState, evaluation: Evaluation, ranks: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Return the updated mean, transform and evolution paths.

    The learning rates are those of CMA-ES, rescaled for mirrored sampling.
    """
    population, dimension = evaluation.positions.shape
    effective_parents = population / 4 + 0.5  # An approximation of μ_eff in CMA-ES.
    step_size_rate = min(1, 1.3 * (effective_parents + 2) / (dimension + effective_parents + 5))
    rates = np.array([[step_size_rate], [min(1, 5.2 / (dimension + 4))]], weights.dtype)
    rank_one_rate = 1.6 / ((dimension + 1.3) ** 2 + effective_parents)
    rank_mu_rate = min(
        0.3, 1.25 * (effective_parents - 1) / ((dimension + 2) ** 2 + effective_parents)
    )

    positive_weights, negative_weights = _split_pairs(weights)
    slope = positive_weights - negative_weights
    mean = state.mean + _MEAN_STEP_GAIN * (slope @ state.offsets) * evaluation.width[0]
    mean_step = slope @ state.draws * lax.rsqrt(jnp.sum(slope**2) + 1e-12)
    paths = (1 - rates) * state.paths + np.sqrt(rates * (2 - rates)) * mean_step[None]
    step_size_norm, rank_one_norm = jnp.sum(paths**2, axis=1) / dimension

    reward = _compute_recombination_weights(ranks, population / 2)
    penalty = jnp.maximum(ranks - (population - 1) / 2, 0)
    pair_weights = _split_pairs(reward / jnp.sum(reward) - penalty / jnp.sum(penalty)).sum(axis=0)
    pair_weights *= dimension / jnp.sum(state.draws**2, axis=1)
    pair_weights *= rank_mu_rate * (1.4 - 0.8 * evaluation.progress)
    transform = state.transform + (pair_weights[:, None] * state.draws).T @ state.offsets
    transform += rank_one_rate * (
        jnp.outer(paths[1], paths[1] @ state.transform) - rank_one_norm * state.transform
    )
    # Cumulative step-size adaptation: correlated steps increase the step size, and anticorrelated
    # steps decrease it.
    growth = jnp.exp(jnp.minimum(1.4 * step_size_rate * (jnp.sqrt(step_size_norm) - 1.08), 0.5))
    return mean, transform * jnp.minimum(growth, 1 / jnp.max(jnp.abs(state.transform))), paths


def _insert_boundary_probe(proposals: Array, offsets: Array, evaluation: Evaluation) -> Array:
    """Every eighth step, replace the last of `proposals` with a position on the bounds.

    The replacement is the best position, with each coordinate that is close to a bound set to the
    bound. Out-of-bounds samples are penalised in the ranking, so the distribution alone approaches
    a minimum on a bound but never reaches the minimum.
    """
    best = evaluation.best_position[None]
    radius = 2 * jnp.max(jnp.abs(offsets), axis=0)[None] * evaluation.width
    nearest_bound = jnp.where(
        best - evaluation.lower < evaluation.upper - best, evaluation.lower, evaluation.upper
    )
    snapped = jnp.where(jnp.abs(nearest_bound - best) < radius, nearest_bound, best)
    should_probe = (
        (evaluation.step % 8 == 2) & (evaluation.progress > 0.25) & jnp.any(snapped != best)
    )
    is_last = np.arange(len(proposals))[:, None] == len(proposals) - 1
    return jnp.where(should_probe & is_last, snapped, proposals)


def _compute_ranks(values: Array) -> Array:
    """Return the rank of each of `values`, from 0, with ties broken by index.

    Pairwise comparison is faster than sorting at typical population sizes.
    """
    order = jnp.arange(len(values))
    tied = (values[None] == values[:, None]) & (order[None] < order[:, None])
    return jnp.sum((values[None] < values[:, None]) | tied, axis=1, dtype=values.dtype)


def _compute_recombination_weights(ranks: Array, parent_count: Array | float) -> Array:
    """Return unnormalised logarithmic recombination weights for the best `parent_count` ranks."""
    return jnp.maximum(jnp.log((parent_count + 0.5) / (ranks + 1)), 0)


def _append_mirrored(rows: Array, population: int) -> Array:
    """Concatenate `rows` and `-rows`, and truncate the result to `population` rows."""
    return jnp.concatenate([rows, -rows])[:population]


def _split_pairs(values: Array) -> Array:
    """Reshape `values` [N] to [2, pairs], padding with 0 if N is odd."""
    return jnp.pad(values, (0, len(values) % 2)).reshape(2, -1)
