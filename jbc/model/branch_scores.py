"""The scores of a model's branches, which the score stages transform."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from jbc.classifiers.decision import normalise_log_probs, to_log_odds

RESIDUAL = "residual"
"""The name of the configured classifier's branch, which scores cases from the training site."""
ROBUST = "robust"
"""The name of the stain-invariant ridge model's branch, which scores cases from other sites."""


@dataclass(frozen=True)
class BranchScores:
    """Each branch's log-probabilities for n cases, and the branch weights of the gate."""

    log_probs: Mapping[str, np.ndarray]
    """The log-probabilities [n, labels, classes], by branch name.

    The last label is the prediction target. Out-of-fold scores include only the last label.
    """
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    """A weight [n] for each branch, set by the gate. Without a gate there is only one branch."""
    image_log_odds: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Each branch's calibrated log-odds [n] before clinical fusion, if that stage has run."""
    details: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Additional columns [n] for the table of predictions."""

    def combine(self) -> np.ndarray:
        """Return the weighted mean of the log-probabilities [n, labels, classes], normalised."""
        if not self.weights:
            return self.log_probs[RESIDUAL]
        terms = [
            weight[:, None, None] * self.log_probs[branch]
            for branch, weight in self.weights.items()
        ]
        return normalise_log_probs(np.sum(terms, axis=0))

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return a copy with `function` applied to each branch's log-probabilities."""
        log_probs = {branch: function(values) for branch, values in self.log_probs.items()}
        return replace(self, log_probs=log_probs)

    def add_details(self, **columns: np.ndarray) -> Self:
        """Return a copy with more `columns` [n] for the table of predictions."""
        return replace(self, details={**self.details, **columns})

    def to_columns(self) -> dict[str, np.ndarray]:
        """Return `details`, followed by the weight and the log-odds of each gated branch."""
        columns = dict(self.details)
        for branch, weight in self.weights.items():
            columns[f"rule_{branch}"] = weight
        for branch in self.weights:
            log_odds = to_log_odds(self.log_probs[branch][:, -1])
            columns[f"log_odds_{branch}"] = self.image_log_odds.get(branch, log_odds)
        return columns
