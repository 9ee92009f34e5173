"""Read the instances of the training bags from disk, and load a bounded sample into memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from jbc.encoders.feature_set import FeatureSet
from jbc.model.linear_models import StainProjection, Whitening
from jbc.runtime.threads import raise_if_cancelled

FitProjection = Callable[[np.ndarray], StainProjection]
"""A function that fits a standardisation, and any stain directions, to vectors [n, D]."""
_MAX_SAMPLE_VALUES = 2**27
_MAX_COVARIANCE_ROWS = 2**15
_CHUNK_SIZE = 2**13


def iterate_bags(features: FeatureSet, names: Sequence[str]) -> Iterator[np.ndarray]:
    """Yield each bag's float32 instances [N, D], with the arrays `names` concatenated."""
    for arrays in zip(*(features.get_instances(name) for name in names), strict=True):
        raise_if_cancelled()
        instances = np.hstack(arrays) if len(arrays) > 1 else arrays[0]
        yield instances.astype(np.float32, copy=False)


@dataclass(frozen=True)
class InstanceSample:
    """Whitened instances of all bags. The largest bags are subsampled to bound the memory."""

    rows: np.ndarray
    """The instances [sum(sizes), D], ordered by bag."""
    sizes: np.ndarray
    whitening: Whitening
    is_complete: bool
    """Whether no bag was subsampled."""

    @classmethod
    def draw(
        cls,
        features: FeatureSet,
        names: Sequence[str],
        rng: np.random.Generator,
        fit_projection: FitProjection,
    ) -> Self:
        """Return a whitened random sample of the instances in the arrays `names` of `features`."""
        full_sizes = features.get_instances(names[0]).sizes
        width = sum(features.get_instances(name).means.shape[1] for name in names)
        max_size = compute_max_bag_size(full_sizes, _MAX_SAMPLE_VALUES // width)
        sizes = np.minimum(full_sizes, max_size)
        rows = np.empty((sizes.sum(), width), np.float32)
        bags = iterate_bags(features, names)
        for destination, bag in zip(_split_bags(rows, sizes), bags, strict=True):
            destination[:] = bag[rng.choice(len(bag), len(destination), replace=False)]
        covariance_rows = rows[:: math.ceil(len(rows) / _MAX_COVARIANCE_ROWS)]
        whitening = Whitening.fit(covariance_rows, fit_projection(covariance_rows))
        for chunk in np.split(rows, range(_CHUNK_SIZE, len(rows), _CHUNK_SIZE)):
            chunk[:] = (chunk - whitening.mean) @ whitening.matrix
        return cls(rows, sizes, whitening, bool((sizes == full_sizes).all()))

    @property
    def bags(self) -> list[np.ndarray]:
        """A view of `rows` for each bag."""
        return _split_bags(self.rows, self.sizes)


def compute_max_bag_size(sizes: np.ndarray, max_total: int) -> int:
    """Return the largest bag-size limit at which the clipped `sizes` sum to at most `max_total`."""
    sorted_sizes = np.sort(sizes)
    smaller_totals = np.cumsum(sorted_sizes) - sorted_sizes
    remaining_counts = np.arange(len(sizes), 0, -1)
    return max(1, int(np.max((max_total - smaller_totals) // remaining_counts)))


def _split_bags(rows: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, np.cumsum(sizes)[:-1])
