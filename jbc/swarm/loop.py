"""`minimize` and `maximize`: a complete search, as one compiled loop or as a Python loop."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jbc.errors import InputError
from jbc.runtime.devices import get_local_devices
from jbc.swarm.agwoa import configure_objectives
from jbc.swarm.archive import Front
from jbc.swarm.base import Optimizer, State
from jbc.swarm.bounds import PyTree, is_concrete, resolve_bounds, to_arrays
from jbc.swarm.evaluation import Evaluator
from jbc.swarm.host import HostSearch, Pool
from jbc.swarm.problem import INFEASIBLE_COST, Problem
from jbc.swarm.registry import create
from jbc.swarm.space import Choice, Space
from jbc.swarm.tracing import trace


class Result(NamedTuple):
    """The result of `minimize` or `maximize`.

    Args:
        position: The best evaluated position: structured like the bounds, or a dictionary of values
            for a `Space`.
        cost: The cost of `position`; for several objectives, their weighted sum.
        history: The best cost after each step, [steps].
        front: The Pareto archive if AGWOA searched several objectives, and otherwise None.

    Example:
        >>> from jbc import swarm
        >>> result = swarm.minimize(lambda x: x.sum(), [0, 0], [1, 1], optimizer="random", steps=5)
        >>> result.position.shape, result.history.shape, result.front
        ((2,), (5,), None)
    """

    position: PyTree
    cost: Array
    history: Array
    front: Front | None


def minimize(
    objective: Callable[..., Any],
    lower: PyTree | Space,
    upper: PyTree = None,
    *,
    key: Array | None = None,
    optimizer: str = "agwoa",
    population: int = 30,
    steps: int = 200,
    args: tuple[Any, ...] = (),
    start: PyTree = None,
    constraints: Callable[..., Any] | Sequence[Callable[..., Any]] = (),
    batched: bool = False,
    chunk: int | None = None,
    devices: Sequence[Any] | None = None,
    host: bool = False,
    pool: Pool | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Minimise a function within bounds or over a `Space`, in `population * steps` evaluations.

    Args:
        objective: A function `objective(position, *args)` that returns a cost or a vector of costs.
            AGWOA keeps the Pareto front of a vector; the other optimisers need `weights` to sum it.
        lower: The lower bounds, as an array or a pytree of arrays; a position has the same
            structure. Alternatively a `Space`: an objective whose parameters match its names
            receives the values as keywords, and any other objective as one dictionary.
        upper: The upper bounds, with the structure of `lower`; None for a `Space`.
        key: A JAX random key, which determines the result. The default is `jax.random.key(0)`.
        optimizer: One of `OPTIMIZERS`.
        population: The number of positions evaluated in each step.
        steps: The number of steps.
        args: Further arrays for `objective`. New values of the same shapes need no recompilation.
        start: Positions [k, ...], or dictionaries of values, to include in the initial population.
        constraints: Functions with the arguments of `objective`, satisfied where true or at most 0.
        batched: Whether `objective` takes positions [n, ...] and returns n costs.
        chunk: The maximum number of positions evaluated at a time, which bounds memory use.
        devices: The devices across which each population is sharded. The default is all local
            devices, except under `jit` or if an argument is committed to a device.
        host: Whether to call `objective` from Python with NumPy or Python values, without tracing.
        pool: With `host`, an executor or pool whose `map` evaluates the positions.
        progress: With `host`, whether to show a progress bar on a terminal.
        **settings: Settings of the optimiser, such as `classic=True` or `weights=(0.9, 0.1)`.

    Returns:
        The best position, its cost, the history of the best cost, and any Pareto front.

    Raises:
        InputError: If no evaluation was finite and feasible. Under `jit` or `vmap`, `cost` is
            infinite instead.

    Example:
        >>> from jbc import swarm
        >>> result = swarm.minimize(lambda x: ((x - 0.25) ** 2).sum(), [-1, -1], [1, 1], steps=50)
        >>> [round(float(value), 2) for value in result.position]
        [0.25, 0.25]
    """
    algorithm = create(optimizer, population=population, steps=steps, **settings)
    has_weights = "weights" in settings
    key = jax.random.key(0) if key is None else key
    space = _resolve_space(lower, upper)
    if space:
        lower = space.lower.tolist()
        upper = space.upper.tolist()
        start = _encode_start(space, start)
    start = to_arrays(start)
    constraints = (constraints,) if callable(constraints) else tuple(constraints)
    problem = Problem(objective, constraints, named=bool(space), batched=batched)

    if host and devices is not None:
        raise InputError(
            f"devices={devices!r} cannot be combined with host=True. Omit devices, and pass pool "
            "to evaluate in parallel.",
            code="devices_with_host",
        )
    if pool is not None and not host:
        raise InputError(
            f"pool requires host=True, but got a pool of type {type(pool).__name__} with "
            f"host={host!r}. Pass host=True, or omit pool.",
            code="pool_without_host",
        )
    if host:
        search = HostSearch(problem, space, args, chunk, pool, progress)
        state, history = search.run(algorithm, has_weights, key, (lower, upper), start)
        with jax.enable_x64():
            result = jax.device_get(_build_result(state, history))
    else:
        bounds = resolve_bounds(lower, upper)
        evaluator = Evaluator(_build_traceable_objective(problem, space), batched, chunk)
        result = _search_on_devices(
            algorithm, evaluator, devices, has_weights, key, bounds, start, args
        )

    if constraints:
        result = _mask_infeasible(result, sum(algorithm.weights), np if host else jnp)
    if not is_concrete(result):
        return _decode_result(result, space.decode, space.decode) if space else result
    if not np.isfinite(result.cost):
        condition = " that satisfies the constraints" if constraints else ""
        raise InputError(
            f"None of the {population * steps} evaluations returned a finite cost{condition}. "
            "Check the objective for NaN, or restrict lower and upper to the objective's domain.",
            code="no_feasible_cost" if constraints else "no_finite_cost",
        )
    if result.front is not None:
        result = result._replace(front=_remove_padding(result.front))
    return _decode_result(result, space.values, space.decode_columns) if space else result


def maximize(
    objective: Callable[..., Any], lower: PyTree | Space, upper: PyTree = None, **options: Any
) -> Result:
    """Maximise a function, by applying `minimize` to its negation.

    Args:
        objective: A function `objective(position, *args)` that returns a score or a vector of
            scores.
        lower: The lower bounds, or a `Space`, as in `minimize`.
        upper: The upper bounds; None for a `Space`.
        **options: Any keyword arguments of `minimize`.

    Returns:
        A `Result` whose `cost`, `history` and `front.costs` are scores, with their original sign.

    Example:
        >>> from jbc import swarm
        >>> space = swarm.Space({"depth": swarm.Integer(1, 5)})
        >>> swarm.maximize(lambda depth: -abs(depth - 3), space, steps=5, host=True).position
        {'depth': 3}
    """
    position, cost, history, front = minimize(_NegatedObjective(objective), lower, upper, **options)
    front = None if front is None else front._replace(costs=-front.costs)
    return Result(position, -cost, -history, front)


def _resolve_space(lower: PyTree, upper: PyTree) -> Space | None:
    """Return the `Space` that `lower` specifies, or None if `lower` and `upper` are bounds."""
    if isinstance(lower, Space | Mapping) and upper is None:
        return lower if isinstance(lower, Space) else Space(lower)
    if isinstance(lower, Space) or upper is None:
        raise InputError(
            "Pass either both lower and upper, or a Space as lower and no upper. "
            f"Got lower of type {type(lower).__name__} and upper of type {type(upper).__name__}.",
            code="ambiguous_bounds",
        )
    return None


def _encode_start(space: Space, start: Any) -> np.ndarray | None:
    """Encode `start`, one or more dictionaries of values, as positions [k, D] in `space`."""
    if start is None:
        return None
    starts = [start] if isinstance(start, Mapping) else start
    return np.array([space.encode(values) for values in starts])


def _search_on_devices(
    algorithm: Optimizer,
    evaluator: Evaluator,
    devices: Sequence[Any] | None,
    has_weights: bool,
    key: Array,
    bounds: tuple[PyTree, PyTree],
    start: PyTree,
    args: tuple[Any, ...],
) -> Result:
    """Trace the objective of `evaluator`, run the search on `devices`, and return the `Result`."""
    default_devices = _get_default_devices((key, bounds, start, args)) if devices is None else None
    evaluator = replace(evaluator, devices=default_devices if devices is None else tuple(devices))
    batch_shape = evaluator.get_batch_shape(algorithm.population)
    position_spec = jax.tree.map(
        lambda bound: jax.ShapeDtypeStruct(batch_shape + bound.shape, bound.dtype), bounds[0]
    )
    program, constants = trace(evaluator.objective, position_spec, *args)
    evaluator = replace(evaluator, objective=program)
    result = _run_compiled_search(
        algorithm, evaluator, has_weights, key, bounds, start, (args, constants)
    )
    if default_devices and is_concrete(result):
        # A result that is replicated on all devices cannot be combined with a single-device array.
        result = jax.tree.map(jnp.asarray, jax.device_get(result))
    return result


def _build_traceable_objective(problem: Problem, space: Space | None) -> Callable[..., Array]:
    """Return a traceable cost function for `problem` that decodes positions with any `space`."""
    if space is None:
        return problem.compute_traced_costs
    for name, dimension in space.dimensions:
        # Under tracing, the objective would receive the option's index, so a comparison such as
        # `rule == "sgd"` would silently be false.
        if isinstance(dimension, Choice) and not dimension.is_numeric:
            raise InputError(
                f"JAX cannot trace the non-numeric options {dimension.options!r} of the dimension "
                f"{name}. Pass host=True, or search the option index with an Integer.",
                code="untraceable_choice",
            )
    return lambda position, *args: problem.compute_traced_costs(space.decode(position), *args)


def _mask_infeasible(result: Result, total_weight: float, xp: Any) -> Result:
    """Replace the penalty costs of infeasible positions in `result` with infinity."""

    def mask_penalties(costs: Any) -> Any:
        # Indexing with () converts a zero-dimensional NumPy array to a scalar.
        return xp.where(costs < INFEASIBLE_COST * total_weight, costs, np.inf)[()]

    cost = mask_penalties(result.cost)
    front = result.front
    if front is not None:
        front = front._replace(valid=front.valid & (cost < np.inf))
    return Result(result.position, cost, mask_penalties(result.history), front)


def _decode_result(
    result: Result, decode_position: Callable[..., Any], decode_front: Callable[..., Any]
) -> Result:
    """Convert the positions in `result` from the unit cube to dictionaries of values."""
    front = result.front
    if front is not None:
        front = front._replace(positions=decode_front(front.positions))
    return result._replace(position=decode_position(result.position), front=front)


def _get_default_devices(arguments: PyTree) -> tuple[Any, ...] | None:
    """Return the local devices across which to shard a population, or None for no sharding.

    The result is None if there is only one device, or if any of `arguments` is traced or committed
    to a device.
    """
    devices = get_local_devices()
    # A newly created array reveals an enclosing `jit` even if the arguments do not.
    if len(devices) == 1 or not is_concrete((arguments, jnp.zeros(()))):
        return None
    is_committed = any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(arguments))
    return None if is_committed else tuple(devices)


@dataclass(frozen=True)
class _NegatedObjective:
    """A callable that returns the negated result of `objective`.

    Unlike a lambda, an instance can be pickled and exposes the signature of `objective`.
    """

    objective: Callable[..., Any]

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.objective)

    def __call__(self, /, *args: Any, **values: Any) -> Any:
        return jax.tree.map(lambda score: -1.0 * score, self.objective(*args, **values))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_compiled_search(
    algorithm: Optimizer,
    evaluator: Evaluator,
    has_weights: bool,
    key: Array,
    bounds: tuple[PyTree, PyTree],
    start: PyTree,
    args: tuple[Any, ...],
) -> Result:
    """Run all steps of `algorithm` in one `lax.scan`, and return the `Result`."""
    state = algorithm.init(key, *bounds, start)
    # The inner `jit` lets `eval_shape` and the loop body use a single trace of the objective.
    evaluate = jax.jit(lambda positions, args: evaluator(positions, args))
    costs = evaluate.eval_shape(algorithm.ask(state)[0], args)
    if costs.ndim == 2 and not has_weights:
        algorithm, state = configure_objectives(algorithm, state, costs.shape[1])

    def step(state: State, _: None) -> tuple[State, Array]:
        positions, state = algorithm.ask(state)
        state = algorithm.tell(state, positions, evaluate(positions, args))
        return state, state.best_cost

    return _build_result(*lax.scan(step, state, length=algorithm.steps))


def _build_result(state: State, history: Any) -> Result:
    return Result(state.best_position, state.best_cost, history, front_of(state))


def front_of(state: State) -> Front | None:
    """Return the Pareto archive of a multi-objective AGWOA search.

    Args:
        state: A state from `Optimizer.init` or `Optimizer.tell`.

    Returns:
        The unordered archive, including its padding rows; None for any other search.

    Example:
        >>> import jax
        >>> from jbc import swarm
        >>> optimizer = swarm.create("agwoa", population=4, weights=(1, 1), archive=10)
        >>> swarm.front_of(optimizer.init(jax.random.key(0), [0], [1])).costs.shape
        (10, 2)
    """
    front = getattr(state.algorithm_state, "leaders", None)
    if not isinstance(front, Front):
        return None
    _, unravel = ravel_pytree(state.lower)
    return front._replace(positions=jax.vmap(unravel)(front.positions))


def _remove_padding(front: Front) -> Front:
    """Return `front` without padding rows, sorted by the first objective."""
    front = jax.device_get(front)
    order = np.argsort(front.costs[:, 0], kind="stable")[: front.valid.sum()]
    return jax.tree.map(lambda leaf: leaf[order], front)
