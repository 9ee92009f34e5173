"""Inference with folded batch norms."""

from functools import partial

import jax
import numpy as np
import pytest

from jbc.nn import TRUNKS, load_trunk
from jbc.nn.folding import fold_batch_norms, run_folded
from tests.nn.helpers import jit_without_optimisation, randomise_vectors


@pytest.mark.parametrize(
    ("name", "dtype", "min_error", "max_error"),
    [("resnet18", "bfloat16", 1e-4, 2e-2), ("resnet50", "float32", 0, 1e-5)],
)
def test_run_folded_matches_module(name, dtype, min_error, max_error):
    rng = np.random.default_rng(0)

    variables = randomise_vectors(load_trunk(name, "random", jax.random.key(0)), rng)
    images = rng.standard_normal((2, 57, 50, 3), np.float32)
    network = TRUNKS[name].network()
    folded_variables = fold_batch_norms(variables, dtype)
    run_network = jit_without_optimisation(partial(run_folded, network))
    expected = jax.device_get(jit_without_optimisation(network.apply)(variables, images))
    for actual, maps in zip(run_network(folded_variables, images), expected, strict=True):
        assert actual.dtype == np.float32
        assert min_error <= np.abs(actual - maps).max() / maps.max() < max_error
