import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from jbc.splitting.splits import SplitOptions, assign_folds, split_patients
from tests.assertions import raises_input_error

BINARY = ("benign", "malignant")


def generate_cohort(rng, patients_per_class, mixed_count=0):
    """Return labels and groups with uneven case counts. `mixed_count` more have both classes."""
    classes = np.repeat(np.arange(len(patients_per_class)), patients_per_class)
    groups = np.repeat(np.arange(len(classes)), rng.integers(1, 30, len(classes)))
    mixed_groups = len(classes) + np.repeat(np.arange(mixed_count), 2)
    return np.append(classes[groups], [0, 1] * mixed_count).astype(int), np.append(
        groups, mixed_groups
    )


@pytest.mark.parametrize("seed", range(40))
def test_subsets_share_no_patient_and_have_both_classes(seed):
    rng = np.random.default_rng(seed)
    folds = int(rng.choice([1, 2, 3, 5]))
    labels, groups = generate_cohort(rng, rng.integers(5, 20, 2), mixed_count=rng.integers(3))
    splits = split_patients(labels, groups, BINARY, SplitOptions(folds=folds), seed)
    assert len(splits) == folds
    for split in splits:
        assert sorted(np.concatenate(split)) == list(range(len(labels)))
        assert sum(len(set(groups[rows])) for rows in split) == len(set(groups))
        assert all(set(labels[rows]) == {0, 1} for rows in split)
    if folds > 1:
        assert sorted(np.concatenate([split.test for split in splits])) == list(range(len(labels)))


def test_single_split_is_60_20_20_in_each_class():
    labels, groups = generate_cohort(np.random.default_rng(0), [20, 50])
    (split,) = split_patients(labels, groups, BINARY, SplitOptions(), 0)
    counts = [[len(set(groups[rows][labels[rows] == k])) for rows in split] for k in (0, 1)]
    assert counts == [[12, 4, 4], [30, 10, 10]]


def test_assign_folds_is_balanced_and_depends_on_seed():
    labels, groups = generate_cohort(np.random.default_rng(0), [12, 26])
    assignments = [
        assign_folds(labels, groups, 5, np.random.default_rng(seed)) for seed in (0, 0, 1)
    ]
    assert {len(set(groups[(assignments[0] == fold) & (labels == 0)])) for fold in range(5)} == {
        2,
        3,
    }
    assert (assignments[0] == assignments[1]).all()
    assert adjusted_rand_score(assignments[0], assignments[2]) < 0.4
    for assignment in assignments:
        counts = np.bincount(2 * assignment + labels).reshape(5, 2)
        assert (np.ptp(counts, axis=0) <= 0.35 * counts.mean(0)).all()


@pytest.mark.parametrize(("folds", "min_count"), [(1, 3), (2, 4), (3, 3), (5, 5)])
def test_split_patients_requires_exactly_the_reported_minimum(folds, min_count):
    rng, options = np.random.default_rng(0), SplitOptions(folds=folds)
    assert (
        len(split_patients(*generate_cohort(rng, [min_count, min_count]), BINARY, options, 0))
        == folds
    )
    with raises_input_error("too_few_patients", f"{min_count} patients", f"{min_count - 1} benign"):
        split_patients(*generate_cohort(rng, [min_count - 1, 9]), BINARY, options, 0)


def test_rare_class_is_in_every_training_set():
    labels, groups = generate_cohort(np.random.default_rng(0), [2, 9, 9])
    for split in split_patients(labels, groups, "abc", SplitOptions(folds=5), 0):
        assert set(labels[split.train]) == {0, 1, 2}
    with raises_input_error("class_missing_from_subset", "'a'"):
        split_patients(
            *generate_cohort(np.random.default_rng(0), [1, 9, 9]), "abc", SplitOptions(folds=5), 0
        )


@pytest.mark.parametrize("folds", [1, 3])
def test_patient_with_one_seen_case_is_never_tested(folds):
    labels, groups = generate_cohort(np.random.default_rng(0), [15, 15])
    first_cases = np.diff(groups, prepend=-1) > 0
    seen = first_cases & (groups % 5 > 0)
    splits = split_patients(labels, groups, BINARY, SplitOptions(folds=folds), 3, seen=seen)
    assert {*np.concatenate([groups[split.test] for split in splits])} == set(range(0, 30, 5))
    with raises_input_error("too_few_unseen_patients", "--other-patients"):
        split_patients(labels, groups, BINARY, SplitOptions(folds=5), 3, seen=seen)
