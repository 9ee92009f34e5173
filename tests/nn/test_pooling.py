"""Spatial pooling of feature maps."""

import jax
import numpy as np
from scipy import stats

from jbc.nn.pooling import pool_stages

MAPS = np.random.default_rng(0).gamma(1, np.linspace(1, 9, 5), (2, 6, 8, 5)).astype(np.float32)
pool = jax.jit(pool_stages, static_argnums=1)


def test_spread_pooling_equals_centred_log_std_and_is_contrast_invariant():
    log_std = np.log(MAPS.std((1, 2)) + 0.01)
    np.testing.assert_allclose(
        pool([MAPS], "spread"), log_std - log_std.mean(1)[:, None], atol=1e-5
    )
    np.testing.assert_allclose(pool([3 * MAPS], "spread"), pool([MAPS], "spread"), atol=0.01)
    assert not pool([0 * MAPS], "spread").round(5).any()


def test_centre_pooling_equals_gaussian_weighted_mean():
    window = np.outer(*(stats.norm((n - 1) / 2, 0.2 * n).pdf(range(n)) for n in (6, 8)))
    expected = np.einsum("bhwc,hw->bc", MAPS, window / window.sum())
    np.testing.assert_allclose(pool([MAPS], "centre"), expected, rtol=1e-5)
