import numpy as np

from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.tokens import GRIDS
from jbc.segmentation import token_head
from tests.assertions import raises_input_error


def build_features(mask_values):
    """Return random tokens for each case, with a mask that is filled with the case's value."""
    grids = np.random.default_rng(0).normal(size=(len(mask_values), 2, 2, 2, 4))
    masks = np.ones((len(mask_values), 8, 8)) * np.reshape(mask_values, (-1, 1, 1))
    return FeatureSet.from_arrays({GRIDS: grids, token_head.GROUND_TRUTH_MASKS: masks})


def test_fit_returns_out_of_fold_state_for_every_case(monkeypatch):
    def record_training_groups(network, params, sample_batch, step_count, learning_rate):
        return {"groups": {int(mask[0, 0]) - 1 for _ in range(40) for mask in sample_batch()[1]}}

    monkeypatch.setattr(token_head, "init_network_params", lambda *_: {})
    monkeypatch.setattr(token_head, "train_network", record_training_groups)
    groups = np.arange(18) // 2
    features = build_features(np.where(groups == 8, np.nan, 1 + groups))
    state, fold_states = token_head.fit(
        features.take(np.arange(2, 18)), groups[2:], 1, np.random.default_rng(0)
    )
    ensemble_groups = set().union(*(member["groups"] for member in state["members"].values()))
    assert ensemble_groups == set(range(1, 8))
    for group, fold_state in zip(groups[2:], fold_states, strict=True):
        assert all(group not in member["groups"] for member in fold_state["members"].values())


def test_fit_rejects_a_single_patient_with_a_lesion():
    with raises_input_error("too_few_mask_patients"):
        token_head.fit(build_features([1, 0, 0]), np.arange(3), 1, np.random.default_rng(0))
