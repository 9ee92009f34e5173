"""Encode a data set in chunks of whole cases, with bounded memory, skipping unreadable files."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from jbc.config.schema import Config
from jbc.data.bag_grouping import merge_into_bags
from jbc.data.bags import list_bag_rows
from jbc.data.dataset import Dataset
from jbc.data.vectors.provenance import FeatureProvenance
from jbc.data.vectors.slides import UnreadableVectorsError, scan_vector_files
from jbc.encoders import Extractor
from jbc.encoders.feature_set import FeatureSet
from jbc.errors import InputError
from jbc.io.frames import Frame
from jbc.io.images import ImageRef, decode_image
from jbc.io.images.scale import read_declared_mpp
from jbc.io.lesions import Lesion, require_crop
from jbc.model.encoder_shift import mark_unnamed_encoder
from jbc.model.training_scale import require_training_scale
from jbc.runtime.progress import track_progress
from jbc.runtime.threads import WORKER_COUNT, map_in_threads

ErrorHandler: TypeAlias = Callable[[InputError], None]
"""A callback for the error of an unreadable file, which is then skipped."""
# The maximum image count and pixel count of a chunk. They are large, since cores are idle at the
# start and end of each chunk. Pixels are counted at the model's input size.
_MAX_IMAGES, _MAX_PIXELS = 512 * WORKER_COUNT, 2**26 * WORKER_COUNT
_MAX_DECODED_BYTES = 2**28
# A trunk's full feature grids take megabytes even for a small image.
_MAX_GRID_IMAGES, _MAX_GRID_PIXELS = 32, 2**23
_MAX_BAG_INSTANCES, _MAX_TILED_IMAGES = 128, 4


class EncodedChunk(NamedTuple):
    """The features of consecutive cases of a data set, omitting cases with no readable instance."""

    case_indices: np.ndarray
    """The row index in `Dataset.cases` of each row of `features`."""
    instance_indices: np.ndarray
    """The rows of `Dataset.instances` that were readable, ordered by case."""
    features: FeatureSet


def encode_rows(dataset: Dataset) -> Iterator[EncodedChunk]:
    """Yield the feature table of `dataset`, which is already in memory, as a single chunk."""
    instance_indices = np.argsort(dataset.case_indices, kind="stable")
    features = FeatureSet.from_table(dataset.features)
    yield EncodedChunk(np.arange(len(dataset.cases)), instance_indices, features)


def encode_vector_files(
    dataset: Dataset,
    column_count: int,
    provenance: FeatureProvenance,
    on_unreadable: ErrorHandler | None,
) -> Iterator[EncodedChunk]:
    """Yield the bags in the vector files of `dataset`, in chunks.

    A file that does not match `column_count` and `provenance` counts as unreadable.
    """
    files, bag_rows = dataset.unbagged.files, list_bag_rows(dataset.case_indices)
    chunk_of_case = np.cumsum(np.bincount(dataset.case_indices)) // _MAX_BAG_INSTANCES
    for chunk_cases in track_progress(list_bag_rows(chunk_of_case), "Predicting"):
        indices = np.concatenate([bag_rows[case] for case in chunk_cases])
        paths = [files[index] for index in indices]
        rows, vectors, errors, file_provenance = scan_vector_files(paths, column_count, provenance)
        for row, cause in errors.items():
            error = UnreadableVectorsError(cause.reason, paths[row], code=cause.code)
            if on_unreadable is None:
                raise error
            on_unreadable(error)
        if len(rows):
            case_indices = dataset.case_indices[indices[rows]]
            features = FeatureSet.from_table(merge_into_bags(vectors, list_bag_rows(case_indices)))
            features = mark_unnamed_encoder(features, file_provenance)
            yield EncodedChunk(np.unique(case_indices), indices[rows], features)


@dataclass(frozen=True)
class ImageChunkEncoder:
    """Validates and decodes images in threads, and passes the pixels to an `Extractor`."""

    extractor: Extractor
    config: Config
    max_crop_size_px: int
    """The side in pixels of the largest training lesion crop, or 0 for a whole-image model."""
    keeps_grids: bool
    """Whether `extractor` outputs full feature grids, which requires smaller chunks."""

    def encode_dataset(
        self, dataset: Dataset, on_unreadable: ErrorHandler | None
    ) -> Iterator[EncodedChunk]:
        """Yield the features of `dataset`. Without `on_unreadable`, the first error is raised.

        Each image is decoded once, unless its bag alone exceeds `_MAX_DECODED_BYTES`.
        """
        sources, max_image_count = dataset.unbagged.image_refs, self._get_chunk_size(dataset)
        order = np.argsort(dataset.case_indices, kind="stable")
        is_last_of_case = np.diff(dataset.case_indices[order], append=-1) != 0

        def read_or_return_error(index: int) -> ImageRef | InputError:
            try:
                return self._read_image(sources[index])
            except InputError as error:
                if on_unreadable is None:
                    raise
                return error

        results = track_progress(
            map_in_threads(read_or_return_error, order), "Predicting", len(order)
        )
        images: dict[int, ImageRef] = {}
        byte_count = 0
        for index, result, is_last in zip(order, results, is_last_of_case, strict=True):
            if not isinstance(result, InputError):
                # Beyond the memory limit, the pixels are discarded and the extractor decodes again.
                images[index] = result if byte_count < _MAX_DECODED_BYTES else sources[index]
                byte_count += _count_bytes(result)
            elif on_unreadable:
                on_unreadable(result)
            if is_last and (len(images) >= max_image_count or byte_count >= _MAX_DECODED_BYTES):
                yield self._encode_chunk(dataset, images)
                images, byte_count = {}, 0
        if images:
            yield self._encode_chunk(dataset, images)

    def _get_chunk_size(self, dataset: Dataset) -> int:
        """Return the target image count of a chunk, which is exceeded only to complete a case."""
        if self.extractor.tiler:
            return _MAX_TILED_IMAGES
        if dataset.is_grouped:
            return _MAX_BAG_INSTANCES
        if self.keeps_grids:
            max_images, max_pixels = _MAX_GRID_IMAGES, _MAX_GRID_PIXELS
        else:
            max_images, max_pixels = _MAX_IMAGES, _MAX_PIXELS
        image_count = min(max_images, max_pixels // math.prod(self.extractor.size))
        group_size = self.extractor.group_size
        return group_size * max(1, image_count // group_size)

    def _read_image(self, source: ImageRef) -> ImageRef:
        """Validate `source`, and return the decoded pixels, or `source` itself if tiling is on."""
        image = None
        if self.max_crop_size_px and not isinstance(source, Lesion):
            image = decode_image(source).image
            require_crop(source, image.size, self.max_crop_size_px)
        if self.extractor.tiler:
            with self.extractor.tiler.open(source):
                return source
        require_training_scale(self.config, source)
        if image is None:
            image = decode_image(source).image
        if self.extractor.reads_originals:
            return Frame(np.asarray(image), mpp=read_declared_mpp(source))
        return Frame(self.extractor.framing.frame_image(image))

    def _encode_chunk(self, dataset: Dataset, images: Mapping[int, ImageRef]) -> EncodedChunk:
        """Return the `EncodedChunk` of `images`, whose keys are instance indices in case order."""
        instance_indices = np.array(list(images))
        case_indices = dataset.case_indices[instance_indices]
        cases = dataset.group_images(list(images.values()), case_indices)
        features = FeatureSet.from_arrays(self.extractor(cases))
        return EncodedChunk(np.unique(case_indices), instance_indices, features)


def _count_bytes(image: ImageRef) -> int:
    """Return the size in bytes of the decoded pixels of `image`, or 0 if `image` is undecoded."""
    if isinstance(image, Frame) and isinstance(image.file, np.ndarray):
        return image.file.nbytes
    return 0
