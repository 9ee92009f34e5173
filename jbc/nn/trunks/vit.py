"""Vision Transformer trunks: the original ViT, DINOv2, and pathology foundation models."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbc.errors import InputError
from jbc.nn.checkpoint import Checkpoint
from jbc.nn.transformer import Block, build_layer_norm, compute_bicubic_weights
from jbc.nn.trunks import vit_checkpoints
from jbc.nn.trunks.base import Outputs, Prepare, Size, Summarise, Trunk, normalise
from jbc.nn.weights import Shapes, Variables, draw_random_variables, infer_variable_shapes
from jbc.runtime.devices import is_on_cpu
from jbc.runtime.traces import cache_trace

# A batch of two 224-pixel tiles amortises reading a block's weights, and a larger batch would
# overflow the CPU cache.
_CPU_BATCH_PIXELS = 2 * 224 * 224


@dataclass(frozen=True, kw_only=True)
class VitTrunk(Trunk):
    """The trunk for a `VisionTransformer`. The defaults match DINOv2 in transformers."""

    family = "vit"
    # At the learning rate of a new head, the first epoch would destroy the pretrained features.
    fine_tuning_rate_scale = 0.01
    takes_bfloat16 = True

    width: int
    """The embedding dimension."""
    depth: int
    """The number of transformer blocks."""
    heads: int
    """The number of attention heads."""
    hidden: int
    """The number of hidden units in each MLP, after any gating."""
    patch: int = 14
    """The patch size in pixels."""
    registers: int = 0
    """The number of register tokens."""
    layer_scale: bool = True
    """Whether each residual branch has a learned per-channel gain."""
    swiglu: bool = False
    """Whether the MLP's activation is SwiGLU rather than GELU."""
    epsilon: float = 1e-6
    """The epsilon of the layer norms."""
    position_grid: Size = (37, 37)
    """The shape (rows, columns) of the patch grid that the stored position embedding covers."""
    positioned_tokens: int = 1
    """The number of leading tokens (the class token, then registers) with a position embedding."""
    antialias: bool = False
    """Whether the position embedding is resized with antialiasing, which differs by library."""
    blocks: tuple[int, ...] = ()
    """The one-based indices of the blocks whose normalised patch tokens are output as feature maps.

    An empty tuple selects only the last block.
    """
    published: str | None = None
    """The checkpoint location that weights="imagenet" loads, or None without published weights."""

    def __post_init__(self) -> None:
        if self.heads < 1 or self.width % self.heads:
            raise InputError(
                f"A ViT's heads must be a positive divisor of width, but got heads={self.heads} "
                f"and width={self.width}.",
                code="invalid_vit_heads",
            )
        valid_blocks = set(self.blocks) & set(range(1, self.depth + 1))
        if list(self.blocks) != sorted(valid_blocks):
            raise InputError(
                f"blocks={list(self.blocks)} is invalid for this ViT, whose blocks are 1 to "
                f"{self.depth}. List distinct blocks from that range in ascending order.",
                code="invalid_vit_blocks",
            )

    def network(self) -> "VisionTransformer":
        return VisionTransformer(self)

    @property
    def published_weights(self) -> str | None:
        return self.published

    @property
    def recommended_pooling(self) -> tuple[str, ...]:
        return ("token", "mean")

    @property
    def architecture(self) -> str:
        return f"ViT/{self.patch} of width {self.width} and depth {self.depth}"

    @property
    def grid_blocks(self) -> tuple[int, ...]:
        """The one-based indices of the blocks that output a feature map; by default, the last."""
        return self.blocks or (self.depth,)

    def input_size(self, requested_size: Size) -> Size:
        """Round `requested_size` to the nearest positive multiples of the patch size."""
        height, width = (
            max(1, round(length / self.patch)) * self.patch for length in requested_size
        )
        return height, width

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        fields = vit_checkpoints.infer_trunk_fields(checkpoint)
        return None if fields is None else cls(**fields, **checkpoint.read_normalisation())

    def adapt_to_checkpoint(self, checkpoint: Checkpoint) -> Self:
        return replace(super().adapt_to_checkpoint(checkpoint), blocks=self.blocks)

    def init_variables(self, key: Array) -> Variables:
        return draw_random_variables(self._infer_shapes(), key)

    def read(self, checkpoint: Checkpoint) -> Variables:
        return vit_checkpoints.read_variables(checkpoint, self._infer_shapes(), self.architecture)

    def _infer_shapes(self) -> Shapes:
        """Return the shape of each variable. Only one block is traced, since all are identical."""
        traced_shapes = infer_variable_shapes(self._truncate_to_one_block().network(), self.patch)
        block_names = [f"block{number}" for number in range(1, self.depth + 1)]
        shapes: Shapes = {}
        for (collection, module_name, *subpath), shape in traced_shapes.items():
            for name in block_names if module_name == "block1" else [module_name]:
                shapes[collection, name, *subpath] = shape
        return dict(sorted(shapes.items()))

    def _truncate_to_one_block(self) -> Self:
        return replace(self, depth=1, blocks=())

    def get_batch_size(self, size: Size) -> int:
        batch_size = super().get_batch_size(size)
        if not is_on_cpu():
            return batch_size
        return min(batch_size, math.ceil(_CPU_BATCH_PIXELS / math.prod(size)))

    def freeze(self, variables: Variables, dtype: str) -> Variables:
        """Return the parameters in `variables`, with the blocks' kernels cast to `dtype`."""

        def cast_leaf(path: Any, leaf: Array) -> Any:
            is_block_kernel = path[0].key.startswith("block") and path[-1].key == "kernel"
            if is_block_kernel and leaf.dtype != dtype:
                return np.asarray(leaf).astype(dtype)
            return leaf

        return dict(jax.tree.map_with_path(cast_leaf, variables["params"]))

    def run_group(
        self, frozen: Variables, batches: list[np.ndarray], prepare: Prepare, summarise: Summarise
    ) -> Outputs:
        """Return the `Outputs` for the one batch in `batches`, by one compiled call per block."""
        (pixels,) = batches
        first_level = -len(self.grid_blocks)
        levels = {number: level for level, number in enumerate(self.grid_blocks, first_level)}
        placeholder, tokens = _embed_pixels(self, prepare, frozen["embed"], pixels)
        grid_shape = placeholder.shape[1:3]
        # All blocks share one compiled program, so compilation time is independent of the depth.
        block_trunk = self._truncate_to_one_block()
        grids = []
        for number in range(1, self.depth + 1):
            tokens = _run_block(block_trunk, frozen[f"block{number}"], tokens)
            if number in levels:
                grids.append(
                    _summarise_grid(
                        self, summarise, levels[number], grid_shape, frozen["norm"], tokens
                    )
                )
        return Outputs(tuple(grids), _normalise_class_token(self.epsilon, frozen["norm"], tokens))

    def build_block(self, name: str | None = None) -> Block:
        """Return one transformer block of this architecture, with the Flax module name `name`."""
        return Block(
            self.heads, self.hidden, self.swiglu, self.layer_scale, self.epsilon, name=name
        )


class Embedding(nn.Module):
    """The layer that maps images to tokens: the class token, registers, then row-major patches.

    A call returns the tokens [B, tokens, width] and the (rows, columns) of the patch grid.
    """

    trunk: VitTrunk

    @nn.compact
    def __call__(self, images: Array) -> tuple[Array, Size]:
        trunk, patch, width = self.trunk, self.trunk.patch, self.trunk.width
        size = trunk.input_size((images.shape[1], images.shape[2]))
        images = jax.image.resize(images, (len(images), *size, 3), "linear")
        rows, columns = size[0] // patch, size[1] // patch

        def create_embedding(name: str, token_count: int) -> Array:
            return self.param(name, nn.initializers.normal(0.02), (1, token_count, width))[0]

        def project_patches(images: Array, kernel: Array, *_: object, **__: object) -> Array:
            tiles = images.reshape(-1, rows, patch, columns, patch * 3).swapaxes(2, 3)
            return tiles.reshape(*tiles.shape[:3], -1) @ kernel.reshape(-1, width)

        prefix_count = trunk.positioned_tokens
        positions = create_embedding("positions", prefix_count + math.prod(trunk.position_grid))
        patch_positions = _resize_positions(trunk, positions[prefix_count:], (rows, columns))

        prefix = create_embedding("class_token", 1)
        if trunk.registers:
            prefix = jnp.concatenate([prefix, create_embedding("registers", trunk.registers)])
        prefix = prefix.at[:prefix_count].add(positions[:prefix_count])

        projection = nn.Conv(
            width, (patch, patch), conv_general_dilated=project_patches, name="patches"
        )
        patches = (projection(images) + patch_positions).reshape(len(images), -1, width)
        prefix = jnp.broadcast_to(prefix, (len(images), *prefix.shape))
        return jnp.concatenate([prefix, patches], axis=1), (rows, columns)


def _resize_positions(trunk: VitTrunk, positions: Array, grid_shape: Size) -> Array:
    """Resize the patch `positions` [patches, width] of `trunk` to [*grid_shape, width]."""
    stored_rows, stored_columns = trunk.position_grid
    row_weights = compute_bicubic_weights(stored_rows, grid_shape[0], trunk.antialias)
    column_weights = compute_bicubic_weights(stored_columns, grid_shape[1], trunk.antialias)
    resized = jnp.matmul(row_weights, positions.reshape(stored_rows, -1), precision="highest")
    resized = resized.reshape(grid_shape[0], -1, trunk.width)
    return jnp.matmul(column_weights, resized, precision="highest")


class VisionTransformer(nn.Module):
    """A ViT for normalised NHWC images, which it resizes to a multiple of the patch size."""

    trunk: VitTrunk

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Outputs:
        trunk = self.trunk
        tokens, grid_shape = Embedding(trunk, name="embed")(images)
        norm = build_layer_norm(trunk.epsilon, "norm")
        grids = []
        for number in range(1, trunk.depth + 1):
            tokens = trunk.build_block(f"block{number}")(tokens)
            if number in trunk.grid_blocks:
                grids.append(norm(_extract_patch_grid(trunk, tokens, grid_shape)))
        return Outputs(tuple(grids), norm(tokens[:, 0]))


def _extract_patch_grid(trunk: VitTrunk, tokens: Array, grid_shape: Size) -> Array:
    """Return the patch tokens among `tokens` as a grid [B, *grid_shape, width]."""
    return tokens[:, 1 + trunk.registers :].reshape(len(tokens), *grid_shape, trunk.width)


@partial(jax.jit, static_argnums=(0, 1))
@cache_trace
def _embed_pixels(trunk: VitTrunk, prepare: Prepare, params: Variables, pixels: Array) -> Any:
    """Return an empty array of shape [0, rows, columns], and the tokens of `pixels`.

    The shape of the empty array passes the patch grid's (rows, columns) out of `jit` as static
    values. The caller cannot derive those values from `pixels`, because `prepare` may resize the
    images.
    """
    images = normalise(prepare(pixels), trunk.mean, trunk.std)
    tokens, grid_shape = Embedding(trunk).apply({"params": params}, images)
    return jnp.empty((0, *grid_shape)), tokens


@partial(jax.jit, static_argnums=0, donate_argnums=2)
@cache_trace
def _run_block(trunk: VitTrunk, params: Variables, tokens: Array) -> Any:
    """Return `tokens` after one transformer block with `params`; the input buffer is donated."""
    return trunk.build_block().apply({"params": params}, tokens)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _summarise_grid(
    trunk: VitTrunk,
    summarise: Summarise,
    level: int,
    grid_shape: Size,
    norm_params: Variables,
    tokens: Array,
) -> Any:
    """Apply the final layer norm and `summarise` to the patch grid of `tokens`."""
    grid = _extract_patch_grid(trunk, tokens, grid_shape)
    normalised: Any = build_layer_norm(trunk.epsilon).apply({"params": norm_params}, grid)
    return summarise(normalised, level)


@partial(jax.jit, static_argnums=0)
def _normalise_class_token(epsilon: float, norm_params: Variables, tokens: Array) -> Any:
    """Apply the final layer norm to the class token of `tokens`."""
    return build_layer_norm(epsilon).apply({"params": norm_params}, tokens[:, 0])
