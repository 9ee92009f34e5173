"""The conjugate-gradient solver for logistic regression."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from jbc.classifiers import linear
from jbc.classifiers.linear import Spectrum, estimate_leading_spectrum, fit_logistic


@pytest.mark.parametrize(
    ("row_count", "column_count", "class_count", "l2"),
    [(200, 10, 2, 0.1), (60, 300, 2, 10.0), (150, 20, 4, 3.0)],
)
def test_fit_logistic_matches_scikit_learn(row_count, column_count, class_count, l2):
    rng = np.random.default_rng(0)
    labels = rng.integers(class_count, size=row_count)
    inputs = (
        rng.normal(size=(row_count, column_count))
        + rng.normal(size=(row_count, 1))
        + 0.4 * labels[:, None]
    )
    weights, column_mask = (
        rng.uniform(0, 2, row_count) * (rng.random(row_count) > 0.2),
        rng.random(column_count) > 0.3,
    )
    problem = inputs, np.eye(class_count)[labels], weights, column_mask, l2
    kernel, bias = jax.jit(fit_logistic)(*problem, estimate_leading_spectrum(inputs, column_mask))

    oracle = LogisticRegression(C=1 / l2 if class_count == 2 else 0.5 / l2, tol=1e-9, max_iter=5000)
    expected = oracle.fit(inputs[:, column_mask], labels, weights).predict_proba(
        inputs[:, column_mask]
    )
    np.testing.assert_allclose(softmax(inputs @ kernel + bias, axis=1), expected, atol=0.01)
    assert not np.asarray(kernel)[~column_mask].any()


def test_preconditioner_converges_in_few_steps_on_correlated_columns(monkeypatch):
    monkeypatch.setattr(linear, "_MAX_STEPS", 25)
    rng = np.random.default_rng(0)
    common_factors = (
        rng.normal(size=(600, 24)) * np.geomspace(0.3, 10, 24) @ rng.normal(size=(24, 80))
    )
    inputs = (common_factors + rng.normal(size=common_factors.shape)).astype(np.float32)
    labels = 1 * (inputs[:, 0] - common_factors[:, 0] + rng.normal(size=600) > 0)
    problem = inputs, np.eye(2)[labels], np.ones(600), np.ones(80, bool), 1.0
    oracle = LogisticRegression(solver="newton-cholesky", tol=1e-8).fit(
        inputs.astype(float), labels
    )

    def compute_max_error(spectrum):
        kernel, bias = fit_logistic(*problem, spectrum)
        return abs(softmax(inputs @ kernel + bias, axis=1) - oracle.predict_proba(inputs)).max()

    assert compute_max_error(estimate_leading_spectrum(inputs, problem[3])) < 0.02
    assert compute_max_error(Spectrum(np.zeros((80, 1)), np.ones(1))) > 0.1
