"""Measure the false-positive rate of shortcut detection, on cohorts that have no shortcut.

    python -m tools.benchmarks.shortcuts

A patient's four images have identical random traits, the worst case for a confidence interval.
"""

import numpy as np
import pandas as pd

from jbc.config.schema import Config
from jbc.data.dataset import Dataset
from jbc.evaluation.shortcuts import score_shortcuts

CLASSES, COHORTS, IMAGES = ("benign", "malignant"), 200, 4


def simulate_cohort(patients: int, rng: np.random.Generator) -> list[str]:
    """Return the outcome of each shortcut test on a random cohort of `patients` patients."""
    patient_indices = np.arange(patients).repeat(IMAGES)
    cases = pd.DataFrame(
        {"label": np.array(CLASSES)[patient_indices % 2], "patient": patient_indices.astype(str)}
    )
    traits = {
        "size": rng.normal(size=(patients, 3))[patient_indices],
        "colour": rng.normal(size=(patients, 6))[patient_indices],
        "scanner": rng.integers(4, size=(patients, 1))[patient_indices],
    }
    shortcuts = score_shortcuts(Dataset("images", cases, classes=CLASSES, traits=traits), Config())
    return [shortcut["verdict"] for shortcut in shortcuts.values()]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    frequencies = {
        patients: pd.Series(
            [outcome for _ in range(COHORTS) for outcome in simulate_cohort(patients, rng)]
        ).value_counts(normalize=True)
        for patients in (16, 24, 60, 200)
    }
    print(pd.DataFrame(frequencies).fillna(0).round(3).to_string())
