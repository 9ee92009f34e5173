"""Plot the progress of training and of a search, as SVG."""

from typing import Any

import numpy as np
import pandas as pd

from jbc.report.chart import Axis, Series, render_chart


def plot_learning_curves(folds: list[dict[str, Any]]) -> str:
    """Return an SVG of the training and validation loss of each fold with a selected epoch > 0."""
    series = []
    for index, fold in enumerate(folds):
        if not fold["epoch"] or len(fold["history"]) < 2:
            continue
        history = pd.DataFrame(fold["history"]).astype(float)
        selected = history[history["epoch"] == fold["epoch"]]
        series += [
            Series(history["epoch"], history["validation_loss"], colour=index),
            Series(history["epoch"], history["training_loss"], style="dashed", colour=index),
            Series(selected["epoch"], selected["validation_loss"], style="markers", colour=index),
        ]
    return render_chart(Axis("Epoch", scale="count"), Axis("Balanced log-loss", [0]), series)


def plot_convergence(histories: list[list[float]]) -> str:
    """Return an SVG of the best cost after each iteration, with one curve per history."""
    series = [
        Series(1 + np.arange(len(history)), history, colour=index)
        for index, history in enumerate(histories)
    ]
    return render_chart(Axis("Iteration", scale="count"), Axis("Best cost"), series)


def plot_pareto_front(front: list[list[float]]) -> str:
    """Return an SVG of a feature search's Pareto `front` of [error, feature count] points."""
    errors, sizes = np.array(sorted(front, key=lambda member: member[1])).T
    series = [Series(sizes, errors, style="line_with_markers")]
    x_axis = Axis("Selected features", scale="count")
    return render_chart(x_axis, Axis("Cross-validated error"), series)


def plot_memberships(curves: dict[str, list[float]]) -> str:
    """Return an SVG of the fuzzy memberships "low" and "high" in `curves` against "logit"."""
    series = [
        Series(curves["logit"], curves[name], name.capitalize(), colour=index)
        for index, name in enumerate(("low", "high"))
    ]
    return render_chart(Axis("Logit"), Axis("Membership"), series)
