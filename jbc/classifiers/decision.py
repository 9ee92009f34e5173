"""Convert calibrated probabilities into predicted classes, confidences and referrals.

Thresholds are expressed as log-odds of the positive class, because probabilities saturate in
floating point. `decide`, `to_log_odds` and `normalise_log_probs` accept NumPy or JAX arrays and
return the same array type, so these functions also work under `jax.jit`.
"""

from typing import Any, NamedTuple

import numpy as np


class Decision(NamedTuple):
    """The result of `decide`. Each field has one element per case."""

    predicted: Any
    """The index of the predicted class."""
    confidence: Any
    """The prediction's confidence, from 0 (at a decision boundary) to 1 (the maximum)."""
    refer: Any
    """Whether the confidence is below the referral threshold."""


def normalise_log_probs(logits: Any) -> Any:
    """Apply a log-softmax along the last axis.

    Args:
        logits: Unnormalised log-probabilities, [..., classes].

    Returns:
        Log-probabilities of the same shape.

    Example:
        >>> np.exp(normalise_log_probs(np.log([1.0, 3.0]))).round(2).tolist()
        [0.25, 0.75]
    """
    xp = logits.__array_namespace__()
    return logits - xp.logaddexp.reduce(logits, axis=-1, keepdims=True)


def combine_hierarchical_log_probs(
    binary_log_probs: np.ndarray, class_log_probs: np.ndarray, malignant: np.ndarray
) -> np.ndarray:
    """Distribute the probabilities of benign and malignant among the classes of each group.

    Args:
        binary_log_probs: The log-probabilities of benign and malignant, [..., 2].
        class_log_probs: The log-probabilities of all classes, [..., classes]. Only their ratios
            within each group are used.
        malignant: Whether each class is malignant, [classes].

    Returns:
        The log-probabilities of all classes under a uniform class prior, [..., classes].

    Example:
        >>> log_probs = combine_hierarchical_log_probs(
        ...     np.log([0.5, 0.5]), np.log([0.6, 0.3, 0.1]), np.array([False, True, True])
        ... )
        >>> np.exp(log_probs).round(2).tolist()
        [0.33, 0.5, 0.17]
    """
    logits = np.empty_like(class_log_probs)
    for group, in_group in enumerate((~malignant, malignant)):
        # Scores assume equally frequent classes, so a group's prior is its number of classes.
        logits[..., in_group] = (
            binary_log_probs[..., group, None]
            + np.log(in_group.sum())
            + normalise_log_probs(class_log_probs[..., in_group])
        )
    return normalise_log_probs(logits)


def to_log_odds(log_probabilities: Any) -> Any:
    """Compute the log-odds of the positive class, which is the last, against all other classes.

    Args:
        log_probabilities: The log-probabilities, [..., classes].

    Returns:
        The log-odds, [...].

    Example:
        >>> float(to_log_odds(np.log([0.5, 0.5])))
        0.0
    """
    xp = log_probabilities.__array_namespace__()
    return log_probabilities[..., -1] - xp.logaddexp.reduce(log_probabilities[..., :-1], axis=-1)


def decide(log_probabilities: Any, threshold: Any, refer_below: Any) -> Decision:
    """Predict a class for each case, and flag predictions of low confidence for referral.

    The positive (last) class is predicted if its log-odds reach `threshold`. Otherwise, the
    prediction is the negative class if there are two, and the most probable class if there are
    more. A tie is resolved in favour of the higher class index.

    Args:
        log_probabilities: The calibrated log-probabilities, [..., classes].
        threshold: The decision threshold in log-odds. An infinite value is allowed.
        refer_below: The confidence below which a case is referred.

    Returns:
        The predicted classes, their confidences and the referral flags, each of shape [...].

    Example:
        >>> decision = decide(np.log([[0.9, 0.1], [0.48, 0.52]]), threshold=0.0, refer_below=0.1)
        >>> decision.predicted.tolist(), decision.refer.tolist()
        ([0, 1], [False, True])
    """
    xp = log_probabilities.__array_namespace__()
    positive_class = log_probabilities.shape[-1] - 1
    margin = xp.tanh((to_log_odds(log_probabilities) - threshold) / 2)
    if positive_class == 1:
        predicted, confidence = (margin >= 0).astype(int), abs(margin)
    else:
        top_class = positive_class - xp.argmax(log_probabilities[..., ::-1], axis=-1)
        sorted_probabilities = xp.exp(xp.sort(log_probabilities, axis=-1))
        top_two_gap = sorted_probabilities[..., -1] - sorted_probabilities[..., -2]
        predicted = xp.where(margin >= 0, positive_class, top_class)
        confidence = xp.where(
            predicted == positive_class,
            xp.maximum(margin, top_two_gap * (top_class == positive_class)),
            xp.minimum(-margin, top_two_gap),
        )
    return Decision(predicted, confidence, confidence < refer_below)
