"""The encoder of handcrafted (radiomics) features at the model's input size."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from jbc.encoders.base import VECTOR, Encoder
from jbc.encoders.batch import ImageBatch
from jbc.features import FeatureOptions, image_features
from jbc.imaging.preprocess import PreprocessOptions


@dataclass(frozen=True)
class NamedFeatures(Encoder):
    """Outputs one vector with the features of every family in `options.families`."""

    prepare: PreprocessOptions
    options: FeatureOptions

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        compute_features = partial(image_features, prepare=self.prepare, options=self.options)
        return {VECTOR: images.map(compute_features)}
