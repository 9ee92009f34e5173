"""Resolve a config for a dataset: summarise the data, then replace every placeholder once."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from jbc.config.image_resolution import derive_image_values, describe_downsampling
from jbc.config.mask_resolution import derive_mask_values
from jbc.config.resolved import ResolvedConfig
from jbc.config.schema import Config
from jbc.config.summary import DatasetSummary, ImageSummary
from jbc.config.trunk_resolution import load_classifier_trunks, load_segmentation_trunk
from jbc.data.dataset import Dataset
from jbc.data.load import DataSource, load_dataset
from jbc.errors import InputError
from jbc.nn.trunks import LoadedTrunk

log = logging.getLogger(__name__)


class Resolution(NamedTuple):
    """A resolved config, and the trunks that were loaded during resolution.

    The trunks cannot be reloaded from the config, which omits the absolute paths of local weights.
    """

    config: ResolvedConfig
    trunks: tuple[LoadedTrunk, ...]
    """The loaded trunks of the config, ordered as in `TrunkSet.stored_order`."""


def resolve_config(config: Config, summary: DatasetSummary) -> Resolution:
    """Return `config` with each placeholder resolved from `summary`, and the loaded trunks.

    Raises:
        InputError: If `config` cannot be applied to the data, or a trunk cannot be loaded.
    """
    values = derive_data_values(summary)
    # Patient hashes from a search of format 1 or 2 must be keyed before a new run stores them.
    values["seen"] = config.seen.apply_secret().model_dump()
    if summary.images is None:
        config = config.with_values(values | {"robust.trunk": "none"})
        return Resolution(ResolvedConfig.from_config(config, summary), ())

    config = config.with_values(values | derive_image_values(config, summary.images))
    if summary.masks is not None:
        is_histology = config.robust.view == "tissue"
        mask_values = derive_mask_values(config.masks, summary.masks, is_histology)
        config = config.with_values({"masks": mask_values})

    if summary.masks is not None and config.data.task == "masks":
        trunk_values, trunks = load_segmentation_trunk(config)
    else:
        trunk_values, trunks = load_classifier_trunks(config, summary.images.in_colour)
    resolved = ResolvedConfig.from_config(config.with_values(trunk_values), summary)
    return Resolution(resolved, trunks.stored_order)


def derive_data_values(summary: DatasetSummary) -> dict[str, Any]:
    """Return the values of `[data]`, by dotted key, that record how the dataset was read."""
    values = {
        "data.positive": summary.positive_class,
        "data.origin": summary.lesion_origin,
        "data.bits": summary.bit_depth,
    }
    return {key: value for key, value in values.items() if value is not None}


def load_and_summarise(
    source: DataSource | None,
    config: Config,
    *,
    labelled: bool = True,
    require_positive: bool = True,
) -> tuple[Dataset, DatasetSummary]:
    """Load `source` with the options of `config`. Return the dataset and a `DatasetSummary`.

    `labelled` requires a label for every case. `require_positive` requires that the dataset
    identify the positive class, and is False if a fitted model supplies the classes.
    """
    options = config.data
    if config.network.fine_tunes or options.task == "masks":
        if options.bags_requested:
            raise InputError(
                "Bags require the embeddings of a frozen trunk, but this config trains a trunk or "
                f"has data.task=masks (network.trunk={config.network.trunk}, "
                f"data.task={options.task}). "
                "Use the default config, or remove --bag (data.bag_column).",
                code="bags_require_frozen_trunk",
            )
        options = options.model_copy(update={"bag_column": "none"})
    dataset = load_dataset(
        source,
        options,
        require_labels=labelled,
        require_positive=require_positive,
        tiles=config.tiles.requirements,
    )
    sizes = dataset.unbagged.image_sizes
    if sizes is None:
        return dataset, DatasetSummary(positive_class=dataset.positive)
    images = ImageSummary(dataset.unbagged.image_refs, sizes, dataset.in_colour, dataset.slide_mpps)
    summary = DatasetSummary(
        positive_class=dataset.positive,
        lesion_origin=dataset.origin if dataset.has_lesions else None,
        bit_depth=dataset.bit_depth or None,
        images=images,
    )
    return add_dataset_notes(dataset, describe_downsampling(config, images)), summary


def add_dataset_notes(dataset: Dataset, notes: Sequence[str]) -> Dataset:
    """Log each of `notes`, and return a copy of `dataset` with `notes` appended."""
    for note in notes:
        log.info(note)
        dataset = dataset.add_note(note)
    return dataset
