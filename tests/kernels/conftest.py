import os

import chex
import jax
import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def forbid_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def full_sweep():
    if not os.environ.get("JBC_FULL_SWEEP"):
        pytest.skip("compiles for minutes; set JBC_FULL_SWEEP=1")


@pytest.fixture
def assert_close():
    """Return a function that compares the leaves of two pytrees, ignoring container types."""

    def check(actual, expected, tolerance=1e-11):
        for actual_leaf, expected_leaf in zip(
            jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
        ):
            chex.assert_shape(actual_leaf, np.shape(expected_leaf))
            scale = max(1, np.abs(expected_leaf).max(initial=0))
            np.testing.assert_allclose(
                np.asarray(actual_leaf), expected_leaf, rtol=0, atol=tolerance * scale
            )

    return check
