"""Plot the Pareto front of a search over encoder subsets, as SVG."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jbc.report.chart import Axis, Series, render_chart


def plot_candidate_front(search: Mapping[str, Any], loss_key: str, loss_title: str) -> str:
    """Return an SVG of each numbered candidate's `loss_key` against inference time."""

    def build_series(candidates: list[Any], name: str, colour: int, radius: float = 3.5) -> Series:
        milliseconds = 1000 * np.array([candidate["seconds"] for candidate in candidates])
        losses = [candidate[loss_key] for candidate in candidates]
        labels = [str(candidate.get("number", "")) for candidate in candidates]
        return Series(milliseconds, losses, name, "markers", colour, radius, labels)

    alternatives = list(search["recipes"])
    selected = alternatives.pop(search["recipe"] - 1)
    series = [build_series(alternatives, "Pareto front", colour=0)] if alternatives else []
    series.append(build_series([search["start"]], "Baseline", colour=6, radius=4.5))
    series.append(build_series([selected], "Selected", colour=1, radius=6))
    return render_chart(Axis("Time per image (ms)", [0]), Axis(loss_title), series)
