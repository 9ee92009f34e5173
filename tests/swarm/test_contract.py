"""The contract of every optimiser. Each is compiled once, with the problem as an argument."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbc import swarm

POPULATION, STEPS, DIMENSIONS = 20, 120, 6
LOWER, UPPER = np.full(DIMENSIONS, -5, np.float32), np.full(DIMENSIONS, 5, np.float32)
TARGET = np.array([3, -2.5, 1, 2, -3, 0.5], np.float32)
CLASSIC_VARIANTS = [f"{name} classic" for name in ("gwo", "woa", "abo")]

every_optimizer = pytest.mark.parametrize("name", [*swarm.OPTIMIZERS, *CLASSIC_VARIANTS])


@functools.cache
def compile_search(name):
    name, *classic = name.split()
    settings = {"classic": True} if classic else {}
    optimizer = swarm.create(name, population=POPULATION, steps=STEPS, **settings)

    @jax.jit
    def run(key, lower, upper, target, scale, override_mask, override_cost):
        def step(state, override_mask):
            positions, state = optimizer.ask(state)
            costs = scale * jnp.sum((positions - target[None]) ** 2, axis=1)
            costs = jnp.where(override_mask, override_cost, costs)
            next_state = optimizer.tell(state, positions, costs)
            chex.assert_trees_all_equal_shapes_and_dtypes(state, next_state)
            return next_state, (positions, costs, next_state.best_cost)

        return jax.lax.scan(step, optimizer.init(key, lower, upper), override_mask)

    return run


def search(
    name,
    seed=0,
    lower=LOWER,
    upper=UPPER,
    target=TARGET,
    scale=1,
    override_mask=False,
    override_cost=0,
):
    """Return the final state, all positions, all costs, and the history of the best cost."""
    override_mask = np.broadcast_to(override_mask, (STEPS, POPULATION))
    cost_arguments = np.float32(scale), override_mask, np.float32(override_cost)
    with jax.numpy_rank_promotion("raise"):
        state, outputs = compile_search(name)(
            jax.random.key(seed), lower, upper, target, *cost_arguments
        )
    return jax.device_get((state, *outputs))


@every_optimizer
def test_best_cost_and_position_track_minimum_evaluated_cost(name):
    state, positions, costs, history = search(name)
    np.testing.assert_array_equal(history, np.minimum.accumulate(costs.min(axis=1)))
    np.testing.assert_array_equal(
        state.best_position, positions.reshape(-1, DIMENSIONS)[costs.argmin()]
    )


@every_optimizer
def test_best_position_includes_initial_population(name):
    override_mask = np.zeros((STEPS, POPULATION), bool)
    override_mask[0, -1] = True
    state, positions, _, _ = search(name, override_mask=override_mask, override_cost=-1)
    assert state.best_cost == -1
    np.testing.assert_array_equal(state.best_position, positions[0, -1])


@every_optimizer
def test_key_determines_search(name):
    first, repeated, other = (search(name, seed)[1] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert np.mean(first[:3] == other[:3]) < 0.1


@every_optimizer
@pytest.mark.parametrize("size", [1, 1e-12, 1e17])
def test_positions_stay_in_bounds_when_minimum_is_outside(name, size):
    lower, upper = LOWER * np.float32(size), UPPER * np.float32(size)
    upper[2] = lower[2]
    state, positions, _, _ = search(name, lower=lower, upper=upper, target=3 * upper)
    assert np.all((positions >= lower) & (positions <= upper))
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))


@every_optimizer
@pytest.mark.parametrize("override_cost", [np.nan, np.inf, -np.inf, 3e38])
def test_failed_evaluations_never_become_best_or_propagate_nan(name, override_cost):
    override_mask = np.random.default_rng(0).random((STEPS, POPULATION)) < 0.3
    override_mask[[0, 1, 40]] = True
    state, positions, costs, _ = search(
        name, override_mask=override_mask, override_cost=override_cost
    )
    assert state.best_cost == costs[~override_mask].min()
    assert np.all((positions >= LOWER) & (positions <= UPPER))
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))


@every_optimizer
def test_search_samples_uniformly_until_cost_is_finite(name):
    state, positions, _, _ = search(name, override_mask=True, override_cost=np.nan)
    assert state.best_cost == np.inf
    assert np.all(positions[-20:].std(axis=(0, 1)) > 2.5)


@every_optimizer
def test_constant_cost_produces_no_nan(name):
    state, _, _, _ = search(name, scale=0)
    assert state.best_cost == 0
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("agwoa", 1e-9),
        ("gwo", 1e-2),
        ("woa", 1e-3),
        ("pso", 1e-5),
        ("ga", 0.2),
        ("krill", 1e-2),
        ("abo", 1e-8),
        ("hkh-abo", 1e-6),
    ],
)
def test_optimizer_outperforms_random_search_on_shifted_sphere(name, bound):
    def compute_median_cost(name):
        return np.median([search(name, seed)[0].best_cost for seed in range(7)])

    assert compute_median_cost(name) < bound < compute_median_cost("random") / 10


@pytest.mark.parametrize("name", ["agwoa", "pso", "woa", "abo", "hkh-abo"])
@pytest.mark.parametrize("fraction", [0.99, 0.999, 1.2])
def test_optimizer_finds_minimum_near_or_on_bound(name, fraction):
    target = np.where(np.arange(DIMENSIONS) % 2, LOWER, UPPER) * np.float32(fraction)
    best_positions = np.array(
        [search(name, seed, target=target)[0].best_position for seed in range(7)]
    )
    errors = np.abs(best_positions - target.clip(LOWER, UPPER)).max(axis=1)
    assert np.median(errors) < (1e-3 if fraction < 1 else 1e-5)


def measure_shift_error(name):
    offset = np.float32(8)
    original = search(name)[1]
    shifted = search(name, lower=LOWER + offset, upper=UPPER + offset, target=TARGET + offset)[1]
    return np.abs(shifted - offset - original)[:5].max()


@pytest.mark.parametrize("name", swarm.OPTIMIZERS)
def test_search_is_translation_equivariant(name):
    assert measure_shift_error(name) < 1e-3


@pytest.mark.parametrize("name", ["gwo classic", "woa classic"])
def test_classic_variants_are_biased_towards_origin(name):
    assert measure_shift_error(name) > 1
    assert search(name, target=0 * TARGET)[0].best_cost < 1e-6 * search(name)[0].best_cost
