"""Compare the AUC of the images, the clinical covariates and both, on the same test patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jbc.evaluation.intervals import count_patients_per_class, estimate_auc
from jbc.evaluation.metrics import Outcomes
from jbc.evaluation.paired import compute_difference_half_widths

_LOG_ODDS_COLUMNS = {"images": "log_odds_images", "columns": "log_odds_columns", "both": "log_odds"}


def compare_sources(predictions: pd.DataFrame, classes: Sequence[str], seed: int) -> dict[str, Any]:
    """Return the AUCs of the images, the covariates and both, and the AUC gains from using both.

    Each AUC is one-vs-rest, with the last of `classes` as the positive class. The gains over the
    images alone and over the covariates alone have paired 95% confidence intervals. The result is
    empty unless `predictions` has both positive and negative cases.
    """
    binary = Outcomes.from_table(predictions, classes).to_one_vs_rest([len(classes) - 1])
    if not np.ptp(binary.labels):
        return {}
    outcomes = {
        source: binary._replace(ranking=np.outer(predictions[column], [-1, 1]))
        for source, column in _LOG_ODDS_COLUMNS.items()
    }
    aucs = {
        source: estimate_auc(source_outcomes, np.random.default_rng(seed))
        for source, source_outcomes in outcomes.items()
    }
    gains = {}
    for source in ("images", "columns"):
        gain = aucs["both"]["value"] - aucs[source]["value"]
        half_width = compute_difference_half_widths(
            outcomes[source], outcomes["both"], ["auc"], np.random.default_rng(seed)
        )["auc"]
        # Two scores that rank a small sample identically have a bootstrap variance of 0.
        half_width = np.fmax(half_width, 1 / count_patients_per_class(binary))
        low, high = np.clip([gain - half_width, gain + half_width], -1, 1).tolist()
        gains[source] = {"value": gain, "low": low, "high": high}
    return {"auc": aucs, "gain_over": gains}
