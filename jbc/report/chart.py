"""Render line and scatter charts as SVG, in less time than a plotting library takes to import."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jbc.report.templating import render

_WIDTH, _HEIGHT = 400, 310
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 384, 12, 262
_LEGEND_ROW_HEIGHT = 18
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8a7a00")
"""Okabe and Ito's palette, whose colours are distinguishable with colour vision deficiency."""


class Series(NamedTuple):
    """The points of one curve or scatter plot, in data coordinates."""

    x: Any
    y: Any
    name: str = ""
    """The legend entry. An empty name is omitted from the legend."""
    style: Literal["line", "dashed", "markers", "line_with_markers", "reference"] = "line"
    colour: int = 0
    """The index of the series' colour in `COLOURS`, modulo the palette's length."""
    radius: Any = 3.5
    """The marker radius in pixels, as a scalar or per point."""
    labels: Sequence[str] = ()
    """The text drawn next to each point."""


class Axis(NamedTuple):
    """The title, range and scale of one axis."""

    title: str
    included_values: Sequence[float] = ()
    """Values that the range must include, in addition to the data."""
    scale: Literal["linear", "count", "log"] = "linear"


class _AxisLayout(NamedTuple):
    to_pixels: Callable[[Any], np.ndarray]
    ticks: list[tuple[float, str]]
    """The pixel position and label of each tick."""


def render_chart(x_axis: Axis, y_axis: Axis, series_list: Sequence[Series]) -> str:
    """Return the SVG of a chart of `series_list`.

    Return "" if the series, excluding reference lines, have fewer than two distinct y values.
    """
    data_series = [series for series in series_list if series.style != "reference"]
    y_values = np.hstack([[], *(series.y for series in data_series)]).astype(float)
    if len(np.unique(y_values[np.isfinite(y_values)])) < 2:
        return ""
    x_layout = _build_axis_layout(x_axis, [series.x for series in series_list], _LEFT, _RIGHT)
    y_layout = _build_axis_layout(y_axis, [series.y for series in series_list], _BOTTOM, _TOP)
    plots = [_project_series(series, x_layout, y_layout) for series in series_list]
    named_plots = [plot for plot in plots if plot["name"]]
    legend = [
        (_HEIGHT + _LEGEND_ROW_HEIGHT * (index + 0.5), plot)
        for index, plot in enumerate(named_plots)
    ]
    return render(
        "chart.svg",
        size=(_WIDTH, _HEIGHT + _LEGEND_ROW_HEIGHT * len(legend)),
        frame=(_LEFT, _RIGHT, _TOP, _BOTTOM),
        titles=(x_axis.title, y_axis.title),
        ticks=(x_layout.ticks, y_layout.ticks),
        plots=plots,
        legend=legend,
    )


def _project_series(series: Series, x_layout: _AxisLayout, y_layout: _AxisLayout) -> dict[str, Any]:
    """Return the template's values for `series`, with each point as x, y and radius in pixels."""
    x, y = x_layout.to_pixels(series.x), y_layout.to_pixels(series.y)
    points = np.column_stack(np.broadcast_arrays(x, y, series.radius))
    is_finite = np.isfinite(points).all(1)
    # Dropping consecutive points on one pixel bounds the file size of a long curve.
    is_distinct = np.diff(np.rint(points), axis=0, prepend=np.nan).any(1)
    return {
        "style": series.style,
        "name": series.name,
        "colour": COLOURS[series.colour % len(COLOURS)],
        "points": points[is_finite & is_distinct].round(1).tolist(),
        "labels": list(zip(points.round(1).tolist(), series.labels, strict=False)),
    }


def _build_axis_layout(axis: Axis, data: Sequence[Any], start: float, stop: float) -> _AxisLayout:
    """Return the layout that maps the range of `data` on `axis` to pixels `start` to `stop`."""
    is_log = axis.scale == "log"

    def apply_scale(values: Any) -> np.ndarray:
        return np.log10(np.asarray(values, float)) if is_log else np.asarray(values, float)

    scaled = apply_scale(np.hstack([axis.included_values, *data]))
    ticks = _compute_ticks(scaled[np.isfinite(scaled)], integer_steps=axis.scale != "linear")

    def to_pixels(values: Any) -> np.ndarray:
        return np.interp(apply_scale(values), ticks[[0, -1]], (start, stop))

    tick_values = 10**ticks if is_log else ticks
    labelled_ticks = [(round(float(to_pixels(tick)), 1), f"{tick:g}") for tick in tick_values]
    return _AxisLayout(to_pixels, labelled_ticks)


def _compute_ticks(values: np.ndarray, integer_steps: bool) -> np.ndarray:
    """Return about five ticks that span `values`, in steps of 1, 2 or 5 times a power of ten."""
    low, high = values.min(), values.max()
    span = (high - low) or abs(high) or 1
    min_step = max(span / 6, 1 if integer_steps else 0)
    steps = 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10])
    step = steps[steps >= min_step][0]
    first = np.floor(round(low / step, 6))
    last = max(np.ceil(round(high / step, 6)), first + 1)
    return step * np.arange(first, last + 1)
