"""Outputs, shapes and gradients of the residual blocks."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.flatten_util import ravel_pytree
from scipy import ndimage

from jbc.nn.blocks import BasicBlock, BottleneckBlock, CascadedBlock, ConvNorm
from tests.nn.helpers import jit_without_optimisation

# Each block has 8 output channels.
BLOCKS = {"basic": BasicBlock(8), "bottleneck": BottleneckBlock(2), "cascaded": CascadedBlock(8)}
parametrize_blocks = pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
KEY = jax.random.key(0, impl="rbg")  # This generator compiles fastest.


def draw_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def draw_variables(module, x):
    rng = np.random.default_rng(1)
    shapes = flatten_dict(jax.eval_shape(module.init, KEY, x))
    return unflatten_dict(
        {
            path: rng.uniform(0.5 if path[-1] == "var" else -1, 1, leaf.shape).astype(x.dtype)
            for path, leaf in shapes.items()
        }
    )


@parametrize_blocks
def test_initialised_block_with_identity_shortcut_equals_relu(block):
    x = draw_normal(1, 5, 4, 8)
    y, _ = jit_without_optimisation(block.init_with_output)(KEY, x)
    np.testing.assert_array_equal(y, np.maximum(x, 0))


@parametrize_blocks
@pytest.mark.parametrize(
    ("channels", "stride", "has_projection"),
    [(8, 1, False), (3, 1, True), (8, 2, True), (3, 3, True)],
)
def test_shortcut_has_projection_only_if_shape_changes(block, channels, stride, has_projection):
    init = block.clone(stride=stride).init_with_output
    y, variables = jax.eval_shape(init, KEY, draw_normal(2, 7, 6, channels))
    chex.assert_shape(y, (2, -(-7 // stride), 6 // stride, 8))
    assert ("shortcut" in variables["params"]) == has_projection


def test_cascaded_block_has_expected_parameter_count():
    params = jax.eval_shape(CascadedBlock(8).init, KEY, draw_normal(1, 4, 4, 8))["params"]
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == 54 * 8**2 + 6 * 8


@pytest.mark.parametrize("stride", [1, 2])
def test_cascaded_block_matches_scipy(stride):
    block, x = CascadedBlock(4, stride), draw_normal(1, 6, 4, 3)
    variables = draw_variables(block, x)

    def apply_layer(name, *inputs):
        params, stats = variables["params"][name], variables["batch_stats"][name]["norm"]
        concatenated = np.concatenate(inputs, axis=-1)
        outputs = [
            ndimage.correlate(concatenated, kernel, mode="constant")[
                ..., concatenated.shape[-1] // 2
            ]
            for kernel in np.moveaxis(params["conv"]["kernel"], -1, 0)
        ]
        standardised = (np.stack(outputs, -1) - stats["mean"]) / np.sqrt(stats["var"] + 1e-5)
        return standardised * params["norm"]["scale"] + params["norm"]["bias"]

    first_output = np.maximum(apply_layer("first", x[0]), 0)
    middle_output = np.maximum(apply_layer("middle", x[0], first_output), 0)
    residual = (
        apply_layer("last", x[0], first_output, middle_output)
        .reshape(6 // stride, stride, -1, stride, 4)
        .mean((1, 3))
    )
    expected = np.maximum(residual + apply_layer("shortcut", x[0])[::stride, ::stride], 0)
    assert expected.any()
    np.testing.assert_allclose(
        jit_without_optimisation(block.apply)(variables, x)[0], expected, atol=1e-4
    )


def test_conv_norm_training_uses_batch_statistics_and_updates_running_averages():
    layer, x = ConvNorm(2, 1), draw_normal(4, 3, 3, 3) + 2
    variables = draw_variables(layer, x)
    y, updated = jit_without_optimisation(lambda v: layer.apply(v, x, True, mutable="batch_stats"))(
        variables
    )
    convolved = (x @ variables["params"]["conv"]["kernel"][0, 0]).reshape(-1, 2)
    for name, batch in (("mean", convolved.mean(0)), ("var", convolved.var(0))):
        expected = 0.9 * variables["batch_stats"]["norm"][name] + 0.1 * batch
        np.testing.assert_allclose(updated["batch_stats"]["norm"][name], expected, atol=1e-5)
    bias = variables["params"]["norm"]["bias"]
    np.testing.assert_allclose(np.mean(np.asarray(y), (0, 1, 2)), bias, atol=1e-5)


def test_gradients_match_finite_differences():
    class Chain(nn.Module):
        @nn.compact
        def __call__(self, x):
            for block in (BasicBlock(4, 2), BottleneckBlock(1), CascadedBlock(2, 2)):
                x = block(x, train=True)
            return jnp.sum(x**2)

    with jax.enable_x64():
        x = draw_normal(2, 7, 6, 3).astype(np.float64)
        variables = draw_variables(Chain(), x)

        @jit_without_optimisation
        @jax.value_and_grad
        def compute_loss_and_gradient(params):
            return Chain().apply({**variables, "params": params}, x, mutable="batch_stats")[0]

        params, unravel = ravel_pytree(variables["params"])
        gradient, _ = ravel_pytree(compute_loss_and_gradient(unravel(params))[1])
        for step in 1e-7 * draw_normal(3, params.size).astype(np.float64):
            change = (
                compute_loss_and_gradient(unravel(params + step))[0]
                - compute_loss_and_gradient(unravel(params - step))[0]
            )
            assert change != 0
            np.testing.assert_allclose(2 * gradient @ step, change, rtol=1e-5)
