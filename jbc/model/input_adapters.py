"""Adapt each `InstanceType` to a fitted model: images, feature rows or files of tile vectors."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from jbc.data.dataset import Dataset, InstanceType
from jbc.data.vectors.slides import read_slide_vectors
from jbc.encoders.feature_set import BOXES, MEMBERS, FeatureSet
from jbc.io.lesions import Lesion, Origin
from jbc.model.chunks import (
    EncodedChunk,
    ErrorHandler,
    ImageChunkEncoder,
    encode_rows,
    encode_vector_files,
)
from jbc.model.encoder_shift import mark_unnamed_encoder

if TYPE_CHECKING:
    from jbc.model.model import Model

log = logging.getLogger(__name__)


class TileLocations(NamedTuple):
    """The source and the position of each tile of one bag."""

    members: np.ndarray
    """The index, within the bag, of each tile's image or file, [tiles]."""
    boxes: np.ndarray
    """The left, top, right and bottom of each tile in full-resolution pixels, [tiles, 4]."""


@dataclass(frozen=True)
class InputAdapter(ABC):
    """Converts the instances of `dataset` to the features that `model` scores."""

    model: "Model"
    dataset: Dataset

    @property
    def has_tiles(self) -> bool:
        """Whether one instance yields a bag of several feature vectors."""
        return False

    @abstractmethod
    def encode(self) -> FeatureSet:
        """Return the features of every case at once. `dataset` must have been scanned."""

    @abstractmethod
    def encode_chunks(self, on_unreadable: ErrorHandler | None) -> Iterator[EncodedChunk]:
        """Yield the features of the readable cases in order. `dataset` need not be scanned."""

    def locate_tiles(self, paths: pd.Series, bag: FeatureSet) -> TileLocations | None:
        """Return the tiles of the `bag` whose instances have `paths`, or None without tiles."""
        return None

    def log_lesion_handling(self, origin: Origin) -> None:
        """Log how lesion coordinates are interpreted. Only the image adapter logs a message."""
        return


class _RowAdapter(InputAdapter):
    """The input adapter for a feature table, whose rows are already features."""

    def encode(self) -> FeatureSet:
        return FeatureSet.from_table(self.dataset.features)

    def encode_chunks(self, on_unreadable: ErrorHandler | None) -> Iterator[EncodedChunk]:
        return encode_rows(self.dataset)


class _VectorFileAdapter(InputAdapter):
    """The input adapter that reads one bag of tile vectors from each file."""

    @property
    def has_tiles(self) -> bool:
        return True

    def encode(self) -> FeatureSet:
        features = FeatureSet.from_table(self.dataset.features)
        return mark_unnamed_encoder(features, self.dataset.feature_provenance)

    def encode_chunks(self, on_unreadable: ErrorHandler | None) -> Iterator[EncodedChunk]:
        column_count, provenance = len(self.model.columns), self.model.feature_provenance
        return encode_vector_files(self.dataset, column_count, provenance, on_unreadable)

    def locate_tiles(self, paths: pd.Series, bag: FeatureSet) -> TileLocations:
        file_boxes = [read_slide_vectors(self.dataset.root / path).boxes for path in paths]
        members = np.repeat(np.arange(len(paths)), [len(boxes) for boxes in file_boxes])
        return TileLocations(members, np.concatenate(file_boxes))


class _ImageAdapter(InputAdapter):
    """The input adapter that runs the model's extractor on images or slides."""

    @property
    def has_tiles(self) -> bool:
        return self.model.extractor.tiler is not None

    def encode(self) -> FeatureSet:
        return self.model.encode(self.dataset.case_refs, self.dataset.fingerprints)

    def encode_chunks(self, on_unreadable: ErrorHandler | None) -> Iterator[EncodedChunk]:
        model = self.model
        encoder = ImageChunkEncoder(
            model.extractor, model.config, model.largest_crop, model.keeps_grids
        )
        return encoder.encode_dataset(self.dataset, on_unreadable)

    def locate_tiles(self, paths: pd.Series, bag: FeatureSet) -> TileLocations | None:
        if BOXES not in bag:
            return None
        return TileLocations(bag.get_instances(MEMBERS).read(0), bag.get_instances(BOXES).read(0))

    def log_lesion_handling(self, origin: Origin) -> None:
        """Warn of files that are assumed to be lesion crops, or else log the `origin` in use."""
        instances = self.dataset.unbagged
        is_lesion = np.array([isinstance(image, Lesion) for image in instances.image_refs])
        whole_file_count = np.sum(~is_lesion & (instances.cases["path"] != ""))
        if self.model.lesion_origin and whole_file_count:
            log.warning(
                "This model scores crops of lesions, so %d images without a position are assumed "
                "to be crops. For a whole image, pass --lesion X,Y,RADIUS.",
                whole_file_count,
            )
        elif is_lesion.any():
            log.info("x,y are counted from the %s corner.", origin)


_ADAPTERS: dict[InstanceType, type[InputAdapter]] = {
    InstanceType.IMAGE: _ImageAdapter,
    InstanceType.SLIDE: _ImageAdapter,
    InstanceType.ROW: _RowAdapter,
    InstanceType.VECTOR_FILE: _VectorFileAdapter,
}


def create_input_adapter(model: "Model", dataset: Dataset) -> InputAdapter:
    """Return the adapter from the instances of `dataset` to the input of `model`."""
    return _ADAPTERS[dataset.instance_type](model, dataset)
