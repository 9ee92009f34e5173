"""The `[decision]` table, which configures the operating point and selective prediction."""

from typing import Annotated, Literal

from pydantic import Field

from jbc.options import Options


class DecisionOptions(Options):
    """Options for converting calibrated probabilities into predictions and referrals."""

    sensitivity: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The target sensitivity on held-out patients, which determines the decision "
        "threshold. 0 sets no target.",
    )
    referral: float = Field(
        0.1,
        ge=0,
        lt=1,
        description="The fraction of validation images to flag for referral, starting from the "
        "lowest confidence (selective prediction).",
    )
    prevalence: Annotated[float, Field(gt=0, lt=1)] | Literal["data", "equal"] = Field(
        "data",
        description="The prevalence of the positive class in the target population, such as 0.03. "
        "data uses the class frequencies of the training data, and equal uses a uniform prior.",
    )
    patients: Literal["auto", "mean", "max"] = Field(
        "auto",
        description="The aggregation of image scores into a patient score: mean or max. auto is "
        "max if at least 20% of the positive training patients also have images of another class.",
    )
