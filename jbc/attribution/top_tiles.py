"""Rank the tiles of each case by their log-odds for the positive class."""

from typing import NamedTuple

import numpy as np

from jbc.encoders.feature_set import BOXES, MEMBERS, FeatureSet
from jbc.model.instances import compute_instance_attributions
from jbc.model.model import Model

TOP_TILE_COUNT = 8


class RankedTiles(NamedTuple):
    """The tiles of one case, in descending order of `log_odds`."""

    boxes: np.ndarray
    """The left, top, right and bottom [n, 4] of each tile, in full-resolution pixels."""
    log_odds: np.ndarray
    image_indices: np.ndarray
    """The index, within the bag, of the image that contains each tile."""

    def select_image(self, image_index: int) -> "RankedTiles":
        """Return the tiles of the bag's image `image_index`."""
        is_selected = self.image_indices == image_index
        return RankedTiles(*(values[is_selected] for values in self))


def rank_tiles(model: Model, features: FeatureSet, fold: int | None = None) -> list[RankedTiles]:
    """Return the ranked tiles of each case in `features`, scored by `fold` or by all folds."""
    ranked_tiles = []
    for attribution, boxes, image_indices in zip(
        compute_instance_attributions(model, features, fold),
        features.get_instances(BOXES),
        features.get_instances(MEMBERS),
        strict=True,
    ):
        log_odds = attribution.log_odds
        order = np.argsort(-log_odds, kind="stable")
        ranked_tiles.append(RankedTiles(boxes[order], log_odds[order], image_indices[order]))
    return ranked_tiles
