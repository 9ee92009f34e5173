"""Controls for a run's metrics: a majority-class baseline, and a split with data leakage."""

import numpy as np

from jbc.classifiers.decision import normalise_log_probs
from jbc.classifiers.head import Report
from jbc.commands.experiment import EncodedExperiment
from jbc.evaluation.metrics import Outcomes
from jbc.model.scores import Scores
from jbc.runs.result_tables import collect_outcomes, compute_summary_metrics
from jbc.segmentation.defaults import can_learn_masks
from jbc.splitting.splits import Split, hold_out_patients

# A control is approximate, so its mask head is trained only briefly.
_MAX_MASK_STEPS = 200


def run_controls(
    experiment: EncodedExperiment, first_fold_report: Report
) -> dict[str, dict[str, float]]:
    """Return the summary metrics of each control experiment, by name.

    "majority" always predicts the most frequent class. "leaky" splits by case instead of by
    patient, and is omitted if `_build_leaky_split` returns None.
    """
    controls = {"majority": _evaluate_majority_class(experiment)}
    leaky_split = _build_leaky_split(experiment)
    if leaky_split is not None:
        selected_columns = first_fold_report["features"]
        controls["leaky"] = _evaluate_linear_model(experiment, selected_columns, leaky_split)
    return {name: compute_summary_metrics(outcomes) for name, outcomes in controls.items()}


def _evaluate_majority_class(experiment: EncodedExperiment) -> Outcomes:
    """Return the test outcomes of predicting the data set's most frequent class in every fold."""
    dataset = experiment.dataset
    # Count over the whole data set: a fold's training class counts are anticorrelated with its test
    # class counts.
    logits = np.log(np.bincount(dataset.labels))
    # With more than two classes, an infinite threshold makes the prediction the argmax.
    threshold = 0.0 if len(dataset.classes) == 2 else np.inf
    test_scores = []
    for split in experiment.splits:
        case_count = len(split.test)
        log_probs = normalise_log_probs(np.tile(logits, (case_count, 1)))[:, None]
        scores = Scores(log_probs, np.zeros(case_count, bool), threshold, threshold, refer_below=0)
        test_scores.append((split.test, scores))
    outcomes = collect_outcomes(dataset, test_scores)
    return outcomes._replace(repeats=experiment.config.split.get_repeat_number(outcomes.folds))


def _build_leaky_split(experiment: EncodedExperiment) -> Split | None:
    """Return a split by case instead of by patient, which has patient-level data leakage.

    Return None if no patient has several cases, if the classifier is not a network on fixed
    features, or if the training rows have too few masks for the mask head.
    """
    dataset, config = experiment.dataset, experiment.config
    has_linear_solution = config.classifier.kind == "network" and not experiment.trains_trunk
    if not (has_linear_solution and dataset.cases["patient"].duplicated().any()):
        return None
    rows, rng = np.arange(len(dataset.cases)), np.random.default_rng(config.seed)
    is_test = hold_out_patients(dataset.labels, rows, config.split.test, rng)
    if experiment.learns_masks and not can_learn_masks(dataset, rows[~is_test]):
        return None
    return Split(rows[~is_test], rows[:0], rows[is_test])


def _evaluate_linear_model(
    experiment: EncodedExperiment, selected_columns: list[str], split: Split
) -> Outcomes:
    """Return the test outcomes on `split` of a linear head, without tuning or feature search."""
    values = {
        "training.epochs": 0,
        "tuning.optimizer": "none",
        "masks.steps": min(experiment.config.masks.steps or _MAX_MASK_STEPS, _MAX_MASK_STEPS),
        "selection.keep": selected_columns,
    }
    return experiment.replace_config_values(values).fit_and_test(split, experiment.get_fold_key(0))
