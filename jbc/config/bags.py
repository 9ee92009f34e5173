"""The `[bags]` table, which configures multiple-instance learning (MIL)."""

from typing import Literal

from pydantic import Field

from jbc.options import Options


class BagOptions(Options):
    """Options for pooling the instances of a bag into one feature vector."""

    pooling: Literal["auto", "mean", "top-k", "attention"] = Field(
        "auto",
        description="The multiple-instance pooling: mean, top-k or attention. auto selects the "
        "simplest pooling unless a more complex pooling scores better by a margin on the inner "
        "folds.",
    )
    top: float = Field(
        0,
        ge=0,
        le=1,
        description="For top-k pooling, k as a fraction of the bag size. 0 selects the fraction on "
        "the inner folds.",
    )
    hidden: int = Field(
        16, ge=1, le=512, description="For attention pooling, the number of hidden units."
    )
    steps: int = Field(
        200, ge=1, description="For attention pooling, the number of training steps."
    )
