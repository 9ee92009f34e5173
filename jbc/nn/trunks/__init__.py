"""Trunks (backbones), which map images to feature maps, and the registry of named trunks."""

from jbc.nn.trunks.base import Outputs, Trunk
from jbc.nn.trunks.loading import LoadedTrunk, load_trunk, open_trunk
from jbc.nn.trunks.registry import (
    TRUNKS,
    deserialize_trunk,
    format_trunk_choices,
    is_always_trained,
    serialize_trunk,
    validate_trunk_name,
)
from jbc.nn.trunks.residual import ResidualTrunk
from jbc.nn.trunks.vit import VitTrunk

__all__ = [
    "TRUNKS",
    "LoadedTrunk",
    "Outputs",
    "ResidualTrunk",
    "Trunk",
    "VitTrunk",
    "deserialize_trunk",
    "format_trunk_choices",
    "is_always_trained",
    "load_trunk",
    "open_trunk",
    "serialize_trunk",
    "validate_trunk_name",
]
