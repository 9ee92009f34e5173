"""Hand-crafted (radiomics) image features: texture, nuclear morphology, graphs and SURF."""

from jbc.features.families import feature_names, image_features, masked_glcm_features
from jbc.features.options import FeatureOptions

__all__ = ["FeatureOptions", "feature_names", "image_features", "masked_glcm_features"]
