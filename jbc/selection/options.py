"""The options of feature selection: the `[selection]` table of a config."""

from typing import Literal

from pydantic import Field, field_validator

from jbc.options import Options
from jbc.swarm.registry import validate_optimizer_name


class SelectionOptions(Options):
    """The settings of `select_features`, which form the `[selection]` table of a config.

    Args:
        **values: Any of the fields below. Each field's description is in `model_fields` and in
            docs/config.md.

    Example:
        >>> from jbc import selection
        >>> options = selection.SelectionOptions(optimizer="pso", steps=20)
        >>> options.optimizer, options.folds
        ('pso', 3)
    """

    scc: float = Field(
        0.95,
        gt=0,
        le=1,
        description="Remove a feature whose absolute correlation with a retained feature reaches "
        "this threshold; 1 removes only constant features.",
    )
    optimizer: str = Field(
        "agwoa",
        description='The optimiser of the subset search, or "none" to apply only the correlation '
        "filter.",
    )
    classifier: Literal["ridge", "knn"] = Field(
        "ridge", description="The classifier whose cross-validated error the search minimises."
    )
    population: int = Field(30, ge=2, description="The number of subsets evaluated in each step.")
    steps: int = Field(50, ge=1, description="The number of optimiser steps.")
    folds: int = Field(3, ge=2, description="The number of patient-grouped cross-validation folds.")
    repeats: int = Field(
        1,
        ge=1,
        description="The number of cross-validation repetitions, each with a new fold assignment.",
    )
    smooth: bool = Field(
        True,
        description="Use a continuous surrogate of the 0-1 loss: a sigmoid of the margin for "
        "ridge, or the fraction of neighbours with another label for k-NN.",
    )
    penalty: float = Field(
        0.3,
        gt=0,
        description="The L2 penalty of the ridge classifier, relative to the mean loss on "
        "standardised features.",
    )
    neighbors: int = Field(5, ge=1, description="The number of neighbours of the k-NN classifier.")
    size_weight: float = Field(
        0.01, ge=0, lt=1, description="The weight of the fraction of selected features in the cost."
    )
    max_share: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The maximum fraction of features to select; 0 allows one third or ten "
        "features, whichever is more.",
    )
    prior: Literal["auto", "ridge", "relief", "none"] = Field(
        "auto",
        description="The feature ranking for the initial population: recursive ridge elimination "
        'or ReliefF. "auto" is ReliefF for the GA or k-NN, and otherwise ridge.',
    )
    vote: bool = Field(
        True,
        description="Select the features that the search used most often, up to max_share, "
        "instead of the best subset, which is smaller but overfits.",
    )
    keep: tuple[str, ...] = Field(
        (),
        description="The names of features selected by an earlier search; a non-empty list skips "
        "the search.",
    )

    @field_validator("optimizer")
    @classmethod
    def _validate_optimizer(cls, name: str) -> str:
        return validate_optimizer_name(name, "none")
