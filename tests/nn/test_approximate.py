"""Accuracy of the approximations for bfloat16 inference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import ndtr, softmax

from jbc.nn import approximate
from jbc.nn.precision import round_to_dtype


def test_approximate_gelu_matches_exact_gelu_at_any_magnitude():
    x = np.concatenate([np.linspace(-8, 8, 4001), [-1e4, -300, 300, 1e4]]).astype("f")
    error = np.abs(jax.jit(approximate.approximate_gelu)(x) - x * ndtr(x))
    assert (error < 3e-4 + 1e-5 * np.abs(x)).all()


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (-3000, 10), (500, 300)])
def test_compute_softmax_weights_matches_softmax_for_large_scores(mean, std):
    scores = np.random.default_rng(0).normal(mean, std, (50, 257)).astype("f")
    weights = np.asarray(jax.jit(approximate.compute_softmax_weights)(scores), float)
    expected = softmax(scores.astype(float) * np.log(2), axis=1)
    np.testing.assert_allclose(weights / weights.sum(1)[:, None], expected, rtol=3e-4, atol=1e-30)


def test_round_to_dtype_rounds_to_nearest_bfloat16():
    rng = np.random.default_rng(0)
    x = rng.standard_normal(1000, "f") * 10 ** rng.uniform(-30, 30, 1000).astype("f")
    x[:4] = 0, np.inf, -np.inf, np.nan
    actual = jax.jit(round_to_dtype, static_argnums=1)(x, jnp.bfloat16)
    np.testing.assert_array_equal(np.asarray(actual, "f"), x.astype(jnp.bfloat16).astype("f"))
