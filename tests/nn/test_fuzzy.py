"""The fuzzy scoring layer and its rules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads
from scipy import stats

from jbc.nn import FuzzyScoring, TwoLabelHead, compute_label_losses
from jbc.nn.fuzzy import compute_fuzzy_scores, fit_rules, make_rules

UNIT_RULES = make_rules([[1.0, -1.0], [-1.0, 1.0]], 1.0)


@pytest.mark.parametrize(
    ("logit", "expected_grade", "expected_probability"),
    [(1.0, 0.731059, 0.774004), (4.0, 0.989013, 0.993234)],
)
def test_compute_fuzzy_scores_matches_worked_examples(logit, expected_grade, expected_probability):
    scores = compute_fuzzy_scores(jnp.array([0.0, logit]), UNIT_RULES)
    np.testing.assert_allclose(
        [scores.grade, scores.probabilities[1]], [expected_grade, expected_probability], atol=2e-6
    )


def test_memberships_are_one_sided_gaussians():
    z = np.linspace(-4, 4, 33, dtype=np.float32)
    rules = make_rules([[1.0, -1.0], [-1.0, 1.0]], 0.7)
    high = np.exp(compute_fuzzy_scores(np.stack([-z, z], 1), rules).log_memberships[:, 1, 1])
    gaussian = stats.norm(1, 0.7).pdf(z) / stats.norm(1, 0.7).pdf(1)
    np.testing.assert_allclose(high, np.where(z < 1, gaussian, 1), atol=1e-5)


def test_centroid_penalty_applies_only_to_ordered_classes():
    logits, rules = jnp.array([0.3, -1.0, 0.4]), make_rules(2 * np.eye(3) - 1, 1.0)
    unordered, ordered = (
        compute_fuzzy_scores(logits, rules, ordered=flag) for flag in (False, True)
    )
    np.testing.assert_allclose(
        unordered.probabilities, jax.nn.softmax(unordered.log_memberships.mean(-1)), 1e-5
    )
    assert ordered.probabilities[1] > unordered.probabilities[1]
    np.testing.assert_allclose(ordered.probabilities.sum(), 1, 1e-6)


@pytest.mark.parametrize("separation", [3.0, 0.0, -3.0])
def test_fit_rules_preserves_ranking_and_decision_boundary(separation):
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    z = separation * (labels - 0.5) + rng.normal(size=200) * (1 + labels)
    rules = fit_rules(np.stack([-z, z], 1), np.eye(2)[labels])
    np.testing.assert_allclose(rules.widths[1, 1], z[labels == 1].std(), 1e-4)
    np.testing.assert_allclose(rules.centres[0, 1], z[labels == 0].mean(), 1e-4)
    logit_values = np.linspace(-30, 30, 201)
    log_probs = compute_fuzzy_scores(
        np.stack([-logit_values, logit_values], 1), rules
    ).log_probabilities
    assert (np.diff(log_probs[:, 1] - log_probs[:, 0]) > 0).all()
    np.testing.assert_allclose(
        compute_fuzzy_scores(np.zeros(2), rules, 3.0).probabilities, 0.5, atol=1e-5
    )


def test_gradients_match_finite_differences_and_are_finite_at_extreme_logits():
    def compute_loss(logits, rules):
        return -compute_fuzzy_scores(logits, rules).log_probabilities[..., 1].sum()

    gradients = jax.grad(compute_loss, (0, 1))(jnp.array([[1e4, -1e4], [-1e4, 1e4]]), UNIT_RULES)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    with jax.enable_x64():
        rules = make_rules(np.array([[1.0, -0.5], [-2.0, 1.5]]), 0.8)
        check_grads(jax.jit(compute_loss), (jnp.array([[0.2, 0.9]]), rules), 1, ["rev"])


def test_two_label_head_loss_matches_sigmoid_loss_and_ignores_unknown_labels():
    features = jax.random.normal(jax.random.key(0), (3, 5))
    logits = TwoLabelHead().init_with_output(jax.random.key(1), features)[0].logits
    targets = np.array([[1, 1], [0, 1], [-1, 0]])
    expected = optax.sigmoid_binary_cross_entropy(logits[..., 1] - logits[..., 0], targets)
    losses = compute_label_losses(jax.nn.log_softmax(logits), targets)
    np.testing.assert_allclose(losses, np.where(targets < 0, 0, expected), atol=1e-6)


def test_fuzzy_scoring_overfits_sixteen_samples():
    features, labels = jax.random.normal(jax.random.key(0), (16, 20)), np.arange(16) % 3
    layer = FuzzyScoring(3)

    @jax.jit
    def train_step(variables):
        def compute_loss(variables):
            return compute_label_losses(
                layer.apply(variables, features).log_probabilities, labels
            ).mean()

        return jax.tree.map(
            lambda value, gradient: value - 0.2 * gradient,
            variables,
            jax.grad(compute_loss)(variables),
        )

    variables = layer.init(jax.random.key(1), features)
    for _ in range(200):
        variables = train_step(variables)
    assert (layer.apply(variables, features).probabilities.argmax(1) == labels).all()
