"""Runs of every format load with their recorded scores, and damaged runs are reported as such."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jbc
from jbc.report.model_description import describe_model
from jbc.runs import model_store
from jbc.runs.checkpoints import load_arrays, save_arrays
from jbc.runs.mask_runs import load_run_segmenter
from jbc.runs.migrations.chain import FORMAT
from jbc.runs.results import Results
from tests.assertions import raises_input_error

SAVED_RUNS = Path(__file__).parent / "saved"
RUN_DIRECTORIES = [path.parent for path in SAVED_RUNS.glob("*/*/model")]
RUNS = sorted([*RUN_DIRECTORIES, *SAVED_RUNS.glob("format-*/*.zip")])


def copy_run(run, destination):
    """Copy or extract the saved `run` to `destination`."""
    if run.is_file():
        shutil.unpack_archive(run, destination)
        return destination
    return shutil.copytree(run, destination)


@pytest.fixture
def current_run(tmp_path):
    return copy_run(SAVED_RUNS / f"format-{FORMAT}/bpbrw.zip", tmp_path / "run")


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.stem}")
def test_saved_run_loads_with_recorded_log_odds(run, tmp_path):
    expected, probe = np.loadtxt(run.with_suffix(".txt"), ndmin=1), min(run.parent.glob("probe.*"))
    run = copy_run(run, tmp_path / "run")
    model = jbc.load(run)
    assert len(model.folds) == len(expected)
    for fold, log_odds in enumerate(expected, 1):
        predictions = model.predict(probe, fold=fold)
        assert predictions["log_odds"][0] == pytest.approx(log_odds, abs=0.01, rel=1e-5)
    description = describe_model(model)
    assert ("embeddings" in description["reads"]) == bool(model.trunks)
    assert ("handcrafted features" in description["reads"]) == (
        "features" in model.folds[0].get_required_features(model.head)
    )
    assert "unseen patients" in Results.read(run).summary()

    # `jbc calibrate` saves a migrated fold in the current format.
    model_store.save_fold(tmp_path, 1, model.folds[0], model.trunks)
    reloaded = model_store.load_fold(tmp_path, 1, model.trunks)
    np.testing.assert_equal(asdict(reloaded), asdict(model.folds[0]))


def test_saved_segmentation_run_loads_with_recorded_probabilities(tmp_path):
    run = SAVED_RUNS / "segmentation/format-3.zip"
    segmenter, _ = load_run_segmenter(copy_run(run, tmp_path / "run"))
    pixels = np.asarray(Image.open(SAVED_RUNS / "format-3/probe.png").convert("RGB"))
    expected = np.load(run.with_suffix(".npy"))
    np.testing.assert_allclose(segmenter.predict_probabilities(pixels), expected, atol=1e-4)


def test_load_rejects_missing_checkpoint(tmp_path):
    run = copy_run(RUNS[0], tmp_path / "run")
    shutil.rmtree(run / "model/fold-1")
    with raises_input_error("damaged_checkpoint", "fold-1"):
        jbc.load(run)


def test_load_rejects_later_format(current_run):
    (current_run / "model/model.json").write_text(json.dumps({"format": 99}))
    with raises_input_error("unsupported_run_format", 99, FORMAT):
        jbc.load(current_run)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": "4"}', '{"format": 4}'])
def test_load_rejects_malformed_description(current_run, text):
    (current_run / "model/model.json").write_text(text)
    with raises_input_error("damaged_run", "model.json"):
        jbc.load(current_run)


@pytest.mark.parametrize("run", [RUNS[0], RUNS[-1]], ids=["oldest", "newest"])
@pytest.mark.parametrize("key", ["classes", "config", "folds", "takes_images"])
def test_load_names_missing_description_key(run, key, tmp_path):
    file = copy_run(run, tmp_path / "run") / "model/model.json"
    description = json.loads(file.read_text())
    del description[key]
    file.write_text(json.dumps(description))
    with raises_input_error("damaged_run", "model.json", key):
        jbc.load(tmp_path / "run")


def test_load_names_missing_checkpoint_key(current_run):
    path = model_store.get_fold_checkpoint_path(current_run, 1)
    arrays = load_arrays(path)
    del arrays["score_stages"]["calibration"]["state"]["calibration"]["offsets"]
    save_arrays(path, arrays)
    with raises_input_error("damaged_run", "fold-1", "offsets"):
        jbc.load(current_run)


def test_load_propagates_internal_key_error(current_run, monkeypatch):
    monkeypatch.setattr(model_store, "load_trunks", lambda *_: {}["internal"])
    with pytest.raises(KeyError, match="internal"):
        jbc.load(current_run)


def test_load_arrays_round_trips_and_detects_changed_byte(tmp_path):
    arrays = {"a.b": {"flags": np.array([True, False]), "limit": np.asarray(1.5)}, "c": np.eye(3).T}
    save_arrays(tmp_path / "fold-1", arrays)
    np.testing.assert_equal(load_arrays(tmp_path / "fold-1"), arrays)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with raises_input_error("damaged_checkpoint", "fold-1"):
        load_arrays(tmp_path / "fold-1")
