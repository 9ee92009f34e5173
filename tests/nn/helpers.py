"""Functions shared by the tests of `jbc.nn`."""

import jax
import pytest

from jbc.errors import InputError


def jit_without_optimisation(function):
    """Compile `function` without optimisation, since compilation dominates on small inputs."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def randomise_vectors(variables, rng):
    """Redraw each 1D variable, because an initial norm of identity or zero would mask errors."""

    def draw_leaf(leaf):
        return rng.uniform(0.2, 0.8, leaf.shape).astype("float32") if leaf.ndim == 1 else leaf

    return jax.tree.map(draw_leaf, variables)


def load_or_skip(load_function, *args, **kwargs):
    """Call `load_function`, and skip the test if its weights cannot be downloaded."""
    try:
        return load_function(*args, **kwargs)
    except InputError as error:
        if error.code != "hub_download_failed":
            raise
        pytest.skip("The Hugging Face hub is unreachable.")
