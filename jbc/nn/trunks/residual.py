"""The stem, the head and the frozen inference path of the four-stage residual trunks."""

import functools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbc.nn.blocks import ConvNorm
from jbc.nn.folding import fold_batch_norms, run_folded
from jbc.nn.trunks.base import Outputs, Prepare, Size, Summarise, Trunk, normalise
from jbc.nn.weights import Variables, draw_random_variables, infer_variable_shapes
from jbc.runtime.traces import cache_trace

Stages = tuple[jax.Array, ...]
STAGES = range(4)
_EARLY_STAGES, _LATE_STAGES = STAGES[:2], STAGES[2:]
# The early stages run one batch at a time, so that their large feature maps fit in the CPU cache.
# The late stages run several batches at once, to amortise reading their large kernels, unless one
# batch already has _LARGE_BATCH_PIXELS.
_BATCHES_PER_GROUP = 4
_LARGE_BATCH_PIXELS = 2**19


def _apply_max_pool_1d(x: jax.Array, axis: int) -> jax.Array:
    """Max-pool `x` along `axis`, with a window of 3, a stride of 2 and one pixel of padding.

    On a CPU, the forward and backward passes are several times as fast as `nn.max_pool`.
    """
    pairs = _pad_with_negative_infinity(x, axis, 0, x.shape[axis] % 2)
    pairs = pairs.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
    centre, following = jnp.unstack(pairs, axis=axis + 1)
    preceding = _pad_with_negative_infinity(following, axis, 1, -1)
    return _select_maximum(preceding, centre, following)


def _apply_max_pool_1d_for_inference(x: jax.Array, axis: int) -> jax.Array:
    """Compute `_apply_max_pool_1d` by strided slices, which are faster but have slow gradients."""
    length = x.shape[axis]
    padded = lax.optimization_barrier(_pad_with_negative_infinity(x, axis, 1, 1))
    taps = [lax.slice_in_dim(padded, offset, offset + length, 2, axis) for offset in range(3)]
    return _select_maximum(*taps)


def _pad_with_negative_infinity(x: jax.Array, axis: int, before: int, after: int) -> jax.Array:
    """Pad `axis` of `x` with `before` leading and `after` trailing elements of -inf.

    A negative `before` or `after` crops that end instead.
    """
    padding = [(before, after, 0) if index == axis else (0, 0, 0) for index in range(x.ndim)]
    return lax.pad(x, x.dtype.type(-np.inf), padding)


def _select_maximum(*arrays: jax.Array) -> jax.Array:
    """Return the elementwise maximum of `arrays`; on a tie, the first array gets the gradient."""
    return functools.reduce(lambda left, right: jnp.where(left >= right, left, right), arrays)


def apply_stem(images: jax.Array, width: int, train: bool) -> jax.Array:
    """Apply the stem to `images`: a 7×7 convolution and a 3×3 max pool, each of stride 2."""
    x = ConvNorm(width, 7, 2, name="stem")(images, train)
    row_axis, column_axis = x.ndim - 3, x.ndim - 2
    x = _apply_max_pool_1d(x, row_axis)
    if train:
        x = _apply_max_pool_1d(lax.optimization_barrier(x), column_axis)
    else:
        x = _apply_max_pool_1d_for_inference(x, column_axis)
    # ReLU commutes with max pooling, and has a quarter of the values to process after it.
    return nn.relu(x)


def apply_optional_head(stages: list[jax.Array], num_classes: int | None) -> jax.Array | Stages:
    """Return `num_classes` logits, computed from the pooled last feature map in `stages`.

    If `num_classes` is None, return all the feature maps in `stages` instead.
    """
    if num_classes is None:
        return tuple(stages)
    return nn.Dense(num_classes, name="head")(stages[-1].mean(axis=(-3, -2)))


@dataclass(frozen=True, kw_only=True)
class ResidualTrunk(Trunk):
    """A trunk whose network consists of `ConvNorm` layers and has a `stage_indices` field."""

    takes_bfloat16 = True

    num_classes: int | None = None
    """The number of logits in the classification head, which only `load_trunk` sets."""

    def init_variables(self, key: jax.Array) -> Variables:
        return draw_random_variables(infer_variable_shapes(self.network()), key)

    def get_group_size(self, size: Size) -> int:
        batch_size = self.get_batch_size(size)
        return batch_size * _count_batches_per_group(batch_size * math.prod(size))

    def freeze(self, variables: Variables, dtype: str) -> Variables:
        return fold_batch_norms(variables, dtype)

    def run_group(
        self, frozen: Variables, batches: list[np.ndarray], prepare: Prepare, summarise: Summarise
    ) -> Outputs:
        """Return the `Outputs` for `batches`.

        The early stages run once per batch, and the late stages run once on the whole group.
        """
        batch_summaries, late_inputs = [], []
        for batch in batches:
            stages = _run_early_stages(self, prepare, frozen, batch)
            batch_summaries.append(_summarise_stages(summarise, _EARLY_STAGES.start, stages))
            late_inputs.append(stages[-1])
        # A partial group is padded by repetition, so that it needs no separate compilation.
        batch_count = _count_batches_per_group(math.prod(batches[0].shape[:3]))
        stages = _run_late_stages(self, frozen, (late_inputs * batch_count)[:batch_count])
        late_summaries = _summarise_stages(summarise, _LATE_STAGES.start, stages)
        early_summaries = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batch_summaries)
        return Outputs((*early_summaries, *late_summaries))


def _count_batches_per_group(pixels_per_batch: int) -> int:
    return 1 if pixels_per_batch >= _LARGE_BATCH_PIXELS else _BATCHES_PER_GROUP


@partial(jax.jit, static_argnums=(0, 1))
@cache_trace
def _run_early_stages(
    trunk: Trunk, prepare: Prepare, frozen: Variables, pixels: jax.Array
) -> Stages:
    """Return the feature maps of the first two stages for one batch of `pixels`."""
    images = normalise(prepare(pixels), trunk.mean, trunk.std)
    return run_folded(trunk.network().clone(stage_indices=_EARLY_STAGES), frozen, images)


@partial(jax.jit, static_argnums=0)
@cache_trace
def _run_late_stages(trunk: Trunk, frozen: Variables, inputs: list[jax.Array]) -> Stages:
    """Return the feature maps of the last two stages for the concatenated batches `inputs`."""
    network = trunk.network().clone(stage_indices=_LATE_STAGES)
    return run_folded(network, frozen, jnp.concatenate(inputs))


@partial(jax.jit, static_argnums=(0, 1))
@cache_trace
def _summarise_stages(summarise: Summarise, first_stage: int, stages: Stages) -> list[Any]:
    """Return `summarise` of each feature map in `stages`, whose first index is `first_stage`.

    This function is compiled separately, so that heatmaps and scores share the trunk's compiled
    programs.
    """
    first_level = first_stage - len(STAGES)
    return [summarise(maps, level) for level, maps in enumerate(stages, first_level)]
