"""Measure the similarity of feature vectors, for data that has no patient ids."""

import numpy as np

MIN_EMBEDDING_COLUMNS = 64
"""The minimum number of columns at which a feature table is treated as image embeddings."""
_MAX_COMPONENTS, _MIN_ROWS_PER_COMPONENT = 32, 3
_MAX_FITTED_ROWS, _MAX_QUERY_ROWS, _BATCH_ROWS = 2000, 1000, 8192
_PERMUTATION_COUNT = 3
# The threshold on the ratio of a table's nearest-neighbor distance to that of independent rows.
# Tables with one row per patient (Wisconsin, scikit-learn's diabetes) have a ratio of 0.88 or more.
# Features of several images per patient (BreaKHis, TCGA-BRCA) have 0.78 or less.
_MAX_NEIGHBOR_DISTANCE_RATIO = 0.83


def embed_features(table: np.ndarray) -> np.ndarray:
    """Return a unit vector for each row of `table`, as an array [n, k] for clustering by patient.

    The vectors are partially whitened principal components. Whitening reduces the weight of the
    leading components, which often encode the class.
    """
    components = _compute_whitened_components(table, exponent=0.5)
    # Jitter breaks ties between equal rows.
    components += np.random.default_rng(0).uniform(-1e-4, 1e-4, components.shape)
    return _normalize_rows(components)


def has_repeated_measurements(table: np.ndarray) -> bool:
    """Return whether `table` appears to contain several rows per patient.

    The result is True if the median nearest-neighbor distance is below
    `_MAX_NEIGHBOR_DISTANCE_RATIO` times the value for independent rows of the same covariance.
    """
    table = np.unique(table, axis=0)
    components = _compute_whitened_components(table, exponent=1)
    if components.shape[1] < 2:
        return False
    rng = np.random.default_rng(0)
    null_distances = [
        _measure_neighbor_distance(rng.permuted(components, axis=0))
        for _ in range(_PERMUTATION_COUNT)
    ]
    threshold = _MAX_NEIGHBOR_DISTANCE_RATIO * np.mean(null_distances)
    return bool(_measure_neighbor_distance(components) < threshold)


def _compute_whitened_components(table: np.ndarray, exponent: float) -> np.ndarray:
    """Return principal components of the standardized `table`, divided by std ** `exponent`."""
    from sklearn.utils.extmath import randomized_svd

    sample = _sample_rows(table, _MAX_FITTED_ROWS).astype(np.float64)
    mean = sample.mean(axis=0)
    scale = np.where(np.ptp(sample, axis=0) > 0, sample.std(axis=0), np.inf)
    if np.isinf(scale).all():
        return np.zeros((len(table), 1))
    component_count = min(_MAX_COMPONENTS, max(1, len(sample) // _MIN_ROWS_PER_COMPONENT))
    standardized = (sample - mean) / scale / np.sqrt(len(sample))
    _, stds, axes = randomized_svd(standardized, component_count, random_state=0)
    is_nonzero = stds > 1e-3 * stds[0]
    projection = axes[is_nonzero].T / stds[is_nonzero] ** exponent
    batches = np.split(table, range(_BATCH_ROWS, len(table), _BATCH_ROWS))
    return np.concatenate([(batch - mean) / scale @ projection for batch in batches])


def _measure_neighbor_distance(components: np.ndarray) -> float:
    """Return the median distance from a normalized row to its nearest other row."""
    from sklearn.neighbors import NearestNeighbors

    vectors = _normalize_rows(components)
    neighbor_index = NearestNeighbors(n_neighbors=2, algorithm="brute").fit(vectors)
    distances, _ = neighbor_index.kneighbors(_sample_rows(vectors, _MAX_QUERY_ROWS))
    return float(np.median(distances[:, 1]))


def _sample_rows(table: np.ndarray, max_rows: int) -> np.ndarray:
    return table[np.sort(np.random.default_rng(0).permutation(len(table))[:max_rows])]


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
