"""`jbc train`: fit every fold, score the held-out patients, and write the run directory."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from jbc.attribution.heatmaps import get_heatmap_scale
from jbc.classifiers.head import Report
from jbc.commands.controls import run_controls
from jbc.commands.experiment import EncodedExperiment, Experiment
from jbc.commands.segmenter_training import train_segmenter
from jbc.config.schema import Config, load_config
from jbc.data.load import DataSource
from jbc.evaluation.shortcuts import score_shortcuts
from jbc.model.model import Model
from jbc.model.stages.mil_pooling import describe_pooling_choice
from jbc.report.explanations import (
    ExplanationContext,
    add_explanations,
    get_first_fold_memberships,
    measure_heatmap_scale,
)
from jbc.report.mask_evaluation import add_model_mask_metrics
from jbc.report.page import write_report
from jbc.report.tissue_overlays import save_tissue_overlays
from jbc.runs.directory import OpenRun
from jbc.runs.distributed import choose_shared_run_directory, open_distributed_run
from jbc.runs.model_store import load_fold, save_fold, save_model
from jbc.runs.result_tables import build_results, build_split_table
from jbc.runs.results import Results
from jbc.runtime.cluster import gather_messages
from jbc.runtime.parallel import map_in_parallel
from jbc.runtime.progress import track_progress

log = logging.getLogger(__name__)


def train(
    data: DataSource | None = None,
    config: Config | str | Path = "fs-resnet",
    *,
    out: str | Path | None = None,
    resume: bool = False,
) -> Results:
    """Train a model, test it on held-out patients, and write a run directory, as `jbc train` does.

    Args:
        data: A directory, manifest, table or data frame. The default is a synthetic image set.
        config: A `Config`, a preset's name or the path of a TOML file.
        out: The run directory. The default is a new directory under `runs/`.
        resume: Whether to continue an interrupted run in `out`.

    Returns:
        The run's splits, predictions and metrics. `jbc.load(results.folder)` loads its model.

    Raises:
        InputError: If the data or the config is invalid, or `out` exists and cannot be resumed.

    Example:
        >>> import jbc
        >>> config = jbc.load_config().with_values({"split.folds": 5})
        >>> results = jbc.train("images", config, out="runs/example")  # doctest: +SKIP
        >>> auc = results.metrics["test"]["auc"]["value"]  # doctest: +SKIP
    """
    directory = choose_shared_run_directory(out, "train", resume)
    config = load_config(config)
    if config.data.task == "masks":
        return train_segmenter(data, config, directory, resume)
    experiment = Experiment.prepare(data, config)
    with open_distributed_run(directory, experiment.get_identity("train"), resume) as run:
        results = None if run.is_finished else complete_run(run, experiment.encode())
    return results or Results.read(directory)


def complete_run(run: OpenRun, experiment: EncodedExperiment, **details: Any) -> Results | None:
    """Fit and test every fold of `experiment`, and write the model and results to `run`.

    `details` are additional entries for `details.json`. Return None in every process of a
    distributed run except the writer.
    """
    fold_reports = _fit_folds(run, experiment)
    controls = run_controls(experiment, fold_reports[0])
    # A barrier: all processes must read the step checkpoints before the writer deletes them.
    gather_messages()
    if not run.is_writer:
        return None
    model = _load_fitted_model(run, experiment)
    details |= {"folds": fold_reports, "controls": controls}
    results = _evaluate_folds(run, experiment, model, details)
    results = _save_model_and_add_diagnostics(run, experiment, model, results)
    results.write()
    write_report(results)
    return results


def _fit_folds(run: OpenRun, experiment: EncodedExperiment) -> list[Report]:
    """Fit and save each fold that has no checkpoint, and return the reports of all folds."""

    def fit_with_checkpoint(fold_number: int) -> Report:
        fit = partial(_fit_and_save_fold, run, experiment, fold_number)
        return run.step_store.get_or_compute(f"fold-{fold_number}", fit)

    fold_numbers = range(1, len(experiment.splits) + 1)
    map_folds = map_in_parallel if experiment.allows_parallel_fits else map
    reports = map_folds(fit_with_checkpoint, fold_numbers)
    return list(track_progress(reports, "Fitting", len(fold_numbers)))


def _fit_and_save_fold(run: OpenRun, experiment: EncodedExperiment, fold_number: int) -> Report:
    """Fit and save the fold with the one-based `fold_number`, and return the fold's report."""
    fold, report = experiment.fit(
        experiment.splits[fold_number - 1],
        experiment.get_fold_key(fold_number),
        run.step_store.create_scope(f"fold-{fold_number}"),
    )
    if run.is_writer:
        save_fold(run.path, fold_number, fold, experiment.build_model([fold]).trunks)
    fold_count = len(experiment.splits)
    log.info("Fitted %s.", f"fold {fold_number} of {fold_count}" if fold_count > 1 else "the model")
    if "pooling" in report:
        log.info(describe_pooling_choice(report["pooling"], experiment.config))
    return report


def _load_fitted_model(run: OpenRun, experiment: EncodedExperiment) -> Model:
    """Return the model reloaded from `run`, so that `jbc.load` reproduces the test scores."""
    model = experiment.build_model(())
    fold_numbers = range(1, len(experiment.splits) + 1)
    folds = tuple(load_fold(run.path, number, model.trunks) for number in fold_numbers)
    return replace(model, folds=folds)


def _evaluate_folds(
    run: OpenRun, experiment: EncodedExperiment, model: Model, details: dict[str, Any]
) -> Results:
    """Return the `Results` of scoring each split's test cases with the corresponding fold."""
    dataset, features = experiment.dataset, experiment.cases.features
    test_scores = [
        (split.test, model.score(features.take(split.test), fold_number))
        for fold_number, split in enumerate(experiment.splits, 1)
    ]
    split_table = build_split_table(dataset, experiment.splits)
    details = details | {"memberships": get_first_fold_memberships(model)}
    results = build_results(
        run.path, experiment.config, dataset, model, test_scores, split_table, details
    )
    return add_model_mask_metrics(results, dataset, model, features, by_fold=True)


def _save_model_and_add_diagnostics(
    run: OpenRun, experiment: EncodedExperiment, model: Model, results: Results
) -> Results:
    """Save `model` and the tissue overlays, and add explanations and confounders to `results`."""
    config, dataset, splits = experiment.config, experiment.dataset, experiment.splits
    context = ExplanationContext(model, dataset, experiment.cases.features, by_fold=True)
    model = replace(model, heatmap_scale=measure_heatmap_scale(context, splits[0].train))
    record = config.seen.add_cases(dataset, experiment.training_rows)
    dataset_hash = results.details["data"]["hash"]
    # Writing the trunks' weights is I/O-bound, so it overlaps with the diagnostics.
    with ThreadPoolExecutor(1) as executor:
        save_future = executor.submit(save_model, run.path, model, dataset_hash, record)
        results = add_explanations(results, context, get_heatmap_scale(model))
        model_auc = results.get_image_auc()
        results.details["shortcuts"] = score_shortcuts(dataset, config, model_auc, splits)
        save_tissue_overlays(run.path, dataset, config)
        save_future.result()
    return results
