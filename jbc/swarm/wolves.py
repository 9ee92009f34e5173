"""Leader selection, the position update and the binary transfer functions of GWO and AGWOA."""

from dataclasses import dataclass
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jbc.errors import InputError
from jbc.swarm.base import Evaluation, Optimizer, ScoredPositions
from jbc.swarm.random_streams import RandomStreams

Transfer = Literal["none", "s-shaped", "v-shaped"]
LEADER_COUNT = 3  # alpha, beta and delta


def move_around_leader(
    leader: Array, agents: Array, coefficient_a: Array, coefficient_c: Array, classic: bool
) -> Array:
    """Return the grey wolf position update L − A·|C·(L − X)| for `leader` L and `agents` X.

    A is `coefficient_a` and C is `coefficient_c`. With `classic`, return the published update
    L − A·|C·L − X|, whose step vanishes only at the origin.
    """
    difference = coefficient_c * leader - agents if classic else coefficient_c * (leader - agents)
    return leader - coefficient_a * jnp.abs(difference)


def create_initial_leaders(positions: Array) -> ScoredPositions:
    """Create three placeholder leaders with infinite cost, at the first of `positions`."""
    return ScoredPositions.from_unevaluated(jnp.tile(positions[:1], (LEADER_COUNT, 1)))


def select_leaders(leaders: ScoredPositions, evaluation: Evaluation) -> ScoredPositions:
    """Select the three best distinct positions from the previous `leaders` and `evaluation`.

    If fewer than three positions have a finite cost, the last selected position is repeated.
    """
    candidates = jnp.concatenate([leaders.positions, evaluation.positions])
    costs = jnp.concatenate([leaders.costs, evaluation.costs])
    indices = [jnp.argmin(costs)]
    remaining_costs = costs
    for _ in range(LEADER_COUNT - 1):
        is_duplicate = jnp.all(candidates == candidates[indices[-1]][None], axis=1)
        remaining_costs = jnp.where(is_duplicate, jnp.inf, remaining_costs)
        next_index = jnp.argmin(remaining_costs)
        indices.append(
            jnp.where(jnp.isfinite(remaining_costs[next_index]), next_index, indices[-1])
        )
    return ScoredPositions(
        jnp.stack([candidates[i] for i in indices]), jnp.stack([costs[i] for i in indices])
    )


@dataclass(frozen=True, kw_only=True)
class GreyWolfOptimizer(Optimizer):
    """The base class of GWO and AGWOA: a wolf moves to the mean of three points, one per leader.

    Attributes:
        classic: Whether to use the published position update.
        transfer: The transfer function of binary GWO (Emary et al. 2016). Unless it is "none",
            every coordinate equals its lower or its upper bound.
    """

    classic: bool = False
    transfer: Transfer = "none"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transfer not in get_args(Transfer):
            names = ", ".join(get_args(Transfer))
            raise InputError(
                f"Unknown transfer {self.transfer!r}. Choose one of: {names}.",
                code="unknown_transfer",
            )

    @property
    def reflection_fraction(self) -> float:
        # GWO's steps are large, so most wolves must be clipped for any to converge on a bound.
        return 0 if self.classic or self.transfer != "none" else 0.25

    def draw_initial_population(self, streams: RandomStreams, lower: Array, upper: Array) -> Array:
        positions = super().draw_initial_population(streams, lower, upper)
        if self.transfer == "none":
            return positions
        return jnp.where(positions - lower > upper - positions, upper, lower)

    def move_wolves(
        self, wolves: Array, leaders: Array, scale: Array, evaluation: Evaluation
    ) -> Array:
        """Return the next positions of `wolves` [N, D], given `leaders` [3, N or 1, D].

        `scale` is the parameter a of the papers, which bounds |A|.
        """
        total = jnp.zeros_like(wolves)
        draws = evaluation.draw_uniform("hunt", (LEADER_COUNT, 2, *wolves.shape))
        for leader, (first, second) in zip(leaders, draws, strict=True):
            coefficient_a, coefficient_c = scale * (2 * first - 1), 2 * second
            # Summing displacements instead of positions avoids cancellation far from the origin.
            total += (
                move_around_leader(leader, wolves, coefficient_a, coefficient_c, self.classic)
                - wolves
            )
        step = total / LEADER_COUNT
        if self.transfer == "none":
            return wolves + step
        bits = (wolves - evaluation.lower) / evaluation.safe_width
        step = step / evaluation.safe_width
        if self.transfer == "s-shaped":
            is_set = evaluation.draw_uniform("bit") < jax.nn.sigmoid(10 * (bits + step - 0.5))
        else:
            is_set = (bits > 0.5) ^ (evaluation.draw_uniform("bit") < jnp.abs(jnp.tanh(step)))
        return jnp.where(is_set, evaluation.upper, evaluation.lower)
