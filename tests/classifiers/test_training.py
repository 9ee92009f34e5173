"""The training loop of the network heads, its inner folds and its sample weights."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from jbc.classifiers.cases import Cases, InnerFolds
from jbc.classifiers.head import build_cross_validation_mask
from jbc.classifiers.network_heads import NetworkHead
from jbc.classifiers.scaling import Scaling
from jbc.classifiers.training import stack_hyperparameters
from jbc.config.classifier import ClassifierOptions
from jbc.config.network import NetworkOptions
from jbc.config.training import TrainingOptions
from jbc.encoders.feature_set import FeatureSet
from jbc.runtime.step_store import NULL_STEP_STORE

PATIENTS = np.arange(96) // 2
LABELS = PATIENTS % 2


def generate_features(seed, pooled=0.0, features=0.0, maps=0.0):
    """Return Gaussian features with a class difference of `pooled`, `features` and `maps`."""
    rng = np.random.default_rng(seed)
    arrays = {
        "features": rng.normal(size=(96, 40)) + features * LABELS[:, None],
        "view1": rng.normal(size=(96, 3)) + pooled * LABELS[:, None],
        "view1.maps": rng.normal(size=(96, 4, 4, 6)) + maps * LABELS[:, None, None, None],
    }
    return FeatureSet.from_arrays(
        {name: array.astype(np.float32) for name, array in arrays.items()}
    )


def build_head_and_folds(feature_set, cascade_width=0, **options):
    cases = Cases(feature_set, LABELS[:, None], PATIENTS, PATIENTS, 2)
    training_mask = build_cross_validation_mask(cases, 3, np.random.default_rng(0))
    folds = InnerFolds(
        cases, Scaling.fit(feature_set), training_mask, np.ones((4, 43), bool), 1, jax.random.key(0)
    )
    network = NetworkOptions(cascade_width=cascade_width)
    return NetworkHead(ClassifierOptions(), network, TrainingOptions(**options), 1, None), folds


def compute_test_auc(head, state, **signal):
    feature_set = generate_features(1, **signal).select(head.get_required_features(state))
    log_probs = head.predict_log_probs(state, feature_set)[:, 0]
    return roc_auc_score(LABELS, log_probs[:, 1] - log_probs[:, 0])


@pytest.mark.parametrize(
    ("signal", "is_retained"), [({"features": 0.7}, True), ({"pooled": 1.5}, False)]
)
def test_selected_features_are_retained_only_if_they_lower_loss(signal, is_retained):
    head, folds = build_head_and_folds(generate_features(0, **signal), epochs=0)
    folds, (comparison,) = head.choose_feature_columns(
        folds, replace(folds, column_mask=folds.column_mask & (np.arange(43) < 3))
    )
    state = head.fit(folds, NULL_STEP_STORE).state
    assert comparison["kept"] is is_retained
    assert ("features" in head.get_required_features(state)) == is_retained
    assert compute_test_auc(head, state, **signal) > 0.9


def test_cascaded_block_learns_signal_in_feature_maps():
    head, folds = build_head_and_folds(
        generate_features(0, maps=1.0), 8, learning_rate=0.03, l2=300, patience=20
    )
    state, _, report = head.fit(folds, NULL_STEP_STORE)
    assert report["branches"][0]["kept"]
    assert compute_test_auc(head, state, maps=1.0) > 0.9


def test_harmful_training_stops_early_and_selects_linear_probe():
    head, folds = build_head_and_folds(
        generate_features(0, features=0.5), 8, learning_rate=1e6, patience=2
    )
    state, _, report = head.fit(folds, NULL_STEP_STORE)
    assert report["epoch"] == 0
    assert not state["trained"]
    assert len(report["history"]) <= 3
    assert "view1.maps" not in head.get_required_features(state)
    assert compute_test_auc(head, state, features=0.5) > 0.9


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "rmsprop"])
def test_optimizer_lowers_training_loss(optimizer):
    head, folds = build_head_and_folds(
        generate_features(0), optimizer=optimizer, l2=1e3, epochs=8, patience=9, learning_rate=3e-3
    )
    losses = [result.training_loss[0] for result in head.build_training(folds).iter_checkpoints()]
    assert losses[-1] < 0.97 * losses[1]


def test_vectorised_candidates_match_separate_training():
    head, folds = build_head_and_folds(generate_features(0, features=0.3), epochs=2)
    other = head.replace_options({"l2": 200.0, "learning_rate": 0.01, "fuzzy_width": 2.0})
    hyperparameters = stack_hyperparameters([head.training, other.training])
    *_, joint_result = head.build_training(folds).iter_checkpoints(hyperparameters)
    *_, single_result = other.build_training(folds).iter_checkpoints()
    assert joint_result.validation.loss[1] == pytest.approx(
        single_result.validation.loss[0], rel=2e-3
    )
    assert joint_result.validation.loss[0] != pytest.approx(
        single_result.validation.loss[0], rel=1e-2
    )


def test_inner_folds_validate_every_patient_once_unless_class_has_one_patient():
    labels = np.append(LABELS[:-2], [2, 2])
    cases = Cases(generate_features(0), labels[:, None], PATIENTS, PATIENTS, 3)
    training_mask = build_cross_validation_mask(cases, 3, np.random.default_rng(0))
    assert ((~training_mask).sum(0) == (labels < 2)).all()
    assert (training_mask[:, ::2] == training_mask[:, 1::2]).all()
    assert training_mask[-1].all()


def test_compute_weights_balances_classes_and_optionally_patients():
    patients, rows = np.array([0, 0, 1, 2, 3]), np.ones(5, bool)
    cases = Cases(
        generate_features(0), np.array([[0], [0], [0], [1], [-1]]), patients, 0 * patients, 2
    )
    np.testing.assert_allclose(cases.compute_weights(rows, 0)[:, 0], [2 / 3, 2 / 3, 2 / 3, 2, 0])
    np.testing.assert_allclose(cases.compute_weights(rows, 1)[:, 0], [0.5, 0.5, 1, 2, 0])
