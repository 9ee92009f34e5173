"""Build the tables that `Model.predict` returns: by case, by patient or by instance."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jbc.classifiers.patients import PatientPooling
from jbc.data.bags import list_bag_rows
from jbc.data.dataset import Dataset
from jbc.encoders.feature_set import BOXES, MEMBERS, FeatureSet
from jbc.errors import format_truncated_list
from jbc.model.branch_findings import describe_scale
from jbc.model.chunks import EncodedChunk
from jbc.model.input_adapters import InputAdapter, TileLocations
from jbc.model.instances import InstanceAttribution
from jbc.model.scores import Scores

log = logging.getLogger(__name__)
_TOP_TILE_COUNT = 3


def tabulate_cases(
    dataset: Dataset, is_readable: np.ndarray, scores: Scores, classes: Sequence[str]
) -> pd.DataFrame:
    """Return a table with one row per case that has a readable instance.

    `is_readable` is a mask [instances]. A bag's path is the path of the first readable instance.
    A bag with an unreadable instance is referred, since that instance may contain the lesion.
    """
    case_indices = dataset.case_indices
    scored_cases, first_rows = np.unique(case_indices[is_readable], return_index=True)
    table = scores.to_case_table(classes)
    table.insert(0, "id", dataset.cases["id"].array[scored_cases])
    table.insert(1, "path", dataset.instances["path"].array[is_readable][first_rows])
    table["refer"] |= np.isin(scored_cases, case_indices[~is_readable])
    return table


def tabulate_patients(
    dataset: Dataset,
    is_readable: np.ndarray,
    scores: Scores,
    classes: Sequence[str],
    pooling: PatientPooling,
) -> pd.DataFrame:
    """Return a table with a row for each patient who has a readable instance.

    A patient who also has an unreadable instance is flagged for referral.
    """
    case_patients, case_indices = dataset.cases["patient"], dataset.case_indices
    scored_cases = np.unique(case_indices[is_readable])
    patient_indices, patients = pd.factorize(case_patients.iloc[scored_cases])
    table = scores.to_patient_table(classes, patient_indices, pooling)
    table.insert(0, "patient", patients)
    table["refer"] |= patients.isin(case_patients.iloc[case_indices[~is_readable]])
    return table


def tabulate_instances(
    adapter: InputAdapter, chunk: EncodedChunk, attributions: Sequence[InstanceAttribution]
) -> pd.DataFrame:
    """Return a row for each image, tile or vector of `chunk`, by descending log-odds per bag."""
    dataset, tables = adapter.dataset, []
    for row, rows in enumerate(list_bag_rows(dataset.case_indices[chunk.instance_indices])):
        instances = dataset.instances.iloc[chunk.instance_indices[rows]][["id", "path"]]
        tiles = adapter.locate_tiles(instances["path"], chunk.features.take(np.array([row])))
        table = _expand_tiles(instances, tiles) if tiles else instances.reset_index(drop=True)
        table.insert(0, "bag", dataset.cases["id"].iloc[chunk.case_indices[row]])
        table["log_odds"] = attributions[row].log_odds
        table["contribution"] = attributions[row].contributions
        tables.append(table.sort_values("log_odds", ascending=False, kind="stable"))
    return pd.concat(tables, ignore_index=True)


def format_top_tiles(
    features: FeatureSet, attributions: Sequence[InstanceAttribution]
) -> np.ndarray:
    """Return the column `top_tiles`: the corners of each case's tiles of highest log-odds."""
    descriptions = []
    for boxes, members, attribution in zip(
        features.get_instances(BOXES), features.get_instances(MEMBERS), attributions, strict=True
    ):
        corners = []
        for tile in np.argsort(-attribution.log_odds, kind="stable")[:_TOP_TILE_COUNT]:
            prefix = f"image {members[tile] + 1} " if members.any() else ""
            corners.append(f"{prefix}x={boxes[tile, 0]} y={boxes[tile, 1]}")
        descriptions.append("; ".join(corners))
    return np.array(descriptions, object)


def log_findings(case_table: pd.DataFrame) -> None:
    """Log the out-of-distribution cases and the estimated scales in `case_table`."""
    outlier_ids = case_table["id"][case_table["unfamiliar"]]
    if len(outlier_ids):
        log.warning(
            "These inputs are out of distribution, so they get no class: %s.",
            format_truncated_list(outlier_ids),
        )
    for line in describe_scale(case_table):
        log.info(line)


def _expand_tiles(instances: pd.DataFrame, locations: TileLocations) -> pd.DataFrame:
    """Return the table `instances` of one bag with one row per tile, including the tile's box."""
    members, boxes = locations
    tiles = instances.iloc[members].reset_index(drop=True)
    tiles["tile"] = tiles.groupby(members).cumcount() + 1
    return tiles.join(pd.DataFrame(boxes, columns=["left", "top", "right", "bottom"]))
