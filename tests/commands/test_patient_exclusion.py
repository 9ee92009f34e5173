"""Exclusion of a model's training patients from external data and from test sets."""

import numpy as np
import pytest
from PIL import Image

from jbc.commands.external_data import exclude_training_patients
from jbc.config.resolution import load_and_summarise
from jbc.config.schema import load_config
from jbc.data.builtin import write_synthetic_images
from jbc.splitting.partition import partition_dataset
from jbc.splitting.training_record import TrainingSetRecord
from tests.assertions import assert_cli_error, raises_input_error


@pytest.fixture(scope="module")
def record(images, small_config):
    """The training-set record of the patients numbered below 10."""
    dataset, _ = load_and_summarise(images, small_config)
    rows = np.flatnonzero(dataset.cases["patient"] < "synthetic-010")
    return TrainingSetRecord().add_cases(dataset, rows)


def test_exclude_training_patients_matches_reencoded_images_under_another_secret(
    record, images, small_config, tmp_path, monkeypatch
):
    for path in images.rglob("*.png"):
        directory = tmp_path / path.parts[-3] / f"x{path.parent.name}"
        directory.mkdir(parents=True, exist_ok=True)
        copy = Image.open(path).transpose(Image.Transpose(int(path.stem) + 1)).resize((80, 80))
        copy.save(directory / f"{path.stem}.jpg")
    monkeypatch.setenv("JBC_SECRET", "another " * 5)
    dataset, _ = load_and_summarise(tmp_path, small_config)
    with raises_input_error("reencoded_training_data"):
        exclude_training_patients(dataset, record, "ask")
    remaining = exclude_training_patients(dataset, record, "same")
    assert set(remaining.cases["patient"]) == {f"xsynthetic-0{number}" for number in range(10, 16)}
    assert "JBC_SECRET" in remaining.notes[-2]
    training_patients = dataset.take(dataset.cases["patient"] < "xsynthetic-010")
    with raises_input_error("no_unseen_patients", 10):
        exclude_training_patients(training_patients, record, "other")


def test_matching_ids_without_matching_images_require_explicit_option(
    record, small_config, tmp_path, cli
):
    data, config_path = tmp_path / "data", tmp_path / "searched.toml"
    write_synthetic_images(data, patient_count=14, images_per_patient=1, size_px=64, seed=5)
    config_path.write_text(small_config.model_copy(update={"seen": record}).to_toml())
    config = load_config(config_path)
    dataset, _ = load_and_summarise(data, config)
    with raises_input_error("ambiguous_patient_overlap", 10):
        exclude_training_patients(dataset, record, "ask")
    assert len(exclude_training_patients(dataset, record, "same").cases) == 4
    assert len(exclude_training_patients(dataset, record, "other").cases) == 14

    result = cli("train", data, "--config", config_path)
    assert_cli_error(result, "ambiguous_patient_overlap", "--same-patients")
    result = cli("train", data, "--config", config_path, "--folds", 5, "--same-patients")
    assert_cli_error(result, "too_few_unseen_patients")
    config = config.with_values({"seen.matching_ids": "other", "split.folds": 5})
    _, splits = partition_dataset(dataset, config.split, config.data, config.seen, config.seed)
    assert sum(len(split.test) for split in splits) == 14
