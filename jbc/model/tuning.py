"""Tune a head's hyperparameters on the inner folds."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jbc import swarm
from jbc.classifiers.cases import InnerFolds
from jbc.classifiers.head import Head, OptionValues
from jbc.config.tuning import TuningOptions
from jbc.errors import InputError
from jbc.runtime.progress import track_progress
from jbc.runtime.step_store import NULL_STEP_STORE, StepCheckpointStore

SearchTrace = list[list[tuple[float, OptionValues]]]
"""The loss and the option values of each candidate, for each step of a search."""
# A uniform grid has about this many points in total, and at least three along each dimension.
_GRID_POINT_COUNT = 13
# The optimiser or the space is a static argument, so all folds share the compiled programs.
_init, _ask, _tell, _decode = (
    jax.jit(method, static_argnums=0)
    for method in (
        swarm.Optimizer.init,
        swarm.Optimizer.ask,
        swarm.Optimizer.tell,
        swarm.Space.decode,
    )
)


class TuningResult(NamedTuple):
    """The best option values, and the progress of the search."""

    values: OptionValues
    history: list[float]
    """The lowest loss so far, after each step."""


def get_search_space(head: Head) -> swarm.Space:
    """Return the hyperparameter search space of `head`, or raise `InputError` if undefined."""
    if head.space is None:
        raise InputError(
            f"classifier.kind={head.classifier.kind} has no hyperparameter to tune. Choose another "
            "classifier.kind, or train with --set tuning.optimizer=none.",
            code="no_tunable_hyperparameters",
        )
    return head.space


def tune_head(
    head: Head,
    folds: InnerFolds,
    options: TuningOptions,
    key: Array,
    step_store: StepCheckpointStore = NULL_STEP_STORE,
) -> TuningResult:
    """Search the hyperparameters of `head`, and return the values of lowest loss on `folds`."""
    if options.optimizer == "grid":
        trace = _run_grid_search(head, folds, key, step_store)
    else:
        trace = _run_swarm_search(head, folds, options, key, step_store)
    best_loss, best_values = min(itertools.chain(*trace), key=lambda candidate: candidate[0])
    if not np.isfinite(best_loss):
        raise InputError(
            f"No candidate of tuning.optimizer={options.optimizer} had a finite validation loss. "
            "Check the data and the [training] options.",
            code="tuning_diverged",
        )
    history = np.minimum.accumulate([min(loss for loss, _ in step) for step in trace])
    return TuningResult(best_values, [float(loss) for loss in history if np.isfinite(loss)])


def _run_swarm_search(
    head: Head,
    folds: InnerFolds,
    options: TuningOptions,
    key: Array,
    step_store: StepCheckpointStore,
) -> SearchTrace:
    """Run `options.optimizer`, and return the loss of every candidate at each step.

    The configured hyperparameter values are an initial candidate if within the search space.
    """
    space, configured = get_search_space(head), getattr(head, head.table).model_dump()
    optimizer = swarm.create(options.optimizer, population=options.population, steps=options.steps)
    is_in_space = all(configured[name] in dimension for name, dimension in space.dimensions)
    start = space.encode(configured)[None] if is_in_space else None
    state, trace = _init(optimizer, key, space.lower, space.upper, start), []
    for _ in track_progress(range(options.steps), "Tuning"):
        positions = _ask(optimizer, state)[0]
        candidates = _decode_candidates(space, positions)
        losses = head.evaluate_candidates(candidates, folds, step_store)
        state = _tell(optimizer, state, positions, np.array(losses, np.float32))
        trace.append(list(zip(losses, candidates, strict=True)))
    return trace


def _run_grid_search(
    head: Head, folds: InnerFolds, key: Array, step_store: StepCheckpointStore
) -> SearchTrace:
    """Evaluate the head's grid, or else a uniform grid, and return each candidate's loss.

    If the head defines several sets of folds, the loss is averaged over the sets.
    """
    head_grid = head.build_grid(folds, key)
    fold_sets, grid = head_grid or ([folds], _build_uniform_grid(get_search_space(head)))
    step_stores = [step_store]
    step_stores += [step_store.create_scope(f"grid-{index}") for index in range(1, len(fold_sets))]
    trace = []
    for candidates in track_progress(grid, "Tuning"):
        losses = [
            head.evaluate_candidates(candidates, fold_set, store)
            for fold_set, store in zip(fold_sets, step_stores, strict=True)
        ]
        trace.append(list(zip(np.mean(losses, axis=0).tolist(), candidates, strict=True)))
    return trace


def _build_uniform_grid(space: swarm.Space) -> list[list[OptionValues]]:
    """Return a uniform grid over `space`, with one candidate in each step."""
    dimension_count = len(space.dimensions)
    ticks = np.linspace(0, 1, max(3, round(_GRID_POINT_COUNT ** (1 / dimension_count))))
    points = np.array(list(itertools.product(ticks, repeat=dimension_count)))
    return [[values] for values in _decode_candidates(space, points)]


def _decode_candidates(space: swarm.Space, positions: Array | np.ndarray) -> list[OptionValues]:
    """Return the option values of `positions` [n, dimensions], to three significant digits."""
    decoded = jax.device_get(_decode(space, positions))
    return [
        {name: _round_value(decoded[name][row]) for name, _ in space.dimensions}
        for row in range(len(positions))
    ]


def _round_value(value: np.generic) -> object:
    return float(f"{value:.3g}") if isinstance(value, np.floating) else value.item()
