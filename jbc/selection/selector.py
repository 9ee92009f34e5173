"""Swarm feature selection as a scikit-learn transformer."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_regressor
from sklearn.feature_selection import SelectorMixin
from sklearn.metrics import check_scoring
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jbc.errors import InputError
from jbc.selection.options import SelectionOptions
from jbc.selection.refitting import Refitter
from jbc.selection.search import select_features

_DEFAULT = SelectionOptions()
# A regression target is binned at these quantiles for the filter, the prior and the folds.
_QUARTILES = (0.25, 0.5, 0.75)


def _assign_quartiles(targets: np.ndarray) -> np.ndarray:
    """Return the quartile index, from 0 to 3, of each of the regression `targets`."""
    edges = np.quantile(targets, _QUARTILES)
    # If all edges equal the maximum, side="left" would assign every target to one bin.
    return np.searchsorted(edges, targets, "right" if edges[0] == targets.max() else "left")


class SwarmSelector(SelectorMixin, BaseEstimator):
    """A scikit-learn transformer that selects features with `select_features`.

    `SelectionOptions` describes the parameters from `optimizer` to `vote` in more detail.

    Args:
        optimizer: One of `jbc.swarm.OPTIMIZERS`, or "none" to apply only the correlation filter.
        classifier: "ridge" or "knn", the classifier whose cross-validated error is minimised.
        population: The number of subsets evaluated in each step.
        steps: The number of optimiser steps.
        scc: The absolute correlation at which the filter removes a redundant feature.
        folds: The number of grouped cross-validation folds.
        repeats: The number of repetitions of the cross-validation.
        smooth: Whether to use a continuous surrogate of the 0-1 loss.
        penalty: The L2 penalty of the ridge classifier.
        neighbors: The number of neighbours of the k-NN classifier.
        size_weight: The weight of the fraction of selected features in the cost.
        max_share: The maximum fraction of features to select; 0 chooses it automatically.
        prior: The feature ranking for the initial population: "auto", "ridge", "relief" or "none".
        vote: Whether to select the most frequently used features instead of the best subset.
        estimator: A scikit-learn classifier or regressor that replaces `classifier`. It is refitted
            for every subset and fold, which is much slower.
        scoring: The scorer of `estimator`; a subset's error is 1 − its score. The default is
            balanced accuracy for a classifier and R² for a regressor.
        n_jobs: The number of processes that fit `estimator`.
        random_state: A seed or a `numpy.random.RandomState`.

    Attributes:
        support_: The boolean mask [d] of the selected features.
        uncorrelated_: `Selection.uncorrelated` of the fitted search.
        history_: `Selection.history` of the fitted search.
        front_: `Selection.front` of the fitted search.
        votes_: `Selection.votes` of the fitted search.

    Example:
        >>> import numpy as np
        >>> from jbc import selection
        >>> X = np.random.default_rng(0).normal(size=(60, 4))
        >>> selector = selection.SwarmSelector(max_share=0.25, steps=5, random_state=0)
        >>> selector.fit(X, X[:, 2] > 0).get_support().tolist()
        [False, False, True, False]
    """

    def __init__(
        self,
        optimizer: str = _DEFAULT.optimizer,
        *,
        classifier: str = _DEFAULT.classifier,
        population: int = _DEFAULT.population,
        steps: int = _DEFAULT.steps,
        scc: float = _DEFAULT.scc,
        folds: int = _DEFAULT.folds,
        repeats: int = _DEFAULT.repeats,
        smooth: bool = _DEFAULT.smooth,
        penalty: float = _DEFAULT.penalty,
        neighbors: int = _DEFAULT.neighbors,
        size_weight: float = _DEFAULT.size_weight,
        max_share: float = _DEFAULT.max_share,
        prior: str = _DEFAULT.prior,
        vote: bool = _DEFAULT.vote,
        estimator: Any = None,
        scoring: str | Callable[..., float] | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.optimizer = optimizer
        self.classifier = classifier
        self.population = population
        self.steps = steps
        self.scc = scc
        self.folds = folds
        self.repeats = repeats
        self.smooth = smooth
        self.penalty = penalty
        self.neighbors = neighbors
        self.size_weight = size_weight
        self.max_share = max_share
        self.prior = prior
        self.vote = vote
        self.estimator = estimator
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Run the feature search.

        Args:
            X: The features [n, d].
            y: The class labels [n], or the targets if `estimator` is a regressor.
            groups: The patient id of each row, [n]. By default every row is a separate patient.

        Returns:
            The fitted selector.
        """
        options = self._build_options()
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        features, targets = validate_data(self, X, y, ensure_min_samples=2)
        is_regression = self.estimator is not None and is_regressor(self.estimator)
        if is_regression:
            labels = _assign_quartiles(targets)
        else:
            check_classification_targets(targets)
            labels = targets
        if len(np.unique(labels)) < 2:
            raise InputError(
                "Feature selection requires at least two classes, but y contains only one class in "
                f"{len(labels)} rows.",
                code="single_class",
            )
        refitter = None
        if self.estimator is not None and options.optimizer != "none":
            fit_count = options.population * options.steps * options.folds * options.repeats
            warnings.warn(
                f"Selecting with an estimator is slow, because it is fitted up to {fit_count:,} "
                'times. With estimator=None, classifier="ridge" or "knn" evaluates a whole '
                "population in one call.",
                stacklevel=2,
            )
            scoring = self.scoring or ("r2" if is_regression else "balanced_accuracy")
            scorer = check_scoring(self.estimator, scoring)
            refitter = Refitter(self.estimator, scorer, features, targets, self.n_jobs)
        groups = np.arange(len(labels)) if groups is None else groups
        result = select_features(features, labels, groups, options, jax.random.key(seed), refitter)
        self.support_ = result.mask
        self.uncorrelated_ = result.uncorrelated
        self.history_ = result.history
        self.front_ = result.front
        self.votes_ = result.votes
        return self

    def _build_options(self) -> SelectionOptions:
        """Return the selector's parameters as validated `SelectionOptions`."""
        parameters = self.get_params(deep=False)
        for name in ("optimizer", "classifier"):
            if hasattr(parameters[name], "fit"):
                raise InputError(
                    f"{name} must be a string, not {parameters[name]!r}. "
                    "Pass a scikit-learn estimator as estimator=.",
                    code="misplaced_estimator",
                )
        if self.estimator is None and self.scoring is not None:
            raise InputError(
                f"scoring={self.scoring!r} requires estimator=. "
                "The ridge and k-NN classifiers always use the balanced error.",
                code="scoring_without_estimator",
            )
        if self.estimator is not None and self.prior == "auto":
            # A linear ranking would miss the features that only a non-linear estimator can use.
            parameters["prior"] = "relief"
        fields = SelectionOptions.model_fields
        return SelectionOptions(**{name: parameters[name] for name in parameters if name in fields})

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
