"""Flax Linen modules, the registry of trunks (backbones), and their pretrained weights."""

from jbc.nn.blocks import BasicBlock, BottleneckBlock, CascadedBlock
from jbc.nn.fuzzy import FuzzyScores, FuzzyScoring, TwoLabelHead, compute_label_losses
from jbc.nn.trunks import TRUNKS, load_trunk
from jbc.nn.trunks.base import normalise
from jbc.nn.trunks.cascaded import CascadedNet
from jbc.nn.trunks.resnet import ResNet

__all__ = [
    "TRUNKS",
    "BasicBlock",
    "BottleneckBlock",
    "CascadedBlock",
    "CascadedNet",
    "FuzzyScores",
    "FuzzyScoring",
    "ResNet",
    "TwoLabelHead",
    "compute_label_losses",
    "load_trunk",
    "normalise",
]
