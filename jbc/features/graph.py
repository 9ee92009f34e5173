"""Graph features of the spatial arrangement of nuclear centroids (Doyle et al. 2008)."""

import numpy as np
import scipy

_MEASURES = ("delaunay_edge", "delaunay_area", "voronoi_area", "voronoi_perimeter", "tree_edge")
_STATISTICS = ("mean", "std", "min_to_max", "disorder")
GRAPH_FEATURE_NAMES = (
    *(f"{measure}_{statistic}" for measure in _MEASURES for statistic in _STATISTICS),
    "incomplete",
)
_MIN_POINT_COUNT = 4


def compute_graph_features(points: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return the graph features of `points` [n, 2] (row, column) in an image of `size`.

    The features are in the order of `GRAPH_FEATURE_NAMES`. If a graph measure has no samples, the
    statistics of the measure are 0, and the feature "incomplete" is 1.
    """
    samples = _measure_graphs(points, size)
    statistics = [_compute_statistics(values) for values in samples]
    is_incomplete = any(len(values) == 0 for values in samples)
    return np.append(statistics, is_incomplete)


def _measure_graphs(points: np.ndarray, size: tuple[int, ...]) -> list[np.ndarray]:
    """Return an array of values, such as edge lengths, for each graph measure in `_MEASURES`.

    All arrays are empty if `points` are degenerate.
    """
    empty_samples = [np.empty(0)] * len(_MEASURES)
    if len(points) < _MIN_POINT_COUNT:
        return empty_samples
    try:
        triangles = scipy.spatial.Delaunay(points).simplices
        diagram = scipy.spatial.Voronoi(points)
    except scipy.spatial.QhullError:  # The points are collinear.
        return empty_samples
    directed_edges = np.stack([triangles, np.roll(triangles, 1, axis=1)], axis=-1).reshape(-1, 2)
    edges = np.unique(np.sort(directed_edges), axis=0)
    lengths = _compute_lengths(points[edges])
    areas = np.abs(np.linalg.det(np.diff(points[triangles], axis=1))) / 2
    # The Euclidean minimum spanning tree is a subgraph of the Delaunay graph.
    graph = scipy.sparse.coo_array((lengths, edges.T), (len(points), len(points)))
    tree = scipy.sparse.csgraph.minimum_spanning_tree(graph)
    return [lengths, areas, *_measure_voronoi_regions(diagram, size), tree.data]


def _measure_voronoi_regions(
    diagram: "scipy.spatial.Voronoi", size: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the areas and perimeters of the regions that lie wholly inside an image of `size`."""
    vertex_indices = np.array(diagram.ridge_vertices)
    ridges = diagram.vertices[vertex_indices]
    is_finite = (vertex_indices >= 0).all(1)
    is_inside = is_finite & ((ridges >= -0.5) & (ridges <= np.array(size) - 0.5)).all((1, 2))

    def sum_by_region(ridge_values: np.ndarray) -> np.ndarray:
        return np.bincount(diagram.ridge_points.ravel(), np.repeat(ridge_values, 2))

    # A region is the union of the triangles between its point and each of its ridges.
    lengths = _compute_lengths(ridges)
    heights = _compute_lengths(diagram.points[diagram.ridge_points]) / 2
    areas, perimeters = sum_by_region(lengths * heights / 2), sum_by_region(lengths)
    is_complete = (sum_by_region(~is_inside) == 0) & (areas > 0)
    return areas[is_complete], perimeters[is_complete]


def _compute_lengths(segments: np.ndarray) -> np.ndarray:
    """Return the Euclidean lengths of `segments` [n, endpoint, coordinate]."""
    return np.linalg.norm(segments[:, 0] - segments[:, 1], axis=1)


def _compute_statistics(values: np.ndarray) -> list[float]:
    """Return the `_STATISTICS` of `values`, or zeros if `values` is empty."""
    if not len(values):
        return [0.0] * len(_STATISTICS)
    mean, std = values.mean(), values.std()
    return [mean, std, values.min() / values.max(), std / (mean + std)]
