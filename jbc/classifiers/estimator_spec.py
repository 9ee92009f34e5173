"""The interface of a classifier that is fitted on feature vectors in one call."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jbc import swarm
from jbc.config.classifier import ClassifierOptions

State = dict[str, np.ndarray]
"""The fitted parameters of an estimator, which a run saves."""


class TrainingSample(NamedTuple):
    """The training rows of an estimator, with at least one row of every class."""

    vectors: np.ndarray
    """The standardised features, [n, D]."""
    labels: np.ndarray
    """The class indices, [n]."""
    weights: np.ndarray
    """The sample weights that balance the classes, [n]."""
    groups: np.ndarray
    """The indices of the patients or clusters that no split may divide, [n]."""

    @property
    def classes(self) -> int:
        """The number of classes."""
        return int(self.labels.max()) + 1


class EstimatorSpec(NamedTuple):
    """The functions that define a classifier, for registration in `HEADS`.

    Args:
        fit: Maps a training sample, the options and a random key to a state.
        apply: Maps a fitted state and vectors [n, D] to logits [n, classes].
        space: The search space of the tunable options, if there are any.

    Example:
        >>> def fit(sample, options, key):
        ...     return {"bias": np.log(np.bincount(sample.labels))}
        >>> def apply(state, vectors):
        ...     return np.tile(state["bias"], (len(vectors), 1))
        >>> EstimatorSpec(fit, apply).space is None
        True
    """

    fit: Callable[[TrainingSample, ClassifierOptions, Array], State]
    apply: Callable[[State, np.ndarray], np.ndarray]
    space: swarm.Space | None = None


def expand_binary_logits(logits: np.ndarray) -> np.ndarray:
    """Prepend a zero logit to binary log-odds [..., 1]. Return other `logits` unchanged."""
    if logits.shape[-1] != 1:
        return logits
    return np.concatenate([np.zeros_like(logits), logits], axis=-1)
