"""Cross-validated linear probes, which score each encoder for the search of `--target views`.

The residual branch's encoders are validated on the original images, and the robust branch's on
copies with a simulated domain shift. If a model has one branch, that branch gets both validations.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jbc.classifiers.cases import Cases
from jbc.config.resolved import ResolvedConfig
from jbc.encoders.domain_shift import DomainShift, encode_shifted_images
from jbc.encoders.extractor import Extractor, get_encoder_name
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import POOLED
from jbc.io.images import ImageRef
from jbc.model.linear_models import StainProjection, fit_ridge
from jbc.model.stages.stain_projection import fit_ridge_inputs, get_robust_l2
from jbc.selection.encoder_subsets import ValidationSet

_MAX_SHIFTED_IMAGES = 256
_MAX_SITE_FOLDS = 5
# With this penalty, ridge regression's logits approximate those of the head's logistic regression.
_RESIDUAL_L2 = 0.002


class FoldMasks(NamedTuple):
    """The training and validation masks [folds, n] of a cross-validation.

    A fold may use a row for neither training nor validation.
    """

    training: np.ndarray
    validation: np.ndarray

    @classmethod
    def from_training_masks(cls, training: np.ndarray) -> Self:
        """Return masks in which each fold validates on every row that is False in `training`."""
        return cls(training, ~training)


class _Probe(NamedTuple):
    """The input projection and the relative penalty of one feature array's ridge regression."""

    projection: StainProjection
    l2: float


@dataclass(frozen=True)
class EncoderProbes:
    """One ridge regression for each feature array of `cases`, in each of `folds`."""

    cases: Cases
    folds: FoldMasks
    config: ResolvedConfig
    residual_names: tuple[str, ...]
    """The names of the residual branch's feature arrays."""

    def validate_original(self) -> ValidationSet:
        """Return the out-of-fold logits of the original images."""
        robust_probes = self._robust_probes if self.config.robust.alone else {}
        rows = self._validation_rows
        probes = robust_probes or self._residual_probes
        return self._validate(probes, self.cases.features.take(rows), rows)

    def validate_shifted(
        self,
        extractor: Extractor,
        images: Sequence[ImageRef],
        shift: DomainShift,
        rng: np.random.Generator,
    ) -> ValidationSet:
        """Return the out-of-fold logits of a sample of the cases' `images` under `shift`."""
        probes, rows = self._robust_probes or self._residual_probes, self._validation_rows
        labels, groups = self.cases.labels[rows], self.cases.groups[rows]
        rows = rows[sample_balanced_rows(labels, groups, _MAX_SHIFTED_IMAGES, rng)]
        sample = [images[row] for row in rows]
        features = encode_shifted_images(extractor.select_encoders(probes), sample, shift)
        return self._validate(probes, features, rows)

    @property
    def _validation_rows(self) -> np.ndarray:
        return np.flatnonzero(self.folds.validation.any(axis=0))

    @cached_property
    def _residual_probes(self) -> dict[str, _Probe]:
        return {
            name: _Probe(StainProjection.fit(self.cases.features[name]), _RESIDUAL_L2)
            for name in self.residual_names
        }

    @cached_property
    def _robust_probes(self) -> dict[str, _Probe]:
        options = self.config.robust
        inputs = fit_ridge_inputs(self.cases.features, POOLED, options.directions)
        l2 = get_robust_l2(options, POOLED)
        return {name: _Probe(ridge_input.projection, l2) for name, ridge_input in inputs.items()}

    def _validate(
        self, probes: Mapping[str, _Probe], features: FeatureSet, rows: np.ndarray
    ) -> ValidationSet:
        """Return each encoder's out-of-fold logits for the cases at `rows`.

        `features` has the same `rows`, and `probes` has one entry per array. The logits of
        one encoder's arrays are averaged.
        """
        logits = defaultdict(list)
        for name, probe in probes.items():
            array_logits = self._predict_out_of_fold(name, probe, features[name], rows)
            logits[get_encoder_name(name)].append(array_logits)
        weights = self._compute_weights(np.isin(np.arange(len(self.cases)), rows))[rows]
        return ValidationSet(
            {encoder: np.mean(arrays, axis=0) for encoder, arrays in logits.items()},
            self.cases.labels[rows],
            weights / weights.sum(),
            self.cases.groups[rows],
        )

    def _predict_out_of_fold(
        self, name: str, probe: _Probe, queries: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return centred logits for `queries` [m, D], from the folds that hold out `rows` [m]."""
        class_count = self.cases.classes
        vectors = probe.projection.apply(self.cases.features[name])
        queries = probe.projection.apply(queries)
        targets = np.eye(class_count)[self.cases.labels] - 1 / class_count
        logits = np.zeros((len(queries), class_count))
        for training_mask, validation_mask in zip(*self.folds, strict=True):
            is_held_out = validation_mask[rows]
            if is_held_out.any():
                weights = self._compute_weights(training_mask)
                kernel, bias = fit_ridge(vectors, targets, weights, probe.l2)
                logits[is_held_out] = queries[is_held_out] @ kernel + bias
        return logits

    def _compute_weights(self, mask: np.ndarray) -> np.ndarray:
        """Return class-balanced weights [n] that are 0 outside `mask`."""
        return self.cases.compute_weights(mask, self.config.training.patient_balance)[:, -1]


def sample_balanced_rows(
    labels: np.ndarray, groups: np.ndarray, max_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return up to `max_count` sorted row indices, sampled round-robin by class and group."""
    rows = pd.DataFrame({"label": labels, "group": groups}).iloc[rng.permutation(len(labels))]
    for columns in (["label", "group"], ["label"]):
        rows = rows.iloc[np.argsort(rows.groupby(columns).cumcount().to_numpy(), kind="stable")]
    return np.sort(rows.index[:max_count])


def build_site_folds(
    labels: np.ndarray, groups: np.ndarray, sites: ArrayLike | None
) -> FoldMasks | None:
    """Return cross-validation masks in which each fold holds out entire `sites`.

    Return None if any case's site is unknown, or if some class would never be validated.
    """
    if sites is None:
        return None
    site_names, site_indices = np.unique(np.asarray(sites, str), return_inverse=True)
    if "" in site_names:
        return None
    fold_indices = site_indices % _MAX_SITE_FOLDS
    validation = fold_indices == np.unique(fold_indices)[:, None]
    training = np.array([~np.isin(groups, groups[mask]) for mask in validation])
    has_all_classes = [set(labels[mask]) == set(labels) for mask in training]
    folds = FoldMasks(training[has_all_classes], validation[has_all_classes])
    return folds if set(labels[folds.validation.any(axis=0)]) == set(labels) else None
