"""Run encoders on images, in parallel on every local device, with a per-image cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Self

import jax
import numpy as np

from jbc.data.bags import Bag, CaseRef, list_case_images
from jbc.encoders.base import Encoder
from jbc.encoders.batch import ImageBatch, Size
from jbc.encoders.feature_keys import FeatureKey
from jbc.encoders.feature_set import MEMBERS, TILER_NAME, WEIGHTS
from jbc.encoders.framing import Framing
from jbc.encoders.keys import compute_cache_key
from jbc.encoders.robust import RestainedEncoder
from jbc.encoders.tiler import Tiler
from jbc.encoders.tiles import encode_tiles
from jbc.io.images import ImageRef
from jbc.io.lesions import Lesion, get_frame
from jbc.runtime.cache import (
    Arrays,
    StageCache,
    allocate_scratch_array,
    compute_code_version,
    trim_cache,
)
from jbc.runtime.cluster import gather_rows, get_local_rows
from jbc.runtime.devices import get_worker_devices
from jbc.runtime.padding import choose_batch_size
from jbc.runtime.progress import track_progress
from jbc.runtime.ragged import RaggedWriter
from jbc.runtime.threads import map_in_threads

ExtractedFeatures = dict[str, Any]
"""Maps each feature name to an array of one row per case, or a `RaggedArray` of bags."""
_GroupEncoder = Callable[[int], list[Arrays]]
"""Maps the index of a group of images to the features of each image in the group."""
_BATCHES_PER_GROUP = 4
_MAX_GROUP_SIZE = 64


@dataclass(frozen=True)
class Extractor:
    """Converts images to named features, identically in training and in prediction.

    Features are named by `FeatureKey` and follow the order of `encoders`. The outputs of encoders
    that have the same name are concatenated along the column axis.
    """

    encoders: Sequence[tuple[str, Encoder]]
    size: Size
    keep_aspect: bool = False
    tiler: Tiler | None = None
    """The tiler that divides each image into a bag of tiles to encode, or None for no tiling."""
    remove_borders: bool = False
    """Whether image borders are cropped. Tiled images use `tiler.remove_borders` instead."""

    def __call__(
        self, cases: Sequence[CaseRef], fingerprints: Sequence[str] = ()
    ) -> ExtractedFeatures:
        """Return the features of `cases`. The cache is used only if `fingerprints` is non-empty.

        Every feature is a `RaggedArray` if any case is a `Bag`, or if images are tiled.
        """
        images = [image for case in cases for image in list_case_images(case)]
        image_fingerprints: list[str] = []
        for case, fingerprint in zip(cases, fingerprints, strict=False):
            image_fingerprints += case.fingerprints if isinstance(case, Bag) else [fingerprint]
        outputs = track_progress(
            self._iter_image_features(images, image_fingerprints),
            "Extracting features",
            len(images),
        )
        if self.has_bag_outputs(cases):
            features = self._gather_bags(outputs, cases)
        else:
            features = self._stack_rows(outputs, len(cases))
        if image_fingerprints:
            trim_cache()
        return features

    def extract_distributed(
        self, cases: Sequence[CaseRef], fingerprints: Sequence[str] = ()
    ) -> ExtractedFeatures:
        """Return the features of `cases`, with extraction divided among a cluster's processes."""
        has_large_outputs = self.has_bag_outputs(cases) or any(
            encoder.is_memory_mapped for _, encoder in self.encoders
        )
        if jax.process_count() == 1 or has_large_outputs:
            # Large outputs are faster to recompute than to transfer, and may not fit in memory.
            return self(cases, fingerprints)
        rows = get_local_rows(len(cases))
        local_fingerprints = [fingerprints[row] for row in rows] if fingerprints else []
        local_features = self([cases[row] for row in rows], local_fingerprints)
        # The arrays are passed as a list, because JAX would sort the keys of a dictionary.
        arrays = gather_rows(list(local_features.values()), len(cases))
        return dict(zip(local_features, arrays, strict=True))

    def select_encoders(self, feature_names: Collection[str]) -> Self:
        """Return an extractor with only the encoders that output one of `feature_names`."""
        required_names = {get_encoder_name(name) for name in feature_names}
        encoders = [(name, encoder) for name, encoder in self.encoders if name in required_names]
        return replace(self, encoders=encoders)

    @property
    def framing(self) -> Framing:
        """The mapping from an image to the model's input size."""
        return Framing(self.size, self.keep_aspect)

    @property
    def reads_originals(self) -> bool:
        """Whether extraction requires the images at native resolution."""
        if self.tiler or self.remove_borders:
            return True
        return any(encoder.reads_originals for _, encoder in self.encoders)

    @property
    def group_size(self) -> int:
        """The number of images in one task of a worker thread."""
        if self.tiler:
            return 1
        sizes = [encoder.get_group_size(self.size) for _, encoder in self.encoders]
        sizes.append(_BATCHES_PER_GROUP * choose_batch_size(self.size))
        common_multiple = math.lcm(*sizes)
        return common_multiple if common_multiple <= _MAX_GROUP_SIZE else max(sizes)

    def has_bag_outputs(self, cases: Sequence[CaseRef]) -> bool:
        """Return whether the features of `cases` are `RaggedArray` instances."""
        return bool(self.tiler) or any(isinstance(case, Bag) for case in cases)

    def _iter_image_features(
        self, images: Sequence[ImageRef], fingerprints: Sequence[str]
    ) -> Iterator[Arrays]:
        """Yield the features of each of `images` in order, computed by worker threads."""
        keys = [_format_image_key(*pair) for pair in zip(fingerprints, images, strict=False)]
        if self.tiler:
            encode_group = self._create_tiled_encoder(self.tiler, images, keys)
        else:
            encode_group = self._create_untiled_encoder(images, keys)
        devices = get_worker_devices()

        def encode_on_device(group_index: int) -> list[Arrays]:
            with jax.default_device(devices[group_index % len(devices)]):
                return encode_group(group_index)

        group_indices = range(math.ceil(len(images) / self.group_size))
        groups = map_in_threads(encode_on_device, group_indices, min_workers=2 * len(devices))
        return chain.from_iterable(groups)

    def _create_untiled_encoder(
        self, images: Sequence[ImageRef], keys: Sequence[str]
    ) -> _GroupEncoder:
        """Return a function that encodes one group of `images`, with one cache per encoder."""
        caches = [self._open_cache(encoder) if keys else None for _, encoder in self.encoders]
        group_size = self.group_size

        def encode_group(group_index: int) -> list[Arrays]:
            rows = slice(group_index * group_size, (group_index + 1) * group_size)
            batch = ImageBatch(images[rows], self.size, self.keep_aspect, self.remove_borders)
            return self._encode_batch(batch, keys[rows], caches, in_parallel=group_index == 0)

        return encode_group

    def _create_tiled_encoder(
        self, tiler: Tiler, images: Sequence[ImageRef], keys: Sequence[str]
    ) -> _GroupEncoder:
        """Return a function that encodes the tiles of the image at a given index in `images`.

        Each group consists of one image.
        """
        cache = self._open_tiled_cache() if keys else None
        encoder_names = [name for name, _ in self.encoders] + [TILER_NAME]

        def get_sort_key(feature_name: str) -> tuple[int, str]:
            return encoder_names.index(get_encoder_name(feature_name)), feature_name

        def encode_image(index: int) -> list[Arrays]:
            features = cache.get(keys[index]) if cache else None
            if not features:
                features = self._encode_tiles(tiler, images[index])
                if cache:
                    cache.put(keys[index], features)
            # The cache does not preserve the order of an entry's arrays.
            return [{name: features[name] for name in sorted(features, key=get_sort_key)}]

        return encode_image

    def _stack_rows(self, outputs: Iterable[Arrays], case_count: int) -> ExtractedFeatures:
        """Return the per-image `outputs` stacked into arrays of `case_count` rows."""
        mapped_names = {name for name, encoder in self.encoders if encoder.is_memory_mapped}
        features: Arrays = {}
        for row, output in enumerate(outputs):
            for name, values in output.items():
                if name not in features:
                    is_mapped = get_encoder_name(name) in mapped_names
                    allocate = allocate_scratch_array if is_mapped else np.empty
                    features[name] = allocate((case_count, *values.shape), values.dtype)
                features[name][row] = values
        return features

    def _gather_bags(
        self, outputs: Iterable[Arrays], cases: Sequence[CaseRef]
    ) -> ExtractedFeatures:
        """Return the per-image `outputs` concatenated into one bag for each of `cases`."""
        writers: dict[str, RaggedWriter] = defaultdict(RaggedWriter)
        image_counts = [len(list_case_images(case)) for case in cases]
        case_indices = np.repeat(np.arange(len(cases)), image_counts)
        for _, case_outputs in groupby(zip(case_indices, outputs, strict=True), itemgetter(0)):
            chunks = defaultdict(list)
            for member_index, (_, output) in enumerate(case_outputs):
                for name, values in output.items():
                    chunks[name].append(values if self.tiler else values[None])
                instance_count = max(len(chunks[name][-1]) for name in output)
                chunks[MEMBERS].append(np.full(instance_count, member_index, np.int32))
            weights = np.concatenate(chunks.get(WEIGHTS, [[]]))
            for name, feature_chunks in chunks.items():
                rows = np.concatenate(feature_chunks)
                writers[name].append(rows, weights if len(weights) == len(rows) else None)
        return {name: writer.finish() for name, writer in writers.items()}

    def _open_cache(self, encoder: Encoder) -> StageCache | None:
        """Return the cache for the outputs of `encoder`, or None if the outputs are uncacheable."""
        key = compute_cache_key(encoder) if encoder.is_cacheable else None
        framing_key = (self.size, self.keep_aspect) if encoder.reads_framed else ()
        return StageCache(key, self.remove_borders, *framing_key) if key else None

    def _open_tiled_cache(self) -> StageCache | None:
        """Return one cache for all features, because the encoders share one pass over the tiles."""
        components = [*self.encoders, (TILER_NAME, self.tiler)]
        keys = [(name, compute_cache_key(component)) for name, component in components]
        if not all(key for _, key in keys):
            return None
        return StageCache(keys, compute_code_version(__name__), self.size, self.keep_aspect)

    def _encode_tiles(self, tiler: Tiler, image: ImageRef) -> Arrays:
        """Return the features of `image`, with one row per tile."""
        sample_extractor = replace(self, tiler=None)
        bulk_encoders = [
            (name, encoder)
            for name, encoder in self.encoders
            if not isinstance(encoder, RestainedEncoder)
        ]
        bulk_extractor = replace(sample_extractor, encoders=bulk_encoders)

        def encode(tiles: Sequence[ImageRef], is_sample: bool) -> list[Arrays]:
            extractor = sample_extractor if is_sample else bulk_extractor
            batch = ImageBatch(tiles, self.size, self.keep_aspect)
            caches = [None] * len(extractor.encoders)
            return extractor._encode_batch(batch, (), caches, in_parallel=is_sample)

        return encode_tiles(tiler, image, encode, sample_extractor.group_size)

    def _encode_batch(
        self,
        batch: ImageBatch,
        keys: Sequence[str],
        caches: Sequence[StageCache | None],
        in_parallel: bool,
    ) -> list[Arrays]:
        """Return the features of each image in `batch`.

        `in_parallel` runs the encoders concurrently, so that their compilation times overlap.
        """

        def run_encoder(index: int) -> list[Arrays]:
            _, encoder = self.encoders[index]
            return _encode_with_cache(encoder, batch, keys, caches[index])

        map_encoders = map_in_threads if in_parallel else map
        outputs_by_encoder = map_encoders(run_encoder, range(len(self.encoders)))
        return [self._merge_outputs(outputs) for outputs in zip(*outputs_by_encoder, strict=True)]

    def _merge_outputs(self, outputs_by_encoder: Sequence[Arrays]) -> Arrays:
        """Return every encoder's outputs for one image, as one dictionary by feature name."""
        chunks = defaultdict(list)
        for (encoder_name, _), outputs in zip(self.encoders, outputs_by_encoder, strict=True):
            # The cache does not preserve the order of an entry's arrays.
            for output_name, values in sorted(outputs.items()):
                chunks[FeatureKey(encoder_name, output_name).name].append(values)
        return {
            name: np.hstack(arrays) if len(arrays) > 1 else arrays[0]
            for name, arrays in chunks.items()
        }


def get_encoder_name(feature_name: str) -> str:
    """Return the name of the encoder that outputs `feature_name`."""
    return FeatureKey.from_name(feature_name).encoder


def _format_image_key(fingerprint: str, image: ImageRef) -> str:
    """Return the cache key of `image`: `fingerprint`, lesion position and manifest resolution."""
    key = fingerprint
    if isinstance(image, Lesion):
        key += f"-{image.position_text}-{image.origin}"
    mpp = get_frame(image).mpp
    return f"{key}-{mpp}" if mpp else key


def _encode_with_cache(
    encoder: Encoder, batch: ImageBatch, keys: Sequence[str], cache: StageCache | None
) -> list[Arrays]:
    """Return each image's outputs. `encoder` runs only if `cache` lacks one of `keys`."""
    cached_entries = [cache.get(key) for key in keys] if cache else [None] * len(batch.refs)
    outputs = encoder(batch) if None in cached_entries else {}
    entries = []
    for row, cached_entry in enumerate(cached_entries):
        entry = cached_entry or {name: values[row] for name, values in outputs.items()}
        if cache and not cached_entry:
            cache.put(keys[row], entry)
        entries.append(entry)
    return entries
