"""The adaptive grey wolf optimiser (AGWOA), for one or several objectives.

The AGWOA of the FS-ResNet paper is MOGWO (Mirjalili et al. 2016), whose only adaptation is the
decay of the parameter a. This implementation adds three mechanisms: greedy selection, in which a
wolf rejects a worse position; the one-fifth success rule, which scales a; and differential mutation
of half of the wolves.

This grey wolf algorithm is used for several objectives, many coordinates, few steps or a small
population. Otherwise AGWOA uses the evolution strategy in `matrix_adaptation`, which learns the
covariance of the search distribution explicitly.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jbc.swarm.archive import Front, create_empty_front, dominates, draw_leaders, update_archive
from jbc.swarm.base import Evaluation, Optimizer, ScoredPositions, State, check_count
from jbc.swarm.matrix_adaptation import MatrixAdaptationState, update_matrix_adaptation
from jbc.swarm.wolves import GreyWolfOptimizer, create_initial_leaders, select_leaders

# Matrix adaptation costs O(D²) per position, and needs enough steps and samples to converge.
_MAX_ADAPTATION_COORDINATES = 128
_MIN_ADAPTATION_STEPS = 20
_MIN_ADAPTATION_POPULATION = 4


class GreyWolfState(NamedTuple):
    """The state of the grey wolf algorithm: the accepted position and the costs of each wolf."""

    wolves: Array  # [N, D]
    objectives: Array  # [N, M]
    gain: Array  # The factor by which the one-fifth success rule scales a.
    leaders: ScoredPositions | Front  # The three best positions, or the Pareto archive.


@dataclass(frozen=True, kw_only=True)
class AGWOA(GreyWolfOptimizer):
    """Adaptive grey wolf optimisation, with a Pareto archive for several objectives.

    The FS-ResNet paper's algorithm is `classic=True, adaptive=False, leader_pressure=1` (equation
    18 of the paper).

    Attributes:
        adaptive: Whether to use greedy selection, the one-fifth success rule, differential mutation
            and matrix adaptation.
        archive: The capacity of the Pareto archive.
        leader_pressure: The exponent that biases leader selection towards sparse grid cells.
        deletion_pressure: The exponent that biases archive pruning towards crowded grid cells.
    """

    adaptive: bool = True
    archive: int = 100
    leader_pressure: float = 4.0
    deletion_pressure: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("archive", self.archive, len(self.weights))

    @property
    def _is_fully_adaptive(self) -> bool:
        """Whether the settings allow differential mutation and matrix adaptation."""
        return self.adaptive and not self.classic and self.transfer == "none"

    def init_state(self, positions: Array) -> GreyWolfState | MatrixAdaptationState:
        objective_count = len(self.weights)
        can_adapt_matrix = (
            positions.shape[1] <= _MAX_ADAPTATION_COORDINATES
            and self.steps >= _MIN_ADAPTATION_STEPS
        )
        if (
            self._is_fully_adaptive
            and objective_count == 1
            and can_adapt_matrix
            and self.population >= _MIN_ADAPTATION_POPULATION
        ):
            return MatrixAdaptationState.from_positions(positions)
        leaders: ScoredPositions | Front
        if objective_count == 1:
            leaders = create_initial_leaders(positions)
        else:
            leaders = create_empty_front(self.archive, positions[0], objective_count)
        return GreyWolfState(
            wolves=positions,
            objectives=jnp.full((len(positions), objective_count), jnp.inf, positions.dtype),
            gain=jnp.ones((), positions.dtype),
            leaders=leaders,
        )

    def update_population(
        self, algorithm_state: GreyWolfState | MatrixAdaptationState, evaluation: Evaluation
    ) -> tuple[Array, Any]:
        if isinstance(algorithm_state, MatrixAdaptationState):
            return update_matrix_adaptation(
                algorithm_state, evaluation, refinement_step=3 * self.steps // 4
            )
        leaders: ScoredPositions | Front
        if isinstance(algorithm_state.leaders, Front):
            leaders, succeeded = update_archive(
                algorithm_state.leaders,
                evaluation.positions,
                evaluation.objectives,
                self.deletion_pressure,
                evaluation.streams,
            )
            leader_indices = draw_leaders(
                leaders, self.population, self.leader_pressure, evaluation.streams
            )
            leader_positions = leaders.positions[leader_indices]
            accepted = ~dominates(algorithm_state.objectives, evaluation.objectives)
        else:
            leaders = select_leaders(algorithm_state.leaders, evaluation)
            leader_positions = leaders.positions[:, None]
            succeeded = evaluation.objectives[:, 0] < algorithm_state.objectives[:, 0]
            accepted = succeeded | jnp.isinf(algorithm_state.objectives[:, 0])

        wolves, objectives, gain = evaluation.positions, evaluation.objectives, algorithm_state.gain
        if self.adaptive:
            wolves = jnp.where(accepted[:, None], wolves, algorithm_state.wolves)
            objectives = jnp.where(accepted[:, None], objectives, algorithm_state.objectives)
            # The initial population has no predecessor, so it has no success rate.
            excess_success = jnp.where(
                evaluation.step > 0, jnp.mean(succeeded, dtype=gain.dtype) - 0.2, 0
            )
            gain = jnp.clip(gain * jnp.exp(0.5 * excess_success), 0.25, 4)
        scale = jnp.minimum(2, 2 * (1 - evaluation.progress) * gain)
        proposals = self.move_wolves(wolves, leader_positions, scale, evaluation)
        if self._is_fully_adaptive:
            proposals = _apply_differential_mutation(
                wolves, leader_positions, proposals, evaluation
            )
        return proposals, GreyWolfState(wolves, objectives, gain, leaders)


def configure_objectives(
    algorithm: Optimizer, state: State, objective_count: int
) -> tuple[Optimizer, State]:
    """Return `algorithm` and the initial `state`, reconfigured for `objective_count` objectives.

    The objectives have equal weights. An `algorithm` other than AGWOA is returned unchanged,
    because the other optimisers require explicit `weights`.
    """
    if not isinstance(algorithm, AGWOA) or objective_count == len(algorithm.weights):
        return algorithm, state
    algorithm = replace(algorithm, weights=(1.0,) * objective_count)
    return algorithm, state._replace(algorithm_state=algorithm.init_state(state.proposals))


def _apply_differential_mutation(
    wolves: Array, leaders: Array, proposals: Array, evaluation: Evaluation
) -> Array:
    """Replace each of `proposals` with probability 1/2 by X + 2r(mean(L) − X) + F(X₁ − X₂).

    X is the wolf's position, L is the wolf's `leaders`, and r and F are random scalars. The GWO
    update samples each coordinate independently, so GWO stalls in a valley that is not
    axis-aligned. The difference of two random wolves X₁ and X₂ tends to align with the valley, as
    in differential evolution.
    """
    wolf_count = len(wolves)
    selection_draw, leader_draw, difference_draw = evaluation.draw_uniform(
        "chase", (3, wolf_count, 1)
    )
    first, second = wolves[evaluation.streams.draw_integers("pair", (2, wolf_count), wolf_count)]
    to_leaders = sum(leader - wolves for leader in leaders) / len(leaders)
    mutants = (
        wolves + 2 * leader_draw * to_leaders + (0.4 + 0.6 * difference_draw) * (first - second)
    )
    return jnp.where(selection_draw < 0.5, mutants, proposals)
