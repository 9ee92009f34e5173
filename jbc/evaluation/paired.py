"""Two-sided paired tests of two models that were scored on the same cases.

Every difference is the `candidate` model's metric minus the `reference` model's.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy import stats

from jbc.evaluation.intervals import (
    compute_auc_variance_inflation,
    compute_small_sample_correction,
    count_patients_per_class,
    generate_bootstrap_weights,
)
from jbc.evaluation.metrics import Outcomes, compute_pooled_auc, compute_weighted_metrics

_NORMALITY_SIGNIFICANCE_LEVEL = 0.05


def compute_corrected_t_p_value(differences: np.ndarray, test_to_train_ratio: float) -> float:
    """Return the p-value of Nadeau and Bengio's corrected t-test on per-fold `differences`.

    The correction accounts for the overlap between the folds' training sets. `test_to_train_ratio`
    is the test set's size divided by the training set's size. A ratio of 0 selects the uncorrected
    paired t-test.
    """
    fold_count = len(differences)
    standard_error = np.sqrt((1 / fold_count + test_to_train_ratio) * differences.var(ddof=1))
    return _compute_two_sided_p_value(differences.mean(), standard_error, stats.t(fold_count - 1))


def run_t_or_wilcoxon_test(differences: np.ndarray) -> tuple[str, float]:
    """Test per-fold `differences` as the FS-ResNet paper does. Return the test's name and p-value.

    The test is "wilcoxon" if the Shapiro-Wilk test rejects normality, and otherwise the paired "t".
    Both tests assume independent folds, so the p-value is too small.
    """
    can_test_normality = len(differences) >= 3 and np.ptp(differences) > 0
    if can_test_normality and stats.shapiro(differences).pvalue <= _NORMALITY_SIGNIFICANCE_LEVEL:
        return "wilcoxon", float(stats.wilcoxon(differences).pvalue)
    return "t", compute_corrected_t_p_value(differences, 0)


def compute_fold_differences(
    reference: Outcomes, candidate: Outcomes, metric_names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return each metric's leave-one-fold-out jackknife pseudo-values of the pooled difference.

    The values are shifted to have the pooled difference as their mean. Per-fold AUCs would test a
    different quantity, because a per-fold AUC excludes pairs of cases from different folds.
    """

    def compute_differences(case_masks: np.ndarray) -> np.ndarray:
        """Return the differences [metrics, subsets] on the subsets `case_masks` [subsets, n]."""
        baseline = compute_weighted_metrics(reference, case_masks.astype(float))
        metrics = compute_weighted_metrics(candidate, case_masks.astype(float))
        return np.array([metrics[name] - baseline[name] for name in metric_names])

    pseudo_values = []
    for repeat in np.unique(reference.repeats):
        in_repeat = reference.repeats == repeat
        values = compute_differences(in_repeat[None])
        folds = np.unique(reference.folds[in_repeat])
        if len(folds) > 1:
            leave_one_out = compute_differences(in_repeat & (reference.folds != folds[:, None]))
            values = values + (len(folds) - 1) * (values - leave_one_out)
        pseudo_values.append(values)

    pooled_differences = compute_differences(np.ones((1, len(reference.folds))))[:, 0]
    differences = {}
    for index, values in enumerate(np.hstack(pseudo_values)):
        defined = values[~np.isnan(values)]
        centred = defined - defined.sum() / max(len(defined), 1)
        differences[metric_names[index]] = centred + pooled_differences[index]
    return differences


def compute_delong_p_value(reference: Outcomes, candidate: Outcomes) -> float:
    """Return the p-value of DeLong's test of the pooled AUCs, clustered by patient (Obuchowski).

    The result is NaN with fewer than two patients per class.
    """
    if count_patients_per_class(reference) < 2:
        return float("nan")
    influence = np.zeros(len(reference.labels))
    auc_differences = []
    for repeat, label in product(np.unique(reference.repeats), reference.ranked_classes):
        rows = np.flatnonzero(reference.repeats == repeat)
        is_positive = reference.labels[rows] == label
        if not 0 < is_positive.sum() < len(rows):
            continue
        for class_mask, sign in ((~is_positive, -1), (is_positive, 1)):
            baseline = _count_lower_scores(reference.ranking[rows, label], class_mask)
            placements = _count_lower_scores(candidate.ranking[rows, label], class_mask)
            gains = sign * (placements - baseline) / np.sum(~class_mask)
            group_count = len(np.unique(reference.groups[rows[class_mask]]))
            bias_correction = np.sqrt(group_count / max(group_count - 1, 1))
            centred_gains = gains - gains.mean()
            influence[rows[class_mask]] += bias_correction * centred_gains / class_mask.sum()
        auc_differences.append(gains.mean())
    standard_error = np.linalg.norm(np.bincount(reference.groups, influence))
    return _compute_two_sided_p_value(sum(auc_differences), float(standard_error), stats.norm)


def _count_lower_scores(scores: np.ndarray, class_mask: np.ndarray) -> np.ndarray:
    """Return, for each case in `class_mask`, the number of lower `scores` in other classes.

    A tie counts as half.
    """
    return stats.rankdata(scores)[class_mask] - stats.rankdata(scores[class_mask])


def compute_difference_half_widths(
    reference: Outcomes, candidate: Outcomes, metric_names: Sequence[str], rng: np.random.Generator
) -> dict[str, float]:
    """Return the half-width of each difference's 95% interval, from a paired patient bootstrap."""
    patient_count = count_patients_per_class(reference)
    if patient_count < 2:
        return dict.fromkeys(metric_names, float("nan"))
    draws = [
        (compute_weighted_metrics(reference, weights), compute_weighted_metrics(candidate, weights))
        for weights in generate_bootstrap_weights(reference, rng)
    ]
    correction = compute_small_sample_correction(patient_count)
    critical_value = stats.norm.ppf(0.975) * correction
    half_widths = {}
    for name in metric_names:
        differences = [metrics[name] - baseline[name] for baseline, metrics in draws]
        half_widths[name] = critical_value * np.nanstd(np.concatenate(differences))
    if "auc" in half_widths:
        unit_weights = np.ones((1, len(reference.labels)))
        aucs = [compute_pooled_auc(outcomes, unit_weights) for outcomes in (reference, candidate)]
        inflation = compute_auc_variance_inflation(reference, float(np.mean(aucs)))
        # Apply the larger of the variance inflation and the small-sample correction, and not their
        # product, as the interval of a single AUC does.
        half_widths["auc"] *= max(np.sqrt(inflation) / correction, 1)
    return half_widths


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Adjust `p_values` for multiple comparisons by Holm's method. NaN entries remain NaN."""
    order = np.argsort(p_values)
    multipliers = np.sum(~np.isnan(p_values)) - np.arange(len(order))
    adjusted = np.minimum(np.maximum.accumulate(p_values[order] * multipliers), 1)
    return adjusted[np.argsort(order)]


def _compute_two_sided_p_value(
    difference: float, standard_error: float, distribution: stats.rv_continuous
) -> float:
    """Return the p-value of `difference / standard_error` under the null `distribution`."""
    if standard_error == 0:
        return float(difference == 0)
    return float(2 * distribution.sf(abs(difference) / standard_error))
