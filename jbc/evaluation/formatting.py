"""Text formatting of metrics and their confidence intervals."""

from collections.abc import Mapping

METRIC_TITLES = {
    "recall": "Sensitivity",
    "specificity": "Specificity",
    "auc": "AUC",
    "auc_within_folds": "AUC within folds",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "f1": "F1",
    "g_mean": "G-mean",
    "mcc": "Matthews correlation",
    "recognition_rate": "Patient recognition rate",
    "calibration_error": "Calibration error (lower is better)",
    "dice": "Dice",
}
NO_INTERVAL = "uninformative"
# An interval that covers more than this fraction of the metric's range is uninformative.
_MAX_RANGE_FRACTION = 0.8
# These metrics range over [-1, 1], and the others over [0, 1].
_SIGNED_METRICS = ("mcc", "gain")
_PRECISE_FORMAT_SPECS = {".2f": ".3f", ".0%": ".1%"}


def format_interval(
    estimate: Mapping[str, float], metric: str = "", format_spec: str = ".2f"
) -> str:
    """Format the bounds of `estimate` as "LOW to HIGH".

    The result is `NO_INTERVAL` if the bounds cover most of the range of `metric`.
    """
    low, high = estimate["low"], estimate["high"]
    metric_range = 2 if metric in _SIGNED_METRICS else 1
    if high - low > _MAX_RANGE_FRACTION * metric_range:
        return NO_INTERVAL
    # A narrow interval at either end of the range would round to a point, as in "1.00 to 1.00".
    precise_spec = _PRECISE_FORMAT_SPECS.get(format_spec, format_spec)
    low_spec = precise_spec if 0.98 < low < 1 else format_spec
    high_spec = precise_spec if low >= 0 and 0 < high < 0.02 else format_spec
    return f"{low:{low_spec}} to {high:{high_spec}}"


def format_estimate(estimate: Mapping[str, float], metric: str = "") -> str:
    """Format `estimate` as "VALUE (LOW to HIGH)"."""
    return f"{estimate['value']:.3f} ({format_interval(estimate, metric)})"
