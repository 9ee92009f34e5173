import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jbc import swarm
from tests.assertions import raises_input_error

SMALL_SEARCH = {"host": True, "population": 10, "steps": 40}
SPACE = swarm.Space({"rate": swarm.Log(1e-4, 1), "rule": swarm.Choice(["adam", "sgd", None])})


def compute_accuracy(rate, rule):
    assert type(rate) is float
    assert not jax.enable_x64.value
    return 1 - np.log10(rate / 0.01) ** 2 - (rule != "sgd")


class PicklingPool:
    """A pool that pickles its function, as a process pool does."""

    def map(self, function, items):
        return [pickle.loads(pickle.dumps(function))(item) for item in items]


def test_host_search_is_independent_of_signature_pool_and_batching():
    baseline = swarm.maximize(compute_accuracy, SPACE, **SMALL_SEARCH)
    assert baseline.position == {"rate": pytest.approx(0.01, rel=0.02), "rule": "sgd"}
    assert baseline.cost == baseline.history[-1] == compute_accuracy(**baseline.position)

    def compute_batch_accuracy(rate, rule):
        return [compute_accuracy(*pair) for pair in zip(rate.tolist(), rule, strict=True)]

    with ThreadPoolExecutor(2) as threads:
        for function, options in (
            (lambda values: compute_accuracy(**values), {"pool": threads}),
            (lambda **values: compute_accuracy(**values), {}),
            (compute_accuracy, {"pool": PicklingPool()}),
            (compute_batch_accuracy, {"batched": True, "chunk": 4}),
        ):
            result = swarm.maximize(function, SPACE, **SMALL_SEARCH, **options)
            np.testing.assert_array_equal(result.history, baseline.history)


def test_host_search_uses_float64_and_skips_infeasible_positions():
    def compute_cost(x, offset):
        assert x.sum() <= 2e7 + 1
        x -= 1e7  # This mutation must not affect the search.
        return offset + np.sum((x - 1) ** 2)

    bounds, options = ([1e7 - 4] * 2, [1e7 + 4] * 2), SMALL_SEARCH | {"args": (1e7,)}
    result = swarm.minimize(
        compute_cost, *bounds, constraints=lambda x, _: x.sum() - 2e7 - 1, **options
    )
    np.testing.assert_allclose(result.position - 1e7, 0.5, atol=0.02)
    with raises_input_error("no_feasible_cost", 400):
        swarm.minimize(compute_cost, *bounds, constraints=lambda x, _: False, **options)


def test_host_search_finds_front_after_infeasible_initial_populations():
    space = {"x": swarm.Real(0, 1), "y": swarm.Real(0, 1)}
    result = swarm.minimize(
        lambda x, y: (x, 1 - x),
        space,
        constraints=lambda x, y: abs(y - 0.3) - 0.004,
        **SMALL_SEARCH,
    )
    assert result.history[0] == np.inf
    assert len(result.front.costs) > 10
    np.testing.assert_allclose(result.front.positions["y"], 0.3, atol=0.004)
    np.testing.assert_array_equal(result.front.positions["x"], result.front.costs[:, 0])
