"""A search loop in Python, for objectives that JAX cannot trace, such as a training run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from jbc.errors import InputError
from jbc.runtime.progress import track_progress
from jbc.swarm.agwoa import configure_objectives
from jbc.swarm.base import Optimizer, State, check_count
from jbc.swarm.bounds import PyTree, resolve_bounds
from jbc.swarm.problem import INFEASIBLE_COST, Problem
from jbc.swarm.space import Space


class Pool(Protocol):
    """An object with a `map` method, such as a `concurrent.futures` executor or a process pool."""

    def map(self, function: Any, items: Any, /) -> Any: ...


@dataclass(frozen=True)
class HostSearch:
    """A search that evaluates `problem` on the host. The other fields are those of `minimize`.

    The optimiser uses float64, like NumPy. The objective runs with the caller's `jax_enable_x64`
    setting.
    """

    problem: Problem
    space: Space | None
    args: tuple[Any, ...]
    chunk: int | None
    pool: Pool | None
    progress: bool

    def __post_init__(self) -> None:
        if self.chunk is not None:
            check_count("chunk", self.chunk, 1)

    def run(
        self,
        algorithm: Optimizer,
        has_weights: bool,
        key: Array,
        bounds: tuple[PyTree, PyTree],
        start: PyTree,
    ) -> tuple[State, np.ndarray]:
        """Run `algorithm`, and return the final state and the best cost after each step.

        Unless `has_weights` is set, the number of objectives is inferred from the first valid
        costs.
        """
        with jax.enable_x64():
            state = algorithm.init(key, *resolve_bounds(*bounds, dtype=np.float64), start)
        history = []
        batch_size = (self.chunk or algorithm.population) if self.problem.batched else 1
        call_count = algorithm.steps * -(-algorithm.population // batch_size)
        progress_iterator = iter(
            track_progress(range(call_count), "Searching") if self.progress else range(call_count)
        )
        try:
            next(progress_iterator)
            for _ in range(algorithm.steps):
                with jax.enable_x64():
                    positions = jax.device_get(_ask(algorithm, state))
                rows = self._evaluate_population(
                    positions, algorithm.population, batch_size, progress_iterator
                )
                with jax.enable_x64():
                    valid_rows = [row for row in rows if not _is_failure(row)]
                    if not has_weights and valid_rows:
                        has_weights = True
                        algorithm, state = configure_objectives(
                            algorithm, state, valid_rows[0].size
                        )
                    state = algorithm.tell(state, positions, _stack_costs(rows, algorithm))
                history.append(float(state.best_cost))
        finally:
            # Closing the iterator stops the progress bar after an exception or an interrupt.
            getattr(progress_iterator, "close", lambda: None)()
        return state, np.array(history)

    def _evaluate_population(
        self, positions: PyTree, count: int, batch_size: int, progress_iterator: Iterator[int]
    ) -> list[np.ndarray]:
        """Return the costs of each of `count` positions, evaluated `batch_size` at a time."""
        batched = self.problem.batched
        tasks = []
        for start in range(0, count, batch_size):
            index = slice(start, start + batch_size) if batched else start
            # The copy protects the population from an objective that modifies its argument.
            task = jax.tree.map(lambda leaf, index=index: leaf[index].copy(), positions)
            if self.space:
                task = self.space.decode_columns(task) if batched else self.space.values(task)
            tasks.append(task)
        map_tasks: Callable[..., Any] = map if self.pool is None else self.pool.map
        rows: list[np.ndarray] = []
        for costs in map_tasks(partial(_evaluate, self.problem, self.args), tasks):
            rows.extend(np.atleast_1d(costs) if batched else [costs])
            next(progress_iterator, None)
        return rows


@partial(jax.jit, static_argnums=0)
def _ask(algorithm: Optimizer, state: State) -> PyTree:
    return algorithm.ask(state)[0]


def _evaluate(problem: Problem, args: tuple[Any, ...], position: PyTree) -> np.ndarray:
    """Return the costs of `position`. The function is at module level to support pickling."""
    return problem.compute_host_costs(position, *args)


def _is_failure(costs: np.ndarray) -> bool:
    """Return whether `costs` is a scalar that marks an infeasible position or a failed evaluation.

    Such a scalar is NaN or at least `INFEASIBLE_COST`.
    """
    return costs.ndim == 0 and not costs < INFEASIBLE_COST


def _stack_costs(rows: list[np.ndarray], algorithm: Optimizer) -> np.ndarray:
    """Stack the costs in `rows` into an array [population, objectives].

    The scalar cost of an infeasible position or a failed evaluation is repeated for each objective.
    """
    count = len(algorithm.weights)
    rows = [np.full(count, row) if _is_failure(row) else np.atleast_1d(row) for row in rows]
    shapes = {row.shape for row in rows}
    if len(shapes) > 1:
        raise InputError(
            f"Expected {count} cost(s) for each position, but the objective returned "
            f"shapes {shapes}.",
            code="cost_shape_mismatch",
        )
    return np.stack(rows)
