"""The `[classifier]` table, which selects the classification head and sets hyperparameters."""

from typing import Literal

from pydantic import Field, field_validator

from jbc.config.head_registry import HEADS
from jbc.errors import format_suggestion
from jbc.options import Options
from jbc.swarm.registry import validate_optimizer_name


class ClassifierOptions(Options):
    """The name of the head, and the hyperparameters of every head other than `network`."""

    kind: str = Field("network", description=f"The classification head: {', '.join(HEADS)}.")
    hidden: int = Field(64, ge=1, le=4096, description="For mlp, the number of hidden units.")
    neighbors: int = Field(5, ge=1, description="For knn, the number of nearest neighbours.")
    c: float = Field(
        1.0,
        gt=0,
        description="For svm and logistic, the inverse regularisation strength (scikit-learn's C).",
    )
    depth: int = Field(
        3, ge=1, le=64, description="For tree and boosted, the maximum depth of a tree."
    )
    trees: int = Field(
        100, ge=1, le=10_000, description="For boosted, the number of boosting rounds."
    )
    shrinkage: float = Field(0.1, gt=0, le=1, description="For boosted, the learning rate.")
    leaf_l2: float = Field(1.0, ge=0, description="For boosted, the L2 penalty on leaf values.")
    positive_weight: float = Field(
        1.0,
        gt=0,
        description="For boosted, a factor on the positive class's weight, applied after class "
        "balancing.",
    )
    wavelet: Literal["morlet", "mexican-hat"] = Field(
        "morlet", description="For wavelet, the activation function: morlet or mexican-hat."
    )
    units: int = Field(10, ge=1, le=1024, description="For wavelet, the number of hidden units.")
    penalty: float = Field(0.01, ge=0, description="For wavelet, the L2 penalty on the weights.")
    optimizer: str = Field(
        "pso", description="For wavelet, the swarm optimiser that trains the weights."
    )
    population: int = Field(
        40, ge=2, le=4096, description="For wavelet, the number of particles in a swarm."
    )
    steps: int = Field(300, ge=1, description="For wavelet, the number of optimiser steps.")
    swarms: int = Field(
        5,
        ge=2,
        le=20,
        description="For wavelet, the number of networks in the ensemble. Each network is "
        "validated on a different fold.",
    )

    @field_validator("optimizer")
    @classmethod
    def _validate_optimizer(cls, name: str) -> str:
        return validate_optimizer_name(name)

    @field_validator("kind")
    @classmethod
    def _validate_kind(cls, name: str) -> str:
        if name.casefold() not in HEADS:
            raise ValueError(f"'{name}' is not a registered head. {format_suggestion(name, HEADS)}")
        return name.casefold()
