"""The mask network: dilated residual blocks on a grid of cells, with 4×4 logits for each cell.

A cell is a trunk's token or a square patch of pixels. Convolutions are implemented as matrix
products, because the gradients of XLA's convolutions are slow on a CPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jbc.runtime.threads import raise_if_cancelled

CELL_SIZE = 4
"""The number of output logits along each side of a cell."""
Params = dict[str, Any]
Batch = tuple[np.ndarray | Array, np.ndarray]
"""A training batch: cells [n, rows, columns, channels] and masks [n, 4 × rows, 4 × columns]."""

_WARMUP_STEPS = 30
_WEIGHT_DECAY = 0.1
# Most pixels are background, so the initial foreground probability is low.
_INITIAL_LOGIT = -2.0
_MAX_POOL_WEIGHT = 0.3


def _create_initializer(gain: float = 1) -> nn.initializers.Initializer:
    """Return a normal initialiser with standard deviation `gain` / sqrt(fan_in)."""
    return nn.initializers.variance_scaling(gain**2, "fan_in", "normal")


class DilatedBlock(nn.Module):
    """A pre-activation bottleneck block: a 1×1 projection, and a dilated 3×3 convolution."""

    dilation: int
    use_global_context: bool
    """Whether globally pooled features are added, so that each cell depends on the whole image."""

    @nn.compact
    def __call__(self, maps: Array) -> Array:
        """Return `maps` [n, rows, columns, width] plus the block's residual of the same shape."""
        width = maps.shape[-1]
        bottleneck_width = width // 2
        activations = nn.relu(maps)
        projection = self.param("narrow", _create_initializer(), (width, bottleneck_width))
        bottleneck = activations @ projection
        if self.use_global_context:
            context = self.param("context", _create_initializer(0.3), (2 * width, bottleneck_width))
            pooled = [activations.mean((1, 2)), _MAX_POOL_WEIGHT * activations.max((1, 2))]
            bottleneck += (jnp.hstack(pooled) @ context)[:, None, None]
        kernel = self.param("kernel", _create_initializer(0.5), (9 * bottleneck_width, width))
        bias = self.param("bias", nn.initializers.zeros, (width,))
        return maps + (_extract_patches(nn.relu(bottleneck), self.dilation) @ kernel + bias)


class MaskNetwork(nn.Module):
    """A network that maps a grid of cells to foreground logits.

    Saved runs depend on the parameter names and shapes.
    """

    width: int
    dilations: tuple[int, ...]
    """The dilation of each block. The receptive field's radius is `sum(dilations)` cells."""
    use_global_context: bool = False

    @nn.compact
    def __call__(self, cell_grid: Array) -> Array:
        """Map `cell_grid` [n, rows, columns, channels] to logits [n, 4 × rows, 4 × columns]."""
        batch_size, rows, columns, _ = cell_grid.shape
        maps = nn.Dense(self.width, kernel_init=_create_initializer(), name="first")(cell_grid)
        for index, dilation in enumerate(self.dilations):
            maps = DilatedBlock(dilation, self.use_global_context, name=f"block{index}")(maps)
        logits = nn.Dense(
            CELL_SIZE**2,
            kernel_init=_create_initializer(0.1),
            bias_init=nn.initializers.constant(_INITIAL_LOGIT),
            name="last",
        )(nn.relu(maps))
        logits = logits.reshape(batch_size, rows, columns, CELL_SIZE, CELL_SIZE).swapaxes(2, 3)
        return logits.reshape(batch_size, CELL_SIZE * rows, CELL_SIZE * columns)


def _extract_patches(maps: Array, dilation: int) -> Array:
    """Concatenate each cell's zero-padded 3×3 neighbourhood at `dilation` along the channels."""
    _, rows, columns, _ = maps.shape
    margin = dilation, dilation
    padded = lax.optimization_barrier(jnp.pad(maps, ((0, 0), margin, margin, (0, 0))))
    offsets = (0, dilation, 2 * dilation)
    taps = [padded[:, y : y + rows, x : x + columns] for y in offsets for x in offsets]
    return jnp.concatenate(taps, axis=-1)


def init_network_params(
    network: MaskNetwork, channel_count: int, rng: np.random.Generator
) -> Params:
    """Return random parameters of `network` for `channel_count` input channels, seeded by `rng`."""
    return dict(_init_params(network, channel_count, rng.integers(2**31, dtype=np.int32)))


@partial(jax.jit, static_argnames=("network", "channel_count"))
def _init_params(network: MaskNetwork, channel_count: int, seed: Array) -> Any:
    return network.init(jax.random.key(seed), jnp.zeros((1, 1, 1, channel_count)))["params"]


@partial(jax.jit, static_argnames="network")
def compute_mask_logits(network: MaskNetwork, params: Params, cell_grid: Array) -> Array:
    """Map `cell_grid` [n, rows, columns, channels] to logits [n, 4 × rows, 4 × columns]."""
    return jnp.asarray(network.apply({"params": params}, cell_grid))


def train_network(
    network: MaskNetwork,
    params: Params,
    sample_batch: Callable[[], Batch],
    step_count: int,
    learning_rate: float,
) -> Params:
    """Train `params` on `step_count` batches from `sample_batch`, and return host arrays.

    The loss is binary cross-entropy plus soft Dice loss. `learning_rate` is scaled by a linear
    warm-up and by a linear decay to zero.
    """
    warmup = optax.linear_schedule(1 / _WARMUP_STEPS, 1, _WARMUP_STEPS - 1)
    decay = optax.linear_schedule(learning_rate, 0, step_count)
    # Passing the rate as an argument lets all schedules share one compiled training step.
    steps = np.arange(step_count)
    learning_rates = np.multiply(warmup(steps), decay(steps), dtype=np.float32)
    optimizer_state = _init_optimizer(params)
    for step_rate in learning_rates:
        raise_if_cancelled()
        params, optimizer_state = _train_step(
            network, params, optimizer_state, sample_batch(), step_rate
        )
    return dict(jax.device_get(params))


def _build_optimizer(learning_rate: Array | float) -> optax.GradientTransformation:
    """Return an optimiser with Muon (Jordan et al. 2024) for kernels and AdamW for biases.

    In a short training run, Muon reaches a much lower loss than Adam.
    """
    return optax.contrib.muon(
        learning_rate,
        ns_steps=4,
        beta=0.9,
        weight_decay=_WEIGHT_DECAY,
        adam_b2=0.99,
        adam_weight_decay=_WEIGHT_DECAY,
        consistent_rms=0.3,
    )


@jax.jit
def _init_optimizer(params: Params) -> optax.OptState:
    return _build_optimizer(0.0).init(params)


@partial(jax.jit, static_argnames="network", donate_argnames="optimizer_state")
def _train_step(
    network: MaskNetwork,
    params: Params,
    optimizer_state: optax.OptState,
    batch: Batch,
    learning_rate: Array,
) -> tuple[Any, optax.OptState]:
    cell_grid, masks = batch

    def compute_loss(params: Params) -> Array:
        logits = compute_mask_logits(network, params, cell_grid)
        probabilities = nn.sigmoid(logits)
        overlap = (probabilities * masks).sum((1, 2))
        soft_dice = (2 * overlap + 1) / ((probabilities + masks).sum((1, 2)) + 1)
        cross_entropy = optax.sigmoid_binary_cross_entropy(logits, masks).mean()
        return cross_entropy + jnp.mean((1 - soft_dice) * masks.any((1, 2)))

    gradients = jax.grad(compute_loss)(params)
    optimizer = _build_optimizer(learning_rate)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optax.apply_updates(params, updates), optimizer_state
