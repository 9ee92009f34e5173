"""The contract of every registered head."""

from dataclasses import replace

import chex
import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import jbc
from jbc.classifiers.calibration import Population
from jbc.classifiers.cases import Cases
from jbc.config.head_registry import HEADS
from jbc.encoders.feature_set import FeatureSet
from jbc.model.context import DevelopmentSet
from jbc.model.fold import fit_fold, plan_inner_folds
from jbc.model.heads import build_head
from jbc.model.tuning import tune_head
from jbc.runs.model_store import load_fold, save_fold
from jbc.runtime.step_store import NULL_STEP_STORE

KEY = jax.random.key(0)
LABELS = np.arange(120) // 3 % 2
SMALL_CONFIG_VALUES = {
    "selection.keep": "f0,f1,f2",
    "training": {"learning_rate": 0.01, "epochs": 6},
    "classifier": {"trees": 10, "steps": 30, "swarms": 2},
    "tuning": {"optimizer": "none", "population": 2, "steps": 1},
}


def generate_table(seed, labels=LABELS):
    values = np.random.default_rng(seed).normal(size=(120, 12)).astype(np.float32)
    values[:, :3] += 1.5 * labels[:, None]
    return values


def build_development_set(values, labels=LABELS, malignant=(False, True)):
    patients, classes = np.arange(120) // 3, len(malignant)
    cases = Cases(FeatureSet.from_table(values), labels[:, None], patients, patients, classes)
    population = Population(np.full((1, classes), 1 / classes), "mean", np.array(malignant))
    return DevelopmentSet(cases, patients >= 30, [f"f{index}" for index in range(12)], population)


def build_head_and_config(**values):
    config = jbc.load_config().with_values(SMALL_CONFIG_VALUES).with_values(values)
    return build_head(config), config


@pytest.mark.parametrize("name", HEADS)
def test_head_satisfies_contract(name, tmp_path):
    head, config = build_head_and_config(classifier={"kind": name})
    fold, _ = fit_fold(build_development_set(generate_table(0)), head, config, KEY)
    test_table = generate_table(1)
    log_probs = head.predict_log_probs(fold.head, FeatureSet.from_table(test_table))
    chex.assert_shape(log_probs, (120, 1, 2))
    np.testing.assert_allclose(logsumexp(log_probs, axis=-1), 0, atol=1e-5)
    assert roc_auc_score(LABELS, log_probs[:, 0, 1]) > 0.8
    assert head.get_required_features(fold.head) == {"features"}

    # Scores depend neither on unselected columns, nor on the other cases, nor on saving and
    # loading.
    save_fold(tmp_path, 1, fold)
    test_table[:, 3:] = generate_table(2)[:, 3:]
    reloaded_log_probs = head.predict_log_probs(
        load_fold(tmp_path, 1).head, FeatureSet.from_table(test_table[:7])
    )
    np.testing.assert_allclose(reloaded_log_probs, log_probs[:7], atol=1e-5)

    # Validation scores are out of fold, so they cannot fit noise.
    noise = build_development_set(generate_table(3, 0 * LABELS))
    folds, _ = plan_inner_folds(noise, head, config, KEY)
    validation = head.fit(folds, NULL_STEP_STORE).validation
    assert (
        roc_auc_score(LABELS[folds.validation_rows], validation.log_probabilities[0, :, 1]) < 0.65
    )

    if head.space:
        tuning = config.tuning.model_copy(update={"optimizer": "pso"})
        tuned = tune_head(head, folds, tuning, KEY)
        assert set(tuned.values) == {name for name, _ in head.space.dimensions}
        losses = head.evaluate_candidates([tuned.values] * 2, replace(folds), NULL_STEP_STORE)
        assert losses[0] == pytest.approx(tuned.history[-1], rel=1e-3)


def test_estimator_is_tuned_on_held_out_patients():
    head, config = build_head_and_config(classifier={"kind": "tree"}, tuning={"optimizer": "grid"})
    folds, _ = plan_inner_folds(build_development_set(generate_table(0)), head, config, KEY)
    tuned = tune_head(head, folds, config.tuning, KEY)
    assert tuned.values["depth"] < 6, "the deepest tree would have the lowest training loss"


def test_outliers_are_removed_only_from_training_split():
    values = generate_table(0)
    values[[0, 117], [5, 6]] = 80
    head, config = build_head_and_config(classifier={"kind": "lda"}, reduction={"outliers": 0.05})
    training_table = plan_inner_folds(build_development_set(values), head, config, KEY)[
        0
    ].cases.features["features"]
    assert (training_table[:, 5].max() < 80, training_table[:, 6].max()) == (True, 80)


def test_indistinguishable_subtypes_get_correct_malignancy():
    subtypes, malignant = np.arange(120) // 3 % 8, np.arange(8) % 2 == 1
    head, config = build_head_and_config(classifier={"kind": "logistic"})
    fold, _ = fit_fold(
        build_development_set(generate_table(0), subtypes, malignant), head, config, KEY
    )
    log_probs = fold.score(head, FeatureSet.from_table(generate_table(1)), malignant).combine()[
        :, 0
    ]
    assert np.mean(malignant[log_probs.argmax(1)] == LABELS) > 0.82
    assert np.abs(np.exp(log_probs[:, malignant]).sum(1) - LABELS).mean() < 0.2


def test_scaling_preserves_variance_of_column_with_large_mean():
    head, config = build_head_and_config(classifier={"kind": "logistic"})
    fold, _ = fit_fold(
        build_development_set(1e9 + generate_table(0).astype(float)), head, config, KEY
    )
    log_probs = head.predict_log_probs(
        fold.head, FeatureSet.from_table(1e9 + generate_table(1).astype(float))
    )
    assert roc_auc_score(LABELS, log_probs[:, 0, 1]) > 0.9


def test_every_trunk_has_separate_linear_probe_that_includes_features():
    values, data = generate_table(0), build_development_set(generate_table(0))
    features = FeatureSet.from_arrays(
        {"view1": values[:, :1], "view2": values[:, 1:2], "features": values[:, 2:]}
    )
    data = data._replace(cases=replace(data.cases, features=features), columns=data.columns[2:])
    head, config = build_head_and_config(training={"epochs": 0}, selection={"keep": "f2"})
    folds, _ = plan_inner_folds(data, head, config, KEY)
    folds = replace(folds, column_mask=folds.column_mask | (np.arange(12) == 2))
    expected = np.zeros(12)
    for columns in ([0, 2], [1, 2]):
        probe = LogisticRegression(C=1 / config.training.l2).fit(folds.vectors[:, columns], LABELS)
        expected[columns] += probe.coef_[0] / 2
    kernel, _ = head.get_linear_weights(head.fit(folds, NULL_STEP_STORE).state)
    np.testing.assert_allclose(kernel[:, 0, 1] - kernel[:, 0, 0], expected, atol=0.01)
