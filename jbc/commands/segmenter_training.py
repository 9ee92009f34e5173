"""Train and evaluate a segmentation run, which learns masks and has no classifier."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jbc.commands.experiment import list_training_rows
from jbc.commands.external_data import build_reader_config, exclude_training_patients
from jbc.config.resolution import derive_data_values, load_and_summarise, resolve_config
from jbc.config.resolved import ResolvedConfig
from jbc.config.schema import Config
from jbc.config.summary import DatasetSummary, MaskSummary
from jbc.config.tile_resolution import disable_tiling
from jbc.data.dataset import Dataset
from jbc.data.ground_truth_masks import (
    drop_unusable_masks,
    has_masks,
    hash_masks,
    list_case_masks,
    read_mask,
)
from jbc.data.load import DataSource, hash_dataset
from jbc.encoders import Extractor
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.tokens import GRID_BOX, GRIDS, TokenGrids, build_token_encoder
from jbc.errors import InputError
from jbc.imaging.content import pad_to_source
from jbc.io.images import open_image
from jbc.io.images.scale import read_declared_mpp
from jbc.model.training_scale import require_training_scale
from jbc.nn.trunks import LoadedTrunk
from jbc.report.mask_evaluation import add_mask_metrics
from jbc.report.model_description import describe_segmenter
from jbc.report.page import write_report
from jbc.runs.checkpoints import load_arrays, save_arrays
from jbc.runs.directory import OpenRun, open_run
from jbc.runs.distributed import open_distributed_run, synchronize_errors
from jbc.runs.mask_runs import (
    MaskResults,
    build_run_segmenter,
    load_run_segmenter,
    save_run_segmenter,
)
from jbc.runs.model_store import get_fold_checkpoint_path, load_training_record
from jbc.runs.result_tables import (
    build_split_table,
    describe_data,
    describe_internal_results,
    get_case_identifiers,
)
from jbc.runtime.parallel import map_in_parallel
from jbc.runtime.progress import track_progress
from jbc.runtime.threads import map_in_threads
from jbc.segmentation import pixel_network, token_head
from jbc.segmentation.pooling import add_ground_truth_masks
from jbc.segmentation.scale import measure_training_scale
from jbc.segmentation.segmenter import Segmenter
from jbc.splitting.partition import partition_dataset
from jbc.splitting.splits import Split
from jbc.splitting.training_record import MatchingIds

log = logging.getLogger(__name__)
# Splitting requires a label, so every case is assigned this placeholder class.
_PLACEHOLDER_CLASS = "with masks"
_SCALE_SAMPLE_SIZE = 32


def train_segmenter(
    data: DataSource | None, config: Config, directory: Path, resume: bool
) -> MaskResults:
    """Train and test a segmentation run in `directory`, as `jbc train --config segment` does."""
    with synchronize_errors():
        config = disable_tiling(config)
        dataset, summary = _load_masked_images(data, config)
        dataset, splits = partition_dataset(
            dataset, config.split, config.data, config.seen, config.seed
        )
        masks = MaskSummary.from_dataset(dataset, splits[0].development)
        resolved_config, trunks = resolve_config(config, replace(summary, masks=masks))
    identity = {
        "command": "train",
        "data set": hash_dataset(dataset),
        "set of masks": hash_masks(dataset),
        "set of trunk weights": [trunk.hash for trunk in trunks],
        "config": resolved_config.model_dump(),
    }
    with open_distributed_run(directory, identity, resume) as run:
        if run.is_writer and not run.is_finished:
            _complete_run(run, dataset, splits, resolved_config, trunks)
    return MaskResults.read(directory)


def evaluate_segmenter(
    run: str | Path,
    data: DataSource,
    directory: Path,
    settings: Mapping[str, Any],
    matching_ids: MatchingIds,
) -> MaskResults:
    """Test the segmentation `run` on the unseen patients of `data`, and write to `directory`.

    `settings` override the run's `[data]` options. `matching_ids` says whether a patient id that
    occurs in the training set denotes the same patient.
    """
    loaded_run = load_run_segmenter(run)
    assert loaded_run is not None
    segmenter, config = loaded_run
    reader_config = build_reader_config(config, data, settings)
    dataset, summary = _load_masked_images(data, reader_config)
    data_options = reader_config.with_values(derive_data_values(summary)).data
    segmenter = replace(segmenter, default_mpp=data_options.mpp)
    dataset = exclude_training_patients(dataset, load_training_record(run), matching_ids)
    if segmenter.tokens:
        for image in dataset.image_refs:
            require_training_scale(config, image)
    config = config.with_values({"data": data_options.model_dump()})
    with open_run(directory, {"command": "evaluate"}, None):
        rows = np.arange(len(dataset.cases))
        splits = [Split(rows[:0], rows[:0], rows)]
        features = _extract_tokens(segmenter.tokens, dataset, config)
        internal_results = describe_internal_results(run)
        _write_results(directory, config, dataset, splits, segmenter, features, internal_results)
    return MaskResults.read(directory)


def _load_masked_images(data: DataSource | None, config: Config) -> tuple[Dataset, DatasetSummary]:
    """Return a single-class data set of the images in `data` with a usable ground-truth mask."""
    dataset, summary = load_and_summarise(data, config, labelled=False)
    dataset = drop_unusable_masks(dataset)
    has_mask = has_masks(dataset)
    if not has_mask.any():
        raise InputError(
            f"None of the {len(has_mask)} {dataset.description} has a usable mask. Save "
            "NAME_mask.png beside each image, use the layout images/NAME.png and masks/NAME.png, "
            "pass a manifest with the columns path and mask, or pass --mask COLUMN|TEMPLATE.",
            code="no_usable_masks",
        )
    dataset = dataset.take(has_mask).assign(label=_PLACEHOLDER_CLASS)
    if dataset.has_predefined_split and dataset.cases["part"].nunique() == 1:
        # Challenge data sets publish no masks for their test images, so the images that have masks
        # need a new split.
        dataset = replace(dataset, cases=dataset.cases.drop(columns="part"))
    return replace(dataset, classes=(_PLACEHOLDER_CLASS,)), summary


def _extract_tokens(
    encoder: TokenGrids | None, dataset: Dataset, config: Config
) -> FeatureSet | None:
    """Return the token grids of each image, or None if `encoder` is None (a pixel network)."""
    if encoder is None:
        return None
    height, width = encoder.size
    log.info("Extracting features at %d×%d pixels.", width, height)
    remove_borders = config.preprocess.remove_borders
    extractor = Extractor([("tokens", encoder)], encoder.size, remove_borders=remove_borders)
    return FeatureSet.from_arrays(extractor(dataset.image_refs, dataset.fingerprints))


def _complete_run(
    run: OpenRun,
    dataset: Dataset,
    splits: Sequence[Split],
    config: ResolvedConfig,
    trunks: tuple[LoadedTrunk, ...],
) -> None:
    """Fit and test a segmentation network for each of `splits`, and write the model and results.

    `trunks` has one trunk for a token head, and is empty for a pixel network.
    """
    encoder = build_token_encoder(config.encoder_options, *trunks) if trunks else None
    features = _extract_tokens(encoder, dataset, config)
    checkpoints = _fit_folds(run, dataset, splits, config, features)
    record = config.seen.add_cases(dataset, list_training_rows(splits))
    save_run_segmenter(run.path, config, trunks, len(checkpoints), hash_dataset(dataset), record)
    segmenter = build_run_segmenter(config, trunks, checkpoints)
    segmenter = replace(segmenter, default_mpp=config.data.mpp)
    _write_results(run.path, config, dataset, splits, segmenter, features)


def _fit_folds(
    run: OpenRun,
    dataset: Dataset,
    splits: Sequence[Split],
    config: ResolvedConfig,
    features: FeatureSet | None,
) -> list[dict[str, Any]]:
    """Fit and save each unfinished fold, and return the checkpoints of all folds.

    A token head is fitted on `features`. If `features` is None, a pixel network is fitted.
    """
    if features is not None:
        features = add_ground_truth_masks(features, dataset)

    def fit_and_save(fold_number: int) -> None:
        rows, step_count = splits[fold_number - 1].development, config.masks.steps
        rng = np.random.default_rng([config.seed, fold_number])
        if features is None:
            checkpoint = _fit_pixel_network(dataset.take(rows), step_count, config.data.mpp, rng)
        else:
            state, _ = token_head.fit(features.take(rows), dataset.groups[rows], step_count, rng)
            checkpoint = {"outline": state}
        save_arrays(get_fold_checkpoint_path(run.path, fold_number), checkpoint)

    def fit_with_checkpoint(fold_number: int) -> None:
        run.step_store.get_or_compute(f"fold-{fold_number}", partial(fit_and_save, fold_number))

    log.info("Training the segmentation network on %s.", config.masks.network)
    fold_numbers = range(1, len(splits) + 1)
    list(track_progress(map_in_parallel(fit_with_checkpoint, fold_numbers), "Fitting", len(splits)))
    return [load_arrays(get_fold_checkpoint_path(run.path, number)) for number in fold_numbers]


def _fit_pixel_network(
    dataset: Dataset, step_count: int, default_mpp: float, rng: np.random.Generator
) -> dict[str, Any]:
    """Fit a pixel network, and return a checkpoint of the parameters and the training scale."""
    mask_paths, images = list_case_masks(dataset), dataset.image_refs

    def read_example(row: int) -> tuple[np.ndarray, np.ndarray]:
        mask = read_mask(mask_paths[row], images[row], dataset.mask_values)
        return np.asarray(open_image(images[row])), mask

    rows = range(len(images))
    sample_rows = rows[:: 1 + len(rows) // _SCALE_SAMPLE_SIZE]
    mpps = [read_declared_mpp(images[row]) or default_mpp for row in sample_rows]
    scale = measure_training_scale(map_in_threads(read_example, sample_rows), mpps)
    parameters = pixel_network.fit(map_in_threads(read_example, rows), len(rows), step_count, rng)
    return {"scale": scale, "outline": parameters}


def _write_results(
    directory: Path,
    config: Config,
    dataset: Dataset,
    splits: Sequence[Split],
    segmenter: Segmenter,
    features: FeatureSet | None,
    internal_results: dict[str, Any] | None = None,
) -> None:
    """Segment the test images of `splits`, and write the metrics and the report to `directory`.

    An image is segmented by the fold that holds out the image, or by all folds if `splits` have no
    training rows.
    """
    images, is_internal = dataset.image_refs, len(splits[0].train) > 0

    def predict_mask(row: int, fold_number: int) -> np.ndarray:
        fold = fold_number if is_internal else None
        if features is None:
            return segmenter.predict_probabilities(images[row], fold, None)
        grids = features.arrays[GRIDS][row]
        probabilities = segmenter.predict_probabilities(images[row], fold, grids)
        return pad_to_source(probabilities, features.arrays[GRID_BOX][row])

    predictions = pd.concat(
        get_case_identifiers(dataset).iloc[split.test].assign(fold=fold_number)
        for fold_number, split in enumerate(splits, 1)
    )
    split_table = build_split_table(dataset, splits).drop(columns="label")
    details = {
        "data": describe_data(dataset),
        "model": describe_segmenter(config),
        "home": internal_results,
    }
    results = MaskResults(directory, config, split_table, predictions, {"test": {}}, details, None)
    results = add_mask_metrics(results, dataset, predict_mask, segmenter.threshold)
    results.write()
    write_report(results)
