"""The whale optimisation algorithm (Mirjalili and Lewis 2016)."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jbc.swarm.base import Evaluation, Optimizer
from jbc.swarm.wolves import move_around_leader


@dataclass(frozen=True, kw_only=True)
class WOA(Optimizer):
    """Whale optimisation: with probability 1/2, an agent spirals around the best position.

    Otherwise the agent encircles the best position if |A| < 1, and a random agent if |A| ≥ 1. By
    default A and C are drawn per coordinate, and the update is translation-invariant.

    Attributes:
        classic: Whether to use the published update, with one A and one C per agent.
    """

    classic: bool = False

    def init_state(self, positions: Array) -> tuple[()]:
        return ()

    def update_population(
        self, algorithm_state: tuple[()], evaluation: Evaluation
    ) -> tuple[Array, tuple[()]]:
        whales, best = evaluation.positions, evaluation.best_position[None]
        per_whale_shape = (self.population, 1)
        shape = per_whale_shape if self.classic else whales.shape
        coefficient_a = (
            2 * (1 - evaluation.progress) * (2 * evaluation.draw_uniform("reach", shape) - 1)
        )
        random_whales = whales[
            evaluation.streams.draw_integers("other", (self.population,), self.population)
        ]
        target = jnp.where(jnp.abs(coefficient_a) < 1, best, random_whales)
        encircled = move_around_leader(
            target, whales, coefficient_a, 2 * evaluation.draw_uniform("pull", shape), self.classic
        )

        spiral_parameter = 2 * evaluation.draw_uniform("turn", per_whale_shape) - 1
        spiral = best + jnp.abs(best - whales) * (
            jnp.exp(spiral_parameter) * jnp.cos(2 * jnp.pi * spiral_parameter)
        )
        return jnp.where(
            evaluation.draw_uniform("spiral", per_whale_shape) < 0.5, encircled, spiral
        ), algorithm_state
