"""The type of heatmap that a model supports."""

from enum import Enum, auto

from jbc.attribution.heatmaps import is_linear_in_grids
from jbc.model.model import Model


class HeatmapType(Enum):
    """How a model's score is attributed to the regions of an image."""

    NONE = auto()
    """No heatmap: the inputs are not images, or the head is not linear in the feature grids."""
    GRID = auto()
    """Each cell of the trunks' feature grids has an attribution."""
    INSTANCE_GRID = auto()
    """Each image of a bag has a `GRID` heatmap, from the model that `to_instance_model` returns."""
    TILE = auto()
    """Each tile has one attribution value. Every type of head supports this heatmap."""


def get_heatmap_type(model: Model) -> HeatmapType:
    """Return the type of heatmap that `model` supports."""
    if model.config.tiles.on:
        return HeatmapType.TILE
    if not is_linear_in_grids(model):
        return HeatmapType.NONE
    return HeatmapType.INSTANCE_GRID if model.input_spec.group_bags else HeatmapType.GRID
