"""Limit stain augmentation to a sample, which suffices to estimate the stain directions."""

from collections.abc import Sequence

import numpy as np

from jbc.data.bags import CaseRef
from jbc.encoders.extractor import ExtractedFeatures, Extractor
from jbc.encoders.robust import RESTAINED_NAME

RESTAINING_SAMPLE_SIZE = 512


def extract_with_restaining_sample(
    extractor: Extractor,
    cases: Sequence[CaseRef],
    preferred_rows: np.ndarray,
    fingerprints: Sequence[str] = (),
) -> ExtractedFeatures:
    """Extract the features of `cases`, as `Extractor.extract_distributed` does.

    In a large dataset, the restained features are computed only for the first
    `RESTAINING_SAMPLE_SIZE` of `preferred_rows`, and are NaN in all other rows.
    """
    names = {name for name, _ in extractor.encoders}
    restained_names = {name for name in names if name.startswith(RESTAINED_NAME)}
    # The sample is decoded and tiled twice, which costs as much as restaining it.
    is_large = len(cases) > 2 * RESTAINING_SAMPLE_SIZE
    if not restained_names or not is_large or extractor.has_bag_outputs(cases):
        return extractor.extract_distributed(cases, fingerprints)

    main_extractor = extractor.select_encoders(names - restained_names)
    features = main_extractor.extract_distributed(cases, fingerprints)
    rows = preferred_rows[:RESTAINING_SAMPLE_SIZE]
    sample_features = extractor.select_encoders(restained_names).extract_distributed(
        [cases[row] for row in rows], [fingerprints[row] for row in rows] if fingerprints else []
    )
    for name, values in sample_features.items():
        features[name] = np.full((len(cases), *values.shape[1:]), np.nan, np.float32)
        features[name][rows] = values
    return features
