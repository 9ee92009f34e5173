"""`ImageClassifier`, which exposes any preset as a scikit-learn classifier."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from jbc.classifiers.decision import decide, to_log_odds
from jbc.config.schema import Config, load_config
from jbc.data.class_semantics import find_diseased_classes
from jbc.data.clinical.inputs import normalize_covariate_input
from jbc.data.clinical.training import get_covariates
from jbc.data.csv.parsing import normalize_column_name
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.load import load_dataset
from jbc.data.sources.covariates import add_covariates
from jbc.data.sources.spec import InputSpec
from jbc.errors import InputError, format_suggestion, format_truncated_list
from jbc.model.fit import fit_model
from jbc.model.scores import Scores
from jbc.runtime.library_settings import apply_library_settings


class ImageClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of image paths or arrays, which writes no files.

    Args:
        config: A preset's name, the path of a TOML file, or a `Config`.
        settings: Overrides of `config` by key, as in `{"training.l2": 40}`. If it sets
            `data.with_columns`, X must be a data frame of those columns and one column of images.

    Attributes:
        classes_: The sorted class labels.
        model_: The fitted `Model`. Its `predict` also reports confidence and out-of-distribution
            inputs.

    Example:
        >>> from sklearn.base import clone
        >>> classifier = ImageClassifier("fs-resnet", settings={"training.l2": 40})
        >>> clone(classifier).get_params()
        {'config': 'fs-resnet', 'settings': {'training.l2': 40}}
    """

    # With metadata routing enabled, a cross-validation's groups are also passed to `fit`.
    __metadata_request__fit: ClassVar = {"groups": True}

    def __init__(
        self, config: Config | str | Path = "fs-resnet", settings: Mapping[str, Any] | None = None
    ) -> None:
        self.config = config
        self.settings = settings

    @apply_library_settings()
    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the model on all of X, holding out whole patients in its inner folds.

        Args:
            X: n images, as paths or as arrays [H, W] or [H, W, 3].
            y: The labels [n]. The positive class is `data.positive`, or else the class whose name
                denotes disease, or else the last in sorted order.
            groups: The patient ids [n]. By default each image is its own patient.

        Returns:
            This estimator.

        Example:
            >>> ImageClassifier().fit(paths, labels, groups=patients).classes_  # doctest: +SKIP
            array(['benign', 'malignant'], dtype='<U9')
        """
        config = load_config(self.config).with_values(self.settings or {})
        if config.network.two_labels:
            raise InputError(
                "ImageClassifier supports one label, but got network.two_labels=true. Use "
                "jbc.train, or set network.two_labels=false.",
                code="two_labels_unsupported",
            )
        y = column_or_1d(y)
        check_classification_targets(y)
        dataset = _load_samples(X, config.data.with_columns)
        patients = np.arange(len(y)) if groups is None else pd.factorize(column_or_1d(groups))[0]
        if not len(dataset.cases) == len(y) == len(patients) or patients.min() < 0:
            raise InputError(
                f"X, y and groups have {len(dataset.cases)} images, {len(y)} labels and "
                f"{np.sum(patients >= 0)} groups. Pass one label and one group for each image.",
                code="sample_count_mismatch",
            )
        self.classes_, labels = np.unique(y, return_inverse=True)
        targets = _build_targets(labels, [str(name) for name in self.classes_], config)
        covariates = get_covariates(dataset, config.data.with_columns)
        self.model_ = fit_model(
            dataset.image_refs, targets, patients, config, covariates=covariates
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict a class for every image with the model's decision threshold.

        Unlike `Model.predict`, this also assigns a class to an out-of-distribution image.

        Args:
            X: n images, as in `fit`.

        Returns:
            The predicted labels [n], from `classes_`.

        Example:
            >>> classifier.predict(["a.png", "b.png"])  # doctest: +SKIP
            array(['benign', 'malignant'], dtype='<U9')
        """
        scores = self._score_samples(X)
        predicted = decide(scores.log_probabilities[:, -1], scores.threshold, 0).predicted
        return self.classes_[self._model_class_indices.argsort()[predicted]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute the calibrated class probabilities.

        Args:
            X: n images, as in `fit`.

        Returns:
            The probabilities [n, classes], in the order of `classes_`.

        Example:
            >>> classifier.predict_proba(["a.png"]).shape  # doctest: +SKIP
            (1, 2)
        """
        return np.exp(self._score_samples(X).log_probabilities[:, -1, self._model_class_indices])

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the decision values, in scikit-learn's convention.

        Args:
            X: n images, as in `fit`.

        Returns:
            With two classes, the log-odds [n] of `classes_[1]`, shifted so that the decision
            threshold is 0. With more, the log-probabilities [n, classes].

        Example:
            >>> classifier.decision_function(["a.png", "b.png"]) > 0  # doctest: +SKIP
            array([False,  True])
        """
        scores = self._score_samples(X)
        log_probs = scores.log_probabilities[:, -1]
        if len(self.classes_) > 2:
            return log_probs[:, self._model_class_indices]
        margins = to_log_odds(log_probs) - scores.threshold
        return margins if self._model_class_indices[1] else -margins

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.string = True
        return tags

    @property
    def _model_class_indices(self) -> np.ndarray:
        """The index in `model_.classes` of each label in `classes_`."""
        return pd.Index(self.model_.classes).get_indexer([str(name) for name in self.classes_])

    @apply_library_settings()
    def _score_samples(self, X: Any) -> Scores:
        check_is_fitted(self)
        dataset = _load_samples(X, self.model_.config.data.with_columns)
        scores, _ = self.model_.score_dataset(dataset)
        return scores


def _build_targets(labels: np.ndarray, class_names: list[str], config: Config) -> pd.Categorical:
    """Return `labels`, which index `class_names`, as categories with the positive class last."""
    if len(class_names) < 2:
        raise InputError(
            f"y has only one class, '{class_names[0]}', and training requires at least two.",
            code="too_few_classes",
        )
    positive = config.data.positive or (find_diseased_classes(class_names) or class_names)[-1]
    if positive not in class_names:
        raise InputError(
            f"data.positive is '{positive}', which is not a class in y. "
            + format_suggestion(positive, class_names),
            code="unknown_class",
        )
    order = sorted(class_names, key=lambda name: name == positive)
    return pd.Categorical.from_codes(labels, class_names).reorder_categories(order)


def _load_samples(X: Any, clinical_columns: Sequence[str]) -> Dataset:
    """Return a data set with one case per row of X, and the covariates `clinical_columns`."""
    if not clinical_columns:
        return _load_images(X)
    keys = {normalize_column_name(name) for name in clinical_columns}
    image_columns = [
        name for name in getattr(X, "columns", ()) if normalize_column_name(str(name)) not in keys
    ]
    if len(image_columns) != 1 or len(X.columns) != len(keys) + 1:
        raise InputError(
            f"X must be a data frame of {format_truncated_list(clinical_columns)} and one column "
            "of images, because data.with_columns names those covariates, but got "
            f"{type(X).__name__} with {len(getattr(X, 'columns', ()))} named columns.",
            code="invalid_sample_columns",
        )
    ids = [f"row {index}" for index in X.index]
    dataset = _load_images(X[image_columns[0]]).assign(id=ids)
    return add_covariates(dataset, normalize_covariate_input(clinical_columns, X, ids))


def _load_images(X: Any) -> Dataset:
    """Return a data set with one image for each item of X, or for each row of a single column."""
    if getattr(X, "ndim", 0) == 2 and X.shape[1] == 1:
        X = column_or_1d(X)
    if isinstance(X, str | bytes) or not isinstance(X, Iterable) or getattr(X, "ndim", 0) == 2:
        raise InputError(
            "X must list images (paths, or arrays [H, W] or [H, W, 3]), but got "
            f"{type(X).__name__} of shape {getattr(X, 'shape', ())}. Wrap a single image in a "
            "list.",
            code="invalid_source_type",
        )
    items = list(X)
    dataset = load_dataset(items, DataOptions(laterality_column="none"), spec=InputSpec())
    if len(dataset.cases) != len(items):
        raise InputError(
            f"X has {len(items)} items but {len(dataset.cases)} images. Each item must be one "
            "image with its channels last, not a directory or a multi-frame file.",
            code="sample_count_mismatch",
        )
    return dataset
