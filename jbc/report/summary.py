"""Describe a run's results in text, for the terminal summary and for the report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jbc.data.dataset import SplitUnit
from jbc.errors import escape_control_characters
from jbc.evaluation.formatting import METRIC_TITLES, format_estimate, format_interval
from jbc.model.branch_findings import describe_branches, describe_scale

if TYPE_CHECKING:
    from jbc.runs.results import Results

_SUMMARY_METRICS = ("recall", "specificity", "auc", "balanced_accuracy", "dice")
_MAX_LISTED_CLASSES = 4


def format_summary(results: Results) -> str:
    """Return the multi-line summary that a command prints."""
    lines = _describe_search(results)
    if "model" in results.details:
        lines.append(results.details["model"]["reads"])
    lines += [
        f"Data source: {results.details['data']['kind']}.",
        results.format_headline(),
        *_format_test_metrics(results),
        *describe_predictions(results),
        *describe_segmentation(results),
        *describe_clinical_fusion(results),
        *describe_domain_shift(results),
        *list_warnings(results),
        f"Report: {results.folder / 'report.html'}",
    ]
    return escape_control_characters("\n".join(lines))


def describe_test_set(results: Results) -> str:
    """Return text with the test case and patient counts by class, for a classifier's run."""
    data, cases = results.details["data"], results.test_cases
    case_counts = {name: (cases["label"] == name).sum() for name in results.classes}
    text = f"Tested on {len(cases)} {results.kind} ({_format_class_counts(case_counts)})"
    if data["patients_known"]:
        patient_count = cases["patient"].nunique()
        text += f" from {patient_count} {'patients' if data['leaks'] else 'unseen patients'}"
        if patient_count < len(cases):
            text += f" ({_format_class_counts(results.metrics['test_patients'])})"
        return f"{text}."
    if results.split_units is SplitUnit.CASE:
        return f"{text}."
    group_count = cases["split_group"].nunique()
    return f"{text}. Without patient ids, {group_count} {data['unit']} were held out."


def describe_segmentation_test_set(results: Results) -> str:
    """Return text with the test image and split group counts, for a segmentation run."""
    predictions = results.predictions
    text = f"Tested on {predictions['id'].nunique()} images"
    if results.split_units is SplitUnit.CASE:
        return f"{text}."
    group_count = predictions["split_group"].nunique()
    return f"{text}, from {group_count} unseen {results.details['data']['unit']}."


def list_warnings(results: Results) -> list[str]:
    """Return warnings about confounders, chance-level performance and data leakage."""
    data, auc = results.details["data"], results.metrics["test"].get("auc")
    warnings = [shortcut["warning"] for shortcut in results.details.get("shortcuts", {}).values()]
    if auc and auc["low"] <= 0.5:
        warning = (
            f"Performance on these {data['unit']} is not significantly above chance: the AUC's "
            "confidence interval reaches 0.5."
        )
        if results.command == "train" and len(results.metrics["fold_auc"]) == 1:
            warning += " Pass --folds 5 to test all of them."
        warnings.append(warning)
    if data["leaks"]:
        warnings.append(
            "Data leakage: some patients are in both training and test sets, so the metrics are "
            "overestimated."
        )
    return [f"Warning: {warning}" for warning in warnings if warning]


def describe_predictions(results: Results) -> list[str]:
    """Return paragraphs on the malignancy errors, the sensitivity target and the referrals."""
    paragraphs = [
        *_describe_malignancy_errors(results),
        *_describe_sensitivity_target(results),
        *_describe_referrals(results),
    ]
    if paragraphs and results.repeat_count > 1:
        paragraphs.append(f"These counts are summed over the {results.repeat_count} repeats.")
    return paragraphs


def describe_clinical_fusion(results: Results) -> list[str]:
    """Return a paragraph on the covariates' effect on the AUC, or none without covariates."""
    clinical = results.metrics.get("clinical")
    if not clinical:
        return []
    gain = clinical["gain_over"]["images"]
    if gain["low"] > 0:
        conclusion = "The covariates increase the AUC"
    elif gain["high"] < 0:
        conclusion = "The covariates decrease the AUC"
    else:
        conclusion = "The covariates do not change the AUC significantly"
    aucs = {source: estimate["value"] for source, estimate in clinical["auc"].items()}
    return [
        f"AUC is {aucs['images']:.3f} from the images, {aucs['columns']:.3f} from the covariates "
        f"and {aucs['both']:.3f} from both. {conclusion}: the difference is {gain['value']:+.3f} "
        f"({format_interval(gain, 'gain', '+.2f')})."
    ]


def describe_domain_shift(results: Results) -> list[str]:
    """Return paragraphs on internal validation, recalibration, the branches and image scale."""
    paragraphs, test_metrics = [], results.metrics["test"]
    if internal := results.details.get("home"):
        comparisons = [
            f"{METRIC_TITLES[name]} was {format_estimate(internal['test'][name])} in internal "
            f"validation, and is {format_estimate(test_metrics[name])} on this data set."
            for name in ("auc", "dice")
            if name in test_metrics and name in internal["test"]
        ]
        origin = f"The model is from the run {internal['name']}."
        paragraphs.append(" ".join([origin, *comparisons]))
    if uncalibrated := results.details.get("before"):
        paragraphs.append(
            f"Before calibration, balanced accuracy was {uncalibrated['balanced_accuracy']:.3f}."
        )
    if "rules" in results.metrics:
        paragraphs += describe_branches(results.predictions, results.metrics, results.classes[-1])
    return paragraphs + describe_scale(results.predictions)


def describe_segmentation(results: Results) -> list[str]:
    """Return paragraphs on the missed and the spurious masks, or none without mask metrics."""
    counts = results.metrics.get("masks")
    if not counts:
        return []
    paragraphs = []
    if counts["scored"]:
        paragraphs.append(
            f"Dice is the mean over the {counts['scored']} images with a non-empty ground-truth "
            f"mask; the predicted mask has no overlap with it in {counts['missed']}."
        )
    if counts["empty"]:
        paragraphs.append(
            f"The predicted mask is non-empty in {counts['empty_but_outlined']} of the "
            f"{counts['empty']} images with an empty ground-truth mask."
        )
    return paragraphs


def _describe_search(results: Results) -> list[str]:
    """Return lines on the selected hyperparameters, encoders or features; [] without a search."""
    search, lines = results.details.get("search", {}), []
    if "values" in search:
        values = ", ".join(f"{name} = {value}" for name, value in search["values"].items())
        lines.append(f"{search['optimizer']} selected {values}.")
    if "recipe" in search:
        selected = search["recipes"][search["recipe"] - 1]
        relative_time = selected["seconds"] / search["start"]["seconds"]
        lines.append(
            f"{search['optimizer']} selected recipe {selected['number']} of "
            f"{len(search['recipes'])}: {selected['name']}. Its inference time is about "
            f"{relative_time:.0%} of the baseline's."
        )
    if "chosen" in search:
        aucs = {subset: estimate["value"] for subset, estimate in search["test_auc"].items()}
        lines.append(
            f"{search['optimizer']} selected {len(search['chosen'])} of "
            f"{results.details['data']['features']} features. Test AUC on features alone: "
            f"selected {aucs['chosen']:.3f}, all {aucs['all']:.3f}, "
            f"random subsets {aucs['random']:.3f}."
        )
    return lines


def _format_test_metrics(results: Results) -> list[str]:
    """Return a heading and an aligned row for each main metric, or nothing without metrics."""
    test_metrics = results.metrics["test"]
    if not test_metrics:
        return []
    lines = ["Metrics with 95% confidence intervals:"]
    for name in _SUMMARY_METRICS:
        if name not in test_metrics:
            continue
        line = f"  {METRIC_TITLES[name]:<18} {format_estimate(test_metrics[name])}"
        if name in ("recall", "specificity") and len(results.classes) > 2:
            line += f" for {results.classes[-1]}"
        lines.append(line)
    return lines


def _describe_malignancy_errors(results: Results) -> list[str]:
    """Return text on the false negatives and false positives of malignant versus other classes."""
    malignancy = results.metrics.get("malignancy")
    if not malignancy:
        return []
    text = (
        f"Malignant {results.kind} predicted benign or normal: {malignancy['called_benign']}. "
        f"Other {results.kind} predicted malignant: {malignancy['benign_called_malignant']}."
    )
    if len(results.details["data"]["malignant"]) > 1 and "auc" in malignancy:
        text += f" AUC of malignant versus the rest: {format_estimate(malignancy['auc'])}."
    return [text]


def _describe_sensitivity_target(results: Results) -> list[str]:
    """Return text on whether `decision.sensitivity` was met, and is assured by the sample size."""
    target = results.config.decision.sensitivity
    if not target or results.patients is None:
        return []
    positive_class = results.classes[-1]
    if target_metrics := results.metrics.get("sensitivity_target"):
        sensitivity = format_estimate(results.metrics["test"]["recall"])
        outcome = f"was {'met' if target_metrics['met'] else 'MISSED'}: {sensitivity}"
    else:
        outcome = f"could not be evaluated: no test {results.noun} is {positive_class}"
    text = f"The target of {target:g} sensitivity for {positive_class} {outcome}."
    folds = results.details.get("folds", [results.details])
    underpowered_count = sum(not fold.get("promises_sensitivity", True) for fold in folds)
    if underpowered_count:
        scope = ""
        if underpowered_count < len(folds):
            scope = f" in {underpowered_count} of {len(folds)} folds"
        text += (
            f" There are too few {positive_class} {results.details['data']['unit']}{scope} to "
            "guarantee it on new data."
        )
    return [text]


def _describe_referrals(results: Results) -> list[str]:
    """Return text on the referred and out-of-distribution cases, and the remaining errors."""
    referral = results.metrics.get("referral")
    if not referral:
        return []
    text = (
        f"{referral['referred']} of {len(results.predictions)} {results.kind} were referred for "
        "review"
    )
    if referral["unfamiliar"]:
        text += (
            f", {referral['unfamiliar']} of them as out-of-distribution (no predicted class, so "
            "counted as errors)"
        )
    if referral["not_referred"]:
        text += (
            f". Of the other {referral['not_referred']}, the model misclassified "
            f"{referral['errors_not_referred']}"
        )
    return [f"{text}."]


def _format_class_counts(counts: dict[str, int]) -> str:
    """Return `counts` as text, or only the number of non-empty classes if there are many."""
    if len(counts) > _MAX_LISTED_CLASSES:
        return f"in {sum(1 for count in counts.values() if count)} classes"
    return ", ".join(f"{count} {name}" for name, count in counts.items())
