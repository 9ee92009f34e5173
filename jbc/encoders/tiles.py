"""Stream the tiles of one image through the encoders, which treat each tile as an image."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jbc.encoders.feature_keys import FeatureKey
from jbc.encoders.feature_set import BOXES, TILER_NAME, WEIGHTS, FeatureSet
from jbc.encoders.robust import SCALE
from jbc.encoders.tiler import Tiler, Tiling
from jbc.io.frames import Frame, UnreadableImageError
from jbc.io.images import ImageRef
from jbc.io.slides.pyramid import DAMAGED_SLIDE_REASON
from jbc.runtime.cache import Arrays
from jbc.runtime.progress import track_subtask
from jbc.runtime.threads import map_in_threads, raise_if_cancelled

TILING_METADATA = FeatureKey(TILER_NAME, "facts").name
"""The feature name of the `TilingMetadata` rows of each bag's images, float64 [images, 4]."""
# The outputs that are computed only for the top-ranked tiles. That sample suffices, because these
# outputs are only compared between images.
_SAMPLE_ONLY_OUTPUT = re.compile(r"first\d*|maps")
_SAMPLE_TILE_COUNT = 8
_MIN_TILE_WEIGHT = 1e-4

TileEncoder = Callable[[Sequence[ImageRef], bool], list[Arrays]]
"""A function from tiles to features, whose second argument enables the restaining encoders."""


class TilingMetadata(NamedTuple):
    """The columns of `TILING_METADATA`: scalars for one image, or arrays for several."""

    mpp: np.ndarray | float
    is_estimated: np.ndarray | float
    """1 if `mpp` was estimated from the nuclei, and otherwise 0."""
    candidate_count: np.ndarray | float
    """The number of tiles with enough foreground, before the limit `tiles.most` is applied."""
    damaged_count: np.ndarray | float
    """The number of selected tiles that could not be decoded."""


def read_tiling_metadata(features: FeatureSet) -> list[TilingMetadata]:
    """Return the metadata of each case in `features`, with one array element per image."""
    return [TilingMetadata(*rows.T) for rows in features.get_instances(TILING_METADATA)]


def count_damaged_tiles(features: FeatureSet) -> np.ndarray:
    """Return the number of tiles of each case that could not be decoded, [n]."""
    return np.array([np.sum(case.damaged_count) for case in read_tiling_metadata(features)], int)


def encode_tiles(tiler: Tiler, image: ImageRef, encode: TileEncoder, group_size: int) -> Arrays:
    """Return the features of `image`, with one row per tile, encoding `group_size` at a time."""
    with tiler.open(image) as tiling:
        rows = defaultdict(list)
        tile_features = _iter_tile_features(tiler, tiling, encode, group_size)
        for outputs in track_subtask(tile_features, "  Tiles", len(tiling.boxes)):
            raise_if_cancelled()
            for name, values in outputs.items():
                rows[name].append(values)
        # Partial damage is only counted, because an error here would abort all other slides too.
        if not rows[BOXES]:
            raise UnreadableImageError(
                f"none of {len(tiling.boxes)} selected tiles decodes: {DAMAGED_SLIDE_REASON}",
                code="damaged_slide",
            )
    # A region that is damaged in the overview yields no candidate tiles, so it counts as one.
    damaged_count = max(len(tiling.boxes) - len(rows[BOXES]), tiling.overview.is_damaged)
    metadata = TilingMetadata(tiling.mpp, tiling.estimated, tiling.candidate_count, damaged_count)

    arrays = {name: np.stack(values) for name, values in rows.items()}
    arrays[TILING_METADATA] = np.array([metadata], np.float64)
    if tiler.options.kind == "tissue":
        arrays[WEIGHTS] = tiling.compute_richness(arrays[BOXES]) + _MIN_TILE_WEIGHT
    if SCALE in arrays:
        # The robust encoder measured the resampled tiles, so its value is not the image's.
        arrays[SCALE] = np.array([[metadata.mpp, metadata.is_estimated]], np.float64)
    return arrays


def _iter_tile_features(
    tiler: Tiler, tiling: Tiling, encode: TileEncoder, group_size: int
) -> Iterator[Arrays]:
    """Yield the features of each readable tile. Decoding overlaps with inference across threads."""

    def encode_group(boxes: np.ndarray, is_sample: bool = False) -> list[Arrays]:
        readable_boxes, frames = [], []
        for box in boxes:
            pixels = tiling.read(box.tolist(), tiler.options.side)
            if pixels is not None:
                readable_boxes.append(box)
                frames.append(Frame(pixels, mpp=tiler.robust_mpp))
        outputs = encode(frames, is_sample) if frames else []
        if not is_sample:
            outputs = [_drop_sample_only_outputs(output) for output in outputs]
        return [output | {BOXES: box} for output, box in zip(outputs, readable_boxes, strict=True)]

    groups = iter(_group_boxes(tiling.boxes, group_size))
    # The first group that has a readable tile is the sample.
    for boxes in groups:
        sample = encode_group(boxes, is_sample=True)
        if sample:
            yield from sample
            break
    for outputs in map_in_threads(encode_group, groups):
        yield from outputs


def _group_boxes(boxes: np.ndarray, group_size: int) -> list[np.ndarray]:
    """Split the ranked `boxes` [n, 4] into groups for encoding.

    The first group has the `_SAMPLE_TILE_COUNT` top-ranked boxes. The other boxes follow in
    row-major order, in groups of `group_size`.
    """
    sample, remainder = boxes[:_SAMPLE_TILE_COUNT], boxes[_SAMPLE_TILE_COUNT:]
    # In row-major order, consecutive tiles reuse the decoded tiles of the slide file.
    remainder = remainder[np.lexsort(remainder[:, :2].T)]
    starts = range(0, len(remainder), group_size)
    return [sample, *(remainder[start : start + group_size] for start in starts)]


def _drop_sample_only_outputs(outputs: Arrays) -> Arrays:
    return {
        name: values
        for name, values in outputs.items()
        if not _SAMPLE_ONLY_OUTPUT.fullmatch(FeatureKey.from_name(name).output)
    }
