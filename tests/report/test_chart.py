"""The SVG charts encode their data accurately, and are omitted if they would be empty."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from jbc.evaluation.formatting import NO_INTERVAL, format_estimate
from jbc.report.chart import Axis, Series, render_chart
from jbc.report.fit_figures import plot_convergence, plot_learning_curves
from jbc.report.score_figures import plot_roc_curve

CLASSES = ["benign", "malignant"]


def parse_polylines(svg):
    """Yield the x and y of each polyline in `svg`, in the units of the tick labels."""
    root = ElementTree.fromstring(svg)
    ticks = [label for label in root.findall("{*}text") if not label.text[0].isalpha()]
    x_ticks = [(tick.get("x"), tick.text) for tick in ticks if tick.get("text-anchor") == "middle"]
    y_ticks = [(tick.get("y"), tick.text) for tick in ticks if tick.get("text-anchor") == "end"]
    # The baseline of a y label is 4 pixels below its grid line.
    axes = np.array(x_ticks, float), np.array(y_ticks, float) - (4, 0)
    for line in root.findall("{*}polyline"):
        points = np.array([point.split(",") for point in line.get("points").split()], float)
        yield [
            np.polyval(np.polyfit(*axis.T, 1), positions)
            for axis, positions in zip(axes, points.T, strict=True)
        ]


@pytest.mark.parametrize("scale", [1e-6, 0.3, 7, 1e5])
def test_render_chart_aligns_points_with_ticks(scale):
    x, y = scale * np.random.default_rng(0).normal(size=(2, 9))
    svg = render_chart(Axis("X"), Axis("Y"), [Series([*x, 0], [*y, np.nan])])
    (points,) = parse_polylines(svg)
    np.testing.assert_allclose(points, [x, y], atol=0.004 * scale)


def test_plot_roc_curve_pools_folds_and_matches_auc():
    rng = np.random.default_rng(0)
    targets, folds = rng.integers(2, size=(2, 20_000))
    labels, log_odds = np.array(CLASSES)[targets], rng.normal(targets + folds)
    table = pd.DataFrame(
        {"label": labels, "predicted": labels, "log_odds": log_odds, "fold": folds}
    )
    svg = plot_roc_curve(table, CLASSES)
    _, (x, y) = parse_polylines(svg)
    assert np.trapezoid(y, x) == pytest.approx(roc_auc_score(targets, log_odds), abs=0.003)
    assert len(svg) < 15_000
    for degenerate_table in (table[targets == 1], table.assign(log_odds=0)):
        assert not plot_roc_curve(degenerate_table, CLASSES)


def test_constant_curves_are_omitted():
    assert not plot_convergence([[0.3, 0.3, 0.3]])
    assert not plot_learning_curves([{"epoch": 0, "history": [{"epoch": 0}, {"epoch": 1}]}])


def test_format_estimate_omits_interval_that_spans_metric_range():
    assert format_estimate({"value": 0.843, "low": 0.14, "high": 1}) == f"0.843 ({NO_INTERVAL})"
    assert "-0.10 to 0.80" in format_estimate({"value": 0.4, "low": -0.1, "high": 0.8}, "mcc")
