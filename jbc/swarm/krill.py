"""Krill herd (Gandomi and Alavi 2012), without its optional genetic operators."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbc.swarm.base import Evaluation, Optimizer, ScoredPositions


class KrillState(NamedTuple):
    """The state of the krill herd: the previous step's motions and each agent's personal best.

    The induced and foraging motions are [N − 1, D], as fractions of the width of the bounds.
    """

    induced: Array
    foraging: Array
    personal_best: ScoredPositions


def _normalise(offset: Array) -> Array:
    """Normalise `offset` to unit length along its last axis; a zero vector stays zero."""
    return offset / (jnp.linalg.norm(offset, axis=-1, keepdims=True) + 1e-12)


@dataclass(frozen=True, kw_only=True)
class KrillHerd(Optimizer):
    """Krill herd: each step is the sum of induced motion, foraging motion and random diffusion.

    The food position, the cost-weighted centroid of the herd, must also be evaluated. The food
    position is the last row of the population, so a step uses as many evaluations as in the other
    optimisers.

    Attributes:
        induced_speed: The scale of the motion induced by neighbours and the best position.
        foraging_speed: The scale of the motion towards the food and the personal best.
        diffusion_speed: The initial scale of the random motion.
    """

    induced_speed: float = 0.01
    foraging_speed: float = 0.02
    diffusion_speed: float = 0.005

    def init_state(self, positions: Array) -> KrillState:
        zeros = jnp.zeros_like(positions[:-1])
        return KrillState(zeros, zeros, ScoredPositions.from_unevaluated(positions))

    def update_population(
        self, algorithm_state: KrillState, evaluation: Evaluation
    ) -> tuple[Array, KrillState]:
        personal_best = algorithm_state.personal_best.update_best(evaluation)
        krill, progress = evaluation.positions[:-1], evaluation.progress
        worst_cost = jnp.max(
            evaluation.costs, where=jnp.isfinite(evaluation.costs), initial=evaluation.best_cost
        )

        def normalise_cost(cost: Array) -> Array:
            """Scale `cost` to [0, 1], where 0 is the best cost and 1 is the worst.

            The costs are halved before subtraction to prevent overflow.
            """
            cost_range = worst_cost / 2 - evaluation.best_cost / 2
            safe_range = jnp.where(cost_range > 0, cost_range, 1)
            fraction = (cost / 2 - evaluation.best_cost / 2) / safe_range
            return jnp.where(jnp.isfinite(cost), jnp.minimum(fraction, 1), 1)

        def compute_direction(target: Array) -> Array:
            return _normalise((target - krill) / evaluation.safe_width)

        relative_costs = normalise_cost(evaluation.costs[:-1])[:, None]
        best_coefficient = 2 * (evaluation.draw_uniform("urge", relative_costs.shape) + progress)
        unit_positions = (krill - evaluation.lower) / evaluation.safe_width
        induced = _compute_neighbour_motion(unit_positions, relative_costs)
        best_direction = compute_direction(evaluation.best_position[None])
        induced += best_coefficient * relative_costs * best_direction

        food_advantage = jnp.maximum(relative_costs - normalise_cost(evaluation.costs[-1]), 0)
        food_coefficient = 2 * (1 - progress) * food_advantage
        foraging = food_coefficient * compute_direction(evaluation.positions[-1:])
        personal_advantage = relative_costs - normalise_cost(personal_best.costs[:-1])[:, None]
        foraging += personal_advantage * compute_direction(personal_best.positions[:-1])

        inertia = 0.9 - 0.8 * progress
        induced = inertia * algorithm_state.induced + self.induced_speed * induced
        foraging = inertia * algorithm_state.foraging + self.foraging_speed * foraging
        jitter = 2 * evaluation.draw_uniform("diffusion", krill.shape) - 1
        diffusion = self.diffusion_speed * (1 - progress) * jitter
        time_step = 0.5 * jnp.sum(evaluation.width > 0, dtype=krill.dtype)
        moved = krill + time_step * (induced + foraging + diffusion) * evaluation.width

        # The paper weights by 1 / cost, which fails for costs at or below zero.
        weight = 1 / (relative_costs + 0.1)
        food = jnp.sum(weight / jnp.sum(weight) * krill, axis=0, keepdims=True)
        return jnp.concatenate([moved, food]), KrillState(induced, foraging, personal_best)


def _compute_neighbour_motion(krill: Array, relative_costs: Array) -> Array:
    """Return the motion that the neighbours within sensing distance induce in each of `krill`.

    A neighbour with a lower value in `relative_costs` attracts, and a neighbour with a higher value
    repels.
    """
    offsets = krill[None] - krill[:, None]
    distance = jnp.linalg.norm(offsets, axis=-1)
    is_neighbour = distance < jnp.mean(distance, axis=1, keepdims=True) / 5
    attraction = jnp.where(
        is_neighbour, (relative_costs - relative_costs.T) / (distance + 1e-12), 0
    )
    return jnp.sum(attraction[..., None] * offsets, axis=1)
