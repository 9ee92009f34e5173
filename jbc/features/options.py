"""The `[features]` section of the config."""

from typing import Literal

import pywt
from pydantic import Field, field_validator

from jbc.errors import format_suggestion
from jbc.features.families import FAMILIES
from jbc.imaging.saliency import SaliencyMethod
from jbc.options import Options


class FeatureOptions(Options):
    """The hand-crafted feature families to compute, and their parameters.

    Args:
        families: Names from `FAMILIES`, in column order. Case and repeats are ignored.
        wavelet: The PyWavelets name of the discrete wavelet for `dwt` and `modwt`.
        levels: The number of decomposition levels for `dwt` and `modwt`.
        grey_levels: The number of quantisation levels for `glcm`.
        glcm: "all" for the 22 GLCM features, or "five" for energy, correlation, entropy, contrast
            and homogeneity.
        nuclei: The segmentation method for `nuclei` and `graph`: "stain" or "saliency".
        saliency: The saliency algorithm: "frequency_tuned" or "spectral_residual".

    Returns:
        A validated, immutable options object.

    Example:
        >>> FeatureOptions(families=["GLCM", "dwt"], levels=2).families
        ('glcm', 'dwt')
    """

    families: tuple[str, ...] = Field(
        ("dwt", "curvelet", "glcm"),
        description=f"Hand-crafted feature families: any of {', '.join(FAMILIES)}. An empty list "
        "disables them.",
    )
    wavelet: str = Field(
        "db4", description="The PyWavelets name of the discrete wavelet for the DWT and MODWT."
    )
    levels: int = Field(
        3, ge=1, le=8, description="The number of decomposition levels of the DWT and MODWT."
    )
    grey_levels: int = Field(
        8, ge=2, le=256, description="The number of quantisation levels of the GLCM."
    )
    glcm: Literal["all", "five"] = Field(
        "all",
        description="The GLCM features: all (22), or five (energy, correlation, entropy, contrast "
        "and homogeneity).",
    )
    nuclei: Literal["stain", "saliency"] = Field(
        "stain",
        description="The nuclei segmentation method: stain (haematoxylin density), or saliency "
        "(of the preprocessed image).",
    )
    saliency: SaliencyMethod = Field(
        "frequency_tuned",
        description="The saliency algorithm: frequency_tuned or spectral_residual.",
    )

    @field_validator("families")
    @classmethod
    def _validate_families(cls, families: tuple[str, ...]) -> tuple[str, ...]:
        """Return `families` case-folded and deduplicated. An unknown family is an error."""
        families = tuple(dict.fromkeys(family.strip().casefold() for family in families))
        for family in families:
            if family not in FAMILIES:
                raise ValueError(
                    f"'{family}' is not a feature family. {format_suggestion(family, FAMILIES)}"
                )
        return families

    @field_validator("wavelet")
    @classmethod
    def _validate_wavelet(cls, wavelet: str) -> str:
        """Return `wavelet`, or raise if PyWavelets has no discrete wavelet of that name."""
        choices = pywt.wavelist(kind="discrete")
        if wavelet not in choices:
            raise ValueError(
                f"'{wavelet}' is not a discrete wavelet. {format_suggestion(wavelet, choices)}"
            )
        return wavelet
