"""The hybrid of krill herd and African buffalo optimisation (HKH-ABO)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jbc.swarm.abo import ABO
from jbc.swarm.base import Evaluation, Optimizer
from jbc.swarm.krill import KrillHerd, KrillState
from jbc.swarm.pso import ParticleState


class HybridState(NamedTuple):
    """The state of the krill herd phase, and the velocities [N, D] of the buffalo phase."""

    krill_state: KrillState
    velocity: Array


@dataclass(frozen=True, kw_only=True)
class HKHABO(Optimizer):
    """Krill herd for the first half of the steps, then ABO from each agent's personal best.

    Attributes:
        classic: Whether the second phase uses the published ABO update.
    """

    classic: bool = False

    def init_state(self, positions: Array) -> HybridState:
        return HybridState(KrillHerd().init_state(positions), jnp.zeros_like(positions))

    def update_population(
        self, algorithm_state: HybridState, evaluation: Evaluation
    ) -> tuple[Array, HybridState]:
        switch_step = self.steps // 2

        def update_krill() -> tuple[Array, HybridState]:
            proposals, krill_state = KrillHerd().update_population(
                algorithm_state.krill_state, evaluation
            )
            return proposals, algorithm_state._replace(krill_state=krill_state)

        def update_buffalo() -> tuple[Array, HybridState]:
            personal_best = algorithm_state.krill_state.personal_best.update_best(evaluation)
            is_switching = evaluation.step == switch_step
            buffalo_evaluation = evaluation._replace(
                positions=jnp.where(is_switching, personal_best.positions, evaluation.positions),
                costs=jnp.where(is_switching, personal_best.costs, evaluation.costs),
            )
            particles = ParticleState(algorithm_state.velocity, personal_best)
            proposals, particles = ABO(classic=self.classic).update_population(
                particles, buffalo_evaluation
            )
            return proposals, HybridState(
                algorithm_state.krill_state._replace(personal_best=personal_best),
                particles.velocity,
            )

        return lax.cond(evaluation.step < switch_step, update_krill, update_buffalo)
