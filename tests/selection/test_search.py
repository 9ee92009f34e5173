import subprocess
import sys

import chex
import jax
import numpy as np
import pydantic
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from jbc.selection import SelectionOptions, relieff, select_features, subset_errors, wrapper
from tests.assertions import raises_input_error
from tests.compilations import count_compilations

KEY = jax.random.key(0)
INFORMATIVE = [3, 17, 40]


def make_dataset(rows=180, columns=45, seed=0):
    rng = np.random.default_rng(seed)
    groups = np.arange(rows) // 2
    features = rng.normal(size=(rows, columns))
    features[:, INFORMATIVE] += 1.2 * (groups % 2)[:, None]
    return features, groups % 2, groups


def run_selection(features, labels, groups, key=KEY, **values):
    return select_features(features, labels, groups, SelectionOptions(**values), key)


def test_select_features_defaults_to_one_third_including_informative_features():
    features, labels, groups = make_dataset()
    features[:, 0], features[:, 1] = 7, features[:, 2]
    result = run_selection(features, labels, groups)
    assert result.mask[INFORMATIVE].all()
    assert result.mask.sum() == 15
    assert result.uncorrelated.sum() == 43
    assert not np.any(result.mask & ~result.uncorrelated)
    assert result.votes[result.mask].min() >= result.votes[~result.mask].max()
    chex.assert_shape(result.history, (50,))
    assert np.all(np.diff(result.history) <= 0)
    errors, sizes = result.front.T
    assert np.all((np.diff(errors) < 0) & (np.diff(sizes) > 0))
    assert result.history[-1] == pytest.approx(np.min(0.99 * errors + 0.01 * sizes / 43))


@pytest.mark.parametrize("optimizer", ["agwoa", "pso"])
def test_search_without_prior_or_vote_returns_best_evaluated_mask(optimizer):
    data = make_dataset()
    result = run_selection(*data, optimizer=optimizer, prior="none", vote=False)
    assert result.mask[INFORMATIVE].all()
    assert result.history[-1] < result.history[0]
    error = subset_errors(*data, result.mask[None], SelectionOptions(), KEY)[0]
    assert result.history[-1] == pytest.approx(0.99 * error + 0.01 * result.mask.mean(), abs=1e-4)


@pytest.mark.parametrize(("max_share", "max_count"), [(0.07, 3), (0.001, 1)])
def test_max_share_limits_feature_count(max_share, max_count):
    features, labels, groups = make_dataset()
    assert run_selection(features, labels, groups, max_share=max_share).mask.sum() == max_count
    assert (
        run_selection(features, labels, groups, max_share=max_share, vote=False).mask.sum()
        <= max_count
    )
    assert run_selection(features, groups == 0, groups, max_share=max_share).mask.sum() == max_count


def test_selection_is_invariant_to_offset_and_scale():
    features, labels, groups = make_dataset()
    transformed = features.copy()
    transformed[:, INFORMATIVE] = transformed[:, INFORMATIVE] * [1, 1, 1e-30] + [1e7, -1e11, 0]
    np.testing.assert_array_equal(
        run_selection(transformed, labels, groups).mask,
        run_selection(features, labels, groups).mask,
    )
    np.testing.assert_allclose(relieff(transformed, labels), relieff(features, labels), atol=1e-4)


def test_ga_with_relieff_and_knn_finds_xor_features():
    features, _, groups = make_dataset()
    labels = (features[:, 0] > 0) ^ (features[:, 9] > 0)
    result = run_selection(
        features[:, :12], labels, groups, optimizer="ga", classifier="knn", steps=10
    )
    assert set(np.argsort(-result.votes)[:2]) == {0, 9}


def test_key_determines_selection_and_similar_shapes_reuse_compilation():
    first = run_selection(*make_dataset())
    with count_compilations() as programs:
        np.testing.assert_array_equal(run_selection(*make_dataset()).votes, first.votes)
        assert np.any(run_selection(*make_dataset(), key=jax.random.key(1)).votes != first.votes)
        run_selection(*make_dataset(400, 60))
    assert "jit(_search)" not in programs


def test_vote_generalises_better_than_best_subset():
    gains = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        labels = np.arange(2060) % 2
        features = rng.normal(size=(2060, 60)) + labels[:, None] * np.repeat([0.4, 0], 30)
        aucs = []
        for values in {}, {"vote": False, "prior": "none"}:
            subset = features[
                :, run_selection(features[:60], labels[:60], range(60), **values).mask
            ]
            model = LogisticRegression(C=0.1).fit(subset[:60], labels[:60])
            aucs.append(roc_auc_score(labels[60:], model.decision_function(subset[60:])))
        gains.append(aucs[0] - aucs[1])
    assert np.mean(gains) > 0.005


def test_selected_mask_is_never_empty():
    features, labels, groups = make_dataset()
    result = run_selection(features[:, :1], labels, groups)
    assert result.mask.tolist() == [True]
    assert result.front[:, 1].tolist() == [1]
    positions = np.array([[0, 0, 0, 0], [0, 1, 1, 1], [0, 0, 0, 1]], np.float32)
    masks = jax.jit(wrapper.to_masks)(positions, 2)
    np.testing.assert_array_equal(masks, [[1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]])


def test_select_features_handles_absent_and_rare_classes():
    features, labels, groups = make_dataset()
    labels = np.where(groups == 0, 9, 4 * labels)
    assert run_selection(features, labels, groups).mask[INFORMATIVE].all()
    result = run_selection(features, np.where(groups < 2, 0, 5), groups)
    assert np.isfinite(result.history).all()
    assert result.history.size == 50


def test_skipped_search_returns_scc_filter_mask(caplog):
    features, labels, groups = make_dataset()
    features[:, 0] = 0
    for result in (
        run_selection(features, labels, groups, optimizer="none"),
        run_selection(features, groups == 0, groups),
    ):
        assert result.mask.tolist() == [False] + [True] * 44
        assert result.history.size == result.front.size == 0
    records = [record for record in caplog.records if record.name == "jbc.selection.search"]
    assert [record.levelname for record in records] == ["WARNING"]


@pytest.mark.parametrize(
    ("corrupt", "code", "value"),
    [
        (lambda x, y, g: (np.where(np.arange(45) == 4, np.nan, x), y, g), "non_finite_feature", 4),
        (lambda x, y, g: (0 * x, y, g), "constant_features", 45),
        (lambda x, y, g: (x[0], y, g), "invalid_feature_shape", "(45,)"),
        (lambda x, y, g: (x, y[1:], g), "labels_shape_mismatch", "(179,)"),
        (lambda x, y, g: (x, y, g[1:]), "groups_shape_mismatch", "(179,)"),
    ],
)
def test_select_features_rejects_invalid_input(corrupt, code, value):
    with raises_input_error(code, value):
        run_selection(*corrupt(*make_dataset()))


def test_unknown_optimizer_error_lists_valid_names():
    with pytest.raises(pydantic.ValidationError, match=r"agwoa, gwo.*none"):
        SelectionOptions(optimizer="wolf")


def test_import_does_not_load_scikit_learn():
    code = "import sys, jbc.selection; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
