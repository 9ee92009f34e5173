import numpy as np
import pytest
import sklearn
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from jbc.selection import SelectionOptions, SwarmSelector
from tests.assertions import raises_input_error


@parametrize_with_checks([SwarmSelector("random", population=4, steps=2)])
def test_swarm_selector_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_swarm_selector_defaults_match_selection_options():
    parameters = SwarmSelector().get_params()
    for name in ("estimator", "scoring", "n_jobs", "random_state"):
        assert parameters.pop(name) is None
    assert parameters == SelectionOptions().model_dump(exclude={"keep"})


def test_swarm_selector_routes_groups_and_keeps_feature_names(table):
    features, labels, patients = table.filter(regex=r"^f\d"), table.label, table.patient
    with sklearn.config_context(enable_metadata_routing=True):
        selector = SwarmSelector(random_state=0).set_fit_request(groups=True)
        model = make_pipeline(selector, LogisticRegression())
        scores = cross_val_score(
            model, features, labels, cv=GroupKFold(3), params={"groups": patients}
        )
        grouped = model.fit(features, labels, groups=patients)[0].history_
    assert scores.mean() > 0.75
    assert {"f0", "f1", "f2"} <= set(selector.get_feature_names_out())
    assert not np.allclose(selector.fit(features, labels).history_, grouped)


def test_swarm_selector_rejects_single_class(table):
    with raises_input_error("single_class"):
        SwarmSelector().fit(table[["f0", "f1"]], np.zeros(len(table)))


SMALL_SEARCH = {"population": 8, "steps": 6, "max_share": 0.25, "random_state": 0}


def test_custom_estimator_is_scored_on_held_out_patients():
    features, patients = np.random.default_rng(0).normal(size=(200, 8)), np.arange(200) // 2
    labels = np.where((features[:, 2] > 0) ^ (features[:, 6] > 0), "yes", "no")
    validation_masks = []

    def score_and_record(model, X, y):
        validation_masks.append(np.isin(features, X).any(axis=1))
        return model.score(X, y)

    selector = SwarmSelector(
        estimator=DecisionTreeClassifier(random_state=0), scoring=score_and_record, **SMALL_SEARCH
    )
    with pytest.warns(UserWarning, match=r"\b144\b"):
        selector.fit(features, labels, groups=patients)
    assert np.flatnonzero(selector.support_).tolist() == [2, 6]
    assert 3 < len(validation_masks) < 144
    assert all(np.array_equal(rows[::2], rows[1::2]) for rows in validation_masks)
    np.testing.assert_array_equal(sum(validation_masks[:3]), 1)


@pytest.mark.filterwarnings("ignore:Selecting with an estimator")
def test_swarm_selector_accepts_regressor():
    features = np.random.default_rng(0).normal(size=(200, 8))
    selector = SwarmSelector(estimator=LinearRegression(), **SMALL_SEARCH)
    selector.fit(features, features[:, 1] - features[:, 4])
    assert np.flatnonzero(selector.support_).tolist() == [1, 4]
    assert selector.front_[-1, 0] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("parameters", "code"),
    [
        ({"classifier": LogisticRegression()}, "misplaced_estimator"),
        ({"scoring": "roc_auc"}, "scoring_without_estimator"),
    ],
)
def test_swarm_selector_rejects_parameters_that_require_estimator(parameters, code, table):
    with raises_input_error(code, "estimator="):
        SwarmSelector(**parameters).fit(table[["f0", "f1"]], table.label)
