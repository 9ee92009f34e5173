"""The options of one trunk (backbone), shared by `[network]` and each `[[views]]` table."""

from collections.abc import Sequence
from typing import Literal, TypeVar

from pydantic import Field, PositiveInt, field_validator

from jbc.imaging.preprocess import ImageSize
from jbc.nn.trunks import format_trunk_choices, validate_trunk_name
from jbc.options import Options

T = TypeVar("T")
TrunkPooling = Literal["mean", "spread", "centre", "token"]
Stages = Literal["all", "last"]


class TrunkOptions(Options):
    """Options for one trunk: the architecture, weights, input size and feature-map pooling.

    `resolve_config` replaces the empty, 0 and "auto" values, based on the trunk and the data.
    """

    trunk: str = Field("resnet18", description=f"The trunk (backbone): {format_trunk_choices()}")
    weights: str = Field(
        "imagenet",
        description="The trunk's weights: imagenet, random, hf:OWNER/NAME, or a directory of "
        "weights.",
    )
    size: ImageSize = Field(
        (),
        description="The input size [height, width] of a frozen trunk. Empty means "
        "preprocess.size, rescaled for a transformer to about 256 to 384 patches.",
    )
    stages: Stages = Field(
        "all", description="The stages of the trunk that are pooled: all or last."
    )
    blocks: tuple[PositiveInt, ...] = Field(
        (),
        description="The transformer blocks, numbered from 1, whose outputs are used as stages. "
        "Empty means the last block.",
    )
    pooling: tuple[TrunkPooling, ...] = Field(
        (),
        description="The poolings of a frozen trunk's feature maps: any of mean, spread, centre "
        "and token. Empty means spread, plus centre for greyscale images; a transformer defaults "
        "to the pooling that the model's authors recommend.",
    )
    flips: int = Field(
        0,
        ge=0,
        le=4,
        description="The number of flips of an image that a frozen trunk averages (test-time "
        "augmentation). 0 means 1 for colour images and 2 for greyscale images.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="The precision of a frozen trunk's matrix products. Unless this is float32, "
        "bfloat16 is used where the trunk and the hardware support it.",
    )

    @field_validator("trunk")
    @classmethod
    def _validate_trunk(cls, trunk: str) -> str:
        return validate_trunk_name(trunk)


def select_stages(grids: Sequence[T], stages: Stages) -> Sequence[T]:
    """Return the feature maps in `grids`, ordered from fine to coarse, that `stages` selects."""
    return grids if stages == "all" else grids[-1:]
