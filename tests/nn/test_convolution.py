"""The CPU implementations of convolution, compared with XLA's."""

from functools import partial

import jax
import numpy as np
import pytest

from jbc.nn import convolution, winograd


@pytest.mark.parametrize(
    ("size", "stride", "shape"),
    [
        (3, 1, (6, 9, 14, 5)),
        (3, 1, (2, 4, 3, 5)),
        (3, 2, (6, 9, 14, 5)),
        (3, 2, (1, 2, 1, 4)),
        (1, 1, (2, 7, 6, 5)),
        (1, 2, (3, 7, 6, 5)),
        (7, 2, (4, 12, 15, 3)),
    ],
)
def test_convolve_matches_xla_in_values_and_gradients(size, stride, shape, monkeypatch):
    monkeypatch.setattr(winograd, "_MAX_VALUES_PER_CHUNK", 1500)
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    kernel = rng.standard_normal((size, size, shape[-1], 7), np.float32)

    @partial(jax.jit, static_argnums=0)
    def compute_output_and_gradients(convolve):
        y, vjp = jax.vjp(convolve, x, kernel)
        return y, *vjp(np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape))

    results = compute_output_and_gradients(partial(convolution.convolve, stride=stride, train=True))
    references = compute_output_and_gradients(partial(convolution.convolve_with_xla, stride=stride))
    for actual, expected in zip(results, references, strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-5 * np.abs(expected).max())
