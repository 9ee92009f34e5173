"""The `[tiles]` table, which configures the tiling of whole-slide images and large scans."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from jbc.imaging.tissue import TILE_SIZE_PX, TILE_STEP_PX
from jbc.io.tiling import DEFAULT_TILE_MPP, MAX_TILE_MPP, TilingRequirements
from jbc.options import Options

MAX_TILES = 250_000


class TileOptions(Options):
    """Options for dividing an image into a bag of tiles."""

    kind: Literal["auto", "tissue", "scan", "none"] = Field(
        "auto",
        description="The tiling mode: tissue for stained tissue at a physical resolution, scan for "
        "a mammogram or another radiograph, or none to downsample each image instead. auto tiles "
        "whole-slide images (WSIs) and images of more than 2048×2048 pixels.",
    )
    most: Literal["all"] | Annotated[int, Field(ge=1, le=MAX_TILES)] = Field(
        500,
        description="The maximum number of tiles per image, or all. The tiles with the highest "
        "density of nuclei are selected first.",
    )
    mpp: Literal[0] | Annotated[float, Field(ge=0.1, le=MAX_TILE_MPP)] = Field(
        0,
        description=f"The resolution of tissue tiles in microns per pixel. 0 is "
        f"{DEFAULT_TILE_MPP:g}, or the native resolution of the slides if that is coarser.",
    )
    long_side: int = Field(
        0,
        ge=0,
        le=65_536,
        description="The length, in pixels, to which a scan's longer side is resized for tiling. "
        "0 means 2048, or half the native length if that is greater.",
    )
    side: int = Field(
        TILE_SIZE_PX,
        ge=TILE_STEP_PX,
        le=896,
        multiple_of=TILE_STEP_PX,
        description="The side of a tile in pixels.",
    )
    stain_blind: bool = Field(
        True,
        description="Score tissue tiles with the stain-invariant robust branch only, including "
        "tiles from the training site.",
    )
    keep_pen: bool = Field(
        False,
        description="Treat green, blue, red and black regions as tissue instead of pen marks. "
        "Special stains require this option.",
    )
    max_training_pixels: int = Field(
        0,
        ge=0,
        description="The pixel count of the largest training image. Training records this value "
        "if the images are not tiled, and the model then rejects a much larger field of tissue.",
    )

    @field_validator("most", "mpp", mode="before")
    @classmethod
    def _parse_text(cls, value: object) -> object:
        """Return a `--set` string as an integer or in lower case, and other values unchanged."""
        if not isinstance(value, str):
            return value
        return int(value) if value.isdecimal() else value.strip().casefold()

    @property
    def on(self) -> bool:
        """Whether images are tiled."""
        return self.kind in ("tissue", "scan")

    @property
    def requirements(self) -> TilingRequirements:
        """The options that determine whether a slide can be tiled."""
        return TilingRequirements(self.mpp, self.keep_pen)
