"""Top-k pooling: a linear instance score for each class, averaged over a bag's k highest.

The direction of the score is fitted by alternation, as in MI-SVM: select each bag's top instances,
then subtract the class means of the selected instances. This needs no gradients and no padding.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jbc.model.linear_models import Whitening
from jbc.model.mil.sample import InstanceSample

FRACTIONS = (0.1, 0.02, 0.002)
"""The values of k, as fractions of the bag's size, among which the inner folds choose."""
# The fraction starts large, so that a poor direction still selects some informative instances.
_SAMPLE_FRACTIONS = np.geomspace(0.2, 0.02, 16)
_AVERAGING_STEP = 13
_REFINEMENT_FRACTIONS = (0.01, 0.005)


@dataclass(frozen=True)
class TopKScorer:
    """A top-k pooling model, which averages linear class scores over a bag's k top instances."""

    kind: ClassVar[str] = "top-k"

    kernel: np.ndarray
    """The weights that map an instance to its class scores, [D, classes]."""
    bias: np.ndarray
    mean: np.ndarray
    """The mean of the training instances, [D]."""
    fraction: float
    """The value of k, as a fraction of the bag's size."""

    def score_instances(self, instances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores [N, classes] of `instances` [N, D], and weights of the same shape."""
        scores = instances @ self.kernel + self.bias
        return scores, compute_top_k_weights(scores, self.fraction)


def compute_top_k_weights(scores: np.ndarray, fraction: float) -> np.ndarray:
    """Return weights [N, M] that average the highest `fraction` of each column of `scores`."""
    count = int(np.clip(np.ceil(fraction * len(scores) - 1e-6), 1, len(scores)))
    is_top = scores >= np.partition(scores.T, -count)[:, -count]
    return is_top / is_top.sum(0, dtype=np.float32)


def fit_directions(sample: InstanceSample, contrasts: np.ndarray) -> np.ndarray:
    """Return unit directions [D, folds, classes] in the whitened space of `sample`.

    `contrasts` [bags, folds, classes] sum to 1 over the bags of a class, and to -1 over the others.
    """
    bags, weights = sample.bags, contrasts.reshape(len(contrasts), -1)
    moments = np.stack([_compute_third_moment(bag) for bag in bags], axis=1)
    directions = _normalise(moments @ weights)
    for step, fraction in enumerate(_SAMPLE_FRACTIONS):
        class_difference = _compute_class_difference(bags, directions, weights, fraction)
        directions = _update_directions(directions, class_difference)
        if step == _AVERAGING_STEP:
            # The final fold has no validation score, so its direction starts from the mean of all
            # folds. This prevents convergence to a different optimum from the validated folds.
            by_fold = directions.reshape(-1, *contrasts.shape[1:])
            by_fold[:, -1] = _normalise(by_fold.sum(1))
            directions = by_fold.reshape(directions.shape)
    return directions.reshape(-1, *contrasts.shape[1:])


def refine_directions(
    read_bags: Callable[[], Iterable[np.ndarray]],
    whitening: Whitening,
    directions: np.ndarray,
    contrasts: np.ndarray,
) -> np.ndarray:
    """Return `directions` after further iterations of `fit_directions` on the complete bags.

    A subsampled bag may lack the informative instances.
    """
    shape, weights = directions.shape, contrasts.reshape(len(contrasts), -1)
    directions = directions.reshape(len(directions), -1)
    for fraction in _REFINEMENT_FRACTIONS:
        kernel = whitening.matrix @ directions
        class_difference = _compute_class_difference(read_bags(), kernel, weights, fraction)
        directions = _update_directions(directions, whitening.matrix.T @ class_difference)
    return directions.reshape(shape)


def _compute_third_moment(bag: np.ndarray) -> np.ndarray:
    """Return a skewness vector [D] of `bag` [N, D].

    The vector points towards the outlying instances, which have little effect on the mean.
    """
    centred = bag - bag.mean(0)
    return np.einsum("ij,ij->i", centred, centred) @ centred / len(bag)


def _compute_class_difference(
    bags: Iterable[np.ndarray], directions: np.ndarray, weights: np.ndarray, fraction: float
) -> np.ndarray:
    """Return the sum [D, M] of the bags' mean top instances, weighted by `weights` [bags, M].

    A bag's top instances are the `fraction` with the highest projections onto each of
    `directions` [D, M].
    """
    total = np.zeros_like(directions)
    for bag, bag_weights in zip(bags, weights, strict=True):
        total += bag.T @ (compute_top_k_weights(bag @ directions, fraction) * bag_weights)
    return total


def _update_directions(directions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return `directions` [D, M] rotated halfway towards `targets`, to average out noise.

    The noise arises from instance selection. If a target has a negative component along the
    corresponding direction, that component is reflected, so that the two vectors cannot cancel.
    """
    negative_projections = np.minimum(np.sum(targets * directions, 0), 0)
    return _normalise(directions + _normalise(targets - 2 * negative_projections * directions))


def _normalise(directions: np.ndarray) -> np.ndarray:
    return directions / (np.linalg.norm(directions, axis=0) + 1e-30)
