"""ResNet outputs compared with PyTorch's, and the shapes and training of the residual networks."""

import json

import chex
import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

from jbc.nn import TRUNKS, CascadedNet, ResNet, load_trunk, normalise
from tests.assertions import raises_input_error
from tests.nn.helpers import jit_without_optimisation, load_or_skip
from tools.generators import resnet_reference

KEY = jax.random.key(0)
IMAGES = resnet_reference.generate_images()
REFERENCE = dict(np.load(resnet_reference.REFERENCE))


def assert_matches_pytorch(case, depth, variables):
    @jit_without_optimisation
    def compute_outputs(variables):
        stages = ResNet(depth).apply(variables, IMAGES)
        outputs = {f"stage{number}": maps.mean(-1) for number, maps in enumerate(stages)}
        return {**outputs, "logits": ResNet(depth, 1000).apply(variables, IMAGES)}

    for name, actual in compute_outputs(variables).items():
        expected = REFERENCE[f"{case}{depth}_{name}"]
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("depth", [18, 50])
def test_resnet_with_synthetic_weights_matches_pytorch(depth, tmp_path):
    shapes = json.loads(REFERENCE[f"shapes{depth}"].item())
    file = tmp_path / "model.safetensors"
    save_file(resnet_reference.generate_weights(shapes), file)
    variables = load_trunk(f"resnet{depth}", tmp_path, KEY, num_classes=1000)
    file.unlink()
    assert_matches_pytorch("synthetic", depth, variables)


def test_resnet_with_imagenet_weights_matches_pytorch():
    variables = load_or_skip(load_trunk, "resnet18", "imagenet", KEY, num_classes=1000)
    assert_matches_pytorch("imagenet", 18, variables)


@pytest.mark.parametrize(
    ("depth", "parameter_count"),
    [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032), (152, 60_192_808)],
)
def test_resnet_parameter_count_matches_published_value(depth, parameter_count):
    params = jax.eval_shape(ResNet(depth, 1000).init, KEY, IMAGES)["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == parameter_count


@pytest.mark.parametrize(("name", "width"), [("resnet18", 64), ("resnet50", 256), ("cascaded", 32)])
def test_stages_halve_the_size_and_double_the_width(name, width):
    stages, _ = jax.eval_shape(
        TRUNKS[name].network().init_with_output, KEY, np.zeros((1, 224, 224, 3), "f")
    )
    assert len(stages) == 4
    for index, maps in enumerate(stages):
        chex.assert_shape(maps, (1, 56 // 2**index, 56 // 2**index, width * 2**index))


def test_resnet_rejects_unsupported_depth():
    with raises_input_error("unsupported_resnet_depth", "depth=19", [18, 34, 50, 152]):
        ResNet(19).init(KEY, IMAGES)


def test_normalise_uses_the_imagenet_statistics():
    pixels = np.array([[0.485, 0.456, 0.406], [0.714, 0.680, 0.631]], np.float32)
    np.testing.assert_allclose(normalise(pixels), [[0, 0, 0], [1, 1, 1]], atol=1e-6)


def test_cascaded_net_overfits_sixteen_images():
    images = np.random.default_rng(0).standard_normal((16, 16, 16, 3), np.float32)
    labels = np.arange(16) % 2

    def compute_loss(params, variables):
        logits, _ = CascadedNet(2).apply(
            {**variables, "params": params}, images, train=True, mutable="batch_stats"
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def train_step(variables):
        value, gradient = jax.value_and_grad(compute_loss)(variables["params"], variables)
        params = jax.tree.map(
            lambda leaf, update: leaf - 0.02 * update, variables["params"], gradient
        )
        return value, {**variables, "params": params}

    variables, losses = load_trunk("cascaded", "random", KEY, num_classes=2), []
    for _ in range(15):
        value, variables = train_step(variables)
        losses.append(value)
    assert losses[0] > 0.5
    assert losses[-1] < 0.05
