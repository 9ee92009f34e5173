"""Select a subset of encoders by out-of-fold log-loss and inference time."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from scipy.special import log_softmax

from jbc import swarm

Subset = tuple[str, ...]
"""A subset of the candidate encoders, as a tuple of encoder names."""
_POPULATION_SIZE, _STEP_COUNT = 16, 16
_LOGIT_SCALES = 2.0 ** np.arange(-3, 2.5, 0.5)
# The weight of the inference time in the objective: a subset with every encoder is penalised by
# this many nats.
_TIME_WEIGHT = 0.1
# Two log-losses that differ by less than this tolerance are tied, even if the difference is
# consistent across patients.
_LOSS_TOLERANCE = 0.005


class ValidationSet(NamedTuple):
    """The out-of-fold predictions of one branch's encoders for n images."""

    logits: dict[str, np.ndarray]
    """The logits [n, classes] by encoder name. A subset's logits are the sum over its encoders."""
    labels: np.ndarray
    weights: np.ndarray
    """The class-balanced weight of each image, [n]. The weights sum to 1."""
    groups: np.ndarray

    def compute_losses(self, subset: Collection[str]) -> np.ndarray:
        """Return the log-losses [n] of the summed logits of `subset`, at the best temperature."""
        logits = np.sum([self.logits[name] for name in self.logits if name in subset], axis=0)
        logits /= np.sqrt(self.weights @ np.sum(logits**2, axis=1) + 1e-12)
        log_probs = log_softmax(np.multiply.outer(_LOGIT_SCALES, logits), axis=2)
        losses = -log_probs[:, np.arange(len(logits)), self.labels]
        return losses[np.argmin(losses @ self.weights)]

    def is_tied(self, subset: Collection[str], reference: Collection[str]) -> bool:
        """Return whether the log-loss of `subset` is statistically no worse than that of
        `reference`.

        The loss may be higher by one standard error of the paired difference, clustered by patient,
        or by `_LOSS_TOLERANCE` if the tolerance is larger.
        """
        differences = self.compute_losses(subset) - self.compute_losses(reference)
        mean_difference = self.weights @ differences
        group_errors = np.bincount(self.groups, self.weights * (differences - mean_difference))
        return bool(mean_difference <= max(float(np.linalg.norm(group_errors)), _LOSS_TOLERANCE))


class _Cost(NamedTuple):
    """The objectives of an encoder subset: two log-losses and the inference time in seconds.

    `loss` is measured on the original images, and `shifted_loss` on the domain-shifted images. The
    field names are keys of `details.json`.
    """

    loss: float
    shifted_loss: float
    seconds: float

    @property
    def total_loss(self) -> float:
        return self.loss + self.shifted_loss

    def has_lower_loss(self, other: "_Cost") -> bool:
        """Return whether either log-loss is below that of `other` by over `_LOSS_TOLERANCE`."""
        return max(other.loss - self.loss, other.shifted_loss - self.shifted_loss) > _LOSS_TOLERANCE


def select_subset(
    validation_sets: Sequence[ValidationSet],
    seconds: Mapping[str, float],
    required_names: Collection[str],
    optimizer: str,
    key: Array,
) -> dict[str, Any]:
    """Search for the subset of encoders that minimises validation log-loss and inference time.

    `seconds` maps each encoder's name to its inference time. `validation_sets` contains the
    predictions for the original and for the domain-shifted images. Every subset includes the
    encoders in `required_names`.

    In the result, "recipes" lists the Pareto front by increasing time. "best" is the one-based
    number of the subset with the lowest loss, and "recipe" is the number of the selected subset,
    which is the fastest subset that ties with the best on both validation sets.
    """
    names = tuple(seconds)
    is_required = np.isin(names, list(required_names))
    costs: dict[Subset, _Cost] = {}

    def compute_objective(position: np.ndarray) -> float:
        subset = tuple(compress(names, (position > 0.5) | is_required))
        if subset not in costs:
            loss, shifted_loss = (
                float(data.weights @ data.compute_losses(subset)) for data in validation_sets
            )
            costs[subset] = _Cost(loss, shifted_loss, sum(seconds[name] for name in subset))
        cost = costs[subset]
        return cost.total_loss + _TIME_WEIGHT * cost.seconds / sum(seconds.values())

    def describe_subset(subset: Subset) -> dict[str, Any]:
        return {"encoders": list(subset), **costs[subset]._asdict()}

    bounds = np.zeros(len(names)), np.ones(len(names))
    result = swarm.minimize(
        compute_objective,
        *bounds,
        key=key,
        optimizer=optimizer,
        population=_POPULATION_SIZE,
        steps=_STEP_COUNT,
        start=np.stack(bounds),
        host=True,
    )
    front = _find_pareto_front(costs)
    best = min(front, key=lambda subset: costs[subset].total_loss)
    is_tied = [all(data.is_tied(subset, best) for data in validation_sets) for subset in front]
    return {
        "history": result.history.tolist(),
        "start": describe_subset(names),
        "recipes": [
            {"number": number, **describe_subset(subset)} for number, subset in enumerate(front, 1)
        ],
        "best": front.index(best) + 1,
        "recipe": is_tied.index(True) + 1,
    }


def _find_pareto_front(costs: Mapping[Subset, _Cost]) -> list[Subset]:
    """Return the Pareto-optimal subsets in `costs`, sorted by increasing inference time.

    A subset is included if `has_lower_loss` is true against every faster subset in the front.
    """
    front: list[Subset] = []
    for subset in sorted(costs, key=lambda subset: costs[subset].seconds):
        if all(costs[subset].has_lower_loss(costs[faster]) for faster in front):
            front.append(subset)
    return front
