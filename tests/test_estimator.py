"""`ImageClassifier` under scikit-learn's conventions."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score

import jbc
from tests.assertions import raises_input_error

FAST_SETTINGS = {
    "network.trunk": "none",
    "features.families": "glcm",
    "selection.optimizer": "none",
    "classifier.kind": "logistic",
}


@pytest.fixture(scope="module")
def samples(images):
    paths = sorted(images.rglob("*.png"))
    return paths, *np.array([(path.parts[-3], path.parts[-2]) for path in paths]).T


def test_fit_gives_same_model_for_paths_and_arrays_and_writes_no_files(
    samples, tmp_path, monkeypatch
):
    monkeypatch.setenv("JBC_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    paths, labels, groups = samples
    # The diseased class comes first in scikit-learn's order, and last in the model's.
    labels = np.where(labels == "malignant", "cancer", "normal")
    arrays, estimator = (
        np.stack([Image.open(path) for path in paths]),
        jbc.ImageClassifier(settings=FAST_SETTINGS),
    )
    with pytest.raises(NotFittedError):
        estimator.predict(paths)
    fitted = clone(estimator).fit(paths, labels, groups)
    probabilities = fitted.predict_proba(pd.DataFrame({"path": paths}))
    restored = pickle.loads(pickle.dumps(estimator.fit(arrays, labels, groups)))
    np.testing.assert_allclose(restored.predict_proba(arrays), probabilities)
    np.testing.assert_allclose(probabilities[:, 0], fitted.model_.predict(paths)["score"])
    assert (
        fitted.predict(paths) == fitted.classes_[1 * (fitted.decision_function(paths) > 0)]
    ).all()
    assert fitted.score(paths, labels) > 0.8
    assert not list(tmp_path.iterdir())
    with raises_input_error("sample_count_mismatch", 48, 47):
        estimator.fit(paths, labels[1:])


def test_estimator_supports_grouped_cross_validation_and_grid_search(samples):
    paths, labels, groups = samples
    estimator, folds = (
        jbc.ImageClassifier(settings=FAST_SETTINGS),
        GroupKFold(2, shuffle=True, random_state=0),
    )
    aucs = cross_val_score(estimator, paths, labels, groups=groups, cv=folds, scoring="roc_auc")
    assert aucs.mean() > 0.7
    grid = {"settings": [FAST_SETTINGS | {"classifier.c": c} for c in (1e-9, 1)]}
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(
            estimator, grid, cv=folds, scoring="neg_log_loss", error_score="raise"
        )
        search.fit(paths, labels, groups=groups)
    assert search.best_estimator_.model_.config.classifier.c == 1


def test_predict_returns_original_labels_for_three_classes(samples):
    paths, labels, groups = samples
    integer_labels = np.where(labels == "malignant", 2, np.where(np.arange(48) < 12, 10, 30))
    fitted = jbc.ImageClassifier(settings=FAST_SETTINGS | {"data.positive": 2}).fit(
        paths, integer_labels, groups
    )
    predicted = fitted.predict(paths)
    assert (predicted == fitted.classes_[fitted.predict_proba(paths).argmax(1)]).all()
    assert np.mean((predicted == 2) == (integer_labels == 2)) > 0.8


@pytest.mark.parametrize("X", ["a.png", Path("a.png"), np.zeros((48, 64))])
def test_fit_rejects_input_that_is_not_a_list_of_images(X):
    with raises_input_error("invalid_source_type"):
        jbc.ImageClassifier(settings=FAST_SETTINGS).fit(X, [0, 1] * 24)


def test_estimator_with_trunk_can_be_pickled_after_prediction(samples):
    trunk = {"network.trunk": "cascaded", "network.weights": "random"}
    paths, fitted = samples[0], jbc.ImageClassifier(settings=FAST_SETTINGS | trunk)
    probabilities = fitted.fit(*samples).predict_proba(paths)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).predict_proba(paths), probabilities
    )


def test_fitted_model_accepts_data_frame_as_manifest(samples):
    paths, _, groups = samples
    model = jbc.ImageClassifier(settings=FAST_SETTINGS).fit(*samples).model_
    frame = pd.DataFrame({"path": paths}, pd.Index(groups, name="patient"))
    np.testing.assert_array_equal(model.predict(frame)["score"], model.predict(paths)["score"])
    assert model.predict(frame, by="patient")["patient"].tolist() == [*dict.fromkeys(groups)]
