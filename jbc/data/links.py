"""Link cases by equal values or duplicate images, and find the connected components."""

import numpy as np
import pandas as pd
from scipy import sparse

from jbc.data.perceptual_hash import find_matching_pairs


def find_linked_groups(*columns: pd.Series) -> np.ndarray:
    """Return the connected component index of each row of `columns`.

    Two rows are connected if any one column has the same non-empty value in both rows.
    """
    return find_components([link_equal_values(column) for column in columns], len(columns[0]))


def find_components(edge_lists: list[np.ndarray], node_count: int) -> np.ndarray:
    """Return the connected component of each node, for `edge_lists` of shape [2, n]."""
    endpoints = tuple(np.concatenate(edge_lists, axis=1))
    weights = np.ones(len(endpoints[0]), bool)
    graph = sparse.coo_array((weights, endpoints), shape=(node_count, node_count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def link_equal_values(values: pd.Series) -> np.ndarray:
    """Return edges [2, n] from each non-empty row of `values` to the first row of equal value."""
    values = values[values != ""]
    rows = values.index.to_series()
    return np.array([rows, rows.groupby(values).transform("first")], int)


def link_duplicate_images(cases: pd.DataFrame) -> np.ndarray:
    """Return edges [2, n] between images with equal pixel digests or close perceptual hashes."""
    hashes = cases["signature"]
    distinct = hashes[hashes != ""].drop_duplicates()
    similar = distinct.index.to_numpy()[find_matching_pairs(distinct, distinct)]
    return np.hstack([link_equal_values(cases["pixels"]), link_equal_values(hashes), similar])
