import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbc import swarm
from jbc.swarm.archive import (
    Front,
    create_empty_front,
    draw_leaders,
    find_non_dominated,
    update_archive,
)
from jbc.swarm.random_streams import RandomStreams

_update_archive = jax.jit(update_archive)


def create_streams(step=0):
    return RandomStreams(np.array([1, 2], np.uint32), np.int32(step))


def find_pareto_rows(costs):
    """Return the non-dominated rows of `costs`, by comparing every pair."""
    finite = [tuple(row) for row in costs if np.isfinite(row).all()]
    return {
        row
        for row in finite
        if not any(other != row and all(np.less_equal(other, row)) for other in finite)
    }


@pytest.mark.parametrize("objectives", [2, 3])
def test_find_non_dominated_matches_definition(objectives):
    for seed in range(10):
        costs = np.random.default_rng(seed).integers(0, 6, (40, objectives)).astype(np.float32)
        costs[seed] = np.inf
        actual = costs[np.asarray(jax.jit(find_non_dominated)(costs))]
        assert sorted(map(tuple, actual)) == sorted(find_pareto_rows(costs))


def test_update_archive_keeps_extremes_and_prunes_crowded_cells():
    first_objective = np.concatenate([np.linspace(0.5, 0.51, 25), [0, 0.2, 0.35, 0.8, 1]]).astype(
        np.float32
    )
    costs, sparse_retention = np.column_stack([first_objective, 1 - first_objective]), []
    for step in range(30):
        empty = create_empty_front(10, jnp.zeros(1), 2)
        front, accepted = jax.device_get(
            _update_archive(empty, first_objective[:, None], costs, 2.0, create_streams(step))
        )
        assert front.valid.all()
        assert accepted[[25, 29]].all()
        np.testing.assert_array_equal(front.positions[:, 0], first_objective[accepted])
        np.testing.assert_array_equal(front.costs, costs[accepted])
        sparse_retention.append(accepted[26:29].mean())
    # Uniformly random pruning would retain 8 of 28.
    assert np.mean(sparse_retention) > 0.7


@pytest.mark.parametrize("pressure", [1.0, 4.0])
def test_draw_leaders_frequencies_match_cell_weights(pressure):
    first_objective = np.array([0, 0.52, 0.53, 0.98, 0.99, 1, np.inf], np.float32)
    front = Front(
        first_objective[:, None],
        np.column_stack([first_objective, 1 - first_objective]),
        np.isfinite(first_objective),
    )
    drawn = np.asarray(
        jax.jit(draw_leaders, static_argnums=1)(front, 20_000, pressure, create_streams())
    )
    weights = np.append(np.array([1, 2, 2, 3, 3, 3]) ** -(pressure + 1), 0)
    frequencies = np.bincount(drawn[0], minlength=7) / 20_000
    np.testing.assert_allclose(frequencies, weights / weights.sum(), atol=0.01)
    assert np.all(np.diff(np.sort(drawn, axis=0), axis=0) > 0)


def test_draw_leaders_uses_both_members_and_no_padding():
    costs = np.array([[0, 1], [1, 0], [np.inf, np.inf]], np.float32)
    front = Front(costs, costs, np.array([True, True, False]))
    drawn = np.asarray(jax.jit(draw_leaders, static_argnums=1)(front, 50, 4.0, create_streams()))
    assert all(set(wolf) == {0, 1} for wolf in drawn.T)


def evaluate_zdt1(x):
    distance = 1 + 9 * x[1:].mean()
    return x[0], distance - (x[0] * distance) ** 0.5


def test_agwoa_approximates_zdt1_pareto_front():
    result = swarm.minimize(evaluate_zdt1, np.zeros(10), 1, key=jax.random.key(0), steps=100)
    positions, costs, valid = result.front
    first_objective = np.linspace(0, 1, 200)
    true_front = np.column_stack([first_objective, 1 - np.sqrt(first_objective)])
    assert np.linalg.norm(true_front[:, None] - costs, axis=2).min(axis=1).mean() < 0.02
    assert valid.all()
    assert [tuple(row) for row in costs] == sorted(find_pareto_rows(costs))
    np.testing.assert_allclose(
        [evaluate_zdt1(position) for position in positions], costs, atol=1e-5
    )
    assert result.cost == pytest.approx(0.75, abs=0.01)
