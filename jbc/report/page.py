"""Write a run's self-contained `report.html`, and its charts as SVG files."""

import base64
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from jbc.evaluation.formatting import METRIC_TITLES, NO_INTERVAL
from jbc.report import fit_figures, score_figures, search_figures, summary
from jbc.report.paper import PAPER_DIRECTORY, build_results_table, write_paper_files
from jbc.report.templating import render, write_text_file
from jbc.runs.results import Results
from jbc.splitting.splits import SUBSET_NAMES

FIGURES_DIRECTORY = "figures"
_MEDIA_TYPES = {
    ".svg": "image/svg+xml",
    ".jpg": "image/jpeg",
    ".png": "image/png",
    ".csv": "text/csv",
}


def write_report(results: Results) -> None:
    """Write `report.html`, `figures/` and `paper/` to the run directory of `results`."""
    directory = results.folder
    (directory / FIGURES_DIRECTORY).mkdir(exist_ok=True)
    context = _build_context(results)
    write_paper_files(results, context)

    def save_chart(svg: str, file_name: str) -> str:
        write_text_file(directory / FIGURES_DIRECTORY / file_name, svg)
        return file_name

    def embed_file(file_name: str, subdirectory: str = FIGURES_DIRECTORY) -> str:
        return _to_data_url(directory / subdirectory / file_name)

    page = render(
        "report.html",
        **context,
        run_name=directory.resolve().name,
        today=date.today(),
        methods=(directory / PAPER_DIRECTORY / "methods.txt").read_text(encoding="utf-8"),
        confusion_matrix=_compute_confusion_matrix(results) if results.classes else None,
        summary=summary,
        score_figures=score_figures,
        fit_figures=fit_figures,
        search_figures=search_figures,
        save_chart=save_chart,
        embed_file=embed_file,
    )
    write_text_file(directory / "report.html", page)


def _build_context(results: Results) -> dict[str, Any]:
    """Return the variables that the templates of the report and of `paper/` share."""
    group_counts = results.splits.groupby(["fold", "part"])["split_group"].nunique().unstack()
    return {
        "results": results,
        "config": results.config,
        "metrics": results.metrics,
        "details": results.details,
        "data": results.details["data"],
        "case_type": results.case_type,
        "positive_class": results.classes[-1] if results.classes else "",
        "is_multiclass": len(results.classes) > 2,
        # The number of split groups, with a row for each fold and a column for each subset.
        "split_sizes": group_counts.reindex(columns=SUBSET_NAMES).fillna(0).astype(int),
        "results_table": build_results_table(results),
        "metric_titles": METRIC_TITLES,
        "no_interval": NO_INTERVAL,
        "versions": {package: version(package) for package in ("jbc", "jax")},
    }


def _compute_confusion_matrix(results: Results) -> pd.DataFrame:
    """Return the case counts by true class (rows) and predicted class (columns).

    The column "" counts the out-of-distribution cases.
    """
    predictions, classes = results.predictions, results.classes
    counts = pd.crosstab(predictions["label"].to_numpy(), predictions["predicted"].to_numpy())
    columns = [*classes, ""] if predictions["unfamiliar"].any() else classes
    return counts.reindex(index=classes, columns=columns, fill_value=0)


def _to_data_url(path: Path) -> str:
    content = base64.b64encode(path.read_bytes()).decode()
    return f"data:{_MEDIA_TYPES.get(path.suffix, 'text/plain')};base64,{content}"
