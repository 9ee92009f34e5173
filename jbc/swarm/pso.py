"""Particle swarm optimisation with the constriction constants of Clerc and Kennedy (2002)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jbc.swarm.base import Evaluation, Optimizer, ScoredPositions


class ParticleState(NamedTuple):
    """The velocities [N, D] and the personal bests of the particles."""

    velocity: Array
    personal_best: ScoredPositions

    @classmethod
    def from_positions(cls, positions: Array) -> "ParticleState":
        """Create the state of unevaluated particles at `positions`, with zero velocity."""
        return cls(jnp.zeros_like(positions), ScoredPositions.from_unevaluated(positions))


def update_particles(
    particles: ParticleState,
    evaluation: Evaluation,
    inertia: float,
    cognitive: float,
    social: float,
    speed_limit: float,
) -> tuple[Array, ParticleState]:
    """Apply V ← wV + c₁r₁(P − X) + c₂r₂(G − X) and X ← X + V; return X and the new state.

    w is `inertia`, c₁ is `cognitive` and c₂ is `social`. Each component of V is clipped to
    `speed_limit` times the width of the bounds, and is reset to 0 if X leaves the bounds.
    """
    personal_best = particles.personal_best.update_best(evaluation)
    cognitive_draws, social_draws = evaluation.draw_uniform(
        "pulls", (2, *evaluation.positions.shape)
    )
    velocity = (
        inertia * particles.velocity
        + cognitive * cognitive_draws * (personal_best.positions - evaluation.positions)
        + social * social_draws * (evaluation.best_position[None] - evaluation.positions)
    )
    velocity = jnp.clip(velocity, -speed_limit * evaluation.width, speed_limit * evaluation.width)
    moved = evaluation.positions + velocity
    outside = (moved < evaluation.lower) | (moved > evaluation.upper)
    return moved, ParticleState(jnp.where(outside, 0, velocity), personal_best)


@dataclass(frozen=True, kw_only=True)
class PSO(Optimizer):
    """Particle swarm optimisation with a global-best topology.

    Attributes:
        inertia: The weight w of the previous velocity.
        cognitive: The coefficient c₁ of the attraction to the personal best.
        social: The coefficient c₂ of the attraction to the global best.
        speed_limit: The maximum speed in each coordinate, as a fraction of the width of the bounds.
    """

    inertia: float = 0.7298
    cognitive: float = 1.49618
    social: float = 1.49618
    speed_limit: float = 0.2

    def init_state(self, positions: Array) -> ParticleState:
        return ParticleState.from_positions(positions)

    def update_population(
        self, algorithm_state: ParticleState, evaluation: Evaluation
    ) -> tuple[Array, ParticleState]:
        return update_particles(
            algorithm_state, evaluation, self.inertia, self.cognitive, self.social, self.speed_limit
        )
