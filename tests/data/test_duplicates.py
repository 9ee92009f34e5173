import numpy as np
import pandas as pd

from jbc.data.dataset import Dataset
from jbc.data.duplicates import group_duplicates


def group_images(patients, pixels, signatures=None, **columns):
    cases = {"patient": patients, "pixels": pixels, "signature": signatures or "", **columns}
    return group_duplicates(Dataset("images", pd.DataFrame(cases)))


def test_duplicates_are_grouped_without_becoming_patients():
    first_hash, second_hash = (np.random.default_rng(seed).bytes(32).hex() for seed in range(2))
    dataset = group_images(
        [""] * 5, list("abcda"), ["", first_hash, second_hash, "00" + first_hash[2:], ""]
    )
    assert dataset.groups.tolist() == [0, 1, 2, 1, 0]
    assert (dataset.cases["own_patient"] == "").all()
    assert dataset.split_unit == "images"


def test_patients_are_merged_by_shared_image_but_not_by_blank_tile():
    dataset = group_images(list("pqrs"), ["a", "a", "", ""])
    assert list(dataset.cases["patient"]) == list("pprs")
    assert list(dataset.cases["own_patient"]) == list("pqrs")
    assert dataset.split_unit == "patients"


def test_split_groups_merge_cases_but_never_divide_patient():
    patients, split_groups = ["", "", "p", "p", "g"], ["g", "g", "h", "i", ""]
    dataset = group_images(patients, list("abcde"), split_group=split_groups)
    assert pd.factorize(dataset.groups)[0].tolist() == [0, 0, 1, 1, 2]
    assert list(dataset.cases["own_patient"]) == patients
    assert dataset.split_unit == "patients and split groups"
