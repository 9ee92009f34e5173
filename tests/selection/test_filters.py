import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import scale

from jbc.runtime.padding import round_to_bucket
from jbc.selection import relieff, scc_filter
from jbc.selection.priors import rank_by_ridge_elimination
from jbc.selection.table import standardize
from tests.assertions import raises_input_error


@pytest.mark.parametrize(("columns", "classes"), [(40, 2), (700, 3)])
def test_scc_filter_matches_greedy_reference(columns, classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=60)
    features = rng.normal(size=(60, 25))[:, rng.integers(25, size=columns)]
    features += rng.uniform(0.1, 0.6, columns) * rng.normal(size=features.shape)
    correlations = np.abs(np.corrcoef(features.T, np.eye(classes)[labels].T))
    retained = []
    for column in np.argsort(-correlations[:columns, columns:].max(axis=1)):
        if np.all(correlations[column, retained] < 0.9):
            retained.append(column)
    assert 0 < len(retained) < columns
    assert np.flatnonzero(scc_filter(features, labels, 0.9)).tolist() == sorted(retained)


def test_scc_filter_removes_duplicates_and_only_constants_at_threshold_one():
    x, other = np.random.default_rng(0).normal(size=(2, 30))
    features = np.column_stack([x, -2 * x, np.full(30, 0.1), other])
    retained = scc_filter(features, x > 0)
    assert retained[0] != retained[1]
    assert retained[2:].tolist() == [False, True]
    assert scc_filter(features, x > 0, 1).tolist() == [True, True, False, True]


def test_standardize_handles_extreme_scales_and_offsets():
    x = np.random.default_rng(0).normal(size=(300, 1))
    standardized = standardize(np.hstack([x * 1e-200, x * 1e200, x + 1e9]))
    np.testing.assert_allclose(standardized, np.tile(scale(x), 3), atol=1e-4)


def test_bucket_sizes_are_few_with_bounded_padding():
    sizes = np.arange(256, 100_000)
    buckets = np.array([round_to_bucket(int(size), 64) for size in sizes])
    assert np.all((sizes <= buckets) & (buckets <= 1.25 * sizes))
    assert len(set(buckets)) < 40


def test_relieff_matches_reference_with_small_classes():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2, 3], [30, 16, 3, 1])
    features = rng.normal(size=(50, 4)) * [1, 10, 0.1, 1] + labels[:, None] * [1, 0, 0, 0]
    scaled = (features - features.min(axis=0)) / np.ptp(features, axis=0)
    prior, expected = np.bincount(labels) / 50, np.zeros(4)
    for row, label in np.ndindex(50, 4):
        differences = np.abs(scaled - scaled[row])[(labels == label) & (np.arange(50) != row)]
        if len(differences):
            difference = differences[np.argsort(differences.sum(axis=1))[:10]].mean(axis=0)
            row_label = labels[row]
            expected += (
                -difference
                if label == row_label
                else difference * prior[label] / (1 - prior[row_label])
            )
    np.testing.assert_allclose(relieff(features, labels), expected / 50, atol=1e-5)


def test_relieff_ranks_xor_features_first_and_rejects_single_class():
    features = np.random.default_rng(0).normal(size=(200, 8))
    labels = (features[:, 2] > 0) ^ (features[:, 5] > 0)
    labels[:10] ^= True
    assert set(np.argsort(-relieff(features, labels))[:2]) == {2, 5}
    with raises_input_error("single_class"):
        relieff(features, np.zeros(200))


@pytest.mark.parametrize("rows", [15, 90])
def test_ridge_elimination_matches_scikit_learn(rows):
    rng = np.random.default_rng(0)
    standardized, labels = standardize(rng.normal(size=(rows, 30))), np.arange(rows) % 5 % 3
    order, count = np.arange(30), 30
    while count > 1:
        model = RidgeClassifier(0.3 * rows, class_weight="balanced")
        size = np.sum(model.fit(standardized[:, order[:count]], labels).coef_ ** 2, axis=0)
        order[:count], count = order[np.argsort(-size)], int(0.85 * count)
    np.testing.assert_array_equal(rank_by_ridge_elimination(standardized, labels, 0.3), order)
