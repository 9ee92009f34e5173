"""`FeatureSet`: the encoder outputs for a set of cases."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from jbc.encoders.feature_keys import FeatureKey
from jbc.runtime.ragged import RaggedArray

TILER_NAME = "tiles"
"""The encoder name under which the outputs of the `Tiler` are stored."""
FEATURES = FeatureKey("features").name
"""The name of the array of named columns, to which feature selection applies.

Tabular data has only this array.
"""
BOXES = FeatureKey(TILER_NAME, "boxes").name
"""The feature name of each tile's left, top, right and bottom, [instances, 4].

The coordinates are in full-resolution pixels.
"""
WEIGHTS = FeatureKey(TILER_NAME, "weights").name
"""The feature name of each tissue tile's haematoxylin density, [instances].

The density is the tile's weight in the mean of a bag.
"""
MEMBERS = FeatureKey("bag", "members").name
"""The feature name of each instance's zero-based source image index in the bag, [instances]."""
Layout = dict[str, slice]
"""The columns that each feature occupies in a concatenated vector."""


@dataclass(frozen=True)
class FeatureSet:
    """A selection of `rows` from named arrays that have one row per case.

    Rows are copied only when a feature is read, so a large array can stay memory-mapped. If the
    cases are bags, the arrays are `RaggedArray` instances: indexing by name returns the mean of
    each bag, and `get_instances` returns the individual instances.
    """

    arrays: Mapping[str, Any]
    rows: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray | RaggedArray]) -> Self:
        """Return the feature set with every row of `arrays`."""
        return cls(arrays, np.arange(len(next(iter(arrays.values())))))

    @classmethod
    def from_table(cls, table: np.ndarray | RaggedArray) -> Self:
        """Return the feature set whose only feature is `table`, under the name `FEATURES`."""
        return cls.from_arrays({FEATURES: table})

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def __getitem__(self, name: str) -> np.ndarray:
        array = self.arrays[name]
        return (array.means if isinstance(array, RaggedArray) else array)[self.rows]

    def get_instances(self, name: str) -> RaggedArray:
        """Return the feature `name` as bags. Each row of a dense array is a bag of one instance."""
        array = self.arrays[name]
        if isinstance(array, RaggedArray):
            return array[self.rows]
        rows = self[name]
        return RaggedArray(np.ones(len(rows), int), rows, lambda bag_index: rows[bag_index, None])

    def sample_instances(self, max_count: int) -> tuple[Self, int]:
        """Sample the same number of evenly spaced instances, at most `max_count`, from every bag.

        Return a feature set with one row per sampled instance, and the number of rows per bag.
        """
        bags_by_name = {name: self.get_instances(name) for name in self.arrays}
        count = min(max_count, max(bags.sizes.max() for bags in bags_by_name.values()))
        quantiles = (np.arange(count) + 0.5) / count
        arrays = {
            name: np.concatenate([bag[(quantiles * len(bag)).astype(int)] for bag in bags])
            for name, bags in bags_by_name.items()
        }
        return self.from_arrays(arrays), int(count)

    @property
    def sizes(self) -> np.ndarray:
        """The number of instances in each bag, [n]."""
        bag_arrays = [array for array in self.arrays.values() if isinstance(array, RaggedArray)]
        return np.max([array.sizes[self.rows] for array in bag_arrays], axis=0)

    @property
    def ragged(self) -> list[str]:
        """The names of the features that are stored per instance."""
        return [name for name, array in self.arrays.items() if isinstance(array, RaggedArray)]

    def take(self, cases: np.ndarray) -> Self:
        """Return the rows that the indices or boolean mask `cases` select, without copying."""
        return replace(self, rows=self.rows[cases])

    def select(self, names: Collection[str]) -> Self:
        """Return this feature set restricted to the features in `names`."""
        arrays = {name: array for name, array in self.arrays.items() if name in names}
        return replace(self, arrays=arrays)

    @property
    def vector_names(self) -> list[str]:
        """The names of the features that form the head's input vector, with `FEATURES` last."""
        names = [name for name in self.arrays if FeatureKey.from_name(name).is_vector]
        return sorted(names, key=lambda name: name == FEATURES)

    def concatenate_vectors(self, *extra_names: str) -> tuple[np.ndarray, Layout]:
        """Return the vectors and the features `extra_names` as one array [n, D], and its layout."""
        arrays = {name: self[name] for name in (*self.vector_names, *extra_names)}
        offsets = np.cumsum([0, *(array.shape[1] for array in arrays.values())]).tolist()
        layout = {
            name: slice(start, stop)
            for name, (start, stop) in zip(arrays, pairwise(offsets), strict=True)
        }
        return np.hstack([np.empty((len(self), 0), np.float32), *arrays.values()]), layout
