"""A real-coded genetic algorithm with binary tournaments, blend crossover and uniform mutation."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jbc.swarm.base import Evaluation, Optimizer


@dataclass(frozen=True, kw_only=True)
class GA(Optimizer):
    """A real-coded genetic algorithm in which the two best members always survive.

    Attributes:
        crossover: The probability that a child is a blend of two parents. Otherwise the child is a
            mutated copy of the first parent.
        mutation: The probability that each gene of such a copy is resampled uniformly.
    """

    crossover: float = 0.8
    mutation: float = 0.1

    def init_state(self, positions: Array) -> tuple[()]:
        return ()

    def update_population(
        self, algorithm_state: tuple[()], evaluation: Evaluation
    ) -> tuple[Array, tuple[()]]:
        genes, costs, count = evaluation.positions, evaluation.costs, self.population
        contestants, opponents = evaluation.streams.draw_integers(
            "tournament", (2, 2, count), count
        )
        first_parent, second_parent = genes[
            jnp.where(costs[contestants] <= costs[opponents], contestants, opponents)
        ]
        blend = second_parent + evaluation.draw_uniform("blend") * (first_parent - second_parent)
        mutant = jnp.where(
            evaluation.draw_uniform("mutate") < self.mutation,
            evaluation.draw_population("gene"),
            first_parent,
        )
        children = jnp.where(
            evaluation.draw_uniform("cross", (count, 1)) < self.crossover, blend, mutant
        )

        indices = jnp.arange(count)
        for rank in range(min(2, count // 2)):
            elite = jnp.argmin(costs)
            children = jnp.where(indices[:, None] == rank, genes[elite][None], children)
            costs = jnp.where(indices == elite, jnp.inf, costs)
        return children, algorithm_state
