"""Population-based, gradient-free optimisers that evaluate a whole population in one call.

The package is independent of images and models, and can minimise any function.
"""

from jbc.swarm.archive import Front
from jbc.swarm.base import Optimizer, State
from jbc.swarm.loop import Result, front_of, maximize, minimize
from jbc.swarm.registry import OPTIMIZERS, create
from jbc.swarm.space import Choice, Integer, Log, Real, Space

__all__ = [
    "OPTIMIZERS",
    "Choice",
    "Front",
    "Integer",
    "Log",
    "Optimizer",
    "Real",
    "Result",
    "Space",
    "State",
    "create",
    "front_of",
    "maximize",
    "minimize",
]
