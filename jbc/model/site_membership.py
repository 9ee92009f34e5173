"""The fuzzy membership of a case in the training site, from which the gate weights the branches.

Membership is computed from the residual trunk's mean activations (the site signature), which are
sensitive to stain and scanner.
"""

from dataclasses import dataclass, replace

import numpy as np

from jbc.encoders.feature_keys import FIRST_VIEW_MEANS
from jbc.model.linear_models import StainProjection, compute_principal_axes

SITE_SIGNATURE = FIRST_VIEW_MEANS
"""The name of the array [n, D] of mean trunk activations, which characterise a case's site."""
_SHRINKAGE = 0.3
_MAX_AXES, _MAX_ROWS = 256, 1024
# The quantiles of the out-of-fold distances between which the membership falls from 1 to 0.
_EDGE_QUANTILES = 0.6, 0.95


@dataclass(frozen=True)
class SiteDistribution:
    """A Gaussian with shrunk covariance over the training site's standardised mean activations."""

    mean: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    """A matrix A [D, k] such that the inverse covariance is (I - AAᵀ) / shrinkage."""
    edges: np.ndarray
    """The two log-distances between which the membership falls linearly from 1 to 0."""

    def compute_log_distance(self, signatures: np.ndarray) -> np.ndarray:
        """Return the log of the Mahalanobis distance [n] of `signatures` [n, D]."""
        standardised = (signatures.astype(float) - self.mean) * self.scale
        squares = np.sum(standardised**2, 1) - np.sum((standardised @ self.axes) ** 2, 1)
        return np.log(squares.clip(1e-9) / _SHRINKAGE) / 2


def fit_site_distribution(
    signatures: np.ndarray, training_masks: np.ndarray
) -> tuple[SiteDistribution, np.ndarray]:
    """Fit a distribution to `signatures` [n, D] in each of the `training_masks` [folds, n].

    Return the distribution of the last fold, and the out-of-fold membership of each case that
    some fold holds out.
    """
    distances = np.zeros(len(signatures))
    for training_mask in training_masks:
        site = _fit_gaussian(signatures[training_mask])
        distances[~training_mask] = site.compute_log_distance(signatures[~training_mask])
    distances = distances[~training_masks.all(0)]
    edges = np.quantile(distances, _EDGE_QUANTILES) + np.array([0, 1e-6])
    return replace(site, edges=edges), np.interp(distances, edges, (1, 0))


def compute_site_membership(site: SiteDistribution, signatures: np.ndarray) -> np.ndarray:
    """Return the membership [n] of `signatures` [n, D] in `site`, between 0 and 1."""
    return np.interp(site.compute_log_distance(signatures), site.edges, (1, 0))


def _fit_gaussian(signatures: np.ndarray) -> SiteDistribution:
    """Return a `SiteDistribution` fitted to `signatures` [n, D].

    `edges` is set to zero, because fitting the edges requires out-of-fold distances.
    """
    standardisation = StainProjection.fit(signatures)
    rows = np.linspace(0, len(signatures) - 1, min(len(signatures), _MAX_ROWS)).astype(int)
    axes, variances = compute_principal_axes(standardisation.apply(signatures[rows]), _MAX_AXES)
    # This scaling follows from the Woodbury identity.
    axes = axes * np.sqrt(variances / (variances + _SHRINKAGE))
    return SiteDistribution(standardisation.mean, standardisation.scale, axes, np.zeros(2))
