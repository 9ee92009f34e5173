"""The option tables that feature extraction depends on."""

from dataclasses import dataclass

from jbc.config.masks import MaskOptions
from jbc.config.network import NetworkOptions
from jbc.config.robust import RobustOptions
from jbc.config.tiles import TileOptions
from jbc.config.trunk import TrunkOptions
from jbc.features import FeatureOptions
from jbc.imaging.preprocess import PreprocessOptions
from jbc.selection.pca import ReductionOptions


@dataclass(frozen=True, kw_only=True)
class EncoderOptions:
    """The subset of a config from which `jbc.encoders` builds the feature encoders."""

    preprocess: PreprocessOptions
    tiles: TileOptions
    features: FeatureOptions
    reduction: ReductionOptions
    network: NetworkOptions
    views: tuple[TrunkOptions, ...]
    """The options of each trunk: `[network]`, unless the trunk is "none", then `[[views]]`."""
    robust: RobustOptions
    masks: MaskOptions
    default_mpp: float
    """The microns per pixel of images that declare no resolution, or 0 to estimate the value."""
    glcm_before_resizing: bool
    """Whether the GLCM features are computed at each image's native resolution."""

    @property
    def input_size(self) -> tuple[int, int]:
        """The resolved `preprocess.size`, as (height, width)."""
        height, width = self.preprocess.size
        return height, width
