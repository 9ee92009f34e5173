"""The encoders of the robust branch: a frozen trunk on image regions that vary little by site.

One forward pass yields one embedding for each combination of block and pooling. Encoders and
embeddings after the first have a numeric suffix: `robust.pooled`, `robust.pooled2`,
`robust2.pooled`.
"""

import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jbc.config.trunk import TrunkPooling
from jbc.encoders.base import Encoder
from jbc.encoders.batch import ImageBatch, Size
from jbc.encoders.feature_keys import FeatureKey
from jbc.encoders.framing import Framing
from jbc.encoders.trunk_encoder import TrunkEncoder, generate_flips, stack_flipped_grids
from jbc.imaging.content import Content
from jbc.imaging.planes import resize
from jbc.imaging.tissue import Tiles, augment_stain, estimate_mpp, select_nuclei_tiles
from jbc.io.images import ImageRef, ensure_mode
from jbc.io.images.scale import read_declared_mpp
from jbc.nn.trunks import Outputs

ROBUST_NAME = "robust"
RESTAINED_NAME = "restained"
POOLED = FeatureKey(ROBUST_NAME, "pooled").name
"""The name of the first robust embedding, averaged over each image's tiles and flips, [n, D]."""
FIRST_TILE = FeatureKey(ROBUST_NAME, "first").name
"""The name of the first robust embedding of each image's first tile, [n, D]."""
RESTAINED_TILE = FeatureKey(RESTAINED_NAME, "first").name
"""The name of the embedding `FIRST_TILE` recomputed after stain augmentation, [n, D]."""
SCALE = FeatureKey(ROBUST_NAME, "scale").name
"""The feature name of each tissue image's microns per pixel and estimation flag, [n, 2].

The flag is 1 if the scale was estimated.
"""
# The nuclei density is averaged over squares of this side, so tokens next to a nucleus count too.
_SMOOTHING_WINDOW = 4
_POOLED_NAME = re.compile(r"robust(?P<encoder>\d*)\.pooled(?P<embedding>\d*)")


def format_numbered_name(name: str, index: int) -> str:
    """Return `name` for `index` 0, and otherwise `name` followed by `index + 1`."""
    return f"{name}{index + 1}" if index else name


class StainPair(NamedTuple):
    """The feature names of one embedding of the first tile, with and without stain augmentation."""

    restained: str
    original: str


def find_robust_parts(feature_names: Iterable[str]) -> dict[str, StainPair]:
    """Return the pooled robust embeddings among `feature_names`, each with its `StainPair`."""
    pairs = {}
    for name in feature_names:
        match = _POOLED_NAME.fullmatch(name)
        if match:
            output = f"first{match['embedding']}"
            pairs[name] = StainPair(
                FeatureKey(RESTAINED_NAME + match["encoder"], output).name,
                FeatureKey(ROBUST_NAME + match["encoder"], output).name,
            )
    return pairs


class PoolingSpec(NamedTuple):
    """The feature maps and the pooling method that define one embedding of a robust trunk."""

    pooling: TrunkPooling
    levels: slice
    """The feature maps of the trunk whose pooled values are concatenated."""


class TileSample(NamedTuple):
    """The tiles of one image, and additional per-image outputs by name."""

    tiles: Tiles
    metadata: dict[str, np.ndarray]


@dataclass(frozen=True)
class NucleiTileSampler:
    """Selects the tiles with the highest nuclei density, at `mpp` microns per pixel.

    Within a tile, each position is weighted by the square of its local nuclei density.
    """

    mpp: float
    size_px: int
    cover: float
    max_tiles: int
    default_mpp: float
    """The microns per pixel of images that declare no resolution.

    If it is 0, the resolution is estimated relative to `reference_mpp`.
    """
    reference_mpp: float

    def __call__(self, content: Content, source: ImageRef) -> TileSample:
        pixels = np.asarray(ensure_mode(content.image, "RGB"))
        known_mpp = read_declared_mpp(source) or self.default_mpp
        mpp = known_mpp or estimate_mpp(pixels, self.reference_mpp)
        tiles = select_nuclei_tiles(
            pixels, mpp / self.mpp, self.size_px, self.cover, self.max_tiles, content.fill_mask
        )
        window = _SMOOTHING_WINDOW
        window_count = tiles.weights.shape[1] // window
        windows = tiles.weights.reshape(-1, window_count, window, window_count, window)
        weights = np.kron(windows.mean((2, 4)) ** 2, np.ones((window, window), np.float32))
        metadata = {"scale": np.array([mpp, not known_mpp])}
        return TileSample(tiles._replace(weights=weights), metadata)


@dataclass(frozen=True)
class WholeImageSampler:
    """Returns the entire framed image as one tile with uniform weights."""

    framing: Framing

    def __call__(self, content: Content, source: ImageRef) -> TileSample:
        pixels = self.framing.frame_image(content.image)
        box = self.framing.compute_frame_box(content.image)
        return TileSample(Tiles(pixels[None], np.ones((1, 1, 1), np.float32), box[None]), {})


@dataclass(frozen=True)
class RobustEncoder(Encoder):
    """Encodes the sampled tiles of each image with a frozen trunk, for the robust branch.

    Each embedding has two outputs: `pooled` is its mean over tiles and flips, and `first` is its
    value for the first tile. If `trunk_encoder.keeps_grids` is true, the outputs also include
    each tile's feature maps, `weights` and `boxes`.
    """

    reads_originals = True
    reads_framed = False

    trunk_encoder: TrunkEncoder
    sampler: NucleiTileSampler | WholeImageSampler

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        samples = images.get_or_compute(self.sampler)
        outputs = {
            name: np.stack([sample.metadata[name] for sample in samples])
            for name in samples[0].metadata
        }
        embeddings, grids = self.encode_samples(samples)
        for index, by_image in enumerate(embeddings):
            pooled = [vectors.mean((0, 1)) for vectors in by_image]
            first = [vectors[0, 0] for vectors in by_image]
            outputs[format_numbered_name("pooled", index)] = np.stack(pooled)
            outputs[format_numbered_name("first", index)] = np.stack(first)
        if self.trunk_encoder.keeps_grids:
            per_tile = {
                name: flips.mean(1).astype(np.float16)
                for name, flips in stack_flipped_grids(grids).items()
            }
            per_tile["weights"] = np.concatenate([sample.tiles.weights for sample in samples])
            per_tile["boxes"] = np.concatenate([sample.tiles.boxes for sample in samples])
            offsets = _compute_split_offsets(samples)
            for name, values in per_tile.items():
                outputs[name] = self._pad_per_image(values, offsets)
        return outputs

    def encode_samples(
        self, samples: list[TileSample]
    ) -> tuple[list[list[np.ndarray]], list[list[np.ndarray]]]:
        """Run the trunk on every flip of every tile in `samples`.

        Return the embeddings, indexed by `PoolingSpec` and then by image, each [flips, tiles, D];
        and the retained feature maps, indexed by flip and then by level.
        """
        pixels = np.concatenate([sample.tiles.pixels for sample in samples])
        weights = np.concatenate([sample.tiles.weights for sample in samples])
        flip_count = self.trunk_encoder.flips
        embeddings_by_flip, grids_by_flip = [], []
        for flipped_pixels, flipped_weights in zip(
            generate_flips(pixels, flip_count), generate_flips(weights, flip_count), strict=True
        ):
            embeddings, grids = _encode_tiles(self.trunk_encoder, flipped_pixels, flipped_weights)
            embeddings_by_flip.append(embeddings)
            grids_by_flip.append(grids)
        offsets = _compute_split_offsets(samples)
        embeddings_by_spec = [
            np.split(np.stack(flips), offsets, axis=1)
            for flips in zip(*embeddings_by_flip, strict=True)
        ]
        return embeddings_by_spec, grids_by_flip

    def get_group_size(self, size: Size) -> int:
        return self.trunk_encoder.get_group_size(size)

    def _pad_per_image(self, values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return per-tile `values` split at `offsets` and zero-padded to [n, max_tiles, ...]."""
        max_tiles = self.sampler.max_tiles if isinstance(self.sampler, NucleiTileSampler) else 1
        padded = np.zeros((len(offsets) + 1, max_tiles, *values.shape[1:]), values.dtype)
        for row, image_values in zip(padded, np.split(values, offsets), strict=True):
            row[: len(image_values)] = image_values
        return padded


@dataclass(frozen=True)
class RestainedEncoder(Encoder):
    """Outputs `first`: each embedding of an image's first tile after stain augmentation.

    Only training uses these outputs, to estimate the directions along which stain varies.
    """

    reads_originals = True
    reads_framed = False

    trunk_encoder: TrunkEncoder
    sampler: NucleiTileSampler

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        restained_tiles, weights = [], []
        for sample in images.get_or_compute(self.sampler):
            pixels = sample.tiles.pixels[0]
            # Seeding from the pixels makes the result independent of the rest of the batch.
            rng = np.random.default_rng(zlib.crc32(pixels.tobytes()))
            restained_tiles.append(augment_stain(pixels, rng))
            weights.append(sample.tiles.weights[0])
        embeddings, _ = _encode_tiles(
            self.trunk_encoder, np.stack(restained_tiles), np.stack(weights)
        )
        return {
            format_numbered_name("first", index): embedding
            for index, embedding in enumerate(embeddings)
        }

    def get_group_size(self, size: Size) -> int:
        return self.trunk_encoder.get_group_size(size)


def list_pooling_specs(encoder: TrunkEncoder) -> list[PoolingSpec]:
    """List the embeddings of `encoder`, ordered by pooling and then from the deepest block.

    All stages of a residual trunk form one embedding.
    """
    block_count = len(getattr(encoder.trunk.trunk, "grid_blocks", ()))
    level_slices = [slice(level, level + 1) for level in reversed(range(block_count))]
    level_slices = level_slices or [slice(None)]
    return [
        PoolingSpec(pooling, levels)
        for pooling in encoder.pooling
        for levels in (level_slices[:1] if pooling == "token" else level_slices)
    ]


def normalise_tile_weights(weights: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `weights` resized to `shape` and scaled to sum to 1, or uniform weights if all 0."""
    weights = resize(weights, shape) + 1e-6
    return weights / weights.sum()


def _compute_split_offsets(samples: list[TileSample]) -> np.ndarray:
    """Return the indices at which the concatenated tiles of `samples` split into images."""
    return np.cumsum([len(sample.tiles.pixels) for sample in samples])[:-1]


def _encode_tiles(
    encoder: TrunkEncoder, pixels: np.ndarray, weights: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return each embedding [tiles, D] of `pixels`, and the feature maps if `encoder` keeps them.

    Tiles are pooled one group at a time, because their feature maps are large.
    """
    group_size, specs = encoder.get_group_size(encoder.size), list_pooling_specs(encoder)
    embeddings_by_tile, grids_by_group = [], []
    for start in range(0, len(pixels), group_size):
        outputs = encoder.compute_grids(pixels[start : start + group_size])
        if encoder.keeps_grids:
            grids_by_group.append(outputs.grids)
        for row, tile_weights in enumerate(weights[start : start + group_size]):
            embeddings_by_tile.append(
                [_pool_tile(outputs, row, tile_weights, spec) for spec in specs]
            )
    embeddings = [np.stack(vectors) for vectors in zip(*embeddings_by_tile, strict=True)]
    grids = [np.concatenate(groups) for groups in zip(*grids_by_group, strict=True)]
    return embeddings, grids


def _pool_tile(outputs: Outputs, row: int, weights: np.ndarray, spec: PoolingSpec) -> np.ndarray:
    """Return the embedding `spec` of the tile at `row`: the class token or a weighted mean."""
    if spec.pooling == "token":
        return outputs.token[row]
    return np.hstack(
        [
            np.tensordot(normalise_tile_weights(weights, grid.shape[1:3]), grid[row], 2)
            for grid in outputs.grids[spec.levels]
        ]
    )
