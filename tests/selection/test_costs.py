import jax
import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

from jbc.runtime.randomness import create_numpy_rng
from jbc.selection import SelectionOptions, knn, subset_errors
from jbc.selection.folds import create_folds
from jbc.selection.ridge import RidgeCost, build_ridge_cost
from jbc.selection.table import standardize
from tests.assertions import raises_input_error

KEY = jax.random.key(0)


def make_problem(classes, columns=20, rows=150):
    """Create imbalanced data with correlated columns and three rows per patient, and five masks."""
    rng = np.random.default_rng(classes)
    groups = np.arange(rows) // 3
    labels = groups % (classes + 1) % classes
    features = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    features += 0.5 * rng.normal(size=(classes, columns))[labels]
    masks = rng.random((5, columns)) < np.array([[0.2], [0.3], [0.5], [0.8], [1]])
    return (
        standardize(features),
        labels,
        groups,
        masks,
        create_folds(labels, groups, 3, 1, create_numpy_rng(KEY)),
    )


def predict_out_of_fold(model, method, features, labels, folds):
    fold_outputs = [
        getattr(model(len(train)).fit(features[train], labels[train]), method)(features[validation])
        for train, validation in folds
    ]
    return np.concatenate(fold_outputs)[
        np.argsort(np.concatenate([fold.validation for fold in folds]))
    ]


def create_ridge(rows):
    return RidgeClassifier(0.3 * rows, class_weight="balanced")


def create_knn(rows):
    return KNeighborsClassifier(5)


def average_over_classes(values, labels):
    return np.mean([values[labels == label].mean() for label in np.unique(labels)])


@pytest.mark.parametrize("columns", [20, 600], ids=["by gram matrix", "by rows"])
def test_smooth_ridge_error_matches_scikit_learn(columns):
    features, labels, _, masks, folds = make_problem(2, columns)
    cost = build_ridge_cost(features, labels, folds, columns, 0.3, tolerance=1e-5)
    expected = []
    for mask in masks:
        scores = predict_out_of_fold(
            create_ridge, "decision_function", features[:, mask], labels, folds
        )
        expected.append(average_over_classes(expit(-4 * scores * (2 * labels - 1)), labels))
    errors = jax.jit(RidgeCost.compute_errors, static_argnums=2)(cost, masks, True)
    np.testing.assert_allclose(errors, expected, atol=1e-5)


@pytest.mark.parametrize(("classifier", "model"), [("ridge", create_ridge), ("knn", create_knn)])
@pytest.mark.parametrize("classes", [2, 3])
def test_zero_one_error_matches_scikit_learn_and_is_one_for_empty_mask(classifier, model, classes):
    features, labels, groups, masks, folds = make_problem(classes)
    options = SelectionOptions(classifier=classifier, smooth=False)
    errors = subset_errors(features, labels, groups, [*masks, 0 * masks[0]], options, KEY)
    predictions = [
        predict_out_of_fold(model, "predict", features[:, mask], labels, folds) for mask in masks
    ]
    expected = [1 - balanced_accuracy_score(labels, predicted) for predicted in predictions]
    # The solver's 1% tolerance may flip one row that is close to the decision boundary.
    np.testing.assert_allclose(
        errors, [*expected, 1], atol=0.011 if model is create_ridge else 1e-6
    )


def test_smooth_knn_error_is_fraction_of_wrong_neighbours():
    features, labels, groups, masks, folds = make_problem(3)
    errors = subset_errors(features, labels, groups, masks, SelectionOptions(classifier="knn"), KEY)
    for mask, error in zip(masks, errors, strict=True):
        class_probabilities = predict_out_of_fold(
            create_knn, "predict_proba", features[:, mask], labels, folds
        )
        assert error == pytest.approx(
            1 - average_over_classes(class_probabilities[np.arange(150), labels], labels)
        )


@pytest.mark.parametrize("cpu", [True, False], ids=["cpu", "accelerator"])
def test_knn_error_matches_scikit_learn_on_cpu_and_accelerator_paths(cpu, monkeypatch):
    monkeypatch.setattr(knn, "is_on_cpu", lambda: cpu)
    features, labels, _, _, folds = make_problem(2, 80)
    masks = np.arange(80) < np.array([[1], [32], [33], [65], [80]])
    cost = knn.build_knn_cost(features, labels, folds, 80, 5, 80, np.random.default_rng(0))
    compiled = jax.jit(lambda masks: cost.compute_errors(masks, False)).lower(masks).compile()
    assert (" while(" in compiled.as_text()) == cpu
    for mask, error in zip(masks, compiled(masks), strict=True):
        predicted = predict_out_of_fold(create_knn, "predict", features[:, mask], labels, folds)
        assert error == pytest.approx(1 - balanced_accuracy_score(labels, predicted), abs=1e-6)


def test_build_knn_cost_subsamples_rows_and_keeps_rare_class(monkeypatch):
    monkeypatch.setattr(knn, "MAX_ROWS", 64)
    labels, rng = (np.arange(5000) < 12).astype(int), np.random.default_rng(0)
    folds = create_folds(labels, np.arange(5000), 3, 1, rng)
    cost = knn.build_knn_cost(np.zeros((5000, 2), np.float32), labels, folds, 2, 5, 2, rng)
    train_labels = np.asarray(cost.train_labels)
    assert np.sum(train_labels >= 0, axis=1).tolist() == [64] * 3
    assert np.sum(train_labels == 1, axis=1).tolist() == [8] * 3


def test_grouped_folds_prevent_patient_leakage():
    rng = np.random.default_rng(0)
    groups = np.arange(150) // 3
    features = rng.normal(size=(50, 20))[groups] + 0.01 * rng.normal(size=(150, 20))
    options, masks = SelectionOptions(classifier="knn"), np.ones((5, 20), bool)
    by_patient, by_row = (
        subset_errors(features, groups % 2, grouping, masks, options, KEY)[0]
        for grouping in (groups, np.arange(150))
    )
    assert by_patient > 0.45 > 0.4 > by_row


def test_create_folds_keeps_groups_intact_and_every_class_in_training():
    for seed in range(100):
        rng = np.random.default_rng(seed)
        groups = rng.integers(12, size=40)
        labels = np.where(rng.random(40) < 0.05, rng.integers(6, size=40), groups % 7 % 5)
        labels = np.unique(labels, return_inverse=True)[1]
        folds = create_folds(labels, groups, 3, 2, rng)
        assert len(folds) == 6
        for train, validation in folds:
            assert not set(groups[train]) & set(groups[validation])
            assert set(labels[train]) == set(labels)
            assert len(train) + len(validation) == 40


def test_subset_errors_rejects_invalid_masks_and_too_few_patients():
    features, labels, groups, masks, _ = make_problem(2)
    with raises_input_error("mask_shape_mismatch", "(20,)"):
        subset_errors(features, labels, groups, masks[0], SelectionOptions(), KEY)
    with raises_input_error("too_few_patients"):
        subset_errors(features, labels, labels, masks, SelectionOptions(), KEY)
