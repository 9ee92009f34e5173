"""Multiple-instance pooling, on synthetic bags in which the informative instances are known."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from jbc.attribution.instance_model import to_instance_model
from jbc.classifiers.calibration import Population
from jbc.classifiers.cases import Cases, InnerFolds
from jbc.classifiers.decision import to_log_odds
from jbc.classifiers.head import build_cross_validation_mask
from jbc.classifiers.scaling import Scaling
from jbc.config.bags import BagOptions
from jbc.config.schema import Config
from jbc.encoders.feature_set import FeatureSet
from jbc.model.context import DevelopmentSet
from jbc.model.fold import fit_fold
from jbc.model.heads import build_head
from jbc.model.instances import compute_instance_attributions
from jbc.model.mil import attention, sample, top_k
from jbc.model.mil.choice import choose_pooling
from jbc.model.mil.pooled import POOLED_SCORES, ROBUST_POOLED_SCORES, summarise_bag
from jbc.model.model import Model
from jbc.model.stages.mil_pooling import MilPoolingStage
from jbc.runtime.ragged import RaggedArray
from tools.generators.synthetic_bags import BagGenerator

SPARSE_BAGS = BagGenerator(bag_count=100, dimension=32, median_size=100)
TRAINING_ROWS, TEST_ROWS = np.arange(60), np.arange(60, 100)


def build_features(bags, names=("view1",)):
    return FeatureSet.from_arrays(dict.fromkeys(names, RaggedArray.from_bags(bags)))


def build_cases(bags, labels, names=("view1",)):
    patients, targets = np.arange(len(bags)), np.array(labels)[:, None]
    return Cases(build_features(bags, names), targets, patients, patients, max(labels) + 1)


def run_pooling_search(cases, **options):
    rng = np.random.default_rng(0)
    training_mask = build_cross_validation_mask(cases, 5, rng)
    folds = InnerFolds(cases, Scaling(), training_mask, training_mask[:, :0], 0, jax.random.key(0))
    return choose_pooling(folds, ["view1"], BagOptions(**options), rng)


def fit_model(cases, values=None):
    """Return a model fitted on `TRAINING_ROWS` with the config `values`, and its report."""
    config = Config().with_values({"classifier.kind": "lda", "bags.steps": 20} | (values or {}))
    population = Population.from_cases(cases, np.arange(cases.classes) > 0, config.decision)
    validation_mask = np.zeros(len(TRAINING_ROWS), bool)
    development = DevelopmentSet(cases.take(TRAINING_ROWS), validation_mask, (), population)
    fold, report = fit_fold(development, build_head(config), config, jax.random.key(0))
    return Model(config, tuple("abc"[: cases.classes]), (), False, (), (fold,), population), report


@pytest.mark.parametrize("class_count", [2, 3])
def test_top_k_is_chosen_for_sparse_signal_and_ranks_informative_instances_first(class_count):
    cases = build_cases(
        *zip(*replace(SPARSE_BAGS, class_count=class_count).generate_bags(), strict=True)
    )
    model, report = fit_model(cases)
    assert report["pooling"]["bag"]["kind"] == "top-k"
    test_cases = cases.take(TEST_ROWS)
    scores = model.score(test_cases.features)
    log_probs = scores.log_probabilities[:, 0]
    for label in range(1, class_count):
        assert roc_auc_score(test_cases.labels == label, log_probs[:, label]) > 0.95
    assert not scores.unfamiliar.any()

    attributions = compute_instance_attributions(model, test_cases.features)
    totals = [attribution.contributions.sum() for attribution in attributions]
    np.testing.assert_allclose(totals, to_log_odds(log_probs), atol=1e-3)
    # The informative instances are the first 2% of a bag.
    is_top_informative = [
        attribution.log_odds.argmax() < max(1, len(attribution.log_odds) / 40)
        for attribution, label in zip(attributions, test_cases.labels, strict=True)
        if label == class_count - 1
    ]
    assert np.mean(is_top_informative) > 0.8


def test_instance_model_matches_instance_attributions():
    bags, labels = zip(*SPARSE_BAGS.generate_bags(), strict=True)
    values = {"classifier.kind": "network", "training.epochs": 0, "network.fuzzy": False}
    model, _ = fit_model(build_cases(bags, labels), values | {"bags.pooling": "top-k"})
    (attribution,) = compute_instance_attributions(model, build_features(bags[-1:]))
    scores = to_instance_model(model).score(FeatureSet.from_arrays({"view1": bags[-1]}))
    # The two differ by a constant from the bag's mean, and wherever a score is clipped.
    offsets = to_log_odds(scores.log_probabilities[:, 0]) - attribution.log_odds
    assert np.mean(abs(offsets - np.median(offsets)) < 1e-3) > 0.8
    assert abs(np.median(offsets)) < 0.1 * np.ptp(attribution.log_odds)


def test_mean_is_chosen_for_diffuse_signal_and_accepts_single_instance_bag():
    bags, labels = zip(
        *replace(SPARSE_BAGS, signal_fraction=1, signal_norm=1.5).generate_bags(), strict=True
    )
    model, report = fit_model(build_cases(bags, labels))
    assert report["pooling"]["bag"]["kind"] == "mean"
    scores = model.score(build_features([bags[-1][:1], bags[-1] + 5]))
    assert scores.unfamiliar.tolist() == [False, True]
    (attribution,) = compute_instance_attributions(model, build_features(bags[-1:]))
    log_probs = model.score(FeatureSet.from_arrays({"view1": bags[-1]})).log_probabilities[:, 0]
    np.testing.assert_allclose(attribution.log_odds, to_log_odds(log_probs), atol=1e-4)


@pytest.mark.parametrize("pooling", ["top-k", "attention"])
def test_bag_scores_are_out_of_fold(pooling):
    """With few, wide bags of noise, any label leakage would separate the classes."""
    bags, labels = zip(
        *BagGenerator(
            bag_count=60, dimension=128, median_size=20, signal_norm=0, stain_std=1
        ).generate_bags(),
        strict=True,
    )
    cases = build_cases(bags, labels)
    choice = run_pooling_search(cases, pooling=pooling, steps=60)
    in_sample_auc = roc_auc_score(labels, choice.pooling.score_bags(cases.features)[:, 1])
    assert in_sample_auc > 0.8 > 0.68 > roc_auc_score(labels, choice.scores[:, 1])


def test_attention_concentrates_on_informative_instances():
    bags, labels = zip(
        *BagGenerator(bag_count=160, dimension=64, median_size=200).generate_bags(), strict=True
    )
    choice = run_pooling_search(build_cases(bags, labels), pooling="attention")
    assert roc_auc_score(labels, choice.scores[:, 1]) > 0.9
    informative_weights = []
    for bag in bags[1::2]:
        _, weights = choice.pooling.attention.score_instances(bag)
        # The informative instances are the first 2% of a positive bag.
        informative_weights.append(weights[: max(1, round(0.02 * len(bag)))].sum())
    assert np.median(informative_weights) > 0.2


def test_attention_batches_have_one_shape_and_never_split_a_bag():
    sizes = np.array([1, 3, 40, 256, 5000, 70, 2])
    rows = np.repeat(np.arange(7, dtype=np.float32), sizes)[:, None]
    instances = sample.InstanceSample(rows, sizes, None, True)
    targets = np.ones((7, 1, 2), np.float32)
    batches = list(attention._iterate_batches(instances, targets, 10, np.random.default_rng(0)))
    assert len({tuple(array.shape for array in batch) for batch in batches}) == 1
    for batch in batches:
        for index in np.flatnonzero(batch.targets[:, 0, 0]):
            (bag,) = set(batch.rows[batch.bag_indices == index, 0])
            assert np.sum(batch.bag_indices == index) == min(sizes[int(bag)], 256)


def test_top_k_uses_instances_outside_the_sample(monkeypatch):
    monkeypatch.setattr(sample, "_MAX_SAMPLE_VALUES", 60 * 80 * 32)
    bags, labels = zip(
        *replace(SPARSE_BAGS, bag_count=60, median_size=300, signal_norm=6).generate_bags(),
        strict=True,
    )
    choice = run_pooling_search(build_cases(bags, labels), pooling="top-k")
    assert roc_auc_score(labels, choice.scores[:, 1]) > 0.95


def test_robust_pooling_is_invariant_to_stain_direction(build_context):
    rng, labels, stain_axis = np.random.default_rng(0), [0, 1] * 20, np.ones(16) / 4
    bags = [rng.normal(size=(50, 16)) for _ in labels]
    for bag, label in zip(bags, labels, strict=True):
        bag[:2] += 8 * label * stain_axis
    cases = build_cases(bags, labels, ("view1", "robust.pooled", "robust.first"))
    restained = RaggedArray.from_bags(
        bag + np.outer(rng.normal(size=50), stain_axis) for bag in bags
    )
    features = FeatureSet.from_arrays({**cases.features.arrays, "restained.first": restained})
    context = build_context(replace(cases, features=features), {"bags.pooling": "top-k"})
    stage, context = MilPoolingStage.fit(context)
    assert roc_auc_score(labels, context.features[POOLED_SCORES][:, 1]) > 0.95
    assert roc_auc_score(labels, context.features[ROBUST_POOLED_SCORES][:, 1]) < 0.75
    kernel = stage.poolings[ROBUST_POOLED_SCORES].top_k.kernel
    np.testing.assert_allclose(stain_axis @ kernel, 0, atol=1e-3)


@pytest.mark.parametrize(("fraction", "count"), [(0.001, 1), (0.1, 5), (0.11, 6), (1, 50)])
def test_top_k_weights_average_the_k_highest_scores(fraction, count):
    scores = np.random.default_rng(0).normal(size=(50, 3))
    pooled = summarise_bag(scores, top_k.compute_top_k_weights(scores, fraction))[:3]
    np.testing.assert_allclose(pooled, np.sort(scores, 0)[-count:].mean(0), rtol=1e-5)


@pytest.mark.parametrize("max_total", [30, 500, 3000])
def test_compute_max_bag_size_is_largest_cap_within_total(max_total):
    sizes = np.random.default_rng(max_total).integers(1, 400, 30)
    max_size = sample.compute_max_bag_size(sizes, max_total)
    assert np.minimum(sizes, max_size).sum() <= max_total < np.minimum(sizes, max_size + 1).sum()
