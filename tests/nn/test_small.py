"""The small trunks of the reproduced papers: PSOWNN's CNN, GA-CNN and the LSTM."""

import jax
import numpy as np
import pytest
from flax.linen import max_pool
from scipy.special import expit

from jbc.classifiers.network import Batch, Network
from jbc.config.network import NetworkOptions
from jbc.nn import TRUNKS
from jbc.nn.pooling import apply_max_pool_2x2
from jbc.nn.trunks.lstm import RowLSTM
from jbc.nn.trunks.psownn_cnn import MeanImage

IMAGES = np.random.default_rng(0).normal(size=(6, 7, 5, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("trunk", "size_px", "feature_count", "parameter_count"),
    [("psownn-cnn", 256, 0, 268_146), ("ga-cnn", 50, 9, 41_962 + 2 * 9)],
)
def test_cnn_parameter_counts_match_papers(trunk, size_px, feature_count, parameter_count):
    network = Network(NetworkOptions(trunk=trunk, cascade_width=0), 2, trunk=TRUNKS[trunk])
    batch = Batch(np.zeros((1, feature_count), "f"), np.zeros((1, size_px, size_px, 3), np.uint8))
    params = jax.eval_shape(network.init, jax.random.key(0), batch)["params"]
    layers = [params["trunk"], params["scoring"]["dense"]]
    assert sum(leaf.size for leaf in jax.tree.leaves(layers)) == parameter_count


def test_apply_max_pool_2x2_matches_flax():
    np.testing.assert_array_equal(apply_max_pool_2x2(IMAGES), max_pool(IMAGES, (2, 2), (2, 2)))


def test_mean_image_updates_only_in_training():
    variables = MeanImage().init(jax.random.key(0), IMAGES)
    for images, train in [(IMAGES[:2], True), (IMAGES + 9, False), (IMAGES[2:], True)]:
        _, variables = MeanImage().apply(variables, images, train, mutable=True)
    centred = MeanImage().apply(variables, IMAGES)
    np.testing.assert_allclose(centred, IMAGES - IMAGES.mean(0), atol=1e-6)


def test_row_lstm_matches_reference_equations():
    (outputs,), variables = jax.jit(RowLSTM(4).init_with_output)(jax.random.key(0), IMAGES)
    params = jax.device_get(variables["params"])
    assert params["input"]["bias"].tolist() == [0] * 4 + [1] * 4 + [0] * 8
    grey, hidden, cell = IMAGES[0].mean(-1), np.zeros(4), 0
    for row, output in zip((grey - grey.mean()) / grey.std(), outputs[0, :, 0], strict=True):
        gates = row @ params["input"]["kernel"] + hidden @ params["kernel"]
        input_gate, forget_gate, candidate, output_gate = np.split(
            gates + params["input"]["bias"], 4
        )
        cell = expit(forget_gate) * cell + expit(input_gate) * np.tanh(candidate)
        hidden = expit(output_gate) * np.tanh(cell)
        np.testing.assert_allclose(output, hidden, atol=1e-4)


def test_high_pass_removes_brightness_and_preserves_contrast():
    network = Network(
        NetworkOptions(trunk="psownn-cnn", high_pass=3, cascade_width=0),
        2,
        trunk=TRUNKS["psownn-cnn"],
    )
    pixels = np.random.default_rng(0).integers(100, size=(8, 8, 3), dtype=np.uint8)
    batch = Batch(np.zeros((3, 0), "f"), np.stack([pixels, pixels + 100, 2 * pixels]))
    embed_batch = jax.jit(lambda key: network.init_with_output(key, batch, headless=True)[0])
    original, brighter, higher_contrast = embed_batch(jax.random.key(0))
    np.testing.assert_allclose(brighter, original, atol=1e-5)
    assert np.abs(higher_contrast - original).max() > 1e-2
