"""African buffalo optimisation (Odili et al. 2015)."""

from dataclasses import dataclass

from jax import Array

from jbc.swarm.base import Evaluation, Optimizer
from jbc.swarm.pso import ParticleState, update_particles


@dataclass(frozen=True, kw_only=True)
class ABO(Optimizer):
    """African buffalo optimisation: m ← m + lp₁(G − X) + lp₂(P − X), then X ← X + m.

    G is the global best position, and P the agent's personal best. The published update, with λ =
    1, is undamped and does not converge. The default damps m and randomises both coefficients
    around the published values, which is equivalent to PSO with different constants.

    Attributes:
        classic: Whether to use the published update.
        herd_pull: The coefficient lp₁ of the global best position.
        own_pull: The coefficient lp₂ of the personal best position.
    """

    classic: bool = False
    herd_pull: float = 0.6
    own_pull: float = 0.4

    def init_state(self, positions: Array) -> ParticleState:
        return ParticleState.from_positions(positions)

    def update_population(
        self, algorithm_state: ParticleState, evaluation: Evaluation
    ) -> tuple[Array, ParticleState]:
        if not self.classic:
            return update_particles(
                algorithm_state, evaluation, 0.7, 2 * self.own_pull, 2 * self.herd_pull, 0.2
            )
        personal_best = algorithm_state.personal_best.update_best(evaluation)
        social_term = self.herd_pull * (evaluation.best_position[None] - evaluation.positions)
        cognitive_term = self.own_pull * (personal_best.positions - evaluation.positions)
        velocity = algorithm_state.velocity + social_term + cognitive_term
        return evaluation.positions + velocity, ParticleState(velocity, personal_best)
