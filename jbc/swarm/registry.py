"""The registry that maps optimiser names to their classes."""

from dataclasses import fields
from typing import Any

from jbc.errors import InputError
from jbc.swarm.abo import ABO
from jbc.swarm.agwoa import AGWOA
from jbc.swarm.base import Optimizer
from jbc.swarm.ga import GA
from jbc.swarm.gwo import GWO
from jbc.swarm.hkh_abo import HKHABO
from jbc.swarm.krill import KrillHerd
from jbc.swarm.pso import PSO
from jbc.swarm.random_search import RandomSearch
from jbc.swarm.woa import WOA

_CLASSES: dict[str, type[Optimizer]] = {
    "agwoa": AGWOA,
    "gwo": GWO,
    "woa": WOA,
    "pso": PSO,
    "ga": GA,
    "krill": KrillHerd,
    "abo": ABO,
    "hkh-abo": HKHABO,
    "random": RandomSearch,
}
OPTIMIZERS = tuple(_CLASSES)


def validate_optimizer_name(name: str, *extra_names: str) -> str:
    """Return `name` if in `OPTIMIZERS` or `extra_names`, and otherwise raise InputError."""
    valid_names = [*_CLASSES, *extra_names]
    if name not in valid_names:
        raise InputError(
            f"Unknown optimizer {name!r}. Choose one of: {', '.join(valid_names)}.",
            code="unknown_optimizer",
        )
    return name


def create(name: str, **settings: Any) -> Optimizer:
    """Create an optimiser by name, for use through `init`, `ask` and `tell`.

    Args:
        name: One of `OPTIMIZERS`.
        **settings: `population`, `steps`, `weights`, and any settings specific to the algorithm.

    Returns:
        An immutable, hashable `Optimizer`.

    Raises:
        InputError: If `name` or a setting is unknown, or a setting has an invalid value.

    Example:
        >>> from jbc import swarm
        >>> swarm.create("pso", population=8, inertia=0.5).population
        8
    """
    optimizer_class = _CLASSES[validate_optimizer_name(name)]
    valid_settings = [field.name for field in fields(optimizer_class)]
    for setting in settings:
        if setting not in valid_settings:
            raise InputError(
                f"Optimizer {name} has no setting {setting!r}. "
                f"The valid settings are: {', '.join(valid_settings)}.",
                code="unknown_optimizer_setting",
            )
    return optimizer_class(**settings)
