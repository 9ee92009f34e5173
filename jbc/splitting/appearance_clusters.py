"""Cluster cases by appearance, as surrogate patients for data without patient ids.

The images of one patient share staining, focus and scanner settings, as do the two halves of one
image. The variation between halves therefore estimates the variation within a patient.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import scipy

from jbc.data.dataset import Dataset, SplitUnit
from jbc.splitting.feature_similarity import (
    MIN_EMBEDDING_COLUMNS,
    embed_features,
    has_repeated_measurements,
)

# With many more clusters, one patient's images would span several clusters, causing data leakage.
_CLUSTER_COUNT = 12
_MIN_MEAN_CLUSTER_SIZE = 2
_MIN_UNITS_PER_CLASS = 5
_MAX_LINKAGE_ROWS = 2000
_MAX_NEIGHBOR_COUNT = 8
_COVARIANCE_SHRINKAGE = 0.04
_BATCH_ROWS = 512


def assign_appearance_clusters(dataset: Dataset, fold_count: int) -> Dataset:
    """Return `dataset` with appearance clusters as the split units of unidentified cases.

    A case is unidentified if it has no patient id or split group. If there are enough cases, each
    class is divided into enough units for `fold_count` folds.
    """
    cases, groups = dataset.cases, dataset.groups
    has_id = (cases["own_patient"] != "") | (cases.get("split_group", "") != "")
    is_unassigned = ~np.isin(groups, groups[has_id])
    vectors = _embed_cases(dataset) if is_unassigned.any() else None
    if vectors is None:
        return dataset
    unit_names = cases["patient"].to_numpy(copy=True)
    if not is_unassigned.all():
        # An image without a patient id often belongs to a patient whose other images have an id.
        rows = np.flatnonzero(is_unassigned)
        neighbors = _find_nearest_in_other_group(vectors, groups, rows)
        candidates = pd.Series(unit_names[neighbors], groups[rows])[~is_unassigned[neighbors]]
        patients_by_group = candidates.groupby(level=0).first()
        is_attached = np.isin(groups, patients_by_group.index)
        unit_names[is_attached] = patients_by_group[groups[is_attached]]
        is_unassigned = is_unassigned & ~is_attached
    if is_unassigned.any():
        unit_names[is_unassigned] = _build_cluster_names(
            dataset, vectors, is_unassigned, unit_names, max(fold_count, _MIN_UNITS_PER_CLASS)
        )
    units = SplitUnit.PATIENT | SplitUnit.CLUSTER if has_id.any() else SplitUnit.CLUSTER
    return replace(dataset.assign(patient=unit_names), split_units=units)


def _build_cluster_names(
    dataset: Dataset,
    vectors: np.ndarray,
    is_unassigned: np.ndarray,
    unit_names: np.ndarray,
    min_unit_count: int,
) -> list[str]:
    """Return a cluster name for each case in `is_unassigned`. Duplicates share a cluster."""
    group_indices = pd.factorize(dataset.groups[is_unassigned])[0]
    group_means = pd.DataFrame(vectors[is_unassigned]).groupby(group_indices).mean().to_numpy()
    labels = dataset.cases["label"].to_numpy()
    # A class that has enough known patients can already be distributed over the folds.
    class_rows = [
        np.unique(group_indices[labels[is_unassigned] == label])
        for label in pd.unique(labels[is_unassigned])
        if label and len(set(unit_names[~is_unassigned & (labels == label)])) < min_unit_count
    ]
    clusters = _cluster_for_stratification(group_means, class_rows, min_unit_count)
    return [f"look-alikes-{index + 1:02}" for index in pd.factorize(clusters[group_indices])[0]]


def _embed_cases(dataset: Dataset) -> np.ndarray | None:
    """Return one unit vector per case for clustering, or None if the cases appear independent."""
    if dataset.has_images:
        descriptors = dataset.half_descriptors
        return None if descriptors is None else _embed_half_descriptors(descriptors)
    table = np.asarray(dataset.table)
    is_embedding = dataset.instance_features is not None or table.shape[1] >= MIN_EMBEDDING_COLUMNS
    return embed_features(table) if is_embedding or has_repeated_measurements(table) else None


def _embed_half_descriptors(descriptors: np.ndarray) -> np.ndarray:
    """Map `descriptors` [n, 2, d] to unit vectors [n, d], whitened by the within-image covariance.

    The whitening is the same as in linear discriminant analysis, with each image as a class.
    """
    means = descriptors.mean(1, dtype=float)
    scale = means.std(0) + 1e-3
    residuals = (descriptors[:, 0] - means) / scale
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    whitening = axes / np.sqrt(variances + _COVARIANCE_SHRINKAGE) @ axes.T
    vectors = (means - means.mean(0)) / scale @ whitening
    # Jitter breaks ties between equal vectors, which would otherwise be split off one at a time.
    vectors += np.random.RandomState(0).uniform(-1e-4, 1e-4, vectors.shape)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _find_nearest_in_other_group(
    vectors: np.ndarray, groups: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return, for each of `rows`, the index of the most similar vector in another group.

    With more than `_MAX_LINKAGE_ROWS` vectors, only the row's coarse cluster is searched.
    """
    coarse_count = math.ceil(len(vectors) / _MAX_LINKAGE_ROWS)
    clusters = _cluster_vectors(vectors, coarse_count, _compute_ward_linkage)
    nearest = np.arange(len(vectors))
    for cluster in np.unique(clusters[rows]):
        candidates, queries = np.flatnonzero(clusters == cluster), rows[clusters[rows] == cluster]
        for batch in np.array_split(queries, math.ceil(len(queries) / _BATCH_ROWS)):
            similarities = vectors[batch] @ vectors[candidates].T
            similarities[groups[batch, None] == groups[candidates]] = -np.inf
            nearest[batch] = candidates[similarities.argmax(1)]
    return nearest[rows]


def _cluster_for_stratification(
    vectors: np.ndarray, class_rows: list[np.ndarray], min_unit_count: int
) -> np.ndarray:
    """Return the cluster index of each of `vectors` [n, d].

    `class_rows` contains the row indices of each class. A class's largest cluster is bisected until
    the class spans `min_unit_count` clusters and no cluster has more than half of the class's rows.
    The labels thus affect the number of clusters, but never the similarities.
    """
    cluster_count = min(_CLUSTER_COUNT, math.ceil(len(vectors) / _MIN_MEAN_CLUSTER_SIZE))
    clusters = _cluster_vectors(vectors, cluster_count, _compute_neighbor_linkage)
    for rows in class_rows:
        while True:
            sizes = np.bincount(clusters[rows])
            is_dominated = sizes.max() > sizes.sum() / 2
            if sizes.max() <= 1 or (np.count_nonzero(sizes) >= min_unit_count and not is_dominated):
                break
            largest = np.flatnonzero(clusters == sizes.argmax())
            halves = _cluster_vectors(vectors[largest], 2, _compute_ward_linkage)
            clusters[largest[halves == 1]] = clusters.max() + 1
    return clusters


def _cluster_vectors(
    vectors: np.ndarray, cluster_count: int, compute_linkage: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the cluster index of each of `vectors`, for `cluster_count` hierarchical clusters.

    `compute_linkage` costs O(n²), and is applied to at most `_MAX_LINKAGE_ROWS` sampled vectors.
    Each remaining vector is assigned to the cluster of the nearest sampled vector.
    """
    if cluster_count == 1:
        return np.zeros(len(vectors), int)
    rows = np.sort(np.random.RandomState(0).permutation(len(vectors))[:_MAX_LINKAGE_ROWS])
    linkage = compute_linkage(vectors[rows])
    # Replace the merge heights with ranks, so that a threshold can separate tied merges.
    linkage[:, 2] = np.arange(len(linkage))
    threshold = len(linkage) - cluster_count + 0.5
    sample_clusters = scipy.cluster.hierarchy.fcluster(linkage, threshold, "distance") - 1
    clusters = sample_clusters[scipy.cluster.vq.vq(vectors, vectors[rows])[0]].astype(int)
    clusters[rows] = sample_clusters
    return clusters


def _compute_neighbor_linkage(vectors: np.ndarray) -> np.ndarray:
    """Return the average-linkage matrix for the nearest-neighbour graph of `vectors`.

    This linkage tends to assign nearest neighbours to the same cluster, which reduces data leakage.
    """
    squared_distances = scipy.spatial.distance.pdist(vectors, "sqeuclidean")
    order = np.argsort(scipy.spatial.distance.squareform(squared_distances), kind="stable")
    neighbor_count = min(_MAX_NEIGHBOR_COUNT, math.isqrt(len(vectors)) // 2)
    adjacency = np.zeros(order.shape)
    np.put_along_axis(adjacency, order[:, : 1 + neighbor_count], 1, 1)
    edge_counts = scipy.spatial.distance.squareform(adjacency + adjacency.T, checks=False)
    # The distance only breaks ties between clusters that share no edge.
    return scipy.cluster.hierarchy.average(2 - edge_counts + 1e-4 * squared_distances)


def _compute_ward_linkage(vectors: np.ndarray) -> np.ndarray:
    """Return the Ward linkage matrix of `vectors`.

    Ward's method produces balanced clusters even if `vectors` have no cluster structure.
    """
    return scipy.cluster.hierarchy.ward(vectors)
