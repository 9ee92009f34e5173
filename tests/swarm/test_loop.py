import io

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from jbc import swarm
from tests.assertions import raises_input_error
from tests.compilations import count_compilations

KEY = jax.random.key(0)
SMALL_SEARCH = {"optimizer": "pso", "population": 7, "steps": 60}
BOUNDS = [-4, -4], [4, 4]


def evaluate_sphere(x, centre=1.0):
    return jnp.sum((x - centre) ** 2)


@pytest.fixture(scope="module")
def baseline():
    return swarm.minimize(evaluate_sphere, *BOUNDS, key=KEY, **SMALL_SEARCH)


def test_minimize_returns_minimum_and_history(baseline):
    np.testing.assert_allclose(baseline.position, [1, 1], atol=0.02)
    chex.assert_shape(baseline.history, (60,))
    assert (
        baseline.cost == baseline.history[-1] == pytest.approx(evaluate_sphere(baseline.position))
    )
    assert baseline.front is None


@pytest.mark.parametrize("options", [{"chunk": 3}, {"devices": 2}, {"devices": 2, "chunk": 3}])
def test_chunk_and_devices_change_only_batch_size(baseline, options):
    batch_sizes = []

    def evaluate_batch(positions):
        batch_sizes.append(len(positions))
        return jax.vmap(evaluate_sphere)(positions)

    if "devices" in options:
        options = options | {"devices": jax.devices("cpu")[:2]}
    result = swarm.minimize(
        evaluate_batch, *BOUNDS, key=KEY, batched=True, **SMALL_SEARCH, **options
    )
    assert batch_sizes == [options.get("chunk", 4)]
    np.testing.assert_allclose(result.history, baseline.history, atol=1e-5)


def test_minimize_supports_vmap_over_keys_under_jit(baseline):
    def search(key):
        return swarm.minimize(evaluate_sphere, *BOUNDS, key=key, **SMALL_SEARCH).history

    histories = jax.jit(jax.vmap(search))(jnp.stack([KEY, jax.random.key(1)]))
    np.testing.assert_allclose(histories[0], baseline.history, atol=1e-5)
    assert histories[0, 0] != histories[1, 0]


def test_ask_tell_state_survives_save_and_restore(baseline):
    optimizer = swarm.create("pso", population=7, steps=60)
    state = optimizer.init(KEY, *BOUNDS)
    for _ in range(10):
        positions, state = optimizer.ask(state)
        costs = np.sum((np.asarray(positions) - 1) ** 2, axis=1)
        leaves, structure = jax.tree.flatten(optimizer.tell(state, positions, costs))
        file = io.BytesIO()
        np.savez(file, *leaves)
        state = structure.unflatten(list(np.load(io.BytesIO(file.getvalue())).values()))
    assert state.best_cost == pytest.approx(float(baseline.history[9]), abs=1e-5)


def test_minimize_compiles_once_for_all_keys_bounds_and_arrays():
    compile_counts = []
    for centre in (2.0, -3.0):
        offset = np.array([centre / 2], np.float32)

        def compute_cost(x, half, offset=offset):
            return jax.lax.fori_loop(
                0, 1, lambda *_: jax.nn.relu(evaluate_sphere(x - offset, half)), 0.0
            )

        key, args = jax.random.key(int(centre)), (centre / 2,)
        with count_compilations() as programs:
            result = swarm.minimize(
                compute_cost, [centre - 2], [4], key=key, args=args, **SMALL_SEARCH
            )
        compile_counts.append(programs["jit(_run_compiled_search)"])
        assert result.position[0] == pytest.approx(centre, abs=0.01)
    assert compile_counts == [1, 0]


def test_minimize_detects_changes_to_captured_state():
    class Model:
        number, array, inner, shape = 1.0, np.zeros(1, np.float32), np.zeros(1), staticmethod(abs)

        def score(self, x):
            moved = jax.jit(lambda x: x - self.inner)(x - self.number - self.array)
            return -self.shape(moved).sum()

    model, best_positions = Model(), []
    for change in (
        lambda: None,
        lambda: setattr(model, "number", -1.0),
        lambda: model.array.fill(3),
        lambda: setattr(model, "inner", np.ones(1)),
        lambda: setattr(model, "shape", jnp.exp),
    ):
        change()
        best_positions.append(swarm.maximize(model.score, [-4], [4], **SMALL_SEARCH).position[0])
    np.testing.assert_allclose(best_positions, [1, -1, 2, 3, -4], atol=0.02)


@pytest.mark.parametrize(
    "objective_function",
    [
        lambda x: np.linalg.norm(x),
        lambda x: float(x[0]),
        lambda x: x[0] if x[0] > 0 else x[1],
        lambda x: x[x > 0].sum(),
        lambda x: LogisticRegression(C=x[0]).fit([[0], [1]], [0, 1]).intercept_,
    ],
)
def test_minimize_rejects_untraceable_objective(objective_function):
    with raises_input_error("untraceable_objective", "host=True"):
        swarm.minimize(objective_function, *BOUNDS)


def test_maximize_traces_space_and_constraints():
    space = swarm.Space({"rate": swarm.Log(1e-3, 10), "layers": swarm.Integer(1, 9)})
    result = swarm.maximize(
        lambda rate, layers, weight: rate + weight * layers,
        space,
        args=(2.0,),
        constraints=[lambda v, _: v["rate"] - 0.5, lambda v, _: v["layers"] <= 6],
        start={"rate": 5, "layers": 9},
        steps=100,
    )
    assert result.position == {"rate": pytest.approx(0.5, abs=1e-3), "layers": 6}
    assert result.position["rate"] <= 0.5
    assert result.cost == pytest.approx(12.5, abs=1e-3)


def test_minimize_accepts_pytree_bounds_and_start():
    def compute_loss(params):
        return evaluate_sphere(params["weights"], 0.5) + evaluate_sphere(params["bias"], -2.0)

    lower, upper = {"weights": np.zeros((2, 3)), "bias": -3}, {"weights": 1, "bias": 3}
    start = {"weights": np.full((1, 2, 3), 0.5), "bias": [-1.9]}
    result = swarm.minimize(compute_loss, lower, upper, key=KEY, optimizer="abo", start=start)
    assert result.history[0] == pytest.approx(0.01, rel=1e-3)
    np.testing.assert_allclose(result.position["weights"], np.full((2, 3), 0.5), atol=1e-3)
    assert result.position["bias"] == pytest.approx(-2, abs=1e-3)


def test_minimize_uses_float64_under_x64():
    with jax.enable_x64():
        result = swarm.minimize(evaluate_sphere, *BOUNDS, key=KEY, args=(0.1,))
        assert result.position.dtype == np.float64
        np.testing.assert_allclose(result.position, 0.1, atol=1e-12)


def test_maximize_returns_weighted_scores():
    def compute_scores(x):
        return 5 - evaluate_sphere(x), -evaluate_sphere(x, -1.0)

    result = swarm.maximize(compute_scores, *BOUNDS, key=KEY, weights=(3, 1), **SMALL_SEARCH)
    np.testing.assert_allclose(result.position, [0.5, 0.5], atol=0.02)
    assert result.cost == pytest.approx(9, abs=0.01)
    assert np.all(np.diff(result.history) >= 0)


def test_minimize_raises_without_finite_cost():
    with raises_input_error("no_finite_cost", 420):
        swarm.minimize(lambda x: jnp.log(-1 - evaluate_sphere(x)), *BOUNDS, key=KEY, **SMALL_SEARCH)


@pytest.mark.parametrize(
    ("bounds", "options", "code", "values"),
    [
        (BOUNDS, {"optimizer": "wolf"}, "unknown_optimizer", ["wolf", "agwoa, gwo"]),
        (BOUNDS, {"optimizer": "pso", "classic": True}, "unknown_optimizer_setting", ["classic"]),
        (BOUNDS, {"population": 1}, "invalid_count", ["population"]),
        (BOUNDS, {"steps": 2.5}, "invalid_count", ["steps", 2.5]),
        (BOUNDS, {"chunk": 0}, "invalid_count", ["chunk"]),
        (BOUNDS, {"transfer": "z"}, "unknown_transfer", ["s-shaped"]),
        (BOUNDS, {"weights": (1, -1)}, "invalid_weights", ["weights"]),
        (BOUNDS, {"weights": (1, 1)}, "cost_shape_mismatch", [2, "(30,)"]),
        (BOUNDS, {"start": [0, 0]}, "position_shape_mismatch", ["start"]),
        (BOUNDS, {"start": np.zeros((31, 2))}, "too_many_start_positions", [31, "population=30"]),
        (([1, 0], [0, 1]), {}, "reversed_bounds", []),
        (([0], [np.inf]), {}, "non_finite_bounds", ["float32"]),
        (([0, 0], [1, 1, 1]), {}, "bounds_shape_mismatch", ["(2,)", "(3,)"]),
        (({"a": 0}, {"b": 1}), {}, "bounds_structure_mismatch", ["'a'", "'b'"]),
        (([], []), {}, "empty_bounds", []),
        (([0, 0],), {}, "ambiguous_bounds", ["Space"]),
        (
            ({"rule": swarm.Choice(["adam", "sgd"])},),
            {},
            "untraceable_choice",
            ["rule", "host=True"],
        ),
        (BOUNDS, {"pool": object()}, "pool_without_host", ["host=True"]),
        (BOUNDS, {"host": True, "devices": []}, "devices_with_host", ["pool"]),
    ],
)
def test_minimize_rejects_invalid_arguments(bounds, options, code, values):
    with raises_input_error(code, *values):
        swarm.minimize(evaluate_sphere, *bounds, key=KEY, **options)
