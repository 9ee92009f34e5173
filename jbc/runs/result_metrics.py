"""Compute `metrics.json` reproducibly from the tables `predictions.csv` and `patients.csv`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jbc.data.dataset import Dataset
from jbc.evaluation.clinical_gain import compare_sources
from jbc.evaluation.intervals import estimate_auc, estimate_metrics
from jbc.evaluation.metrics import (
    NO_PREDICTION,
    Outcomes,
    compute_auc_within_folds,
    compute_calibration_bins,
    rescale_to_prevalence,
)
from jbc.evaluation.rates import estimate_class_rates, estimate_rate
from jbc.model.branch_findings import BRANCH_NAMES
from jbc.model.model import Model

SUBGROUP_PREFIX = "by_"
"""The prefix of the columns of `predictions.csv` that contain the subgroups of `--by`."""
_STRATIFYING_COLUMNS = ("site", "magnification", "subtype")
Section = dict[str, Any]
"""A JSON object within `metrics.json`."""


def compute_run_metrics(
    dataset: Dataset, model: Model, predictions: pd.DataFrame, patients: pd.DataFrame
) -> Section:
    """Return the contents of `metrics.json`. The index of `predictions` refers to `dataset`."""
    estimator = _MetricEstimator(model, predictions, patients)
    return (
        estimator.estimate_core_sections()
        | estimator.estimate_optional_sections()
        | estimator.estimate_subgroup_sections(dataset)
    )


@dataclass(frozen=True)
class _MetricEstimator:
    """Estimates the sections of `metrics.json` from a model's case table and patient table."""

    model: Model
    predictions: pd.DataFrame
    patients: pd.DataFrame

    @cached_property
    def case_outcomes(self) -> Outcomes:
        return Outcomes.from_table(self.predictions, self.model.classes)

    @cached_property
    def patient_outcomes(self) -> Outcomes:
        return Outcomes.from_table(self.patients, self.model.classes)

    @cached_property
    def test_metrics(self) -> Section:
        return self._estimate_metrics(self.case_outcomes)

    @property
    def prevalence(self) -> np.ndarray | None:
        """The configured prevalence of each class, or None to use the test set's prevalence."""
        if self.model.config.decision.prevalence == "data":
            return None
        return self.model.population.prevalence[-1]

    def estimate_core_sections(self) -> Section:
        """Return the sections of `metrics.json` that every classifier's run has."""
        cases, patients = self.case_outcomes, self.patient_outcomes
        # Compare the predictions and not only their counts, because the patient level has a
        # separate decision threshold.
        are_identical = np.array_equal(cases.predicted, patients.predicted)
        fold_masks = cases.folds == np.unique(cases.folds)[:, None]
        fold_aucs = compute_auc_within_folds(cases, fold_masks.astype(float)).tolist()
        class_sections = {
            name: self._estimate_one_vs_rest([index])
            for index, name in enumerate(self.model.classes)
        }
        return {
            "test": self.test_metrics,
            "patient": self.test_metrics if are_identical else self._estimate_metrics(patients),
            "classes": class_sections,
            "referral": _estimate_referral(cases, self.predictions["refer"].to_numpy()),
            "fold_auc": [None if np.isnan(auc) else auc for auc in fold_aucs],
            "test_patients": {name: entry["patients"] for name, entry in class_sections.items()},
            "calibration": _compute_reliability_bins(cases, self.prevalence),
        }

    def estimate_optional_sections(self) -> Section:
        """Return the sections that depend on the model's classes, branches and options."""
        model, sections = self.model, Section()
        class_count = len(model.classes)
        if class_count > 2 and 0 < len(model.malignant_classes) < class_count:
            sections["malignancy"] = self._estimate_malignancy()
        if "rule_robust" in self.predictions:
            sections["rules"] = {name: self._estimate_branch(name) for name in BRANCH_NAMES}
        target = model.config.decision.sensitivity
        if target and "recall" in self.test_metrics:
            is_met = self.test_metrics["recall"]["value"] >= target - 1e-12
            sections["sensitivity_target"] = {"target": target, "met": is_met}
        if model.clinical:
            comparison = compare_sources(self.predictions, model.classes, model.config.seed)
            if comparison:
                sections["clinical"] = comparison
        return sections

    def estimate_subgroup_sections(self, dataset: Dataset) -> Section:
        """Return the metrics by site, magnification and subtype, and by each column of `--by`."""
        test_cases = dataset.cases.iloc[self.predictions.index]
        sections = {
            column: self._estimate_by_subgroup(test_cases[column])
            for column in _STRATIFYING_COLUMNS
            if dataset.has_column(column)
        }
        requested_sections = {
            column.removeprefix(SUBGROUP_PREFIX): self._estimate_by_subgroup(subgroups)
            for column, subgroups in self.predictions.items()
            if column.startswith(SUBGROUP_PREFIX)
        }
        if requested_sections:
            sections["by"] = requested_sections
        return sections

    def _create_rng(self) -> np.random.Generator:
        """Return a new random generator, seeded with the config's `seed`.

        Reseeding makes a metric's bootstrap interval identical in every section.
        """
        return np.random.default_rng(self.model.config.seed)

    def _estimate_metrics(self, outcomes: Outcomes) -> Section:
        return estimate_metrics(outcomes, self._create_rng(), self.prevalence)

    def _estimate_one_vs_rest(self, class_indices: list[int]) -> Section:
        """Return the counts, AUC and rates of the classes `class_indices` versus the rest."""
        cases = self.case_outcomes
        # A patient who is tested at two sites may have two labels, and is counted once.
        patient_labels = pd.Series(self.patient_outcomes.labels).groupby(self.patients["patient"])
        section: Section = {
            "cases": self.predictions.index[np.isin(cases.labels, class_indices)].nunique(),
            "patients": int(patient_labels.max().isin(class_indices).sum()),
        }
        binary = cases.to_one_vs_rest(class_indices)
        if len(self.model.classes) == 2 and "auc" in self.test_metrics:
            section["auc"] = self.test_metrics["auc"]
        elif np.ptp(binary.labels):
            section["auc"] = estimate_auc(binary, self._create_rng())
        return section | estimate_class_rates(cases, class_indices, self.prevalence)

    def _estimate_malignancy(self) -> Section:
        """Return the metrics and error counts for malignant versus non-malignant classes."""
        class_indices = [self.model.classes.index(name) for name in self.model.malignant_classes]
        binary = self.case_outcomes.to_one_vs_rest(class_indices)
        return self._estimate_one_vs_rest(class_indices) | {
            "called_benign": int(np.sum((binary.labels == 1) & (binary.predicted == 0))),
            "benign_called_malignant": int(np.sum((binary.labels == 0) & (binary.predicted == 1))),
        }

    def _estimate_branch(self, name: str) -> Section:
        """Return branch `name`'s mean gate weight and positive-class AUC without covariates."""
        section: Section = {"strength": float(self.predictions[f"rule_{name}"].mean())}
        binary = self.case_outcomes.to_one_vs_rest([len(self.model.classes) - 1])
        if np.ptp(binary.labels):
            ranking = np.outer(self.predictions[f"log_odds_{name}"], [-1, 1])
            section["auc"] = estimate_auc(binary._replace(ranking=ranking), self._create_rng())
        return section

    def _estimate_by_subgroup(self, subgroups: pd.Series) -> Section:
        """Return the metrics of each value of `subgroups`, in sorted or categorical order."""
        codes, values = pd.factorize(subgroups, sort=True)
        sections = {}
        for code, value in enumerate(values):
            rows = np.flatnonzero(codes == code)
            sections[str(value)] = {
                "cases": self.predictions.index[rows].nunique(),
                "patients": len(np.unique(self.case_outcomes.patients[rows])),
                **self._estimate_metrics(self.case_outcomes.take(rows)),
            }
        return sections


def _estimate_referral(outcomes: Outcomes, is_referred: np.ndarray) -> Section:
    """Return the referral counts and rate, and the error rate of the cases not referred."""
    is_error = outcomes.labels != outcomes.predicted
    section = {
        "referred": int(is_referred.sum()),
        "unfamiliar": int(np.sum(outcomes.predicted == NO_PREDICTION)),
        "not_referred": int(np.sum(~is_referred)),
        "errors_not_referred": int(np.sum(is_error & ~is_referred)),
        "share": estimate_rate(outcomes, is_referred),
    }
    if not is_referred.all():
        section["error"] = estimate_rate(outcomes, is_error, ~is_referred)
    return section


def _compute_reliability_bins(outcomes: Outcomes, prevalence: np.ndarray | None) -> list[Section]:
    """Return the points of the reliability diagram, with the cases reweighted to `prevalence`."""
    probabilities, observations, bin_indices = compute_calibration_bins(outcomes)
    (weights,) = rescale_to_prevalence(outcomes, np.ones((1, len(bin_indices))), prevalence)
    return [
        {
            "probability": np.average(probabilities[bin_mask], weights=weights[bin_mask]),
            "observed": np.average(observations[bin_mask], weights=weights[bin_mask]),
            "cases": int(bin_mask.sum()),
        }
        for bin_mask in bin_indices == np.unique(bin_indices)[:, None]
    ]
