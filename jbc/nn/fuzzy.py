"""The fuzzy scoring layer, after Kang et al. (doi:10.1109/TFUZZ.2020.2966163).

Rule k is "if logit k is high and every other logit is low, then class k". The formula printed in
the FS-ResNet paper assigns probability 0 to a perfect prediction. This implementation retains the
paper's centroid defuzzification, but replaces that formula with a penalty on the distance between
each class index and the centroid.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_MIN_WIDTH = 0.05
_MIN_FITTED_WIDTH = 0.1


class Rules(NamedTuple):
    """The parameters of K fuzzy rules, each with a Gaussian membership function per logit."""

    centres: Array
    """The centre of each membership function, [..., rule, logit]."""
    raw_widths: Array
    """The unconstrained membership widths before the softplus transform, [..., rule, logit]."""
    biases: Array
    """The bias of each rule's log firing strength, [..., rule]."""

    @property
    def widths(self) -> Array:
        """The standard deviation of each membership function, [..., rule, logit]."""
        return _MIN_WIDTH + jax.nn.softplus(self.raw_widths)


class FuzzyScores(NamedTuple):
    """The outputs of `FuzzyScoring` for K classes.

    Args:
        logits: The logits [..., K], centred over the classes.
        log_memberships: The log membership of each logit under each rule, [..., rule, logit].
        grade: The defuzzified class index [...]. With two classes it is the degree of malignancy.
        log_probabilities: The class log-probabilities [..., K]. Rank cases by these, because the
            probabilities saturate.

    Returns:
        A named tuple of those arrays, with the property `probabilities`.

    Example:
        >>> scores, _ = FuzzyScoring().init_with_output(jax.random.key(0), jnp.zeros((1, 4)))
        >>> scores.probabilities.round(3).tolist()
        [[0.5, 0.5]]
    """

    logits: Array
    log_memberships: Array
    grade: Array
    log_probabilities: Array

    @property
    def probabilities(self) -> Array:
        """The class probabilities, [..., K]."""
        return jnp.exp(self.log_probabilities)


def make_rules(centres: ArrayLike, widths: ArrayLike) -> Rules:
    """Build rules with `centres` [..., K, K], `widths` above 0.05, and biases of 0."""
    centres = jnp.asarray(centres)
    excess = jnp.broadcast_to(jnp.asarray(widths) - _MIN_WIDTH, centres.shape)
    raw_widths = excess + jnp.log(-jnp.expm1(-excess))  # The inverse of softplus.
    return Rules(centres, raw_widths.astype(centres.dtype), jnp.zeros_like(centres[..., 0]))


def fit_rules(logits: Array, weights: Array, width_scale: ArrayLike = 1.0) -> Rules:
    """Fit rules to the per-class mean and standard deviation of the logits.

    Args:
        logits: The logits of the training cases, [n, ..., K].
        weights: The weight of each case in each class, such as one-hot labels, [n, ..., K].
        width_scale: The ratio of a membership function's width to the standard deviation.

    Returns:
        Rules under which equal logits give equal class probabilities.
    """
    case_weights = (weights / jnp.maximum(weights.sum(0), 1e-12))[..., None]
    centres = (case_weights * logits[..., None, :]).sum(0)
    std = jnp.sqrt((case_weights * (logits[..., None, :] - centres) ** 2).sum(0))
    # For logit k, rule k must have the highest centre. Otherwise all cases whose logit lies between
    # that centre and a higher one would get the same score.
    is_diagonal = jnp.eye(logits.shape[-1], dtype=bool)
    max_other_centres = jnp.where(is_diagonal, -jnp.inf, centres).max(-2, keepdims=True)
    min_centres = max_other_centres + _MIN_FITTED_WIDTH
    centres = jnp.where(is_diagonal, jnp.maximum(centres, min_centres), centres)
    rules = make_rules(centres, jnp.maximum(std * width_scale, _MIN_FITTED_WIDTH))
    # The biases cancel the shift of the decision boundary that unequal widths would cause.
    boundary_memberships = _compute_log_memberships(jnp.zeros_like(rules.biases), rules)
    return rules._replace(biases=-boundary_memberships.mean(-1))


def _compute_log_memberships(logits: Array, rules: Rules) -> Array:
    """Return the log memberships [..., rule, logit] of `logits` [..., K] under `rules`."""
    offsets = logits[..., None, :] - rules.centres
    # The Gaussians are one-sided, because with two sides an extreme logit could flip the class.
    is_diagonal = jnp.eye(logits.shape[-1], dtype=bool)
    offsets = jnp.where(is_diagonal, offsets.clip(max=0), offsets.clip(min=0))
    return -0.5 * (offsets / rules.widths) ** 2


def compute_fuzzy_scores(
    logits: Array, rules: Rules, temperature: ArrayLike = 1.0, *, ordered: bool = False
) -> FuzzyScores:
    """Return the `FuzzyScores` of `logits` [..., K] under `rules`.

    The log firing strengths are divided by `temperature`. If `ordered` is true or there are two
    classes, each class is penalised by the distance of the class index from the grade, which is the
    defuzzified class index.
    """
    class_count = logits.shape[-1]
    logits = logits - jnp.mean(logits, -1, keepdims=True)
    log_memberships = _compute_log_memberships(logits, rules)
    strengths = (rules.biases + log_memberships.mean(-1)) / temperature
    class_indices = jnp.arange(class_count, dtype=strengths.dtype)
    grade = (jax.nn.softmax(strengths) * class_indices).sum(-1)
    if ordered or class_count == 2:
        strengths -= 0.5 * (class_indices - grade[..., None]) ** 2
    return FuzzyScores(logits, log_memberships, grade, jax.nn.log_softmax(strengths))


def compute_rule_slope(centres: np.ndarray, raw_widths: np.ndarray) -> float:
    """Return the derivative of the fuzzy log-odds with respect to the logits at the class boundary.

    `centres` and `raw_widths` are the fields of `Rules`. With more than two classes, the result is
    approximate.
    """
    widths = _MIN_WIDTH + np.logaddexp(0, raw_widths)
    return float(np.mean(abs(centres) / widths**2))


def compute_membership_curves(
    centres: np.ndarray, raw_widths: np.ndarray, biases: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample the "low" and "high" membership functions of the last class's logit, for a plot.

    Return 101 logit values, and the "low" and the "high" membership at each value.
    """
    limit = np.abs(centres).max() + 1
    logit_values = np.linspace(-limit, limit, 101)
    other_class_count = len(biases) - 1
    direction = np.append(np.full(other_class_count, -1 / other_class_count), 1)
    rules = Rules(*jax.device_put((centres, raw_widths, biases)))
    scores = jax.jit(compute_fuzzy_scores)(np.outer(logit_values, direction), rules)
    low, high = np.exp(np.asarray(scores.log_memberships)[:, [0, -1], -1]).T
    return logit_values, low, high


class FuzzyScoring(nn.Module):
    """A dense layer followed by trainable fuzzy rules on its logits.

    Args:
        num_classes: The number of classes, K.
        ordered: Whether the classes are ordinal, so that adjacent classes are more similar.
        labels: The shape of the independent labels to score, or () for a single label.
        kernel_init: The initialiser of the dense layer's kernel.

    Returns:
        When called with `features` [..., D] and an optional `temperature`, `FuzzyScores` whose
        probabilities have the shape [..., *labels, K].

    Example:
        >>> layer, features = FuzzyScoring(num_classes=3), jnp.ones((2, 8))
        >>> variables = layer.init(jax.random.key(0), features)
        >>> layer.apply(variables, features).probabilities.shape
        (2, 3)
    """

    num_classes: int = 2
    ordered: bool = False
    labels: tuple[int, ...] = ()
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, features: Array, temperature: ArrayLike = 1.0) -> FuzzyScores:
        shape = (*self.labels, self.num_classes)
        logits = nn.DenseGeneral(shape, kernel_init=self.kernel_init, name="dense")(features)
        centres = jnp.broadcast_to(2 * jnp.eye(self.num_classes) - 1, (*shape, self.num_classes))
        rules = self.param("rules", lambda _: make_rules(centres, 1.0)._asdict())
        return compute_fuzzy_scores(logits, Rules(**rules), temperature, ordered=self.ordered)


class TwoLabelHead(FuzzyScoring):
    """A multi-label head for a benign and a malignant finding, which can occur in the same breast.

    The softmax of each finding's pair of logits is equivalent to a sigmoid.

    Args:
        labels: The shape of the independent labels, by default (2,). The other arguments are those
            of `FuzzyScoring`.

    Returns:
        When called with `features` [..., D], `FuzzyScores` whose probabilities have the shape
        [..., finding, 2], with the last axis in the order (absent, present).

    Example:
        >>> scores, _ = TwoLabelHead().init_with_output(jax.random.key(0), jnp.ones((3, 8)))
        >>> scores.probabilities.shape
        (3, 2, 2)
    """

    labels: tuple[int, ...] = (2,)


def compute_label_losses(log_probabilities: Array, targets: Array) -> Array:
    """Compute the cross-entropy loss of each label.

    Args:
        log_probabilities: The class log-probabilities, [..., K].
        targets: The class indices [...], with -1 for an unknown label.

    Returns:
        The losses [...], which are 0 where the target is -1.

    Example:
        >>> log_probabilities = jnp.array([[-0.25, -1.5], [-0.25, -1.5]])
        >>> compute_label_losses(log_probabilities, jnp.array([1, -1])).tolist() == [1.5, 0]
        True
    """
    return -(jax.nn.one_hot(targets, log_probabilities.shape[-1]) * log_probabilities).sum(-1)
