"""The cross-validated error of a scikit-learn estimator that is refitted per subset and fold."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

from jbc.errors import InputError
from jbc.selection.folds import Fold


@dataclass(frozen=True)
class Refitter:
    """A callable that cross-validates `estimator` on subsets of the columns of `features`.

    The estimator receives the columns unscaled and in the order of `features`. Scores are cached,
    so each distinct subset is fitted once per fold.
    """

    estimator: Any
    scorer: Callable[..., float]
    features: np.ndarray
    targets: np.ndarray
    n_jobs: int | None
    score_cache: dict[tuple[int, ...], float] = field(default_factory=dict)

    def __call__(self, subsets: list[np.ndarray], folds: list[Fold]) -> np.ndarray:
        """Return 1 − the mean score over `folds` for each of `subsets`, given as column indices."""
        keys = [tuple(sorted(subset.tolist())) for subset in subsets]
        uncached_keys = [key for key in dict.fromkeys(keys) if key not in self.score_cache]
        scores = Parallel(self.n_jobs)(
            delayed(_compute_mean_score)(
                self.estimator, self.scorer, self.features[:, key], self.targets, folds
            )
            for key in uncached_keys
        )
        self.score_cache.update(zip(uncached_keys, scores, strict=True))
        if not np.isfinite(list(self.score_cache.values())).any():
            raise InputError(
                f"scoring returned no finite score on any of the {len(folds)} folds. Reduce "
                "folds, so that every fold contains each class.",
                code="no_finite_score",
            )
        return 1 - np.array([self.score_cache[key] for key in keys])


def _compute_mean_score(
    estimator: Any,
    scorer: Callable[..., float],
    features: np.ndarray,
    targets: np.ndarray,
    folds: list[Fold],
) -> float:
    """Return the mean non-NaN score of `estimator` over `folds`, or −inf if every score is NaN."""
    scores = [
        scorer(
            clone(estimator).fit(features[train], targets[train]),
            features[validation],
            targets[validation],
        )
        for train, validation in folds
        if len(validation)
    ]
    # The AUC of a single-class fold is NaN for every subset.
    defined_scores = [score for score in scores if not np.isnan(score)]
    return float(np.mean(defined_scores)) if defined_scores else -np.inf
