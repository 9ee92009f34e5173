"""The encoder that pools a frozen trunk's feature maps into one embedding per image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbc.config.trunk import Stages, TrunkPooling, select_stages
from jbc.encoders.base import VECTOR, Encoder
from jbc.encoders.batch import ImageBatch, Size
from jbc.encoders.feature_keys import FeatureKey
from jbc.encoders.feature_set import FeatureSet
from jbc.imaging.preprocess import PreprocessOptions, preprocess
from jbc.io.images import read_pixels
from jbc.nn.pooling import Pooling, downsample_maps, pool_stages
from jbc.nn.trunks import LoadedTrunk, Outputs

# The cascaded block reads the last stage on a grid of this size, for any input size.
_CASCADE_GRID_SIZE = 4
# The axes of [n, H, W, ...] to reverse: none, horizontal, vertical, and both.
_FLIP_AXES = ((), (2,), (1,), (1, 2))


@dataclass(frozen=True)
class TrunkEncoder(Encoder):
    """Runs a frozen trunk on entire images.

    The outputs are the embedding, averaged over `flips`; `maps`, the last stage downsampled to
    [n, 4, 4, C]; and `means`, the mean activations of every stage regardless of `pooling`.
    """

    trunk: LoadedTrunk
    prepare: PreprocessOptions
    size: Size
    stages: Stages
    pooling: tuple[TrunkPooling, ...]
    flips: int
    dtype: str
    keeps_grids: bool = False
    """Whether to also output each stage's feature map, [n, flips, h, w, C], for heatmaps."""

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        summaries = self.summarise_flips(images.pixels)
        outputs = {
            VECTOR: self.compute_vector(summaries),
            "maps": summaries[0].grids[-1]["maps"],
            "means": self.concatenate_stage_means(summaries[0]),
        }
        if self.keeps_grids:
            grids_by_flip = [[stage["grid"] for stage in flip.grids] for flip in summaries]
            outputs |= stack_flipped_grids(grids_by_flip)
        return outputs

    def summarise_flips(self, pixels: np.ndarray) -> list[Outputs]:
        """Return every pooling of every stage, for each flip of uint8 `pixels` [n, H, W, 3]."""
        flips = generate_flips(self.resize_pixels(pixels), self.flips)
        return [self._compute_summaries(flip) for flip in flips]

    def compute_vector(self, summaries: Sequence[Outputs]) -> np.ndarray:
        """Return the embedding [n, D], averaged over the per-flip `summaries`."""
        return np.mean([self._concatenate_poolings(summary) for summary in summaries], axis=0)

    @staticmethod
    def concatenate_stage_means(summary: Outputs) -> np.ndarray:
        """Return the mean activations of every stage in one flip's `summary`, [n, channels]."""
        return np.hstack([stage["mean"] for stage in summary.grids])

    def get_group_size(self, size: Size) -> int:
        return self.trunk.trunk.get_group_size(self.size)

    def resize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return uint8 `pixels` [n, H, W, 3] resized to the trunk's input size."""
        if pixels.shape[1:3] == self.size:
            return pixels
        return np.stack([read_pixels(image, self.size) for image in pixels])

    @cached_property
    def compute_grids(self) -> Callable[[np.ndarray], Outputs]:
        """The function that maps uint8 pixels [n, H, W, 3] to the trunk's unpooled outputs."""
        return self._build_inference_function()

    @cached_property
    def _compute_summaries(self) -> Callable[[np.ndarray], Outputs]:
        summarise = _summarise_with_grid if self.keeps_grids else _summarise_stage
        return self._build_inference_function(summarise=summarise)

    def _build_inference_function(self, **kwargs: Any) -> Callable[[np.ndarray], Outputs]:
        return self.trunk.trunk.build_inference_function(
            self.trunk.variables, dtype=self.dtype, prepare=_Preprocessor(self.prepare), **kwargs
        )

    def _concatenate_poolings(self, summary: Outputs) -> np.ndarray:
        """Return one flip's embedding [n, D], with columns ordered by pooling and then by stage."""
        stages, columns = select_stages(summary.grids, self.stages), []
        for pooling in self.pooling:
            if pooling == "token":
                columns.append(summary.token)
            else:
                columns += [stage[pooling] for stage in stages]
        return np.hstack(columns)


def generate_flips(images: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the first `count` flips of `images` [n, H, W, ...], starting with the identity."""
    return [np.flip(images, axes) for axes in _FLIP_AXES[:count]]


def stack_flipped_grids(grids_by_flip: Sequence[Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
    """Undo each flip, and return every stage's maps [n, flips, h, w, C] by output name."""
    outputs = {}
    for level, flips in enumerate(zip(*grids_by_flip, strict=True)):
        aligned = [np.flip(grid, axes) for grid, axes in zip(flips, _FLIP_AXES, strict=False)]
        outputs[_format_grid_name(level)] = np.stack(aligned, axis=1)
    return outputs


def get_stage_grids(features: FeatureSet, encoder_name: str) -> list[np.ndarray]:
    """Return the first case's feature maps from `encoder_name`, ordered from fine to coarse."""
    grids: list[np.ndarray] = []
    while True:
        key = FeatureKey(encoder_name, _format_grid_name(len(grids)))
        if key.name not in features:
            return grids
        grids.append(features[key.name][0].astype(np.float32))


def cast_to_float16(values: Array) -> Array:
    """Cast `values` to float16, saturating instead of overflowing to infinity."""
    max_value = jnp.finfo(jnp.float16).max
    return values.clip(-max_value, max_value).astype(jnp.float16)


def _format_grid_name(level: int) -> str:
    return f"grid{level}"


def _summarise_stage(grid: Array, level: int) -> dict[str, Array]:
    """Return every pooling of one stage's feature map `grid`. `level` is -1 for the last stage."""
    # Pooling is cheap relative to the trunk, so one compiled program serves every config.
    summary = {pooling: pool_stages([grid], pooling) for pooling in get_args(Pooling)}
    if level == -1:
        summary["maps"] = cast_to_float16(downsample_maps(grid, _CASCADE_GRID_SIZE))
    return summary


def _summarise_with_grid(grid: Array, level: int) -> dict[str, Array]:
    return _summarise_stage(grid, level) | {"grid": cast_to_float16(grid)}


@dataclass(frozen=True)
class _Preprocessor:
    """A callable that applies `preprocess`, and compares by value for `jit` cache hits."""

    options: PreprocessOptions

    def __call__(self, pixels: Array) -> Array:
        return preprocess(pixels, self.options)
