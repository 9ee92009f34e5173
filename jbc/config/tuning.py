"""The `[tuning]` table, which configures hyperparameter search within each fold."""

from pydantic import Field, field_validator

from jbc.options import Options
from jbc.swarm.registry import validate_optimizer_name


class TuningOptions(Options):
    """Options for tuning a head's hyperparameters on the inner folds."""

    optimizer: str = Field(
        "none",
        description="The method that tunes the head's hyperparameters within each fold (nested "
        "cross-validation): a swarm optimiser, grid or none.",
    )
    population: int = Field(
        12, ge=2, le=1024, description="The number of candidates evaluated in each step."
    )
    steps: int = Field(8, ge=1, description="The number of search steps.")
    epochs: int = Field(3, ge=1, description="The number of training epochs per candidate.")

    @field_validator("optimizer")
    @classmethod
    def _validate_optimizer(cls, name: str) -> str:
        return validate_optimizer_name(name, "grid", "none")
