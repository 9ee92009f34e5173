"""Choose decision thresholds from out-of-fold scores."""

import numpy as np
from scipy import special

# The confidence level at which a target sensitivity is met. The level exceeds the documented 90%,
# because the final model differs slightly from the inner folds' models.
_CONFIDENCE_LEVEL = 0.95
# The target must also hold in a test subset, which has about this fraction of the fitted patients.
_TEST_COHORT_FRACTION = 0.25


def compute_balanced_threshold(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Return a decision threshold that approximately maximises Youden's index.

    The result is the median of the thresholds whose index is within sampling noise of the maximum.
    """
    values = np.union1d(positive_scores, negative_scores)
    thresholds = np.append(values[0], (values[:-1] + values[1:]) / 2)
    miss_rate = np.searchsorted(np.sort(positive_scores), thresholds) / len(positive_scores)
    specificity = np.searchsorted(np.sort(negative_scores), thresholds) / len(negative_scores)
    youden_index = specificity - miss_rate
    noise = np.sqrt(1 / len(positive_scores) + 1 / len(negative_scores)) / 4
    return float(np.median(thresholds[youden_index >= youden_index.max() - noise]))


def compute_sensitivity_threshold(
    scores: np.ndarray, is_positive: np.ndarray, patients: np.ndarray, target: float
) -> tuple[float, bool]:
    """Return the highest threshold that assures the sensitivity `target`, and an assurance flag.

    A threshold that exactly reaches `target` on `scores` [n] would fall below `target` in half of
    all new cohorts, so a margin is applied. The flag is false if there are too few patients to
    assure `target`. Cases are then treated as independent, and with too few cases the threshold is
    below every positive score.
    """
    positive_scores = np.sort(scores[is_positive])
    case_count = len(positive_scores)
    sample_size = round(_compute_effective_sample_size(scores[is_positive], patients[is_positive]))
    rank = _find_assured_rank(sample_size, target)
    if rank:
        miss_count = (rank - 1) * case_count // sample_size
    else:
        miss_count = max(_find_assured_rank(case_count, target) - 1, 0)
    lowest_detected = positive_scores[miss_count]
    # The threshold is halfway to the next lower score, so that rounding cannot change a tie.
    next_lower = scores[scores < lowest_detected].max(initial=lowest_detected - 0.1)
    return float((lowest_detected + next_lower) / 2), bool(rank)


def _compute_effective_sample_size(scores: np.ndarray, patients: np.ndarray) -> float:
    """Return the number of `scores` divided by Kish's design effect for clustering by patient."""
    patients = np.unique(patients, return_inverse=True)[1]
    case_counts = np.bincount(patients)
    # With few cases per patient this overestimates the correlation, which is conservative.
    intraclass_correlation = 1.0
    if np.ptp(scores):
        patient_means = np.bincount(patients, scores) / case_counts
        intraclass_correlation = np.var(patient_means[patients]) / scores.var()
    design_effect = 1 + intraclass_correlation * (np.mean(case_counts[patients]) - 1)
    return float(len(scores) / design_effect)


def _find_assured_rank(count: int, target: float) -> int:
    """Return the highest rank of a positive score that, as a threshold, assures `target`.

    `target` is a sensitivity, and the `count` independent scores are ranked from 1 in ascending
    order. The result is 0 if no rank assures `target`. For any distribution, the fraction of the
    population below the k-th lowest of n scores follows Beta(k, n + 1 - k).
    """
    from scipy.stats import betabinom

    ranks = np.arange(1, count + 1)
    ranks = ranks[special.betainc(ranks, count + 1 - ranks, 1 - target) >= _CONFIDENCE_LEVEL]
    cohort_size = max(1, round(_TEST_COHORT_FRACTION * count))
    max_miss_count = np.floor((1 - target) * cohort_size + 1e-9)
    confidence = betabinom.cdf(max_miss_count, cohort_size, ranks, count + 1 - ranks)
    return int(np.sum(confidence >= _CONFIDENCE_LEVEL))
