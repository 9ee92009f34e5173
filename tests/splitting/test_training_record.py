import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from jbc.data.dataset import Dataset
from jbc.data.duplicates import group_duplicates
from jbc.runs import distributed
from jbc.runtime import secret
from jbc.splitting.training_record import TrainingSetRecord
from tests.assertions import raises_input_error


def build_dataset(patients, contents):
    cases = pd.DataFrame({"patient": list(patients), "fingerprint": list(contents)})
    return group_duplicates(Dataset("rows", cases, table=np.zeros((len(cases), 1))))


def build_record(patients="pq", contents="ab"):
    return TrainingSetRecord().add_cases(
        build_dataset(patients, contents), np.arange(len(patients))
    )


def test_find_overlap_treats_match_by_id_alone_as_ambiguous():
    seen, external = build_record(), build_dataset("pqr", "axy")
    with raises_input_error(
        "ambiguous_patient_overlap", "(q)", "--other-patients", "--same-patients"
    ):
        seen.find_overlap(external)
    for matching_ids, expected in {
        "same": [True, True, False],
        "other": [True, False, False],
    }.items():
        resolved = seen.model_copy(update={"matching_ids": matching_ids})
        assert list(resolved.find_overlap(external).seen) == expected
    assert list(seen.find_overlap(build_dataset("ppr", "axy")).seen) == [True, True, False]


def test_recorded_ids_cannot_be_matched_without_secret(monkeypatch):
    original = build_record()
    assert not original.find_overlap(build_dataset("pqr", "abc")).notes
    monkeypatch.setenv("JBC_SECRET", "another " * 5)
    rekeyed = build_record()
    assert not {digest[-20:] for digest in original.patients} & {
        digest[-20:] for digest in rekeyed.patients
    }
    seen, (note,) = original.find_overlap(build_dataset("pqr", "axy"))
    assert list(seen) == [True, False, False]
    assert "JBC_SECRET" in note


def test_unkeyed_hashes_match_and_are_keyed_on_update():
    unkeyed = hashlib.sha256(b"p").hexdigest()[:20]
    old = TrainingSetRecord(patients=[unkeyed], matching_ids="same")
    assert list(old.find_overlap(build_dataset("Pq", "xy")).seen) == [True, False]
    new = old.add_cases(build_dataset("q", "b"), np.arange(1))
    assert unkeyed not in new.model_dump_json()
    assert new.patients == build_record().patients
    assert new.matching_ids == "ask"


def test_require_external_data_rejects_reencoded_images():
    cases = {"id": [*"123"], "patient": "", "fingerprint": [*"abc"], "pixels": [*"xyz"]}
    dataset = group_duplicates(Dataset("images", pd.DataFrame(cases).assign(signature="")))
    with raises_input_error("reencoded_training_data", "2 of these 3"):
        TrainingSetRecord(cases=[*"xy"]).require_external_data(dataset)
    for seen in (
        TrainingSetRecord(cases=[*"abxy"]),
        TrainingSetRecord(cases=[*"xy"], matching_ids="same"),
    ):
        seen.require_external_data(dataset)
        assert list(seen.find_overlap(dataset).seen) == [True, True, False]


def test_find_overlap_ignores_blank_image():
    cases = {"patient": ["p", "q"], "fingerprint": ["a", "b"], "pixels": ["", "x"], "signature": ""}
    dataset = group_duplicates(Dataset("images", pd.DataFrame(cases)))
    assert list(TrainingSetRecord(cases=["a", "b"]).find_overlap(dataset).seen) == [False, True]


def test_secret_is_created_once_with_owner_only_permissions(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("JBC_SECRET")
    monkeypatch.setattr(secret, "get_secret_path", lambda: tmp_path / "config/secret")
    with ThreadPoolExecutor(8) as pool:
        (created,) = set(
            pool.map(secret._load_or_create_secret.__wrapped__, [secret.get_secret_path()] * 8)
        )
    assert secret.read_secret() == created
    assert [file.stat().st_mode & 0o777 for file in (tmp_path / "config").iterdir()] == [0o600]

    monkeypatch.setattr(secret, "get_secret_path", lambda: tmp_path / "config/secret/unwritable")
    assert created != secret.read_secret() == secret.read_secret()
    assert "JBC_SECRET" in caplog.text
    monkeypatch.setenv("JBC_SECRET", "1234")
    with raises_input_error("secret_too_short", "JBC_SECRET", 32):
        secret.read_secret()


def test_every_task_adopts_leader_secret(monkeypatch, tmp_path):
    task_secret, leader_secret = "this task's " * 3 + "own", "the leader's " * 3 + "own"
    monkeypatch.setenv("JBC_SECRET", task_secret)
    monkeypatch.setattr(
        distributed,
        "gather_messages",
        lambda text="": [leader_secret if text == task_secret else text, text],
    )
    distributed.choose_shared_run_directory(tmp_path / "run", "train", resume=False)
    assert secret.read_secret() == leader_secret
