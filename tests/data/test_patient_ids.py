import hashlib
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from jbc.data.dataset import Dataset
from jbc.data.duplicates import group_duplicates
from jbc.splitting.training_record import TrainingSetRecord
from tests.assertions import raises_input_error

EQUIVALENT_IDS = [
    ("P_01", "P 01", "p-01", "P01", "p.001", "P1"),
    ("0042", "42"),
    ("BR-7_L", "br 07 l", "BR7L"),
    ("TCGA-A2-A0YC", "tcga_a2_a0yc"),
    ("14-22549", "14_22549", "1422549"),
]


def create_dataset(patient_ids, content="new"):
    fingerprints = [f"{content}{index}" for index in range(len(patient_ids))]
    cases = pd.DataFrame({"patient": patient_ids, "fingerprint": fingerprints})
    return group_duplicates(Dataset("rows", cases, table=np.zeros((len(cases), 1))))


def record_current_format(patient_id):
    return TrainingSetRecord().add_cases(create_dataset([patient_id], "training"), np.arange(1))


def record_format_3(patient_id):
    return TrainingSetRecord(
        patients=[hashlib.sha256(patient_id.casefold().encode()).hexdigest()[:20]]
    ).apply_secret()


@pytest.mark.parametrize("record", [record_current_format, record_format_3])
@pytest.mark.parametrize("spellings", EQUIVALENT_IDS)
def test_find_overlap_matches_other_spellings_of_id(record, spellings):
    for training_id, test_id in permutations(spellings, 2):
        if record is record_format_3 and test_id == "1422549":
            continue  # The position of the separator in the hashed id is unknown.
        seen, dataset = record(training_id), create_dataset([test_id, "Q9"])
        with raises_input_error("ambiguous_patient_overlap", "--same-patients"):
            seen.find_overlap(dataset)
        confirmed = seen.model_copy(update={"matching_ids": "same"})
        assert confirmed.find_overlap(dataset).seen.tolist() == [True, False]


@pytest.mark.parametrize("record", [record_current_format, record_format_3])
@pytest.mark.parametrize(
    "pair", [("P1_11", "P11_1"), ("P10", "P1"), ("1-1", "101"), ("A1", "B1"), ("#", "?")]
)
def test_find_overlap_distinguishes_different_ids(record, pair):
    for training_id, test_id in permutations(pair):
        assert not record(training_id).find_overlap(create_dataset([test_id])).seen.any()


def test_group_duplicates_joins_spellings_within_a_dataset():
    dataset = create_dataset(["P-01", "P1", "P10", "1-11", "11-1", "7", "7.0"])
    assert pd.factorize(dataset.groups)[0].tolist() == [0, 0, 1, 2, 3, 4, 4]
