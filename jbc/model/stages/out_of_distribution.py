"""Out-of-distribution detection: predict no class for a case far from the training data.

A head's confidence cannot detect such a case, because confidence grows with the distance from the
training data. If the model has a robust branch, a case from another site is flagged only if the
robust features are also out of distribution.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

import numpy as np

from jbc.classifiers.scaling import Scaling
from jbc.encoders.feature_set import FEATURES, FeatureSet
from jbc.encoders.robust import POOLED, SCALE
from jbc.errors import InputError
from jbc.model.branch_scores import BranchScores
from jbc.model.context import FitContext
from jbc.model.encoder_shift import EncoderShiftCheck
from jbc.model.stages.base import ScoreStage

APPEARANCE = "appearance.statistics"
"""The name of the array [n, statistics] of each image's colour and contrast statistics.

The statistics are scaled so that a difference of 1 is clearly visible.
"""
_COLOURFULNESS_COLUMN, _CONTRAST_COLUMN = 0, 4
_APPEARANCE_MARGIN = 0.7
_TAIL_FRACTION = 0.01
# The margin and the minimum of the distance limit. New patients lie further from the training mean
# than training patients do, especially if the training set is small.
_LIMIT_FACTOR, _MIN_LIMIT = 1.15, 1.75
# The robust limit has no such factor, because it only clears cases that another check has flagged.
_MIN_ROBUST_LIMIT = 1.5
# The robust limit is divided by up to this factor for a case beyond the main limit. A mammogram is
# only just outside the distribution of ultrasound in the robust features, but far outside it in the
# residual features.
_MAX_TIGHTENING_FACTOR = 1.15
# A calibration case beyond this multiple of the median distance does not widen the limit.
_OUTLIER_FACTOR = 1.75
# A small calibration sample rarely includes the tail of its distribution, so the tail is estimated
# at this many standard deviations.
_TAIL_STD_COUNT = 2.5
_MAX_INSTANCES_PER_BAG, _MAX_FITTED_INSTANCES = 16, 2**13
CheckT = TypeVar("CheckT")


@dataclass(frozen=True)
class DistanceCheck:
    """An upper limit on the root mean square of a case's standardised features."""

    scaling: Scaling
    limit: float

    def compute_distance(self, features: FeatureSet) -> np.ndarray:
        """Return the distance [n] of each case from the training mean."""
        return _compute_distance(self.scaling, features)


@dataclass(frozen=True)
class AppearanceRange:
    """The accepted range of each column of `APPEARANCE`."""

    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class OutOfDistributionStage(ScoreStage):
    """Flags out-of-distribution cases by up to four checks. A check without input data is None."""

    name = "out_of_distribution"

    distance: DistanceCheck | None = None
    robust_distance: DistanceCheck | None = None
    appearance: AppearanceRange | None = None
    encoder_shift: EncoderShiftCheck | None = None

    @classmethod
    def fit(cls, scores: BranchScores, context: FitContext) -> tuple[Self, BranchScores]:
        cases = context.development.cases
        return cls.from_training_data(cases.features, cases.labels), scores

    @classmethod
    def from_training_data(cls, features: FeatureSet, labels: np.ndarray) -> Self:
        """Return checks fitted to the encoder outputs `features` of cases with `labels` [n]."""
        max_count = _MAX_FITTED_INSTANCES // len(features)
        instances, count = _sample_instances(features, frozenset(features.vector_names), max_count)
        labels = labels.repeat(count)
        return cls(
            _fit_distance_check(instances, labels),
            _fit_if_encoded(POOLED, instances, partial(_fit_robust_check, labels=labels)),
            _fit_if_encoded(APPEARANCE, instances, _fit_appearance_range),
            EncoderShiftCheck.fit(features),
        )

    def detect_out_of_distribution(
        self, features: FeatureSet, is_encoder_verified: bool = False
    ) -> np.ndarray:
        """Return a mask [n] of the out-of-distribution cases.

        A bag is flagged if at least half of the sampled instances are outliers, or if the
        encoder-shift check flags the bag's mean.
        """
        names = self.get_required_features()
        instances, count = _sample_instances(features, names, _MAX_INSTANCES_PER_BAG)
        is_flagged = self._detect_outliers(instances).reshape(-1, count).mean(1) >= 0.5
        # With a verified encoder, any shift is due to the site, which the other checks assess.
        if self.encoder_shift and not is_encoder_verified:
            is_flagged |= self.encoder_shift.detect(features)
        return is_flagged

    def get_required_features(self) -> frozenset[str]:
        names = {APPEARANCE}
        for check in (self.distance, self.robust_distance):
            if check:
                names.update(check.scaling.layout)
        return frozenset(names)

    def widen(self, features: FeatureSet) -> Self:
        """Return checks that also accept cases like `features`, a small sample from a new site.

        Outliers within the sample do not widen the checks.
        """
        encoder_shift = self.encoder_shift.widen(features) if self.encoder_shift else None
        max_count = _MAX_FITTED_INSTANCES // len(features)
        instances, _ = _sample_instances(features, self.get_required_features(), max_count)
        is_valid = ~self._detect_invalid_images(instances)
        if is_valid.mean() < 0.5:
            raise InputError(
                f"{1 - is_valid.mean():.0%} of the calibration images are blank, or are greyscale "
                "while the model was trained on colour, but the limit is 50%. Calibration "
                "cannot adapt a model to another image type. Train a new model on these "
                "images.",
                code="invalid_calibration_images",
            )
        instances = instances.take(is_valid)
        distance, appearance = self.distance, self.appearance
        if distance:
            distances = distance.compute_distance(instances)
            is_inlier = distances <= _OUTLIER_FACTOR * np.median(distances)
            distances, instances = distances[is_inlier], instances.take(is_inlier)
            tail = max(distances.max(), distances.mean() + _TAIL_STD_COUNT * distances.std())
            distance = replace(distance, limit=max(distance.limit, float(_LIMIT_FACTOR * tail)))
        if appearance:
            appearance = AppearanceRange(
                np.minimum(appearance.low, instances[APPEARANCE].min(0) - _APPEARANCE_MARGIN),
                np.maximum(appearance.high, instances[APPEARANCE].max(0) + _APPEARANCE_MARGIN),
            )
        return replace(self, distance=distance, appearance=appearance, encoder_shift=encoder_shift)

    def _detect_outliers(self, instances: FeatureSet) -> np.ndarray:
        """Return a mask [n] of the `instances` that the distance and appearance checks flag."""
        limit_ratio = np.zeros(len(instances))
        if self.distance:
            limit_ratio = self.distance.compute_distance(instances) / self.distance.limit
        is_flagged = limit_ratio > 1
        if self.appearance:
            is_flagged |= self._detect_low_statistics(self.appearance, instances).any(1)
            is_flagged |= (instances[APPEARANCE] > self.appearance.high).any(1)
        if self.robust_distance:
            limit = self.robust_distance.limit / limit_ratio.clip(1, _MAX_TIGHTENING_FACTOR)
            is_distant = self.robust_distance.compute_distance(instances) > limit
            is_flagged &= is_distant | self._detect_invalid_images(instances)
        return is_flagged

    def _detect_low_statistics(
        self, appearance: AppearanceRange, instances: FeatureSet
    ) -> np.ndarray:
        """Return a mask [n, statistics] of the values below the range of `appearance`."""
        is_low = instances[APPEARANCE] < appearance.low
        if self.robust_distance and SCALE not in instances:
            # These images are not tissue, and only some scanners tint their output.
            is_low[:, _COLOURFULNESS_COLUMN] = False
        return is_low

    def _detect_invalid_images(self, instances: FeatureSet) -> np.ndarray:
        """Return a mask [n] of blank images and greyscale tissue, which are invalid at any site."""
        if not self.appearance:
            return np.zeros(len(instances), bool)
        columns = [_CONTRAST_COLUMN]
        if self.robust_distance:
            columns.append(_COLOURFULNESS_COLUMN)
        is_low = self._detect_low_statistics(self.appearance, instances)
        return np.logical_or.reduce(is_low[:, columns], axis=1)


def _fit_if_encoded(
    name: str, instances: FeatureSet, fit: Callable[[FeatureSet], CheckT]
) -> CheckT | None:
    """Return `fit(instances)`, or None if no encoder produced the array `name`."""
    return fit(instances) if name in instances else None


def _fit_distance_check(instances: FeatureSet, labels: np.ndarray) -> DistanceCheck | None:
    """Return a `DistanceCheck` of the trunk embeddings, or without a trunk the named features."""
    # Texture features have heavier tails than the channels of a frozen trunk.
    names = [name for name in instances.vector_names if name != FEATURES] or instances.vector_names
    if not names:
        return None
    scaling = Scaling.fit(instances.select(names))
    limit = _LIMIT_FACTOR * _compute_tail_distance(scaling, instances, labels)
    return DistanceCheck(scaling, max(float(limit), _MIN_LIMIT))


def _fit_robust_check(instances: FeatureSet, labels: np.ndarray) -> DistanceCheck:
    """Return a `DistanceCheck` fitted to the robust encoder's pooled embedding."""
    _, mean, scale = Scaling.fit(FeatureSet.from_table(instances[POOLED]))
    scaling = Scaling.from_layout({POOLED: slice(0, len(mean))}, mean, scale)
    limit = _compute_tail_distance(scaling, instances, labels)
    return DistanceCheck(scaling, max(float(limit), _MIN_ROBUST_LIMIT))


def _fit_appearance_range(instances: FeatureSet) -> AppearanceRange:
    low, high = np.quantile(instances[APPEARANCE], [_TAIL_FRACTION, 1 - _TAIL_FRACTION], axis=0)
    return AppearanceRange(low - _APPEARANCE_MARGIN, high + _APPEARANCE_MARGIN)


def _sample_instances(
    features: FeatureSet, names: frozenset[str], max_count: int
) -> tuple[FeatureSet, int]:
    """Sample equally many instances, at most `max_count`, from each bag in `features`.

    Return the instances as rows, and the row count per bag. Bags are checked by their instances,
    because the variance of a bag's mean depends on the bag's size.
    """
    if not features.ragged:
        return features, 1
    checked_features = features.select({*names, POOLED, SCALE, APPEARANCE})
    return checked_features.sample_instances(min(max(max_count, 1), _MAX_INSTANCES_PER_BAG))


def _compute_tail_distance(scaling: Scaling, instances: FeatureSet, labels: np.ndarray) -> float:
    """Return the maximum over classes of the 99th percentile of the distances of `instances`.

    The percentile is per class, because a rare class may lie entirely in the overall tail.
    """
    distances = _compute_distance(scaling, instances)
    return max(
        np.quantile(distances[labels == label], 1 - _TAIL_FRACTION) for label in np.unique(labels)
    )


def _compute_distance(scaling: Scaling, features: FeatureSet) -> np.ndarray:
    return np.sqrt(np.mean(scaling.apply(features) ** 2, axis=1))
