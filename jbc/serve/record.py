"""Summarise the training data and the test results of a run, for `GET /model`."""

from pathlib import Path

from jbc.errors import InputError
from jbc.evaluation.formatting import NO_INTERVAL, format_interval
from jbc.runs.results import Results
from jbc.serve.schema import Estimate, Record

_METRIC_TITLES = {
    "recall": "Sensitivity for {positive}",
    "specificity": "Specificity for {positive}",
    "auc": "AUC",
    "balanced_accuracy": "Balanced accuracy",
}


def read_record(run: str | Path) -> Record | None:
    """Summarise the training data and test metrics of `run`.

    Return None if the result files are unreadable, because serving requires only `model/`.
    """
    try:
        results = Results.read(run)
    except InputError:
        return None
    test_metrics = results.metrics["test"]
    return Record(
        model=results.details.get("model", {}).get("text"),
        training=_describe_training_data(results),
        test=results.format_headline(),
        figures={
            title.format(positive=results.classes[-1]): Estimate(**test_metrics[name])
            for name, title in _METRIC_TITLES.items()
            if name in test_metrics and format_interval(test_metrics[name]) != NO_INTERVAL
        },
        warnings=results.list_warnings(),
    )


def _describe_training_data(results: Results) -> str:
    """Return sentences that count the cases and patients on which the model was fitted."""
    splits = results.splits
    training_cases = splits[splits["part"] != "test"].drop_duplicates(["id", "split_group"])
    class_counts = ", ".join(
        f"{(training_cases['label'] == name).sum()} {name}" for name in results.classes
    )
    sample = f"{len(training_cases)} {results.kind} ({class_counts})"
    if results.details["data"]["patients_known"]:
        sample += f" from {training_cases['patient'].nunique()} patients"
    if "before" in results.details:
        return f"Trained in an earlier run, and then calibrated on {sample}."
    fold_count = splits["fold"].nunique()
    if fold_count > 1:
        return (
            f"Trained on {sample}. The model is an ensemble of {fold_count} cross-validation "
            "models, each of which was tested on its held-out fold."
        )
    return f"Trained on {sample}."
