import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from jbc.swarm.random_streams import RandomStreams, derive_seed

SIZE = 50_000
_draw_uniform = jax.jit(
    lambda streams, stream: streams.draw_uniform(stream, (SIZE,)), static_argnums=1
)


def draw_samples(seed=0, step=0, stream="a"):
    return np.asarray(
        _draw_uniform(RandomStreams(derive_seed(jax.random.key(seed)), jnp.int32(step)), stream)
    )


def test_draw_uniform_is_uniform_on_open_interval():
    samples = draw_samples()
    assert 0 < samples.min() < samples.max() < 1
    assert stats.kstest(samples, "uniform").pvalue > 0.001


def test_draw_uniform_is_independent_across_indices_steps_streams_and_keys():
    samples = draw_samples()
    lagged_samples = [np.roll(samples, lag) for lag in (1, 2, 30, 256)]
    for other in (
        *lagged_samples,
        draw_samples(step=1),
        draw_samples(stream="b"),
        draw_samples(seed=1),
    ):
        counts = np.histogram2d(samples, other, bins=16, range=[[0, 1], [0, 1]])[0]
        assert stats.chisquare(counts.ravel()).pvalue > 0.001
