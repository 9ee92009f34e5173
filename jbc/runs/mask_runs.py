"""Save and load segmenters, and the results of a segmentation run, which has no classifier."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jbc.config.schema import Config
from jbc.config.trunk_set import TrunkSet
from jbc.encoders.tokens import build_token_encoder
from jbc.nn.trunks import LoadedTrunk
from jbc.report.summary import describe_segmentation_test_set
from jbc.runs.directory import write_json
from jbc.runs.model_store import (
    DESCRIPTION_FILE,
    describe_run,
    load_segmenter_checkpoints,
    read_description,
)
from jbc.runs.results import Results
from jbc.runs.saved_mapping import build_damage_error
from jbc.runs.trunk_store import load_trunks
from jbc.segmentation.segmenter import Segmenter
from jbc.splitting.training_record import TrainingSetRecord

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class MaskResults(Results):
    """The results of a run with `data.task=masks`, which has no classes or scores."""

    def format_headline(self) -> str:
        """Return a sentence with the size of the test set."""
        return describe_segmentation_test_set(self)


def build_run_segmenter(
    config: Config, trunks: tuple[LoadedTrunk, ...], checkpoints: Sequence[Mapping[str, Any]]
) -> Segmenter:
    """Build a `Segmenter` from the folds' `checkpoints`. `trunks` is empty for a pixel network."""
    token_encoder = None
    if trunks:
        # Only the first robust trunk is required, and a segmentation run stores no other.
        trunk_set = TrunkSet.from_stored_order(trunks, robust_count=1)
        token_encoder = build_token_encoder(config.encoder_options, trunk_set.robust[0])
    return Segmenter(
        tuple(checkpoint["outline"] for checkpoint in checkpoints),
        token_encoder,
        tuple(checkpoint["scale"] for checkpoint in checkpoints if "scale" in checkpoint),
    )


def save_run_segmenter(
    run: Path,
    config: Config,
    trunks: tuple[LoadedTrunk, ...],
    fold_count: int,
    data_hash: str,
    training_record: TrainingSetRecord,
) -> None:
    """Write `model.json` and `trunks` to `run`. Each fold is saved separately, once fitted."""
    description = describe_run(run, config, trunks, fold_count, data_hash, training_record)
    write_json(run / DESCRIPTION_FILE, description)


def load_run_segmenter(run: str | Path) -> tuple[Segmenter, Config] | None:
    """Return the segmenter and config of `run`, or None if `run` was not trained on masks."""
    run, description = read_description(run)
    if "masks" not in description["config"]:
        return None
    config = Config().with_values(description["config"], str(run / DESCRIPTION_FILE))
    checkpoints = load_segmenter_checkpoints(run, description)
    if not all("outline" in checkpoint for checkpoint in checkpoints):
        if config.data.task == "masks":
            fold_number = ["outline" in checkpoint for checkpoint in checkpoints].index(False) + 1
            raise build_damage_error(
                run, f"the checkpoint of fold {fold_number} has no segmentation network"
            )
        return None
    segmenter = build_run_segmenter(config, load_trunks(run / "model", description), checkpoints)
    if not (segmenter.tokens or segmenter.scales):
        log.warning(
            "%s does not record its training scale, so images at another magnification cannot be "
            "resized to match. Retrain the model.",
            run,
        )
    return segmenter, config
