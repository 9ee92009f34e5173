"""Seed NumPy's random number generator from a JAX key."""

import jax
import numpy as np


def create_numpy_rng(key: jax.Array) -> np.random.Generator:
    """Return a NumPy generator whose seed is the data of `key`."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
