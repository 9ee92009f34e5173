"""The sampling, site folds and linear probes that score encoders."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from jbc.classifiers.cases import Cases
from jbc.config.schema import Config
from jbc.encoders.feature_set import FeatureSet
from jbc.model.encoder_probes import (
    EncoderProbes,
    FoldMasks,
    build_site_folds,
    sample_balanced_rows,
)


def test_sample_balanced_rows_includes_rare_class_and_every_group():
    labels = (np.arange(8000) < 30).astype(int)
    groups = np.minimum(np.arange(8000) // 10, 99)
    rows = sample_balanced_rows(labels, groups, 400, np.random.default_rng(0))
    assert (len(set(rows)), labels[rows].sum(), len(set(groups[rows]))) == (400, 30, 100)
    assert np.bincount(groups[rows])[3:].max() == 4


def test_build_site_folds_holds_out_whole_sites_and_their_patients():
    labels, groups, sites = np.arange(12) % 2, np.arange(12), np.repeat(["a", "b", "c"], 4)
    groups[4] = 0
    training, validation = build_site_folds(labels, groups, sites)
    assert [set(sites[mask]) for mask in validation] == [{"a"}, {"b"}, {"c"}]
    assert np.flatnonzero(~training[0]).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "sites",
    [["a", "b"] * 6, ["a"] * 12, [""] + ["a"] * 5 + ["b"] * 6],
    ids=["sites are classes", "one site", "unknown site"],
)
def test_build_site_folds_rejects_unusable_sites(sites):
    assert build_site_folds(np.arange(12) % 2, np.arange(12), np.array(sites)) is None


def test_validate_original_scores_each_encoder_out_of_fold():
    rng, rows = np.random.default_rng(0), np.arange(120)
    labels = rows % 2
    # With more columns than rows, in-sample logits would separate the classes even on noise.
    arrays = {
        "view1": rng.normal(2.0 * labels[:, None], size=(120, 4)).astype(np.float32),
        "view2": rng.normal(size=(120, 200)).astype(np.float32),
    }
    cases = Cases(FeatureSet.from_arrays(arrays), labels[:, None], rows, rows, 2)
    folds = FoldMasks.from_training_masks(rows % 3 != np.arange(3)[:, None])
    logits = EncoderProbes(cases, folds, Config(), tuple(arrays)).validate_original().logits
    assert roc_auc_score(labels, logits["view1"][:, 1]) > 0.95
    assert roc_auc_score(labels, logits["view2"][:, 1]) < 0.7
