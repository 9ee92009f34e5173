"""Random search, the baseline for the other optimisers at an equal evaluation budget."""

from dataclasses import dataclass

from jax import Array

from jbc.swarm.base import Evaluation, Optimizer


@dataclass(frozen=True, kw_only=True)
class RandomSearch(Optimizer):
    """An optimiser that samples every population independently and uniformly within the bounds."""

    def init_state(self, positions: Array) -> tuple[()]:
        return ()

    def update_population(
        self, algorithm_state: tuple[()], evaluation: Evaluation
    ) -> tuple[Array, tuple[()]]:
        return evaluation.draw_population("fresh"), algorithm_state
