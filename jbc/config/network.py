"""The `[network]` table, which configures the first trunk and the neural classification head."""

from typing import Literal

from pydantic import Field, field_validator

from jbc.config.trunk import TrunkOptions
from jbc.nn.trunks import is_always_trained

_MIN_SIDE_PX = 16


class NetworkOptions(TrunkOptions):
    """Options for the first trunk, fine-tuning, and the classification layers after the trunk."""

    grey_trunk: Literal["same", "resnet18", "resnet34", "resnet50", "resnet152"] = Field(
        "same",
        description="The trunk that replaces a residual network.trunk if the images are "
        "greyscale. Setting network.trunk without this key resets this key to same.",
    )
    frozen: bool = Field(
        True,
        description="Keep the trunk's weights fixed and extract each image's embedding once. "
        "false fine-tunes the trunk.",
    )
    side: int = Field(
        0,
        ge=0,
        le=4096,
        description="The side, in pixels, of the square to which a trained trunk's input is "
        "downsampled. 0 means preprocess.size.",
    )
    high_pass: int = Field(
        0,
        ge=0,
        le=64,
        description="The window, in pixels, of a high-pass filter that subtracts the local mean "
        "from a trained trunk's input. 0 disables the filter.",
    )
    cascade_width: int = Field(
        32,
        ge=0,
        le=1024,
        description="The number of channels of the cascaded block. 0 omits the block.",
    )
    fuzzy: bool = Field(
        True, description="Convert logits to probabilities with fuzzy rules. false uses a softmax."
    )
    two_labels: bool = Field(
        False, description="Predict benign and malignant findings as two separate labels."
    )

    @property
    def fine_tunes(self) -> bool:
        """Whether training updates the trunk's weights."""
        return is_always_trained(self.trunk) or (self.trunk != "none" and not self.frozen)

    @field_validator("side")
    @classmethod
    def _validate_side(cls, size_px: int) -> int:
        if 0 < size_px < _MIN_SIDE_PX:
            raise ValueError(
                f"network.side must be 0 or at least {_MIN_SIDE_PX} pixels, but got {size_px}"
            )
        return size_px
