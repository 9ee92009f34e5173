"""Classical baseline heads, fitted with scikit-learn and stored as plain parameter arrays."""

import numpy as np
from jax import Array
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import NearestNeighbors
from sklearn.svm import SVC

from jbc import swarm
from jbc.classifiers.estimator_spec import (
    EstimatorSpec,
    State,
    TrainingSample,
    expand_binary_logits,
)
from jbc.config.classifier import ClassifierOptions
from jbc.errors import InputError

_C_SPACE = swarm.Space({"c": swarm.Log(1e-3, 1e3)})


def _fit_knn(sample: TrainingSample, options: ClassifierOptions, _key: Array) -> State:
    return {
        "vectors": sample.vectors,
        "votes": np.eye(sample.classes)[sample.labels] * sample.weights[:, None],
        "neighbors": np.array(min(options.neighbors, len(sample.labels))),
    }


def _apply_knn(state: State, vectors: np.ndarray) -> np.ndarray:
    search = NearestNeighbors(n_neighbors=int(state["neighbors"]), algorithm="brute")
    nearest_rows = search.fit(state["vectors"]).kneighbors(vectors, return_distance=False)
    # A pseudocount of 0.5 keeps the logits of a unanimous vote finite.
    return np.log(state["votes"][nearest_rows].sum(1) + 0.5)


def _fit_svm(sample: TrainingSample, options: ClassifierOptions, _key: Array) -> State:
    """Fit one-vs-rest SVMs with an RBF kernel. Two classes require only one SVM."""
    gamma = 1 / (float(sample.vectors.var()) * sample.vectors.shape[1] or 1)
    target_classes = range(sample.classes) if sample.classes > 2 else [1]
    duals = np.zeros((len(sample.labels), len(target_classes)))
    bias = np.zeros(len(target_classes))
    for column, target_class in enumerate(target_classes):
        svm = SVC(C=options.c, gamma=gamma)
        svm.fit(sample.vectors, sample.labels == target_class, sample.weights)
        duals[svm.support_, column] = svm.dual_coef_[0]
        bias[column] = svm.intercept_[0]
    is_support_vector = duals.any(1)
    return {
        "vectors": sample.vectors[is_support_vector],
        "duals": expand_binary_logits(duals[is_support_vector]),
        "bias": expand_binary_logits(bias),
        "gamma": np.array(gamma),
    }


def _apply_svm(state: State, vectors: np.ndarray) -> np.ndarray:
    kernel_matrix = rbf_kernel(vectors.astype(float), state["vectors"], float(state["gamma"]))
    return kernel_matrix @ state["duals"] + state["bias"]


def _fit_naive_bayes(sample: TrainingSample, _options: ClassifierOptions, _key: Array) -> State:
    model = GaussianNB().fit(sample.vectors.astype(float), sample.labels, sample.weights)
    return {"means": model.theta_, "variances": np.maximum(model.var_, 1e-12)}


def _apply_naive_bayes(state: State, vectors: np.ndarray) -> np.ndarray:
    deviances = [
        ((vectors - mean) ** 2 / variance + np.log(variance)).sum(1)
        for mean, variance in zip(state["means"], state["variances"], strict=True)
    ]
    return -0.5 * np.column_stack(deviances)


def _fit_lda(sample: TrainingSample, _options: ClassifierOptions, _key: Array) -> State:
    if len(sample.labels) <= sample.classes:
        raise InputError(
            f"classifier.kind=lda requires more training cases than classes, but a fold has "
            f"{len(sample.labels)} cases of {sample.classes} classes. Add cases, or choose "
            "another classifier.kind.",
            code="too_few_cases_for_lda",
        )
    # Without shrinkage, the covariance matrix is singular if features outnumber cases.
    uniform_priors = np.full(sample.classes, 1 / sample.classes)
    model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto", priors=uniform_priors)
    return _extract_linear_state(model.fit(sample.vectors.astype(float), sample.labels))


def _fit_logistic(sample: TrainingSample, options: ClassifierOptions, _key: Array) -> State:
    # Scaling the weights is equivalent to setting C, a parameter that scikit-learn 1.10 deprecates.
    model = LogisticRegression(max_iter=2000)
    model.fit(sample.vectors.astype(float), sample.labels, options.c * sample.weights)
    return _extract_linear_state(model)


def _extract_linear_state(model: LinearDiscriminantAnalysis | LogisticRegression) -> State:
    return {
        "kernel": expand_binary_logits(model.coef_.T),
        "bias": expand_binary_logits(model.intercept_),
    }


def _apply_linear(state: State, vectors: np.ndarray) -> np.ndarray:
    return vectors @ state["kernel"] + state["bias"]


KNN = EstimatorSpec(_fit_knn, _apply_knn, swarm.Space({"neighbors": swarm.Integer(1, 51)}))
SVM = EstimatorSpec(_fit_svm, _apply_svm, _C_SPACE)
NAIVE_BAYES = EstimatorSpec(_fit_naive_bayes, _apply_naive_bayes)
LDA = EstimatorSpec(_fit_lda, _apply_linear)
LOGISTIC = EstimatorSpec(_fit_logistic, _apply_linear, _C_SPACE)
