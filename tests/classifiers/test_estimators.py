"""The stored arrays of each estimator reproduce the predictions of scikit-learn."""

from pkgutil import resolve_name

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.datasets import load_breast_cancer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

from jbc.classifiers.estimator_spec import TrainingSample
from jbc.config.classifier import ClassifierOptions
from jbc.config.head_registry import HEADS


def fit_and_apply(kind, vectors, labels, test_vectors, **options):
    sample = TrainingSample(
        vectors.astype(np.float32), labels, np.ones(len(labels)), np.arange(len(labels))
    )
    spec = resolve_name(HEADS[kind])
    state = spec.fit(sample, ClassifierOptions(**options), jax.random.key(0))
    return spec.apply(state, test_vectors.astype(np.float32)), state


def generate_blobs(class_count):
    """Return balanced classes of integer vectors, with so few values that binning is lossless."""
    labels = np.arange(300) % class_count
    vectors = np.random.default_rng(0).integers(6, size=(300, 4)) + 2 * np.eye(4)[labels]
    return vectors[:240], labels[:240], vectors[240:]


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("kind", "oracle"),
    [
        ("naive-bayes", GaussianNB()),
        ("lda", LinearDiscriminantAnalysis("lsqr", "auto")),
        ("logistic", LogisticRegression()),
        ("boosted", HistGradientBoostingClassifier(max_iter=8, max_depth=3, l2_regularization=1)),
    ],
)
def test_estimator_matches_scikit_learn_probabilities(kind, oracle, class_count):
    vectors, labels, test_vectors = generate_blobs(class_count)
    logits, _ = fit_and_apply(kind, vectors, labels, test_vectors, trees=8)
    with threadpool_limits(1):
        expected = oracle.fit(vectors, labels).predict_proba(test_vectors)
    np.testing.assert_allclose(np.exp(log_softmax(logits, 1)), expected, atol=1e-4)


@pytest.mark.parametrize("class_count", [2, 3])
def test_svm_matches_scikit_learn_margins(class_count):
    vectors, labels, test_vectors = generate_blobs(class_count)
    expected = OneVsRestClassifier(SVC()).fit(vectors, labels).decision_function(test_vectors)
    logits, _ = fit_and_apply("svm", vectors, labels, test_vectors)
    np.testing.assert_allclose(logits[:, 1] if class_count == 2 else logits, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("kind", "oracle"),
    [("knn", KNeighborsClassifier()), ("tree", DecisionTreeClassifier(max_depth=3))],
)
def test_vote_fractions_match_scikit_learn_probabilities(kind, oracle):
    vectors, labels, test_vectors = generate_blobs(3)
    vectors += np.random.default_rng(1).uniform(0, 0.5, vectors.shape)
    votes = np.exp(fit_and_apply(kind, vectors, labels, test_vectors)[0]) - 0.5
    expected = oracle.fit(vectors, labels).predict_proba(test_vectors)
    np.testing.assert_allclose(votes / votes.sum(1, keepdims=True), expected, atol=1e-6)


@pytest.mark.parametrize(("class_count", "depth"), [(2, 3), (3, 3), (2, 8)])
def test_boosting_matches_scikit_learn_with_sample_weights_and_leaf_limit(class_count, depth):
    rng = np.random.default_rng(0)
    labels = np.arange(1200) % class_count
    vectors = rng.integers(8, size=(1200, 5)) + np.eye(5)[labels]
    weights = rng.choice([0.5, 1, 2], len(labels))
    spec = resolve_name(HEADS["boosted"])
    options = ClassifierOptions(trees=4, depth=depth, leaf_l2=0.3, shrinkage=0.2)
    state = spec.fit(TrainingSample(vectors, labels, weights, labels), options, jax.random.key(0))
    oracle = HistGradientBoostingClassifier(
        learning_rate=0.2, max_iter=4, max_depth=depth, l2_regularization=0.3
    )
    with threadpool_limits(1):
        expected = np.log(oracle.fit(vectors, labels, weights).predict_proba(vectors))
    np.testing.assert_allclose(log_softmax(spec.apply(state, vectors), 1), expected, atol=1e-6)


def test_positive_weight_raises_boosted_scores():
    baseline_logits, weighted_logits = (
        fit_and_apply("boosted", *generate_blobs(2), trees=3, positive_weight=weight)[0]
        for weight in (1, 4)
    )
    assert (weighted_logits[:, 1] > baseline_logits[:, 1] + 0.5).all()


@pytest.mark.parametrize(("wavelet", "class_count"), [("morlet", 2), ("mexican-hat", 3)])
def test_wavelet_networks_solve_xor(wavelet, class_count):
    corners = np.random.default_rng(0).integers(2, size=(192, 2))
    vectors = 2 * corners - 1 + np.random.default_rng(1).normal(0, 0.2, corners.shape)
    labels = corners.sum(1) % class_count
    options = {"wavelet": wavelet, "swarms": 2, "steps": 100, "penalty": 0.001}
    logits, state = fit_and_apply("wavelet", vectors[:96], labels[:96], vectors[96:], **options)
    assert (logits.argmax(1) == labels[96:]).mean() > 0.95
    assert (np.diff(state["convergence"]) <= 0).all()


def test_wavelet_networks_classify_wisconsin_dataset():
    table, labels = load_breast_cancer(return_X_y=True)
    table = scale(table)
    logits, _ = fit_and_apply("wavelet", table[::3], labels[::3], table[1::3], swarms=2)
    assert (logits.argmax(1) == labels[1::3]).mean() > 0.88
