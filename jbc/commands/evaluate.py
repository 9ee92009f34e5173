"""`jbc evaluate`: external validation of a fitted model on another data set."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jbc.attribution.heatmaps import get_heatmap_scale
from jbc.commands.external_data import encode_external_data, is_encoded_as_bags, load_external_data
from jbc.commands.noise_curve import measure_noise_curve
from jbc.commands.segmenter_training import evaluate_segmenter
from jbc.config.resolution import add_dataset_notes
from jbc.config.schema import Config
from jbc.data.dataset import Dataset
from jbc.data.ground_truth_masks import drop_unusable_masks
from jbc.data.load import DataSource
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.tile_notes import describe_tiles
from jbc.errors import InputError, format_truncated_list
from jbc.evaluation.shortcuts import score_shortcuts
from jbc.model.model import Model
from jbc.report.explanations import ExplanationContext, add_explanations
from jbc.report.mask_evaluation import add_model_mask_metrics
from jbc.report.page import write_report
from jbc.report.tissue_overlays import save_tissue_overlays
from jbc.runs.directory import choose_run_directory, open_run
from jbc.runs.model_store import is_segmentation_run, load, load_training_record
from jbc.runs.result_tables import (
    build_results,
    describe_internal_results,
    get_case_identifiers,
)
from jbc.runs.results import Results
from jbc.splitting.training_record import resolve_matching_ids

NOISE_LEVELS = (0.02, 0.05, 0.1, 0.2)
_MAX_NOISE_LEVEL = 10


def evaluate(
    run: str | Path,
    data: DataSource,
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    noise: Sequence[float] = NOISE_LEVELS,
    other_patients: bool = False,
    same_patients: bool = False,
    prevalence: float | None = None,
) -> Results:
    """Validate a run's model on external data, and write the results and a report.

    Patients that the model was trained or tuned on are excluded.

    Args:
        run: The directory of a trained run.
        data: The labelled external data: a directory, a table file or a data frame.
        out: The output directory. By default it is created under `runs/`.
        settings: The `data.` keys that control how `data` is read.
        noise: The standard deviations of the Gaussian noise for the robustness curve, as fractions
            of the intensity range or of each column's standard deviation. Empty omits the curve.
        other_patients: Whether patient ids that match the training data's belong to different
            people. Duplicates of training images or rows are still excluded.
        same_patients: Whether such ids belong to the same people, even if none of their images or
            rows match.
        prevalence: The prevalence of the positive class, for the scores and the predictive values.
            By default it is the model's.

    Returns:
        The predictions and metrics, which are also saved in `out`.

    Example:
        >>> import jbc
        >>> results = jbc.evaluate("runs/example", "other-site/", noise=())  # doctest: +SKIP
        >>> auc = results.metrics["test"]["auc"]["value"]  # doctest: +SKIP
    """
    if not all(0 <= level <= _MAX_NOISE_LEVEL for level in noise):
        raise InputError(
            f"--noise levels must be between 0 and {_MAX_NOISE_LEVEL}, not "
            f"{format_truncated_list(noise)}.",
            code="noise_out_of_range",
        )
    matching_ids = resolve_matching_ids(same_patients, other_patients)
    directory = choose_run_directory(out, "evaluate", None)
    if is_segmentation_run(run):
        return evaluate_segmenter(run, data, directory, settings or {}, matching_ids)
    model, record = load(run, prevalence=prevalence), load_training_record(run)
    dataset, config = load_external_data(model, record, data, settings or {}, matching_ids)
    model = model.replace_mpp(config.data.mpp)
    if model.has_mask_head:
        dataset = drop_unusable_masks(dataset)

    with open_run(directory, {"command": "evaluate"}, None):
        features = encode_external_data(model, dataset)
        tile_notes = describe_tiles(config.tiles, dataset.cases["id"], features)
        dataset = add_dataset_notes(dataset, tile_notes)
        if is_encoded_as_bags(dataset, model):
            dataset = dataset.add_bag_sizes(features.sizes)
        details = {
            "noise": measure_noise_curve(dataset, model, features, noise),
            "home": describe_internal_results(run),
        }
        results = _score_cases(directory, config, dataset, model, features, details)
        save_tissue_overlays(directory, dataset, config)
        results.write()
        write_report(results)
        return results


def _score_cases(
    directory: Path,
    config: Config,
    dataset: Dataset,
    model: Model,
    features: FeatureSet,
    details: dict[str, Any],
) -> Results:
    """Return the `Results` of scoring `dataset` as one test fold.

    The results include mask metrics, explanations and confounder AUCs.
    """
    test_scores = [(np.arange(len(features)), model.score(features))]
    splits = get_case_identifiers(dataset).assign(label=dataset.cases["label"], fold=1, part="test")
    results = build_results(directory, config, dataset, model, test_scores, splits, details)
    results = add_model_mask_metrics(results, dataset, model, features, by_fold=False)
    context = ExplanationContext(model, dataset, features, by_fold=False)
    results = add_explanations(results, context, get_heatmap_scale(model))
    model_auc = results.metrics["test"].get("auc")
    results.details["shortcuts"] = score_shortcuts(dataset, config, model_auc)
    return results
