"""The `[masks]` table, which configures segmentation."""

from typing import Literal

from pydantic import Field

from jbc.imaging.preprocess import ImageSize
from jbc.options import Options


class MaskOptions(Options):
    """Options for training a segmentation network on ground-truth masks."""

    learn: bool = Field(
        True,
        description="Train a segmentation network in addition to the classifier, if the data has "
        "masks and robust.trunk is not none.",
    )
    network: Literal["auto", "tokens", "pixels"] = Field(
        "auto",
        description="The input of the segmentation network: the patch tokens of robust.trunk, or "
        "the pixels at native resolution. auto means pixels if the masks contain many small "
        "objects, such as nuclei.",
    )
    size: ImageSize = Field(
        (),
        description="The input size [height, width] of robust.trunk for segmentation. Empty means "
        "about 400 patches, at the median aspect ratio of the training images.",
    )
    colour: Literal["auto", "keep", "drop"] = Field(
        "auto",
        description="The colour handling for segmentation: keep passes RGB images to "
        "robust.trunk, and drop passes greyscale images. auto means keep only for stained tissue.",
    )
    steps: int = Field(
        0,
        ge=0,
        le=1_000_000,
        description="The number of training steps of each segmentation network. 0 means 10 epochs "
        "on tokens, clipped to between 450 and 3,000 steps, or 4,500 steps on pixels.",
    )
