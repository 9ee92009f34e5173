"""Fit the candidate poolings, and select a more complex pooling only if significantly better."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jbc.classifiers.cases import MIN_LOSS_GAIN, TEMPERATURES, InnerFolds, ValidationScores
from jbc.classifiers.decision import normalise_log_probs
from jbc.classifiers.head import Report
from jbc.config.bags import BagOptions
from jbc.encoders.feature_set import FEATURES, FeatureSet
from jbc.model.linear_models import RidgeEnsemble, RidgeInput, StainProjection
from jbc.model.mil import top_k
from jbc.model.mil.attention import fit_attention
from jbc.model.mil.pooled import Pooling, summarise_bag
from jbc.model.mil.sample import FitProjection, InstanceSample, iterate_bags

# The candidate ridge penalties for the bag means, and the fixed ridge penalty for bag scores.
_MEAN_PENALTIES, _SCORE_PENALTY = (0.001, 0.01, 0.1), 0.01
# A more complex pooling must lower the validation log-loss, summed over patients, by this margin,
# which offsets selection bias.
_SELECTION_MARGIN_NATS = 4


class PoolingChoice(NamedTuple):
    """The chosen pooling, fitted to all bags."""

    pooling: Pooling
    scores: np.ndarray | None
    """The out-of-fold bag scores [n, 2 * classes], or None for mean pooling."""
    report: Report


class _Candidate(NamedTuple):
    """A fitted pooling, and the validation scores of a ridge model on the pooled vectors."""

    pooling: Pooling
    scores: np.ndarray | None
    validation: ValidationScores

    @property
    def loss(self) -> float:
        return float(self.validation.loss[0])


def choose_pooling(
    folds: InnerFolds,
    names: Sequence[str],
    options: BagOptions,
    rng: np.random.Generator,
    fit_projection: FitProjection = StainProjection.fit,
) -> PoolingChoice:
    """Select the pooling of the arrays `names` by validation loss on the last target column."""
    cases = replace(folds.cases, targets=folds.cases.targets[:, -1:])
    folds = replace(folds, cases=cases)
    fitter = _PoolingFitter(folds, names, options, rng, fit_projection)
    fit_by_kind = {
        "mean": fitter.fit_mean,
        "top-k": fitter.fit_top_k,
        "attention": fitter.fit_attention,
    }
    simplest_kind, *other_kinds = fit_by_kind if options.pooling == "auto" else [options.pooling]
    min_gain = max(MIN_LOSS_GAIN, _SELECTION_MARGIN_NATS / len(np.unique(cases.groups)))

    best = fit_by_kind[simplest_kind]()
    losses = {simplest_kind: best.loss}
    for kind in other_kinds:
        if best.loss <= min_gain or cases.features.sizes.max() == 1:
            break
        candidate = fit_by_kind[kind]()
        losses[kind] = candidate.loss
        is_lower = candidate.loss < best.loss - min_gain
        if is_lower and folds.is_significantly_better(candidate.validation, best.validation):
            best = candidate

    report: Report = {"kind": best.pooling.kind, "losses": losses}
    if best.pooling.top_k:
        report["top"] = best.pooling.top_k.fraction
    return PoolingChoice(best.pooling, best.scores, report)


@dataclass(frozen=True)
class _PoolingFitter:
    """Fits each kind of pooling. The fields are the arguments of `choose_pooling`."""

    folds: InnerFolds
    names: Sequence[str]
    options: BagOptions
    rng: np.random.Generator
    fit_projection: FitProjection

    def fit_mean(self) -> _Candidate:
        """Return the mean-pooling candidate, evaluated with the best of several ridge penalties."""
        means = np.hstack([self.folds.cases.features[name] for name in self.names])
        projection = self.fit_projection(means)
        candidates = [
            _Candidate(Pooling(self._layout), None, self._evaluate(means, projection, penalty))
            for penalty in _MEAN_PENALTIES
        ]
        return min(candidates, key=lambda candidate: candidate.loss)

    def fit_top_k(self) -> _Candidate:
        """Return the fitted top-k pooling candidate. k is selected unless `bags.top` sets it."""
        whitening, contrasts = self._sample.whitening, self._compute_contrasts()
        directions = top_k.fit_directions(self._sample, contrasts)
        if not self._sample.is_complete:
            directions = top_k.refine_directions(self._read_bags, whitening, directions, contrasts)
        affine_maps = [whitening.compose(kernel) for kernel in np.moveaxis(directions, 1, 0)]

        fractions = [self.options.top] if self.options.top else top_k.FRACTIONS
        bag_scores: dict[float, list[np.ndarray]] = {fraction: [] for fraction in fractions}
        for bag, fold in zip(self._read_bags(), self._scoring_folds, strict=True):
            kernel, bias = affine_maps[fold]
            scores = bag @ kernel + bias
            for fraction in fractions:
                weights = top_k.compute_top_k_weights(scores, fraction)
                bag_scores[fraction].append(summarise_bag(scores, weights))

        candidates = []
        for fraction in fractions:
            scorer = top_k.TopKScorer(*affine_maps[-1], whitening.mean, fraction)
            pooling = Pooling(self._layout, top_k=scorer)
            candidates.append(self._build_candidate(pooling, np.array(bag_scores[fraction])))
        return min(candidates, key=lambda candidate: candidate.loss)

    def fit_attention(self) -> _Candidate:
        """Train gated attention pooling, and return the resulting candidate."""
        scorers = fit_attention(self._sample, self._targets, self.options, self.rng)
        bag_scores = [
            summarise_bag(*scorers[fold].score_instances(bag))
            for bag, fold in zip(self._read_bags(), self._scoring_folds, strict=True)
        ]
        pooling = Pooling(self._layout, attention=scorers[-1])
        return self._build_candidate(pooling, np.array(bag_scores))

    @cached_property
    def _layout(self) -> dict[str, np.ndarray]:
        """The start and stop column of each input array in the concatenated instances."""
        features = self.folds.cases.features
        widths = [features.get_instances(name).means.shape[1] for name in self.names]
        bounds = np.cumsum([0, *widths])
        return {name: bounds[index : index + 2] for index, name in enumerate(self.names)}

    @cached_property
    def _sample(self) -> InstanceSample:
        features = self.folds.cases.features
        return InstanceSample.draw(features, self.names, self.rng, self.fit_projection)

    @cached_property
    def _scoring_folds(self) -> np.ndarray:
        """The index [n] of the fold that holds out each bag, or -1 (the last fold) if none does."""
        training_mask = self.folds.training_mask
        return np.where(training_mask.all(0), -1, training_mask.argmin(0))

    @cached_property
    def _targets(self) -> np.ndarray:
        """One-hot labels [n, folds, classes], multiplied by each bag's weight in each fold."""
        one_hot = self.folds.cases.labels[:, None] == np.arange(self.folds.cases.classes)
        return self.folds.weights.transpose(1, 0, 2) * one_hot[:, None]

    def _read_bags(self) -> Iterator[np.ndarray]:
        return iterate_bags(self.folds.cases.features, self.names)

    def _compute_contrasts(self) -> np.ndarray:
        """Return the one-vs-rest weights [n, folds, classes] for `top_k.fit_directions`."""
        sizes = self._sample.sizes
        # A small bag has few top instances, so their mean is noisy and gets less weight.
        reliability = (sizes / (sizes + np.median(sizes))).astype(np.float32)
        in_class = self._targets * reliability[:, None, None]
        out_of_class = in_class.sum(-1, keepdims=True) - in_class
        contrasts = in_class / in_class.sum(0).clip(1e-9)
        contrasts -= out_of_class / out_of_class.sum(0).clip(1e-9)
        return contrasts * in_class.any(0)

    def _build_candidate(self, pooling: Pooling, bag_scores: np.ndarray) -> _Candidate:
        validation = self._evaluate(bag_scores, StainProjection.fit(bag_scores), _SCORE_PENALTY)
        return _Candidate(pooling, bag_scores, validation)

    def _evaluate(
        self, vectors: np.ndarray, projection: StainProjection, penalty: float
    ) -> ValidationScores:
        """Return the validation scores of ridge on `vectors` [n, D], a fast proxy for the head."""
        cases = replace(self.folds.cases, features=FeatureSet.from_table(vectors))
        ensemble = RidgeEnsemble({FEATURES: RidgeInput(projection, 1)}, penalty)
        _, log_probs = ensemble.fit(replace(self.folds, cases=cases))
        tempered = normalise_log_probs(log_probs[:, None] / TEMPERATURES[:, None, None, None])
        return self.folds.evaluate(tempered[None])
