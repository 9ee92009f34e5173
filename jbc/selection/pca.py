"""Principal component analysis (PCA), and PSOWNN's detection of outliers within each class."""

import numpy as np
from pydantic import Field
from scipy import special

from jbc.options import Options

_OUTLIER_COMPONENT_COUNT = 5
_OUTLIER_TAIL_PROBABILITY = 0.01


class ReductionOptions(Options):
    eigen_images: float = Field(
        0.0,
        ge=0,
        le=1,
        description="Add eigen-image coefficients (principal components of 64×64 thumbnails) that "
        "explain this fraction of the thumbnails' variance. 0 adds no coefficients.",
    )
    pca: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The fraction of the variance that PCA retains. 0 disables PCA.",
    )
    outliers: float = Field(
        0.0,
        ge=0,
        le=0.25,
        description="The maximum fraction of a class's training images to drop as outliers.",
    )


def compute_pca_axes(table: np.ndarray, variance_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal axes [columns, k] of `table`, and the variance [k] along each axis.

    k is the smallest number of axes that explain `variance_fraction` of the variance. The largest
    loading of each axis is positive. A constant `table` [n, columns] has no axes.
    """
    from sklearn.decomposition import PCA  # The import takes a second, so it is deferred.

    if not np.ptp(table, axis=0).any():
        return np.zeros((table.shape[1], 0)), np.zeros(0)
    pca = PCA(svd_solver="full").fit(table.astype(float))
    cumulative_fractions = np.cumsum(pca.explained_variance_ratio_)
    count = np.searchsorted(cumulative_fractions, variance_fraction - 1e-9) + 1
    return pca.components_[:count].T, pca.explained_variance_[:count]


def find_outliers(vectors: np.ndarray, labels: np.ndarray, max_fraction: float) -> np.ndarray:
    """Return a mask [n] of the outliers among `vectors` [n, D], at most `max_fraction` of a class.

    An outlier's squared Mahalanobis distance in its class's leading components exceeds the 99th
    percentile of the chi-squared distribution. The most distant rows are marked first.
    """
    is_outlier = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        axes, variances = compute_pca_axes(vectors[rows], 1)
        axes, variances = axes[:, :_OUTLIER_COMPONENT_COUNT], variances[:_OUTLIER_COMPONENT_COUNT]
        components = (vectors[rows] - vectors[rows].mean(0)) @ axes
        distances = np.sum(components**2 / variances, axis=1)
        furthest = np.argsort(-distances)[: int(max_fraction * len(rows))]
        limit = special.chdtri(len(variances), _OUTLIER_TAIL_PROBABILITY)
        is_outlier[rows[furthest]] = distances[furthest] > limit
    return is_outlier
