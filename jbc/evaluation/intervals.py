"""95% confidence intervals with the patient, not the image, as the sampling unit.

Rates have closed-form intervals, in `rates`. The other metrics need a cluster bootstrap.

Percentile intervals of a patient bootstrap are too narrow with few patients, and have zero width at
a perfect score. The bootstrap therefore estimates only a variance. The variance is converted to an
effective sample size, which is reduced for the degrees of freedom and used in the exact binomial
interval, as Korn and Graubard do for survey proportions.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from jbc.evaluation.metrics import (
    Outcomes,
    compute_calibration_gaps,
    compute_pooled_auc,
    compute_weighted_metrics,
    rescale_to_prevalence,
)
from jbc.evaluation.rates import (
    TAIL_PROBABILITY,
    Estimate,
    build_estimate,
    compute_binomial_interval,
    count_distinct_cases,
    estimate_accuracies,
    estimate_class_rates,
    estimate_rate,
)

# Large datasets get fewer bootstrap draws, which bounds the total number of weights. The minimum
# still suffices to estimate a variance.
_MIN_DRAW_COUNT = 200
_MAX_DRAW_COUNT = 1000
_MAX_TOTAL_WEIGHTS = 2**23
_MAX_WEIGHTS_PER_CHUNK = 2**22
_MIN_VARIANCE = 1e-12


def estimate_metrics(
    outcomes: Outcomes, rng: np.random.Generator, prevalence: np.ndarray | None = None
) -> dict[str, Estimate]:
    """Return each defined metric of `outcomes` with a confidence interval, keyed by name.

    PPV, NPV and the calibration error are computed at `prevalence` [classes], which defaults to the
    class frequencies in `outcomes`. `rng` generates the bootstrap draws.
    """
    positive_classes = [outcomes.ranked_classes[-1]]
    estimates = estimate_accuracies(outcomes)
    estimates |= estimate_class_rates(outcomes, positive_classes, prevalence)
    if not np.ptp(outcomes.labels):
        return estimates
    predicted_positive = np.isin(outcomes.predicted, positive_classes)
    estimates["precision"] = build_estimate(0, 0, 1)
    if predicted_positive.any():
        is_correct = outcomes.labels == outcomes.predicted
        estimates["precision"] = estimate_rate(outcomes, is_correct, predicted_positive)
    return _estimate_by_bootstrap(outcomes, rng, prevalence) | estimates


def _estimate_by_bootstrap(
    outcomes: Outcomes, rng: np.random.Generator, prevalence: np.ndarray | None
) -> dict[str, Estimate]:
    """Return bootstrap estimates of the metrics that are not rates, keyed by metric name.

    `outcomes` must contain at least two classes.
    """
    metric_draws, gap_draws = [], []
    for weights in generate_bootstrap_weights(outcomes, rng):
        metric_draws.append(compute_weighted_metrics(outcomes, weights))
        adjusted_weights = rescale_to_prevalence(outcomes, weights, prevalence)
        gap_draws.append(compute_calibration_gaps(outcomes, adjusted_weights))

    values = compute_weighted_metrics(outcomes, np.ones((1, len(outcomes.labels))))
    estimators = {
        "auc": _build_auc_estimate,
        "auc_within_folds": _build_auc_estimate,
        "g_mean": _build_g_mean_estimate,
        "mcc": _build_mcc_estimate,
    }
    estimates = {}
    for name, estimator in estimators.items():
        (value,) = values[name]
        if not np.isnan(value):
            variance = np.nanvar(np.concatenate([chunk[name] for chunk in metric_draws]))
            estimates[name] = estimator(outcomes, value, variance)
    estimates["calibration_error"] = _estimate_calibration_error(
        outcomes, np.concatenate(gap_draws), prevalence
    )
    return estimates


def _build_g_mean_estimate(outcomes: Outcomes, g_mean: float, variance: float) -> Estimate:
    """Return `g_mean` with a confidence interval derived from the bootstrap `variance`."""
    # G-mean is a one-vs-rest metric, so the patients are counted with the other classes merged.
    patient_count = count_patients_per_class(outcomes.to_one_vs_rest(outcomes.ranked_classes[-1:]))
    low, high = _compute_interval(g_mean, variance, patient_count, count_distinct_cases(outcomes))
    return build_estimate(g_mean, low, high)


def _build_mcc_estimate(outcomes: Outcomes, mcc: float, variance: float) -> Estimate:
    """Return `mcc` with a confidence interval derived from the bootstrap `variance`.

    The range [-1, 1] is mapped to [0, 1] to compute the interval, and the bounds are mapped back.
    """
    patient_count, case_count = count_patients_per_class(outcomes), count_distinct_cases(outcomes)
    low, high = _compute_interval((mcc + 1) / 2, variance / 4, patient_count, case_count)
    return build_estimate(mcc, 2 * low - 1, 2 * high - 1)


def _estimate_calibration_error(
    outcomes: Outcomes, gap_draws: np.ndarray, prevalence: np.ndarray | None
) -> Estimate:
    """Estimate the expected calibration error, from bootstrap `gap_draws` [draws, bins].

    Sampling noise biases this error upwards, so the interval's radius is a bound on the L1
    deviation of all bins jointly.
    """
    weights = rescale_to_prevalence(outcomes, np.ones((1, len(outcomes.labels))), prevalence)
    observed_gaps = compute_calibration_gaps(outcomes, weights)
    error = np.abs(observed_gaps).sum()
    patient_count = count_patients_per_class(outcomes)
    radius = 1.0
    if patient_count > 1:
        deviations = np.abs(gap_draws - observed_gaps).sum(1)
        correction = compute_small_sample_correction(patient_count)
        radius = np.quantile(deviations, 1 - 2 * TAIL_PROBABILITY) * correction
    return build_estimate(error, max(error - radius, 0), min(error + radius, 1))


def estimate_auc(outcomes: Outcomes, rng: np.random.Generator) -> Estimate:
    """Return the pooled AUC of `outcomes` with the same interval as `estimate_metrics` computes."""
    (auc,) = compute_pooled_auc(outcomes, np.ones((1, len(outcomes.labels))))
    auc_draws = [
        compute_pooled_auc(outcomes, weights)
        for weights in generate_bootstrap_weights(outcomes, rng)
    ]
    return _build_auc_estimate(outcomes, auc, np.nanvar(np.hstack(auc_draws)))


def _build_auc_estimate(outcomes: Outcomes, auc: float, variance: float) -> Estimate:
    """Return `auc` with a confidence interval derived from the bootstrap `variance`."""
    patient_count, case_count = count_patients_per_class(outcomes), count_distinct_cases(outcomes)
    low, high = _compute_interval(auc, variance, patient_count, case_count)
    inflation = compute_auc_variance_inflation(outcomes, auc)
    if inflation > 1 and variance > _MIN_VARIANCE:
        # With few patients the exact interval is already conservative, and inflating its variance
        # would raise its coverage to 99%. The interval is therefore only extended to include
        # Wilson's interval at the inflated variance.
        sample_size = auc * (1 - auc) / (inflation * variance)
        wilson_low, wilson_high = _compute_wilson_interval(auc, sample_size)
        low, high = min(low, wilson_low), max(high, wilson_high)
    return build_estimate(auc, low, high)


def _compute_wilson_interval(rate: float, sample_size: float) -> tuple[float, float]:
    """Return the Wilson score interval of `rate`. `sample_size` need not be an integer."""
    pseudo_count = special.ndtri(TAIL_PROBABILITY) ** 2
    total = sample_size + pseudo_count
    center = (rate * sample_size + pseudo_count / 2) / total
    radius = np.sqrt(pseudo_count * (sample_size * rate * (1 - rate) + pseudo_count / 4)) / total
    return center - radius, center + radius


def compute_auc_variance_inflation(outcomes: Outcomes, auc: float) -> float:
    """Return the factor by which a bootstrap of fixed scores understates the variance of `auc`.

    In cross-validation, two patients in different folds each train the model that scores the other,
    so a chance similarity between the two patients affects both scores. The factor is 1 + 4·auc·(1
    − auc), which is 2 for models that fit only noise, and 1 for models that separate the classes.
    With a single fold, the factor is 1.
    """
    return 1 + 4 * auc * (1 - auc) if np.ptp(outcomes.folds) else 1.0


def generate_bootstrap_weights(
    outcomes: Outcomes, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield chunks [draws, n] of resampling counts from a stratified cluster bootstrap.

    Split groups are drawn with replacement, stratified by the highest label in each group.
    """
    group_indices = np.unique(outcomes.groups, return_inverse=True)[1]
    case_count = len(group_indices)
    strata = np.zeros(group_indices.max() + 1, int)
    np.maximum.at(strata, group_indices, outcomes.labels)
    draw_count = int(np.clip(_MAX_TOTAL_WEIGHTS // case_count, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT))
    chunk_size = int(np.clip(_MAX_WEIGHTS_PER_CHUNK // case_count, 1, draw_count))
    for _ in range(draw_count // chunk_size):
        group_counts = np.zeros((chunk_size, len(strata)))
        for stratum in np.unique(strata):
            stratum_size = np.sum(strata == stratum)
            samples = rng.integers(stratum_size, size=(chunk_size, stratum_size))
            # Offsetting each row's indices lets one `bincount` count all the draws.
            samples += stratum_size * np.arange(chunk_size)[:, None]
            counts = np.bincount(samples.ravel(), minlength=samples.size)
            group_counts[:, strata == stratum] = counts.reshape(samples.shape)
        yield group_counts[:, group_indices]


def count_patients_per_class(outcomes: Outcomes) -> int:
    """Return the number of split groups per class, which sets an interval's degrees of freedom.

    With two classes, the result is the smaller count. With more classes, the result is the mean
    count.
    """
    group_labels = np.unique([outcomes.labels, outcomes.groups], axis=1)[0]
    counts = np.unique(group_labels, return_counts=True)[1]
    return int(counts.min() if len(counts) == 2 else counts.mean())


def estimate_mean(values: np.ndarray, groups: np.ndarray) -> Estimate:
    """Estimate the mean of `values` in [0, 1], with a variance clustered by integer `groups`."""
    mean, group_count = values.mean(), len(np.unique(groups))
    variance = np.sum(np.bincount(groups, values - mean) ** 2) / len(values) ** 2
    return build_estimate(mean, *_compute_interval(mean, variance, group_count, np.inf))


def compute_small_sample_correction(patient_count: int) -> float:
    """Return the factor that widens a normal bootstrap interval for `patient_count` patients.

    The factor is the ratio of Student's t quantile to the normal one, times Bessel's correction.
    """
    t_quantile = special.stdtrit(patient_count - 1, TAIL_PROBABILITY)
    quantile_ratio = t_quantile / special.ndtri(TAIL_PROBABILITY)
    return float(quantile_ratio * np.sqrt(patient_count / (patient_count - 1)))


def _compute_interval(
    proportion: float, variance: float, patient_count: int, case_count: float
) -> tuple[float, float]:
    """Return the Korn-Graubard interval, with an effective sample size of at most `case_count`."""
    if patient_count < 2:
        return 0.0, 1.0
    if variance <= _MIN_VARIANCE:
        # No variance was estimated, so there are no degrees of freedom to correct for.
        return compute_binomial_interval(proportion, patient_count)
    sample_size = min(proportion * (1 - proportion) / variance, case_count)
    correction = compute_small_sample_correction(patient_count)
    return compute_binomial_interval(proportion, sample_size / correction**2)
