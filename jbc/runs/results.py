"""Read and write a run's result files: the config, splits, predictions, metrics and details."""

import functools
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from jbc.config.schema import Config, load_config
from jbc.data.csv.parsing import read_table, write_csv
from jbc.data.dataset import CaseType, SplitUnit
from jbc.errors import InputError
from jbc.report import summary as summary_text
from jbc.runs.directory import read_json, require_finished, write_json
from jbc.runs.migrations.result_files import migrate_data_details, migrate_tables
from jbc.runs.saved_mapping import build_damage_error

_REQUIRED_FILES = ("details.json", "metrics.json", "config.toml", "splits.csv", "predictions.csv")
_TEXT_COLUMNS = ("id", "patient", "split_group", "label", "predicted", "part")


@dataclass(frozen=True, repr=False)
class Results:
    """The results of a run, which `train`, `search`, `evaluate` and `calibrate` return.

    Example:
        >>> import jbc
        >>> results = jbc.train("slides/", out="runs/example")  # doctest: +SKIP
        >>> sorted(results.metrics["test"]["auc"])  # doctest: +SKIP
        ['high', 'low', 'value']
    """

    folder: Path
    """The run directory."""
    config: Config
    """The resolved config, from `config.toml`."""
    splits: pd.DataFrame
    """The subset to which each fold assigns each case, from `splits.csv`."""
    predictions: pd.DataFrame
    """One row per test case and repeat, from `predictions.csv`."""
    metrics: dict[str, Any]
    """The test metrics with their 95% confidence intervals, from `metrics.json`."""
    details: dict[str, Any]
    """The data set's description, each fold's choices, the controls and any search's results."""
    patients: pd.DataFrame | None
    """The patient-level predictions, or None for a segmentation run or a run of format 1 or 2."""

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        """Read the results of a finished run of any format, without loading the model.

        Args:
            folder: The run directory.

        Returns:
            The contents of the run's result files.

        Raises:
            InputError: If the run is missing, unfinished or damaged, or has no classifier.

        Example:
            >>> from jbc.runs.results import Results
            >>> Results.read("runs/example").classes  # doctest: +SKIP
            ['benign', 'malignant']
        """
        directory = require_finished(folder, *_REQUIRED_FILES)
        splits = _read_result_table(directory / "splits.csv")
        predictions = _read_result_table(directory / "predictions.csv")
        metrics = _read_result_json(directory / "metrics.json", required_key="test")
        details = _read_result_json(directory / "details.json", required_key="data")
        details["data"] = migrate_data_details(details["data"])
        config = load_config(directory / "config.toml")
        patients = None
        if config.data.task == "masks":
            if cls is Results:
                raise InputError(
                    f"{directory} is a segmentation run (data.task=masks), which has no class "
                    "scores. Pass the run of a classifier.",
                    code="segmentation_run",
                )
        elif "split_group" in splits:
            require_finished(directory, "patients.csv")
            patients = _read_result_table(directory / "patients.csv")
        else:
            splits, predictions = migrate_tables(splits, predictions, config)
        return cls(directory, config, splits, predictions, metrics, details, patients)

    def write(self) -> None:
        """Write the result files to `folder`."""
        (self.folder / "config.toml").write_text(self.config.to_toml(), encoding="utf-8")
        write_csv(self.splits, self.folder / "splits.csv")
        write_csv(self.predictions, self.folder / "predictions.csv")
        if self.patients is not None:
            write_csv(self.patients, self.folder / "patients.csv")
        write_json(self.folder / "metrics.json", self.metrics)
        write_json(self.folder / "details.json", self.details)

    def summary(self) -> str:
        """Format the summary that the command prints.

        Returns:
            Lines of plain text: the model, the test set, the main metrics with their 95%
            confidence intervals, any warnings, and the path of the report.

        Example:
            >>> from jbc.runs.results import Results
            >>> print(Results.read("runs/example").summary())  # doctest: +SKIP
            The model is a linear classifier...
            Report: runs/example/report.html
        """
        return summary_text.format_summary(self)

    def format_headline(self) -> str:
        """Return a sentence with the size and composition of the test set."""
        return summary_text.describe_test_set(self)

    def list_warnings(self) -> list[str]:
        """Return the warnings about the validity of the test metrics."""
        return summary_text.list_warnings(self)

    def get_image_auc(self) -> dict[str, float] | None:
        """Return the test AUC from images alone, with a confidence interval, or None if undefined.

        Confounders are compared with this AUC. With covariates and more than two classes, the AUC
        is for the positive class versus the rest.
        """
        if "clinical" in self.metrics:
            return self.metrics["clinical"]["auc"]["images"]
        return self.metrics["test"].get("auc")

    @property
    def classes(self) -> list[str]:
        """The class names, with the positive class last. Empty for a segmentation run."""
        return self.details["data"].get("classes", [])

    @property
    def case_type(self) -> CaseType:
        return CaseType(self.details["data"]["case_type"])

    @property
    def noun(self) -> str:
        """The singular noun for a case, such as "slide"."""
        return self.case_type.value

    @property
    def kind(self) -> str:
        """The plural noun for the cases, such as "slides"."""
        return self.case_type.plural

    @property
    def split_units(self) -> SplitUnit:
        """The grouping units, such as patients, that no split divides between subsets."""
        units = (SplitUnit[name.upper()] for name in self.details["data"]["split_units"])
        return functools.reduce(operator.or_, units)

    @property
    def command(self) -> str:
        """The name of the command that wrote the run."""
        if (self.splits["part"] == "test").all():
            return "evaluate"
        if "before" in self.details:
            return "calibrate"
        return "search" if self.details.get("search") else "train"

    @property
    def test_cases(self) -> pd.DataFrame:
        """The first row of `predictions` for each case."""
        return self.predictions.drop_duplicates(["id", "split_group"])

    @property
    def repeat_count(self) -> int:
        """The number of repeats of the cross-validation."""
        return int(np.max(self.predictions.get("repeat", 1)))

    @property
    def pools_patients(self) -> bool:
        """Whether any patient has several cases, so that patient-level metrics differ."""
        return self.patients is not None and len(self.patients) < len(self.predictions)


def _read_result_json(path: Path, required_key: str) -> dict[str, Any]:
    """Return the JSON object at `path`. Raise `InputError` if the object lacks `required_key`."""
    try:
        content = read_json(path)
    except ValueError as error:
        raise build_damage_error(path, f"the file is not valid JSON ({error})") from None
    if not isinstance(content, dict) or required_key not in content:
        raise build_damage_error(path, f"the key {required_key!r} is missing")
    return content


def _read_result_table(path: Path) -> pd.DataFrame:
    """Read the CSV file at `path`, with identifiers and class names as strings."""
    table = read_table(path, ["fold"], _TEXT_COLUMNS)
    strings = {name: table.get_strings(name) for name in _TEXT_COLUMNS if name in table.rows}
    rows = table.rows.assign(**strings)
    # `read_table` drops empty columns, which occur if no case has a patient or a predicted class.
    expected_columns = ["patient", "predicted"] if "score" in rows else ["patient"]
    return rows.assign(**{name: "" for name in expected_columns if name not in rows})
