"""The fitted affine map from a case's features to the input vector of a head."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from jbc.encoders.feature_set import FeatureSet, Layout

# Clipping stops a column that was almost constant in training from dominating on a new case.
_MAX_ABSOLUTE_VALUE = 10.0


class Scaling(NamedTuple):
    """A transform that concatenates and centres features, then standardises or projects them."""

    layout: Mapping[str, np.ndarray] = {}
    """The start and stop column of each feature array in the concatenated vector."""
    mean: np.ndarray = np.zeros(0, np.float32)
    scale: np.ndarray = np.zeros(0, np.float32)
    """The reciprocal standard deviations [D], or a projection matrix [D, components]."""

    @classmethod
    def fit(cls, features: FeatureSet) -> Self:
        """Return a scaling that standardises `features`, with scale 0 for constant columns."""
        vectors, layout = features.concatenate_vectors()
        mean, std = vectors.mean(0, dtype=np.float64), vectors.std(0, dtype=np.float64)
        rounding_error = 8 * np.finfo(vectors.dtype).eps * np.abs(mean)
        scale = 1 / np.where(std > rounding_error + 1e-30, std, np.inf)
        return cls.from_layout(layout, mean.astype(vectors.dtype), scale.astype(np.float32))

    @classmethod
    def from_layout(cls, layout: Layout, mean: np.ndarray, scale: np.ndarray) -> Self:
        """Build a scaling, converting the slices of `layout` to arrays that a run can save."""
        bounds = {name: np.array([columns.start, columns.stop]) for name, columns in layout.items()}
        return cls(bounds, mean, scale)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Return the `Scaling` in a head's `state`, or an empty `Scaling` if the key is absent.

        A saved run omits a scaling that has no columns.
        """
        return cls(**state.get("scaling", {}))

    @property
    def projects(self) -> bool:
        """Whether `scale` is a projection matrix."""
        return self.scale.ndim == 2

    def apply(self, features: FeatureSet) -> np.ndarray:
        """Return the scaled vectors, float32 [n, D].

        A feature that is absent from `features` is imputed with the training mean. Features that
        the head ignores are not extracted.
        """
        centred = np.zeros((len(features), len(self.mean)), self.mean.dtype)
        for name in self.layout:
            if name in features:
                columns = self.get_slice(name)
                centred[:, columns] = features[name] - self.mean[columns]
        vectors = centred @ self.scale if self.projects else centred * self.scale
        return vectors.clip(-_MAX_ABSOLUTE_VALUE, _MAX_ABSOLUTE_VALUE).astype(np.float32)

    def get_slice(self, name: str) -> slice:
        """Return the columns of the feature `name`, or an empty slice if `layout` lacks `name`."""
        return slice(*self.layout.get(name, (0, 0)))

    def get_source_features(self, column_mask: np.ndarray) -> frozenset[str]:
        """Return the names of the features on which the output columns in `column_mask` depend."""
        return frozenset(
            name for name in self.layout if self.projects or column_mask[self.get_slice(name)].any()
        )
