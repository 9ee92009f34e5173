"""The `[robust]` table, which configures the branch that is robust to domain shift."""

from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from jbc.config.trunk import TrunkOptions
from jbc.imaging.tissue import STANDARD_MPP, TILE_STEP_PX
from jbc.io.frames import MPP_RANGE
from jbc.nn.trunks import is_always_trained, validate_trunk_name
from jbc.options import Options


class RobustTrunkOptions(Options):
    """The options of one robust trunk, shared by `[robust]` and each `[[robust.views]]` table."""

    trunk: str = Field(
        "dinov2-small",
        description="The frozen trunk of the robust branch, or none. Setting network.trunk or "
        "network.weights without robust.trunk disables the branch, as do tabular data and "
        "fine-tuning.",
    )
    weights: str = Field("imagenet", description="The trunk's weights, as in network.weights.")
    blocks: tuple[PositiveInt, ...] = Field(
        (),
        description="The transformer blocks to use, with one linear probe per block output. Empty "
        "means the last block.",
    )
    pooling: tuple[Literal["mean", "token"], ...] = Field(
        ("mean",),
        min_length=1,
        description="The poolings, with one linear probe each: mean averages the patch tokens, "
        "and token selects a transformer's class token.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="The precision of the trunk's matrix products, as in network.dtype."
    )
    mpp: float = Field(
        STANDARD_MPP, ge=0.1, le=4, description="The resolution of the tiles, in microns per pixel."
    )
    cover: float = Field(
        0.5, gt=0, le=1, description="The fraction of an image's area that the tiles cover."
    )
    tiles: int = Field(8, ge=1, le=64, description="The maximum number of tiles per image.")
    flips: int = Field(
        1, ge=1, le=4, description="The number of flips of each tile whose embeddings are averaged."
    )

    @field_validator("trunk")
    @classmethod
    def _validate_trunk(cls, trunk: str) -> str:
        if is_always_trained(validate_trunk_name(trunk)):
            raise ValueError(f"the robust branch requires a trunk that can be frozen, not {trunk}")
        return trunk

    @property
    def trunk_options(self) -> TrunkOptions:
        """The options that this table has in common with `TrunkOptions`."""
        return TrunkOptions(**self.model_dump(include=set(TrunkOptions.model_fields)))


class RobustOptions(RobustTrunkOptions):
    """Options for the trunks, tiling and ridge regression of the robust branch."""

    views: tuple[RobustTrunkOptions, ...] = Field(
        (),
        max_length=16,
        description="Additional trunks for the tiles of stained tissue: trunk names, or tables "
        "with the keys from robust.trunk to robust.flips. Setting robust.trunk without "
        "robust.views resets robust.views to [].",
    )
    view: Literal["auto", "tissue", "whole"] = Field(
        "auto",
        description="The input of the robust trunks: tissue is the tiles with the highest density "
        "of nuclei, and whole is the entire image. auto means tissue for stained histology.",
    )
    usual_mpp: float = Field(
        0,
        ge=0,
        le=MPP_RANGE[1],
        description="The reference resolution in microns per pixel. An estimated resolution is "
        "this value times a power of two. 0 means the median that the training images declare, or "
        f"{STANDARD_MPP} if they declare none.",
    )
    tile: int = Field(
        0,
        ge=0,
        le=896,
        multiple_of=TILE_STEP_PX,
        description="The side of a tile in pixels. 0 means 224, or less for smaller images.",
    )
    directions: int = Field(
        96,
        ge=0,
        description="The number of stain directions that are projected out of a histology "
        "embedding. The count is limited to half the number of restained training images in a "
        "fold.",
    )
    alone: bool = Field(
        False,
        description="Score every image with the robust branch only, including in-distribution "
        "images.",
    )
    l2: float = Field(
        0,
        ge=0,
        description="The ridge penalty, relative to the total variance of the embedding. 0 is 0.1 "
        "for tiles and 0.03 otherwise.",
    )

    @field_validator("views")
    @classmethod
    def _validate_views(
        cls, views: tuple[RobustTrunkOptions, ...]
    ) -> tuple[RobustTrunkOptions, ...]:
        if any(view.trunk == "none" for view in views):
            raise ValueError(
                "each entry of robust.views requires a trunk that can be frozen, not none"
            )
        return views

    @property
    def on(self) -> bool:
        """Whether the model has a robust branch."""
        return self.trunk != "none"

    @property
    def all_views(self) -> tuple[RobustTrunkOptions, ...]:
        """The options of every robust trunk: this table, then each `[[robust.views]]` table."""
        return (self, *self.views) if self.on else ()
