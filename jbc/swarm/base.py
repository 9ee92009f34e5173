"""The optimisers' init / ask / tell interface, bounds handling and best-position tracking."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jbc.errors import InputError
from jbc.swarm.bounds import PyTree, resolve_bounds, to_arrays
from jbc.swarm.random_streams import RandomStreams, derive_seed


class State(NamedTuple):
    """The state of a search, created by `Optimizer.init` and updated by `Optimizer.tell`.

    The state is a pytree of arrays with fixed shapes and dtypes, so it can be carried through
    `lax.scan`, mapped with `vmap`, and saved with NumPy.

    Args:
        seed: Two uint32 words, from which all random numbers of the search are derived.
        step: The number of completed calls to `tell`.
        lower: The lower bounds.
        upper: The upper bounds.
        proposals: The flattened positions [population, D] that `ask` returns next.
        best_position: The evaluated position with the lowest cost, structured like the bounds.
        best_cost: The cost of `best_position`; infinite until `tell` receives a finite cost.
        algorithm_state: The arrays that are specific to the algorithm.

    Example:
        >>> import jax
        >>> from jbc import swarm
        >>> state = swarm.create("pso", population=4).init(jax.random.key(0), [0, 0], [1, 1])
        >>> state.proposals.shape, float(state.best_cost)
        ((4, 2), inf)
    """

    seed: Array
    step: Array
    lower: PyTree
    upper: PyTree
    proposals: Array
    best_position: PyTree
    best_cost: Array
    algorithm_state: Any


class Evaluation(NamedTuple):
    """An evaluated population of N flattened positions with D coordinates and M objectives.

    Non-finite costs have been replaced by infinity.
    """

    positions: Array  # [N, D]
    costs: Array  # [N], the weighted sum of the objectives
    objectives: Array  # [N, M]
    best_position: Array  # [D], the best so far, including this population
    best_cost: Array
    lower: Array  # [1, D]
    upper: Array  # [1, D]
    step: Array
    progress: Array  # step / steps
    streams: RandomStreams

    @property
    def width(self) -> Array:
        """The range `upper` − `lower` of each coordinate, [1, D]."""
        return self.upper - self.lower

    @property
    def safe_width(self) -> Array:
        """The range `upper` − `lower` [1, D], with zeros replaced by 1 to allow division."""
        return jnp.where(self.width > 0, self.width, 1)

    def draw_uniform(self, stream: str, shape: tuple[int, ...] | None = None) -> Array:
        """Draw U(0, 1) samples of `shape`, by default [N, D], from the named `stream`."""
        shape = self.positions.shape if shape is None else shape
        return self.streams.draw_uniform(stream, shape).astype(self.positions.dtype)

    def draw_population(self, stream: str) -> Array:
        """Draw a population [N, D] uniformly within the bounds, from the named `stream`."""
        return self.lower + self.width * self.draw_uniform(stream)


class ScoredPositions(NamedTuple):
    """A set of N positions [N, D] in the search space, and the cost [N] of each position."""

    positions: Array
    costs: Array

    @classmethod
    def from_unevaluated(cls, positions: Array) -> "ScoredPositions":
        """Create an instance in which all `positions` have infinite cost."""
        return cls(positions, jnp.full(len(positions), jnp.inf, positions.dtype))

    def update_best(self, evaluation: Evaluation) -> "ScoredPositions":
        """Return each agent's personal best, updated with `evaluation`.

        An agent without a finite cost always adopts the newly evaluated position.
        """
        improved = (evaluation.costs < self.costs) | jnp.isinf(self.costs)
        return ScoredPositions(
            jnp.where(improved[:, None], evaluation.positions, self.positions),
            jnp.where(improved, evaluation.costs, self.costs),
        )


def check_count(name: str, value: Any, minimum: int) -> None:
    """Raise InputError unless `value`, the argument `name`, is an integer ≥ `minimum`."""
    if not isinstance(value, Integral) or value < minimum:
        raise InputError(
            f"{name} must be an integer of at least {minimum}, not {value!r}.",
            code="invalid_count",
        )


@dataclass(frozen=True, kw_only=True)
class Optimizer(ABC):
    """The base class of the optimisers: static settings, and the pure methods init, ask and tell.

    Instances are hashable, so they can be static arguments of `jit`. A search is `steps` iterations
    of `ask` and `tell`, and evaluates `population * steps` positions. A subclass implements
    `init_state` and `update_population`.

    Args:
        population: The number of positions evaluated in each step, at least 2.
        steps: The number of steps, which determines the schedules of the algorithm.
        weights: One non-negative weight per objective. A position's cost is the weighted sum.

    Example:
        >>> import jax
        >>> from jbc import swarm
        >>> optimizer = swarm.create("pso", population=8, steps=20)
        >>> state = optimizer.init(jax.random.key(0), [-1.0], [1.0])
        >>> for _ in range(optimizer.steps):
        ...     positions, state = optimizer.ask(state)
        ...     state = optimizer.tell(state, positions, positions[:, 0] ** 2)
        >>> bool(state.best_cost < 1e-2)
        True
    """

    population: int = 30
    steps: int = 200
    weights: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        check_count("population", self.population, 2)
        check_count("steps", self.steps, 1)
        object.__setattr__(self, "weights", tuple(float(weight) for weight in self.weights))
        if not (any(self.weights) and all(0 <= weight < jnp.inf for weight in self.weights)):
            raise InputError(
                f"weights must be finite, non-negative and not all 0, but are {self.weights}.",
                code="invalid_weights",
            )

    @abstractmethod
    def init_state(self, positions: Array) -> Any:
        """Return the algorithm's initial state, given the unevaluated `positions` [N, D]."""

    @abstractmethod
    def update_population(self, algorithm_state: Any, evaluation: Evaluation) -> tuple[Array, Any]:
        """Return the next population [N, D] and the updated `algorithm_state` after `evaluation`.

        The positions may be out of bounds; `tell` reflects or clips them.
        """

    @property
    def reflection_fraction(self) -> float:
        """The fraction of agents that are reflected, rather than clipped, when they leave the
        bounds.

        The published algorithms clip every agent.
        """
        return 0 if getattr(self, "classic", False) else 0.75

    def draw_initial_population(self, streams: RandomStreams, lower: Array, upper: Array) -> Array:
        """Draw an initial population [N, D] uniformly between `lower` and `upper`, both [1, D]."""
        fractions = streams.draw_uniform("start", (self.population, lower.size)).astype(lower.dtype)
        return lower + (upper - lower) * fractions

    def init(self, key: Array, lower: PyTree, upper: PyTree, start: PyTree = None) -> State:
        """Create the state of a new search, with a population drawn uniformly within the bounds.

        Args:
            key: A JAX random key, which determines the whole search.
            lower: The lower bounds, as an array or a pytree of arrays.
            upper: The upper bounds, with the structure of `lower`.
            start: Optional positions [k, ...] that replace the first k of the initial population.

        Returns:
            The initial state.
        """
        return self._init(key, *resolve_bounds(lower, upper), to_arrays(start))

    @partial(jax.jit, static_argnums=0)
    def _init(self, key: Array, lower: PyTree, upper: PyTree, start: PyTree) -> State:
        """Return the initial state of `init`, for bounds that are already validated."""
        (low, unravel), (high, _) = ravel_pytree(lower), ravel_pytree(upper)
        seed = derive_seed(key)
        step = jnp.zeros((), jnp.int32)
        positions = self.draw_initial_population(RandomStreams(seed, step), low[None], high[None])
        if start is not None:
            rows = _flatten_rows(start, lower, "start")
            if len(rows) > self.population:
                raise InputError(
                    f"start has {len(rows)} positions, but population={self.population}. Pass "
                    "fewer positions, or increase population.",
                    code="too_many_start_positions",
                )
            positions = positions.at[: len(rows)].set(rows)
        positions = _clip_to_bounds(positions, low[None], high[None])
        cost = jnp.full((), jnp.inf, low.dtype)
        algorithm_state = self.init_state(positions)
        return State(
            seed, step, lower, upper, positions, unravel(positions[0]), cost, algorithm_state
        )

    def ask(self, state: State) -> tuple[PyTree, State]:
        """Return the positions to evaluate next. Repeated calls return the same positions.

        Args:
            state: The current state.

        Returns:
            The positions [population, ...], structured like the bounds, and the unchanged state.
        """
        _, unravel = ravel_pytree(state.lower)
        return jax.vmap(unravel)(state.proposals), state

    def tell(self, state: State, positions: PyTree, costs: ArrayLike) -> State:
        """Update the search with the costs of a population.

        Args:
            state: The current state.
            positions: The evaluated positions [population, ...], in the order that `ask` returned.
            costs: The costs [population] or [population, objectives]. Non-finite costs rank last.

        Returns:
            The next state.
        """
        return self._tell(state, to_arrays(positions), jnp.asarray(costs))

    # `jit` is applied here so that a Python loop over `tell` compiles once, not at every step.
    @partial(jax.jit, static_argnums=0)
    def _tell(self, state: State, positions: PyTree, costs: Array) -> State:
        """Return the next state of `tell`, for `positions` and `costs` that are already arrays."""
        evaluation = self._build_evaluation(state, positions, costs)
        proposals, algorithm_state = self.update_population(state.algorithm_state, evaluation)
        if self.reflection_fraction:
            proposals = _reflect_at_bounds(
                proposals, evaluation.lower, evaluation.upper, self.reflection_fraction
            )
        # Without a finite cost there is no best position to move towards, so sample uniformly.
        proposals = lax.cond(
            jnp.isfinite(evaluation.best_cost),
            lambda: proposals,
            lambda: self.draw_initial_population(
                evaluation.streams, evaluation.lower, evaluation.upper
            ),
        )
        _, unravel = ravel_pytree(state.lower)
        return state._replace(
            step=state.step + 1,
            proposals=_clip_to_bounds(proposals, evaluation.lower, evaluation.upper),
            best_position=unravel(evaluation.best_position),
            best_cost=evaluation.best_cost,
            algorithm_state=algorithm_state,
        )

    def _build_evaluation(self, state: State, positions: PyTree, costs: Array) -> Evaluation:
        """Return an `Evaluation` with flat `positions`, weighted `costs` and the best position."""
        lower, _ = ravel_pytree(state.lower)
        upper, _ = ravel_pytree(state.upper)
        rows = _flatten_rows(positions, state.lower, "positions")
        if len(rows) != self.population:
            raise InputError(
                f"positions has {len(rows)} rows, but population={self.population}. "
                "Pass all the positions that ask returned.",
                code="position_count_mismatch",
            )
        objectives = self._to_objective_matrix(costs.astype(lower.dtype))
        total_costs = jnp.sum(objectives * jnp.asarray([self.weights], lower.dtype), axis=1)
        is_finite = jnp.isfinite(total_costs)
        total_costs = jnp.where(is_finite, total_costs, jnp.inf)

        best_index = jnp.argmin(total_costs)
        improved = total_costs[best_index] < state.best_cost
        previous_best, _ = ravel_pytree(state.best_position)
        return Evaluation(
            positions=rows,
            costs=total_costs,
            objectives=jnp.where(is_finite[:, None], objectives, jnp.inf),
            best_position=jnp.where(improved, rows[best_index], previous_best),
            best_cost=jnp.where(improved, total_costs[best_index], state.best_cost),
            lower=lower[None],
            upper=upper[None],
            step=state.step,
            progress=jnp.minimum(state.step, self.steps - 1).astype(lower.dtype) / self.steps,
            streams=RandomStreams(state.seed, state.step + 1),
        )

    def _to_objective_matrix(self, costs: Array) -> Array:
        """Validate the shape of `costs`, and return `costs` as [population, objectives]."""
        objectives = costs[:, None] if costs.ndim == 1 else costs
        if objectives.shape != (self.population, len(self.weights)):
            raise InputError(
                f"Expected {len(self.weights)} cost(s) for each of {self.population} "
                f"positions, but costs has shape {costs.shape}. Pass one entry of weights for "
                "each objective.",
                code="cost_shape_mismatch",
            )
        return objectives


def _reflect_at_bounds(positions: Array, lower: Array, upper: Array, fraction: float) -> Array:
    """Return `positions`, with a `fraction` of the rows reflected at the bounds if out of bounds.

    The caller clips the other rows. If all agents were clipped, the population would collapse onto
    a bound and miss a minimum near that bound. If no agent were clipped, a minimum on the bound
    would never be evaluated exactly.
    """
    is_reflected = np.arange(len(positions)) * fraction % 1 < fraction
    clipped = jnp.clip(positions, lower, upper)
    return jnp.where(is_reflected[:, None], clipped + (clipped - positions), positions)


def _clip_to_bounds(positions: Array, lower: Array, upper: Array) -> Array:
    """Clip `positions` to the bounds. Unlike `jnp.clip`, this function maps NaN to `lower`."""
    return jnp.where(positions >= lower, jnp.minimum(positions, upper), lower)


def _flatten_rows(rows: PyTree, bounds: PyTree, name: str) -> Array:
    """Flatten the pytree `rows`, whose leaves are [k, *shape of the bound], to an array [k, D]."""
    dtype = jax.tree.leaves(bounds)[0].dtype
    rows = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), rows)
    expected = jax.tree.map(lambda leaf: leaf.shape, bounds)
    if jax.tree.map(lambda leaf: leaf.shape[1:] if leaf.ndim else None, rows) != expected:
        actual = jax.tree.map(lambda leaf: leaf.shape, rows)
        raise InputError(
            f"{name} must have one leading axis followed by the shape of the bounds, "
            f"{expected}, but has shape {actual}.",
            code="position_shape_mismatch",
        )
    return jax.vmap(lambda row: ravel_pytree(row)[0])(rows)
