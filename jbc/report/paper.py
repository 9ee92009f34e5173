"""Build the results table, and write the table and a methods paragraph to a run's `paper/`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from jbc.data.csv.parsing import write_csv
from jbc.report.templating import render, write_text_file
from jbc.runs.results import Results

PAPER_DIRECTORY = "paper"
_COLUMN_TITLES = {
    "recall": "Sensitivity",
    "specificity": "Specificity",
    "auc": "AUC",
    "ppv": "PPV",
    "npv": "NPV",
    "dice": "Dice",
}
_CSV_SUFFIXES = {"value": "", "low": "_low", "high": "_high"}


class TableRow(NamedTuple):
    """The metrics of one class versus the rest, or of the predicted masks."""

    name: str
    """The value of the column "class" in `table.csv`."""
    unit: str
    """The plural noun for the unit of evaluation, such as "images" or "patients"."""
    class_count: int
    """The number of tested units that belong to this class."""
    test_count: int
    estimates: dict[str, Any]

    @property
    def title(self) -> str:
        """The row's heading in the report and in `table.tex`."""
        return "Predicted masks" if "dice" in self.estimates else self.name


class ResultsTable(NamedTuple):
    """The main table of the report."""

    columns: dict[str, str]
    """The title of each metric that occurs in `rows`."""
    rows: list[TableRow]


def build_results_table(results: Results) -> ResultsTable:
    """Build the table of the classification and segmentation metrics in `results`."""
    rows = _list_classification_rows(results) if "classes" in results.metrics else []
    if dice := results.metrics["test"].get("dice"):
        cases = results.test_cases
        mask_count = int(cases["dice"].count())
        rows.append(TableRow("outlines", results.kind, mask_count, len(cases), {"dice": dice}))
    columns = {
        metric: title
        for metric, title in _COLUMN_TITLES.items()
        if any(metric in row.estimates for row in rows)
    }
    return ResultsTable(columns, rows)


def write_paper_files(results: Results, context: Mapping[str, Any]) -> None:
    """Write `table.csv`, `table.tex` and `methods.txt`, given the templates' `context`."""
    directory = results.folder / PAPER_DIRECTORY
    directory.mkdir(exist_ok=True)
    write_csv(_to_data_frame(context["results_table"]).round(4), directory / "table.csv")
    write_text_file(directory / "table.tex", render("table.tex", **context))
    paragraph = " ".join(render("methods.txt", **context).split())
    write_text_file(directory / "methods.txt", f"{paragraph}\n")


def _list_classification_rows(results: Results) -> list[TableRow]:
    """Return a one-versus-rest row for each class, or only the positive one if there are two.

    Rows for all malignant classes together and for the patient level follow where they apply.
    """
    metrics, unit, test_count = results.metrics, results.kind, len(results.test_cases)
    positive_class, is_multiclass = results.classes[-1], len(results.classes) > 2
    class_metrics = metrics["classes"] if is_multiclass else {positive_class: metrics["test"]}
    rows = [
        TableRow(name, unit, metrics["classes"][name]["cases"], test_count, estimates)
        for name, estimates in class_metrics.items()
    ]
    if len(results.details["data"]["malignant"]) > 1 and "malignancy" in metrics:
        estimates = metrics["malignancy"]
        rows.append(
            TableRow("any malignant class", unit, estimates["cases"], test_count, estimates)
        )
    if results.pools_patients:
        # The multiclass patient-level AUC is a macro average, and not that of the positive class.
        estimates = _omit_metric(metrics["patient"], "auc") if is_multiclass else metrics["patient"]
        counts = metrics["test_patients"]
        class_count, patient_count = counts[positive_class], sum(counts.values())
        rows.append(TableRow(positive_class, "patients", class_count, patient_count, estimates))
    return [row._replace(estimates=_omit_metric(row.estimates, "dice")) for row in rows]


def _omit_metric(estimates: dict[str, Any], metric: str) -> dict[str, Any]:
    return {name: estimate for name, estimate in estimates.items() if name != metric}


def _to_data_frame(table: ResultsTable) -> pd.DataFrame:
    """Return `table` as a data frame, with each metric's value and confidence bounds as columns."""
    records = []
    for row in table.rows:
        record = {
            "class": row.name,
            "unit": row.unit,
            "in_class": row.class_count,
            "tested": row.test_count,
        }
        for metric, title in table.columns.items():
            for key, suffix in _CSV_SUFFIXES.items():
                record[title.lower() + suffix] = row.estimates.get(metric, {}).get(key)
        records.append(record)
    return pd.DataFrame(records)
