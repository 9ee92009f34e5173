"""Build errors for ambiguous input, listing the option that selects each interpretation."""

import shlex
from collections.abc import Mapping

import pandas as pd

from jbc.errors import InputError, format_truncated_list

NO_PATIENTS_READING = {"--patient none": "every image or row is a separate patient"}


def format_option(flag: str, value: str) -> str:
    """Return `flag` and `value` as command-line arguments, quoted for a shell."""
    return f"{flag}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"


def build_ambiguity_error(
    summary: str, outcomes: Mapping[str, str], *, code: str = "ambiguous_input"
) -> InputError:
    """Return an error that lists `outcomes`, a map from CLI options to effects, after `summary`."""
    entries = [f"  {option}\n      {outcome}" for option, outcome in outcomes.items()]
    return InputError("\n".join([f"{summary} Add one of these:", *entries]), code=code)


def format_class_counts(labels: pd.Series) -> str:
    """Summarise the non-empty `labels`, as in "2 classes (benign: 4, malignant: 6)"."""
    counts = labels[labels != ""].value_counts().sort_index()
    entries = [f"{name}: {count}" for name, count in counts.items()]
    return f"{len(counts)} classes ({format_truncated_list(entries, 4)})"


def format_patient_count(patients: pd.Series) -> str:
    """Summarise the non-empty ids in `patients`, as in "2 patients (P1, P2)"."""
    names = patients[patients != ""].unique()
    if not len(names):
        return "patients unknown"
    return f"{len(names)} patients ({format_truncated_list(names, 3)})"
