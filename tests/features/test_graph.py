"""Delaunay, Voronoi and minimum spanning tree features."""

import numpy as np
import pytest
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import ConvexHull, Voronoi
from scipy.spatial.distance import cdist

from jbc.features.graph import GRAPH_FEATURE_NAMES, compute_graph_features


def compute_named_features(points, size=(100, 100)):
    return dict(
        zip(GRAPH_FEATURE_NAMES, compute_graph_features(np.array(points, float), size), strict=True)
    )


def test_graph_features_of_unit_lattice_match_geometry():
    values = compute_named_features(np.argwhere(np.ones((5, 6))), (5, 6))
    expected = {
        "voronoi_area_mean": 1,
        "voronoi_perimeter_mean": 4,
        "tree_edge_mean": 1,
        "tree_edge_disorder": 0,
        "delaunay_area_mean": 0.5,
        "delaunay_edge_min_to_max": 0.5**0.5,
        "incomplete": 0,
    }
    assert {name: values[name] for name in expected} == pytest.approx(expected)


def test_graph_features_match_complete_graph_and_convex_hulls():
    points = np.random.default_rng(0).uniform(0, 99, (60, 2))
    values = compute_named_features(points)
    tree = minimum_spanning_tree(cdist(points, points)).data
    assert values["tree_edge_mean"] == pytest.approx(tree.mean())
    assert values["tree_edge_disorder"] == pytest.approx(1 - 1 / (1 + tree.std() / tree.mean()))
    diagram = Voronoi(points)
    polygons = [
        diagram.vertices[region] for region in diagram.regions if region and -1 not in region
    ]
    hulls = [
        ConvexHull(polygon)
        for polygon in polygons
        if polygon.min() >= -0.5 and polygon.max() <= 99.5
    ]
    assert values["voronoi_area_std"] == pytest.approx(np.std([hull.volume for hull in hulls]))
    assert values["voronoi_perimeter_mean"] == pytest.approx(np.mean([hull.area for hull in hulls]))


@pytest.mark.parametrize("points", [[], [(1, 1), (5, 9), (9, 2)], [(k, 2 * k) for k in range(6)]])
def test_graph_features_of_degenerate_points_are_zero_and_flagged_incomplete(points):
    assert list(compute_named_features(points).values()) == [0] * 20 + [1]
