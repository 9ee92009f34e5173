"""The search of `--target views`: find the fastest subset of encoders that loses no accuracy."""

import logging
from collections.abc import Collection
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from jbc.classifiers.head import build_cross_validation_mask
from jbc.commands.experiment import Experiment
from jbc.config.resolved import ResolvedConfig
from jbc.config.summary import are_slides
from jbc.config.trunk_set import TrunkSet
from jbc.encoders.domain_shift import DomainShift
from jbc.encoders.feature_keys import format_view_name
from jbc.encoders.feature_set import FEATURES
from jbc.encoders.registry import build_extractor
from jbc.encoders.robust import ROBUST_NAME, format_numbered_name
from jbc.encoders.timing import measure_encoder_seconds
from jbc.model.encoder_probes import (
    EncoderProbes,
    FoldMasks,
    build_site_folds,
    sample_balanced_rows,
)
from jbc.selection.encoder_subsets import select_subset
from jbc.splitting.splits import Split

log = logging.getLogger(__name__)
# The search samples at most this many images, because the cost of ridge regression is cubic in the
# row count, and each image passes through every trunk.
_MAX_IMAGES = 768


def search_encoders(experiment: Experiment, optimizer: str) -> dict[str, Any]:
    """Search encoder subsets on a sample of the first split's development set.

    Return the details from `select_subset`, extended with each candidate's title, the sample
    size, the unit that the folds hold out, and the simulated domain shift.
    """
    config, rng = experiment.config, np.random.default_rng(experiment.config.seed)
    sample = _sample_development_set(experiment, rng).encode()
    dataset = sample.dataset
    site_folds = build_site_folds(dataset.labels, dataset.groups, dataset.cases.get("site"))
    folds = site_folds or FoldMasks.from_training_masks(
        build_cross_validation_mask(sample.cases, config.training.inner_folds, rng)[:-1]
    )
    residual_titles, robust_titles = _list_residual_encoders(config), _list_robust_encoders(config)
    titles = residual_titles | robust_titles
    has_tissue_encoder = bool(robust_titles) and config.robust.view == "tissue"
    is_histology = has_tissue_encoder or are_slides(dataset.image_refs)
    shift = DomainShift.STAIN if is_histology else DomainShift.GAIN
    extractor = build_extractor(config.encoder_options, experiment.trunks).select_encoders(titles)

    probes = EncoderProbes(sample.cases, folds, config, tuple(residual_titles))
    validation_sets = [
        probes.validate_original(),
        probes.validate_shifted(extractor, dataset.image_refs, shift, rng),
    ]
    seconds = measure_encoder_seconds(extractor, dataset.image_refs, dataset.fingerprints)
    # Validation on one site cannot measure generalisation to other sites, so the first encoder of
    # each branch is always retained.
    required_names = [*list(residual_titles)[:1], *list(robust_titles)[:1]]
    key = experiment.get_fold_key(0)
    details = select_subset(validation_sets, seconds, required_names, optimizer, key)

    for candidate in (details["start"], *details["recipes"]):
        candidate["name"] = " + ".join(titles[name] for name in candidate["encoders"])
    return details | {
        "images": len(dataset.cases),
        "held_out": "sites" if site_folds else dataset.split_unit,
        "shift": shift.value,
    }


def restrict_encoders(experiment: Experiment, subset: Collection[str]) -> Experiment:
    """Return `experiment` restricted to the encoders in `subset` and the corresponding trunks.

    `subset` must include the primary encoders, which `[network]` and `[robust]` define.
    """
    config, robust = experiment.config, experiment.config.robust
    uses_view = [format_view_name(index) in subset for index in range(len(config.all_views))]
    uses_robust_view = [name in subset for name in _list_robust_encoders(config)]
    views = compress(config.all_views, uses_view)
    robust_views = compress(robust.all_views, uses_robust_view)
    values = {
        "views": [view.model_dump() for view in views if view is not config.network],
        "robust.views": [view.model_dump() for view in robust_views if view is not robust],
        "features.families": config.features.families if FEATURES in subset else (),
    }
    trunks = TrunkSet.from_stored_order(experiment.trunks, len(robust.all_views))
    selected_trunks = TrunkSet(
        views=tuple(compress(trunks.views, uses_view)),
        robust=tuple(compress(trunks.robust, uses_robust_view)),
    )
    return replace(experiment.replace_config_values(values), trunks=selected_trunks.stored_order)


def _sample_development_set(experiment: Experiment, rng: np.random.Generator) -> Experiment:
    """Return an experiment on a balanced sample of the development set, with no test cases."""
    dataset = experiment.dataset.take(experiment.splits[0].development)
    dataset = dataset.take(sample_balanced_rows(dataset.labels, dataset.groups, _MAX_IMAGES, rng))
    rows = np.arange(len(dataset.cases))
    log.info("Evaluating each encoder on %d images.", len(rows))
    return replace(experiment, dataset=dataset, splits=[Split(rows, rows[:0], rows[:0])])


def _list_residual_encoders(config: ResolvedConfig) -> dict[str, str]:
    """Map each encoder name of the residual branch to a display title."""
    titles = {format_view_name(index): view.trunk for index, view in enumerate(config.all_views)}
    if config.features.families:
        titles[FEATURES] = ", ".join(config.features.families)
    return titles


def _list_robust_encoders(config: ResolvedConfig) -> dict[str, str]:
    """Map each encoder name of the robust branch to a display title."""
    titles = {}
    for index, view in enumerate(config.robust.all_views):
        scale = f" at {view.mpp:g} µm" if config.robust.view == "tissue" else ""
        titles[format_numbered_name(ROBUST_NAME, index)] = f"robust {view.trunk}{scale}"
    return titles
