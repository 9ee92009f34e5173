import chex
import jax
import numpy as np
from scipy import ndimage

from jbc.segmentation.network import (
    MaskNetwork,
    compute_mask_logits,
    init_network_params,
    train_network,
)


def test_mask_network_block_equals_dilated_convolution():
    rng, network = np.random.default_rng(0), MaskNetwork(width=4, dilations=(2,))
    params = jax.device_get(init_network_params(network, 3, rng))
    cell_grid = rng.normal(size=(1, 6, 7, 3))
    maps = cell_grid[0] @ params["first"]["kernel"]
    bottleneck = (maps.clip(0) @ params["block0"]["narrow"]).clip(0)
    dilated_kernel = np.zeros((5, 5, 2, 4))
    dilated_kernel[::2, ::2] = params["block0"]["kernel"].reshape(3, 3, 2, 4)
    for input_channel, output_channel in np.ndindex(2, 4):
        maps[..., output_channel] += ndimage.correlate(
            bottleneck[..., input_channel],
            dilated_kernel[..., input_channel, output_channel],
            mode="constant",
        )
    expected = maps.clip(0) @ params["last"]["kernel"] + params["last"]["bias"]
    (logits,) = compute_mask_logits(network, params, cell_grid)
    chex.assert_shape(logits, (24, 28))
    np.testing.assert_allclose(logits[1::4, 2::4], expected[..., 1 * 4 + 2], atol=1e-4)


def test_mask_network_parameters_match_saved_run_layout():
    network = MaskNetwork(width=4, dilations=(1,), use_global_context=True)
    params = init_network_params(network, 3, np.random.default_rng(0))
    assert jax.tree.map(np.shape, params) == {
        "first": {"kernel": (3, 4), "bias": (4,)},
        "block0": {"narrow": (4, 2), "context": (8, 2), "kernel": (18, 4), "bias": (4,)},
        "last": {"kernel": (4, 16), "bias": (16,)},
    }


def test_train_network_learns_to_threshold_a_channel():
    rng, network = np.random.default_rng(0), MaskNetwork(width=8, dilations=(1,))

    def sample_batch():
        cell_grid = rng.normal(size=(4, 6, 6, 3)).astype(np.float32)
        return cell_grid, np.kron(cell_grid[..., 0] > 0, np.ones((4, 4), np.float32))

    params = train_network(network, init_network_params(network, 3, rng), sample_batch, 200, 0.05)
    cell_grid, masks = sample_batch()
    assert np.mean((compute_mask_logits(network, params, cell_grid) > 0) == masks) > 0.9
