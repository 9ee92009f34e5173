"""Training of the trunks that have no pretrained weights."""

import jax
import numpy as np
import optax
import pytest

from jbc.classifiers.network import Batch, Network
from jbc.config.network import NetworkOptions
from jbc.nn.trunks import TRUNKS
from tests.nn.helpers import jit_without_optimisation

ALWAYS_TRAINED_NAMES = [name for name, trunk in TRUNKS.items() if trunk.always_trained]


def draw_stripes(count, size, seed):
    """Return a batch of noisy stripes with random phases, labelled by their orientation."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    waves = np.sin(np.indices(size)[labels] + rng.uniform(0, 7, (count, 1, 1)))
    pixels = 128 + 60 * waves[..., None] + rng.uniform(-60, 60, (count, *size, 3))
    return Batch(np.zeros((count, 0), "f"), pixels.astype(np.uint8)), labels


@pytest.mark.parametrize("name", ALWAYS_TRAINED_NAMES)
def test_trunk_learns_stripe_orientation_from_pixels(name):
    trunk, optimizer = TRUNKS[name], optax.adam(5e-3)
    options = NetworkOptions(trunk=name, cascade_width=0)
    network, size = Network(options, 2, trunk=trunk), trunk.input_size((16, 16))

    @jax.jit
    def train_step(variables, state, batch, labels):
        def compute_loss(params):
            logits, batch_stats = network.apply(
                variables | params, batch, True, mutable="batch_stats"
            )
            losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, 0], labels)
            return losses.mean(), (batch_stats, logits[:, 0].argmax(1))

        params = {"params": variables["params"]}
        gradient, (batch_stats, predictions) = jax.grad(compute_loss, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state)
        return (
            batch_stats | optax.apply_updates(params, updates),
            state,
            (predictions == labels).mean(),
        )

    initial = jit_without_optimisation(network.init)(
        jax.random.key(0, impl="rbg"), draw_stripes(1, size, 0)[0]
    )
    variables, state, accuracies = (
        initial,
        jit_without_optimisation(optimizer.init)({"params": initial["params"]}),
        [],
    )
    for seed in range(50):
        # Each batch is drawn afresh, so its accuracy is a held-out accuracy.
        variables, state, accuracy = train_step(variables, state, *draw_stripes(8, size, seed))
        accuracies.append(accuracy)
    assert accuracies[0] == 0.5
    assert np.mean(accuracies[-10:]) > 0.95
    before, after = (jax.tree.leaves(tree["params"]["trunk"]) for tree in (initial, variables))
    assert all(
        np.any(np.asarray(old) != new)
        for old, new in zip(before, after, strict=True)
        if old.ndim > 1
    )
