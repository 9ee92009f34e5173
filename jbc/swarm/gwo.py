"""The grey wolf optimiser (Mirjalili et al. 2014) and its binary form (Emary et al. 2016)."""

from dataclasses import dataclass

from jax import Array

from jbc.swarm.base import Evaluation, ScoredPositions
from jbc.swarm.wolves import GreyWolfOptimizer, create_initial_leaders, select_leaders


@dataclass(frozen=True, kw_only=True)
class GWO(GreyWolfOptimizer):
    """Grey wolf optimisation, in which the three best positions are the leaders.

    The parameter a, which bounds the step coefficient |A|, decays linearly from 2 to 0.
    """

    def init_state(self, positions: Array) -> ScoredPositions:
        return create_initial_leaders(positions)

    def update_population(
        self, algorithm_state: ScoredPositions, evaluation: Evaluation
    ) -> tuple[Array, ScoredPositions]:
        leaders = select_leaders(algorithm_state, evaluation)
        scale = 2 * (1 - evaluation.progress)
        return self.move_wolves(
            evaluation.positions, leaders.positions[:, None], scale, evaluation
        ), leaders
