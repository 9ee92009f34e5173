import json

import jax
import numpy as np
import pytest

from jbc.swarm import Choice, Integer, Log, Real, Space
from tests.assertions import raises_input_error

SPACE = Space(
    {
        "dropout": Real(0.1, 0.7),
        "rate": Log(1e-4, 1e-2),
        "layers": Integer(-1, 2),
        "batch": Choice(np.array([32, 64, 128])),
        "rule": Choice(["adam", "sgd"]),
    }
)


def test_space_bounds_decode_to_python_values_within_range():
    low, high = (json.loads(json.dumps(SPACE.values(end))) for end in (SPACE.lower, SPACE.upper))
    assert list(low.values()) == pytest.approx([0.1, 1e-4, -1, 32, "adam"], abs=1e-7)
    assert list(high.values()) == pytest.approx([0.7, 1e-2, 2, 128, "sgd"], abs=1e-7)
    assert low["rate"] >= 1e-4
    assert high["rate"] <= 1e-2


def test_space_decode_is_uniform_under_jit():
    positions = np.tile((np.arange(120)[:, None] + 0.5) / 120, 5)
    values = jax.jit(jax.vmap(SPACE.decode))(positions)
    np.testing.assert_allclose(np.log10(values["rate"]), -4 + 2 * positions[:, 0], atol=1e-5)
    np.testing.assert_array_equal(values["layers"], np.repeat([-1, 0, 1, 2], 30))
    np.testing.assert_array_equal(values["batch"], np.repeat([32, 64, 128], 40))
    np.testing.assert_array_equal(values["rule"], np.repeat([0, 1], 60))


def test_space_encode_inverts_values():
    values = {"dropout": 0.25, "rate": 3e-3, "layers": 2, "batch": 64, "rule": "sgd"}
    assert SPACE.values(SPACE.encode(values)) == pytest.approx(values, abs=1e-7)


@pytest.mark.parametrize(
    ("invalid_call", "code", "value"),
    [
        (lambda: Real(1, 0), "invalid_dimension_bounds", "Real(low=1, high=0)"),
        (lambda: Log(0, 1), "non_positive_log_bound", "Log(low=0, high=1)"),
        (lambda: Integer(0, 1.5), "non_integer_bounds", 1.5),
        (lambda: Choice([]), "invalid_choice_options", "[]"),
        (lambda: Space({}), "empty_space", "dimensions"),
        (lambda: Space({"rate": (0, 1)}), "invalid_dimension", "rate"),
        (lambda: SPACE.decode(np.zeros(3)), "position_shape_mismatch", 5),
        (lambda: SPACE.encode({"dropout": 0.9}), "value_outside_dimension", "dropout"),
    ],
)
def test_space_rejects_invalid_input(invalid_call, code, value):
    with raises_input_error(code, value):
        invalid_call()
