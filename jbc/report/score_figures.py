"""Plot a model's performance on the test set. Each `plot_*` function returns SVG text.

The parameter `predictions` is the table `Results.predictions`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jbc.report.chart import COLOURS, Axis, Series, render_chart

_UNIT_INTERVAL = (0, 1)
_DIAGONAL = Series(_UNIT_INTERVAL, _UNIT_INTERVAL, style="reference")
# The minimum fraction of retained cases on the referral curve. Below it, the error rate is too
# noisy to plot.
_MIN_COVERAGE = 0.1


def plot_roc_curve(predictions: pd.DataFrame, classes: Sequence[str]) -> str:
    """Return an SVG of the positive class's ROC curve, with a marker at the operating point.

    With more than two `classes`, each class has a one-versus-rest curve if the palette has enough
    colours.
    """
    plots_all_classes = 2 < len(classes) <= len(COLOURS)
    series = [_DIAGONAL]
    for index, name in enumerate(reversed(classes) if plots_all_classes else classes[-1:]):
        false_positives, true_positives = _count_positives_by_threshold(predictions, name)
        if not len(true_positives):
            continue
        x, y = (
            [0, *false_positives / false_positives[-1]],
            [0, *true_positives / true_positives[-1]],
        )
        series.append(Series(x, y, name if plots_all_classes else "", colour=index))
        is_member, is_predicted = predictions["label"] == name, predictions["predicted"] == name
        operating_point = [is_predicted[~is_member].mean()], [is_predicted[is_member].mean()]
        series.append(Series(*operating_point, style="markers", colour=index, radius=5))
    return render_chart(Axis("False positive rate (1 − specificity)"), Axis("Sensitivity"), series)


def plot_precision_recall(predictions: pd.DataFrame, positive_class: str) -> str:
    """Return an SVG of the precision-recall curve and the prevalence of `positive_class`."""
    false_positives, true_positives = _count_positives_by_threshold(predictions, positive_class)
    if not len(true_positives):
        return ""
    prevalence = true_positives[-1] / len(predictions)
    # This is a step function: each increase in recall has the precision of its end point.
    recall = np.repeat([0, *true_positives / true_positives[-1]], 2)[1:-1]
    precision = np.repeat(true_positives / (true_positives + false_positives), 2)
    baseline = Series(_UNIT_INTERVAL, (prevalence, prevalence), style="reference")
    series = [baseline, Series(recall, precision)]
    return render_chart(Axis("Recall (sensitivity)"), Axis("Precision", _UNIT_INTERVAL), series)


def plot_calibration(bins: list[dict[str, float]]) -> str:
    """Return an SVG reliability diagram of `bins`, with markers sized by each bin's case count."""
    table = pd.DataFrame(bins)
    radius = 2 + 12 * np.sqrt(table["cases"] / table["cases"].sum())
    markers = Series(table["probability"], table["observed"], style="markers", radius=radius)
    series = [_DIAGONAL, markers]
    return render_chart(Axis("Predicted probability"), Axis("Observed frequency"), series)


def plot_referral_curve(predictions: pd.DataFrame) -> str:
    """Return an SVG of the error rate of the retained cases against the referred fraction."""
    ranked = predictions.sort_values("confidence", ascending=False, kind="stable")
    case_count = len(predictions)
    retained_counts = np.arange(1, case_count + 1)
    error_rates = np.cumsum((ranked["label"] != ranked["predicted"]).to_numpy()) / retained_counts
    is_plotted = retained_counts >= _MIN_COVERAGE * case_count
    referral_rate = predictions["refer"].mean()
    max_error_rate = error_rates[is_plotted].max()
    series = [
        Series((referral_rate, referral_rate), (0, max_error_rate), style="reference"),
        Series(1 - retained_counts[is_plotted] / case_count, error_rates[is_plotted]),
    ]
    x_axis = Axis("Fraction referred, least confident first")
    return render_chart(x_axis, Axis("Error rate of the remainder"), series)


def plot_noise_robustness(levels: list[dict[str, float]]) -> str:
    """Return an SVG of the AUC and the balanced accuracy at each of the noise `levels`."""
    table = pd.DataFrame(levels)
    titles = {"auc": "AUC", "balanced_accuracy": "Balanced accuracy"}
    series = [
        Series(table["noise"], table[metric], title, "line_with_markers", index)
        for index, (metric, title) in enumerate(titles.items())
    ]
    return render_chart(Axis("Standard deviation of added noise"), Axis("Metric", (0.5, 1)), series)


def _count_positives_by_threshold(
    predictions: pd.DataFrame, class_name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the false and true positive counts of `class_name` at each descending threshold.

    Folds and repeats are pooled. Both arrays are empty if the scores or the labels are constant.
    """
    scores = predictions.get(f"score_{class_name}", predictions["log_odds"])
    counts = (predictions["label"] == class_name).groupby(-scores).agg(["sum", "size"]).cumsum()
    true_positives, predicted_positives = counts.to_numpy().T
    if len(counts) < 2 or not 0 < true_positives[-1] < predicted_positives[-1]:
        return np.empty(0), np.empty(0)
    return predicted_positives - true_positives, true_positives
