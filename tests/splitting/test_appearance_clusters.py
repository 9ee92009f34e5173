import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jbc.data.dataset import Dataset
from jbc.data.duplicates import group_duplicates
from jbc.data.half_descriptors import compute_half_descriptors
from jbc.splitting import appearance_clusters
from jbc.splitting.appearance_clusters import assign_appearance_clusters
from jbc.splitting.splits import SplitOptions, split_patients


def cluster_cases(halves, labels, patients="", folds=5):
    labels = np.asarray(labels).astype(str)
    cases = pd.DataFrame({"label": labels, "patient": patients, "pixels": "", "signature": ""})
    dataset = Dataset("images", cases, classes=tuple(np.unique(labels)), half_descriptors=halves)
    return assign_appearance_clusters(group_duplicates(dataset), folds)


def generate_descriptors(true_patients, seed=0):
    """Return half descriptors in which four columns identify the patient, and twelve are noise."""
    rng = np.random.default_rng(seed)
    halves = rng.normal(size=(len(true_patients), 2, 16))
    halves[..., :4] = (
        0.03 * halves[..., :4] + rng.normal(size=(true_patients.max() + 1, 1, 4))[true_patients]
    )
    return halves.astype(np.float32)


@pytest.mark.parametrize("max_linkage_rows", [2000, 150])
def test_clusters_keep_patients_together_regardless_of_labels(monkeypatch, max_linkage_rows):
    monkeypatch.setattr(appearance_clusters, "_MAX_LINKAGE_ROWS", max_linkage_rows)
    true_patients = np.arange(600) % 30
    dataset, relabelled = (
        cluster_cases(generate_descriptors(true_patients), true_patients // n % 2) for n in (1, 15)
    )
    assert pd.crosstab(true_patients, dataset.groups).max(axis=1).sum() > 0.93 * 600
    assert dataset.cases["patient"].nunique() == 12
    assert dataset.cases["patient"].equals(relabelled.cases["patient"])
    assert (dataset.cases["own_patient"] == "").all()
    assert dataset.split_unit == "appearance clusters"


@pytest.mark.parametrize("seed", range(24))
def test_clusters_allow_splitting_small_rare_or_separated_classes(seed):
    rng = np.random.default_rng(seed)
    sizes, folds = rng.choice([10, 20, 150], rng.integers(2, 5)), int(rng.choice([1, 2, 5, 10]))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    # Each class has one to three clusters, or all images have one distribution, or all are equal.
    true_patients = 3 * labels + rng.integers(rng.integers(1, 4), size=len(labels))
    halves = [
        generate_descriptors(true_patients, seed),
        generate_descriptors(0 * true_patients, seed),
        0 * generate_descriptors(true_patients),
    ][seed % 3]
    dataset = cluster_cases(halves, labels, folds=folds)
    options = SplitOptions(folds=folds)
    for split in split_patients(labels, dataset.groups, dataset.classes, options, seed):
        assert {*labels[split.train]} == {*labels}
        assert len({*labels[split.test]}) > 1


@pytest.mark.parametrize("max_linkage_rows", [2000, 150])
def test_image_without_id_joins_similar_patient_or_cluster(monkeypatch, max_linkage_rows):
    monkeypatch.setattr(appearance_clusters, "_MAX_LINKAGE_ROWS", max_linkage_rows)
    true_patients = np.arange(400) % 20
    is_missing_id = (true_patients < 10) & (np.arange(400) < 20)
    patients = np.where((true_patients < 10) & ~is_missing_id, true_patients.astype(str), "")
    dataset = cluster_cases(generate_descriptors(true_patients), true_patients % 2, patients)
    names = dataset.cases["patient"]
    assert (names[patients != ""] == patients[patients != ""]).all()
    assert np.mean(names[is_missing_id] == true_patients[is_missing_id].astype(str)) >= 0.9
    assert names[true_patients >= 10].str.startswith("look-alikes-").mean() > 0.9
    assert list(dataset.cases["own_patient"]) == list(patients)
    assert dataset.split_unit == "patients and appearance clusters"


def test_unstructured_vectors_need_few_bisections():
    # In high dimensions a few hubs are neighbours of every point, so the graph gives one cluster.
    vectors = np.random.default_rng(0).normal(size=(300, 200))
    vectors[:8] = vectors[:8] / 100
    sizes = np.bincount(
        appearance_clusters._cluster_for_stratification(vectors, [np.arange(300)], 5)
    )
    assert sizes.max() <= 150
    assert len(sizes) < 20


@pytest.mark.parametrize("size", [(1, 1), (3, 2500), (65, 64)])
def test_compute_half_descriptors_accepts_any_image_size(size):
    for image in (Image.new("RGB", size), Image.effect_noise(size, 50)):
        halves = compute_half_descriptors(image)
        assert np.isfinite(halves).all()
        assert halves.shape == (2, 89)
