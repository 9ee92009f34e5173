"""Calibrate a head's out-of-fold scores to probabilities, and choose the decision thresholds.

Heads weight the classes equally. Calibration first corrects the scores under that weighting, and
then shifts the scores to the prevalence at which the model will be used.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from jbc.classifiers.cases import TEMPERATURES, Cases
from jbc.classifiers.decision import decide, normalise_log_probs, to_log_odds
from jbc.classifiers.patients import PatientPooling, choose_pooling, pool_patients
from jbc.classifiers.thresholds import compute_balanced_threshold, compute_sensitivity_threshold
from jbc.config.decision import DecisionOptions

# The standard deviations of the priors on the slope and the offsets, whose means are 1 and 0.
# With few patients, an unregularised fit would add more error than it removes.
_SLOPE_STD, _OFFSET_STD = 0.3, 0.3
_MIN_SLOPE = 0.1
_MIN_VARIANCE_RATIO = 0.01


class Population(NamedTuple):
    """A model's assumptions about the cases that it scores.

    All folds share one `Population`, so that the scores of different folds are comparable.
    """

    prevalence: np.ndarray
    """The fraction [labels, classes] of the cases in each class."""
    pooling: PatientPooling
    malignant: np.ndarray
    """Whether each class is malignant, [classes]. All false if any diagnosis is unknown."""

    @classmethod
    def from_cases(cls, cases: Cases, malignant: np.ndarray, options: DecisionOptions) -> Self:
        """Return the population of the training `cases`, with the prevalence and pooling resolved.

        `options` provides `decision.prevalence` and `decision.patients`.
        """
        counts = (cases.targets[..., None] == np.arange(cases.classes)).sum(0).clip(min=0.5)
        if options.prevalence == "equal":
            counts = np.ones_like(counts)
        pooling = options.patients
        if pooling == "auto":
            pooling = choose_pooling(cases.labels == cases.classes - 1, cases.patients)
        population = cls(counts / counts.sum(1, keepdims=True), pooling, malignant)
        if isinstance(options.prevalence, str):
            return population
        return population.replace_prevalence(options.prevalence)

    def replace_prevalence(self, prevalence: float) -> Self:
        """Return a copy in which the positive class has the given `prevalence`.

        The other classes are rescaled by a common factor, so that the fractions sum to 1.
        """
        fractions = self.prevalence.copy()
        negative_fractions = self.prevalence[-1, :-1]
        fractions[-1, :-1] = negative_fractions * (1 - prevalence) / negative_fractions.sum()
        fractions[-1, -1] = prevalence
        return self._replace(prevalence=fractions)

    @property
    def log_odds(self) -> float:
        """The prior log-odds of the positive class."""
        return float(special.logit(self.prevalence[-1, -1]))


@dataclass(frozen=True)
class Calibration:
    """An affine map of log-probabilities, with the decision and referral thresholds."""

    slope: np.ndarray
    """The factor that multiplies each label's log-probabilities, [labels]."""
    offsets: np.ndarray
    """The logit offsets [labels, classes], which include each class's log-prevalence."""
    threshold: float
    """The minimum log-odds of a positive case. If infinite, the most probable class is used."""
    patient_threshold: float
    """The minimum pooled log-odds at which a patient is predicted to be positive."""
    refer_below: float
    """The confidence below which a case is referred."""

    def apply(self, log_probs: np.ndarray) -> np.ndarray:
        """Return the calibrated form of a head's `log_probs` [n, labels, classes]."""
        return normalise_log_probs(self.slope[:, None] * log_probs + self.offsets)

    def compose(self, correction: "Calibration", prevalence: np.ndarray) -> "Calibration":
        """Return the map that applies `self`, removes `prevalence`, and applies `correction`."""
        balanced_offsets = self.offsets - np.log(prevalence)
        offsets = correction.slope[:, None] * balanced_offsets + correction.offsets
        return replace(correction, slope=correction.slope * self.slope, offsets=offsets)

    def shift(self, log_odds: float) -> Self:
        """Return a copy with `log_odds` added to the positive-class offset and both thresholds."""
        offsets = self.offsets.copy()
        offsets[-1, -1] += log_odds
        return replace(
            self,
            offsets=offsets,
            threshold=self.threshold + log_odds,
            patient_threshold=self.patient_threshold + log_odds,
        )


def fit_calibration(
    log_probs: np.ndarray,
    cases: Cases,
    population: Population,
    options: DecisionOptions,
    offset_std: float = _OFFSET_STD,
) -> tuple[Calibration, bool]:
    """Fit a calibration to the out-of-fold `log_probs` [n, classes] of the last label of `cases`.

    Return the calibration, and whether there are enough patients to assure `options.sensitivity`.
    `offset_std` is the standard deviation of the prior on the offsets.
    """
    patients = np.unique(cases.patients, return_inverse=True)[1]
    slope, offsets = np.ones(len(population.prevalence)), np.log(population.prevalence)
    slope[-1], correction = _fit_slope_and_offsets(log_probs, cases.labels, patients, offset_std)
    offsets[-1] += correction
    calibrated = normalise_log_probs(slope[-1] * log_probs + offsets[-1])

    is_positive, is_sensitivity_assured = cases.labels == cases.classes - 1, False
    # Sensitivity plus specificity is highest where a calibrated score equals the prevalence.
    threshold = population.log_odds if cases.classes == 2 else np.inf
    if options.sensitivity and is_positive.any():
        threshold, is_sensitivity_assured = compute_sensitivity_threshold(
            to_log_odds(calibrated), is_positive, cases.groups, options.sensitivity
        )
    patient_threshold = threshold
    if population.pooling == "max" and np.isfinite(threshold) and is_positive.any():
        patient_threshold = _fit_max_pooling_threshold(
            calibrated, is_positive, patients, options.sensitivity, threshold
        )
    confidence = decide(calibrated, threshold, 0).confidence
    refer_below = float(np.quantile(confidence, options.referral)) if options.referral else 0.0
    calibration = Calibration(slope, offsets, threshold, patient_threshold, refer_below)
    return calibration, is_sensitivity_assured


def _fit_max_pooling_threshold(
    log_probs: np.ndarray,
    is_positive: np.ndarray,
    patients: np.ndarray,
    target_sensitivity: float,
    case_threshold: float,
) -> float:
    """Return the decision threshold for the maximum log-odds over a patient's cases.

    The result differs from `case_threshold`, because the maximum of many scores is high even for a
    negative patient.
    """
    max_log_odds = to_log_odds(pool_patients(log_probs, patients, "max"))
    is_positive_patient = np.bincount(patients, is_positive) > 0
    if target_sensitivity:
        patient_indices = np.arange(len(is_positive_patient))
        threshold, _ = compute_sensitivity_threshold(
            max_log_odds, is_positive_patient, patient_indices, target_sensitivity
        )
        return threshold
    if is_positive.all():
        return case_threshold
    negative_log_odds = max_log_odds[~is_positive_patient]
    if is_positive_patient.all():
        # Each patient's negative cases then substitute for a negative patient.
        substitutes = np.unique(patients[~is_positive], return_inverse=True)[1]
        negative_log_odds = to_log_odds(pool_patients(log_probs[~is_positive], substitutes, "max"))
    return compute_balanced_threshold(max_log_odds[is_positive_patient], negative_log_odds)


def _compute_initial_slope(log_probs: np.ndarray, patient_count: int) -> float:
    """Return a slope of at most 1 that limits the median odds to `(patient_count + 1) ** 2`.

    If no out-of-fold prediction is wrong, the likelihood alone does not bound the scores.
    """
    second_highest, highest = np.sort(log_probs, axis=1)[:, -2:].T
    median_margin, max_margin = np.median(highest - second_highest), 2 * np.log(patient_count + 1)
    return float(max_margin / max(median_margin, max_margin))


def _compute_balanced_weights(labels: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Return weights [n] that balance the classes, and the patients within each class.

    The weights sum to the effective number of patients under that weighting.
    """
    labels = np.unique(labels, return_inverse=True)[1]
    pairs = patients * (labels.max() + 1) + labels
    weights = 1 / np.bincount(pairs)[pairs]
    patient_counts = np.bincount(labels, weights)
    weights /= patient_counts[labels]
    return weights * weights.sum() / np.sum(1 / patient_counts)


def _fit_slope_and_offsets(
    log_probs: np.ndarray, labels: np.ndarray, patients: np.ndarray, offset_std: float
) -> tuple[float, np.ndarray]:
    """Return the slope and the offsets [classes] that calibrate `log_probs` [n, classes].

    The outer folds' test scores are pooled, so the slope and offsets must not depend on which
    patients a fold tests. With weak scores, an unconstrained fit has two such dependencies, which
    would give uninformative scores an AUC below chance:

    - The fitted slope is largest in the fold whose test patients contradict the other patients.
      The slope therefore has a lower bound. Calibrated log-odds have a standard deviation of about
      the distance between the classes, and are scaled to at least that distance's standard error.
    - An overfitted head favours the class with more training patients, which is the rarer class
      in its test subset. The offsets must remove that bias, so the offset prior is widened.
    """
    weights = _compute_balanced_weights(labels, patients)
    logits = log_probs - log_probs.mean(1, keepdims=True)
    mean_logits = np.average(logits, axis=0, weights=weights)
    logits = logits - mean_logits
    # With two classes, this is the standard deviation of the log-odds.
    std = np.sqrt(2 * np.average(logits.var(1, ddof=1), weights=weights))
    min_std = 2 / np.sqrt(weights.sum())
    # The minimum slope is capped at the largest temperature, because the scores may be constant.
    min_slope = min_std / max(std, min_std / float(TEMPERATURES[-1]))
    initial_slope = _compute_initial_slope(log_probs, patients.max() + 1)
    gain = max(initial_slope, min_slope)
    shift = (initial_slope - gain) * mean_logits

    # The weights fix the class totals. The variance of the offsets is therefore the variance that
    # the likelihood implies, multiplied by the ratio of the probabilities' variance to the labels'
    # variance.
    probabilities = special.softmax(gain * logits, axis=1)
    deviations = probabilities - np.average(probabilities, axis=0, weights=weights)
    label_variance = 1 - 1 / log_probs.shape[1]
    variance_ratio = np.average(np.sum(deviations**2, 1), weights=weights) / label_variance
    offset_std /= np.sqrt(max(variance_ratio, _MIN_VARIANCE_RATIO))
    min_factor = max(_MIN_SLOPE, min_slope / gain)
    factor, offsets = _fit_scaling(
        gain * log_probs + shift, labels, weights, offset_std, min_factor
    )
    return gain * factor, offsets + factor * shift


def _fit_scaling(
    logits: np.ndarray, labels: np.ndarray, weights: np.ndarray, offset_std: float, min_slope: float
) -> tuple[float, np.ndarray]:
    """Return the maximum a posteriori slope and offsets [classes] under the case `weights` [n]."""
    from scipy.optimize import minimize

    # The offset of a class without cases stays 0, because fitting would drive the probability of
    # that class to 0.
    offsets = np.zeros(logits.shape[1])
    present_classes, labels = np.unique(labels, return_inverse=True)
    logits, class_count = logits[:, present_classes], len(present_classes)
    one_hot = np.eye(class_count)[labels]
    prior_stds = np.append(_SLOPE_STD, np.full(class_count, offset_std))

    def compute_loss_and_gradient(changes: np.ndarray) -> tuple[float, np.ndarray]:
        log_probs = special.log_softmax((1 + changes[0]) * logits + changes[1:], axis=1)
        errors = weights[:, None] * (np.exp(log_probs) - one_hot)
        gradient = np.append(np.sum(errors * logits), errors.sum(0))
        penalty = np.sum((changes / prior_stds) ** 2) / 2
        loss = penalty - weights @ np.sum(one_hot * log_probs, axis=1)
        return loss, gradient + changes / prior_stds**2

    bounds = [(min_slope - 1, np.inf)] + [(-np.inf, np.inf)] * class_count
    result = minimize(compute_loss_and_gradient, np.zeros(class_count + 1), jac=True, bounds=bounds)
    offsets[present_classes] = result.x[1:]
    return 1 + result.x[0], offsets
