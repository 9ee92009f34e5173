"""95% confidence intervals of rates, each computed from the cases in the rate's denominator.

With one case for each patient, the Clopper-Pearson interval is used. With several cases per
patient, the case count is replaced by an effective sample size, as Korn and Graubard do for survey
proportions. No random number is drawn, so the same cases always produce the same interval.
"""

import numpy as np
from scipy import special

from jbc.evaluation.metrics import Outcomes, rescale_to_prevalence

Estimate = dict[str, float]
TAIL_PROBABILITY = 0.025
# A few errors cannot show whether errors cluster by patient. So the effective sample size includes
# a pseudo-patient of this weight, whose cases are perfectly correlated.
_PSEUDO_PATIENT_WEIGHT = 0.25


def build_estimate(value: float, low: float, high: float) -> Estimate:
    """Return an `Estimate` of the point `value` and the bounds `low` and `high`, as floats."""
    return {"value": float(value), "low": float(low), "high": float(high)}


def compute_binomial_interval(rate: float, sample_size: float) -> tuple[float, float]:
    """Return the Clopper-Pearson interval. `sample_size` need not be an integer."""
    successes, failures = sample_size * rate, sample_size * (1 - rate)
    low = special.betaincinv(successes, failures + 1, TAIL_PROBABILITY) if successes > 0 else 0.0
    high = special.betaincinv(successes + 1, failures, 1 - TAIL_PROBABILITY) if failures > 0 else 1
    return low, high


def count_distinct_cases(outcomes: Outcomes) -> float:
    """Return the number of distinct cases in `outcomes`, which has a row per case and repeat."""
    test_count = np.unique([outcomes.groups, outcomes.folds], axis=1).shape[1]
    return len(outcomes.labels) * len(np.unique(outcomes.groups)) / test_count


def estimate_rate(
    outcomes: Outcomes,
    success_mask: np.ndarray,
    denominator_mask: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> Estimate:
    """Estimate the fraction of the cases in `denominator_mask` that are in `success_mask`.

    `success_mask`, `denominator_mask` and `weights` have the shape [n]. By default every case is in
    the denominator, with the same weight.
    """
    rows = np.ones(len(success_mask), bool) if denominator_mask is None else denominator_mask
    successes, groups = success_mask[rows], outcomes.groups[rows]
    weights = np.ones(len(successes)) if weights is None else weights[rows]
    rate = np.average(successes, weights=weights)
    weights = weights / weights.sum()
    variance = np.sum(np.bincount(groups, weights * (successes - rate)) ** 2)
    # Kish's effective patient count, which is the sample size under perfect correlation.
    patient_count = 1 / np.sum(np.bincount(groups, weights) ** 2)
    prior_weight = _PSEUDO_PATIENT_WEIGHT / patient_count
    sample_size = (rate * (1 - rate) + prior_weight) / (variance + prior_weight / patient_count)
    case_count = count_distinct_cases(outcomes.take(rows))
    sample_size = np.clip(sample_size, patient_count, case_count)
    return build_estimate(rate, *compute_binomial_interval(rate, sample_size))


def estimate_accuracies(outcomes: Outcomes) -> dict[str, Estimate]:
    """Estimate the accuracy, the patient recognition rate and the balanced accuracy.

    The balanced accuracy is omitted if all cases in `outcomes` have the same label.
    """
    is_correct = outcomes.labels == outcomes.predicted
    patient_weights = 1 / np.bincount(outcomes.patients)[outcomes.patients]
    estimates = {
        "accuracy": estimate_rate(outcomes, is_correct),
        "recognition_rate": estimate_rate(outcomes, is_correct, weights=patient_weights),
    }
    recalls = [
        estimate_rate(outcomes, is_correct, outcomes.labels == label)
        for label in np.unique(outcomes.labels)
    ]
    if len(recalls) > 1:
        estimates["balanced_accuracy"] = _average_estimates(recalls)
    return estimates


def estimate_class_rates(
    outcomes: Outcomes, positive_classes: list[int], prevalence: np.ndarray | None = None
) -> dict[str, Estimate]:
    """Estimate the rates of `positive_classes` against the rest.

    A rate with an empty denominator is omitted. PPV, NPV and F1 require both positive and
    negative cases. PPV and NPV are computed at `prevalence` [classes], which defaults to the class
    frequencies in `outcomes`.
    """
    binary = outcomes.to_one_vs_rest(positive_classes)
    is_positive, is_correct = binary.labels == 1, binary.labels == binary.predicted
    estimates = {}
    for name, denominator_mask in {"recall": is_positive, "specificity": ~is_positive}.items():
        if denominator_mask.any():
            estimates[name] = estimate_rate(binary, is_correct, denominator_mask)
    if len(estimates) < 2:
        return estimates

    (weights,) = rescale_to_prevalence(outcomes, np.ones((1, len(is_positive))), prevalence)
    for name, label in {"ppv": 1, "npv": 0}.items():
        if not np.any(binary.predicted == label):
            continue
        if prevalence is None:
            estimates[name] = estimate_rate(binary, is_correct, binary.predicted == label)
        else:
            estimates[name] = _estimate_predictive_value(binary, label, weights)
    # F1 is an increasing function of the Jaccard index, which is a rate.
    jaccard = estimate_rate(binary, is_correct, is_positive | (binary.predicted == 1))
    estimates["f1"] = {key: 2 * value / (1 + value) for key, value in jaccard.items()}
    return estimates


def _average_estimates(estimates: list[Estimate]) -> Estimate:
    """Return the mean of independent `estimates`, with a combined confidence interval.

    The interval is computed by the method of variance estimates recovery (MOVER).
    """
    values, lows, highs = (
        np.array([estimate[key] for estimate in estimates]) for key in ("value", "low", "high")
    )
    mean = values.mean()
    return build_estimate(
        mean,
        mean - np.linalg.norm(values - lows) / len(values),
        mean + np.linalg.norm(highs - values) / len(values),
    )


def _estimate_predictive_value(binary: Outcomes, label: int, weights: np.ndarray) -> Estimate:
    """Estimate the predictive value of `label` by Bayes' rule, under prevalence `weights` [n]."""
    is_predicted, has_label = binary.predicted == label, binary.labels == label
    true_rate = estimate_rate(binary, is_predicted, has_label, weights)
    false_rate = estimate_rate(binary, is_predicted, ~has_label, weights)
    prior_odds = weights[has_label].sum() / weights[~has_label].sum()
    low_odds = prior_odds * _compute_ratio_lower_bound(true_rate, false_rate)
    inverse_high_odds = _compute_ratio_lower_bound(false_rate, true_rate) / prior_odds
    return build_estimate(
        np.average(has_label[is_predicted], weights=weights[is_predicted]),
        low_odds / (1 + low_odds),
        1 / (1 + inverse_high_odds),
    )


def _compute_ratio_lower_bound(numerator: Estimate, denominator: Estimate) -> float:
    """Return the MOVER lower bound of a ratio of independent rates, in Fieller's form."""
    if numerator["value"] == 0:
        return 0.0
    product = numerator["value"] * denominator["value"]
    numerator_term = numerator["low"] * (2 * numerator["value"] - numerator["low"])
    denominator_term = denominator["high"] * (2 * denominator["value"] - denominator["high"])
    discriminant = max(product**2 - numerator_term * denominator_term, 0)
    return numerator_term / (product + np.sqrt(discriminant))
