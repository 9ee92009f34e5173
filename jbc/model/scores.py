"""Calibrated scores, and the conversion of scores to tables of predictions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from jbc.classifiers.decision import decide, to_log_odds
from jbc.classifiers.patients import PatientPooling, pool_patients

DAMAGED_TILES = "damaged_tiles"
"""The name of the column of `Scores.details` that counts a case's damaged tiles.

A damaged tile may contain tumour, so its slide is referred.
"""


class Scores(NamedTuple):
    """A model's calibrated scores for n cases, and the decision thresholds."""

    log_probabilities: np.ndarray
    """The calibrated log-probabilities [n, labels, classes]. The last label is predicted."""
    unfamiliar: np.ndarray
    """A mask [n] of the out-of-distribution cases, which get no predicted class."""
    threshold: float
    patient_threshold: float
    refer_below: float
    details: Mapping[str, np.ndarray] = {}
    """Additional columns [n] for the table of cases."""

    @staticmethod
    def concatenate(chunks: Sequence["Scores"]) -> "Scores":
        """Return one model's scores for several `chunks` of cases as a single `Scores`."""
        return chunks[0]._replace(
            log_probabilities=np.concatenate([chunk.log_probabilities for chunk in chunks]),
            unfamiliar=np.concatenate([chunk.unfamiliar for chunk in chunks]),
            details={
                name: np.concatenate([chunk.details[name] for chunk in chunks])
                for name in chunks[0].details
            },
        )

    @property
    def _has_damaged_tiles(self) -> np.ndarray:
        return self.details.get(DAMAGED_TILES, np.zeros(len(self.unfamiliar))) > 0

    def to_case_table(self, classes: Sequence[str]) -> pd.DataFrame:
        """Return a table with a row for each case. `classes` are the names of the classes."""
        log_probs = self.log_probabilities[:, -1]
        predicted, confidence, refer = decide(log_probs, self.threshold, self.refer_below)
        columns = {
            "predicted": np.where(self.unfamiliar, "", np.array(classes)[predicted]),
            "score": np.exp(log_probs[:, -1]),
            "log_odds": to_log_odds(log_probs),
            "confidence": np.where(self.unfamiliar, 0, confidence),
            "refer": refer | self.unfamiliar | self._has_damaged_tiles,
            "unfamiliar": self.unfamiliar,
        }
        if np.isfinite(self.threshold):
            columns["threshold"] = expit(self.threshold)
        if len(classes) > 2:
            for index, name in enumerate(classes):
                columns[f"score_{name}"] = np.exp(log_probs[:, index])
        if self.log_probabilities.shape[1] > 1:
            columns["score_benign_finding"] = np.exp(self.log_probabilities[:, 0, -1])
        return pd.DataFrame(columns | dict(self.details))

    def to_patient_table(
        self, classes: Sequence[str], patients: np.ndarray, pooling: PatientPooling
    ) -> pd.DataFrame:
        """Return a table with a row for each patient. `patients` [n] are indices from 0.

        An out-of-distribution case causes its patient to be referred, and is excluded from the
        patient's score if the patient has other cases.
        """
        case_counts = np.bincount(patients)
        flagged_counts = np.bincount(patients, self.unfamiliar)
        is_fully_flagged = flagged_counts == case_counts
        is_used = ~self.unfamiliar | is_fully_flagged[patients]
        log_probs = pool_patients(self.log_probabilities[is_used], patients[is_used], pooling)
        patient_scores = self._replace(
            log_probabilities=log_probs,
            unfamiliar=is_fully_flagged,
            threshold=self.patient_threshold,
            details={},
        )
        table = patient_scores.to_case_table(classes)
        table.insert(0, "cases", case_counts)
        has_damaged_tiles = np.bincount(patients, self._has_damaged_tiles) > 0
        return table.assign(refer=table["refer"] | (flagged_counts > 0) | has_damaged_tiles)
