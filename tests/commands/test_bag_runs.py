"""End-to-end runs on bags, and every command that takes such a run."""

import io
import re
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest

import jbc
from tests.assertions import raises_input_error
from tools.generators.synthetic_bags import BagGenerator

BAG_SETTINGS = {"classifier.kind": "lda", "selection.optimizer": "none", "bags.pooling": "top-k"}
LABELS = ("benign", "malignant")


def write_vector_file(path, tiles, tool):
    """Write the embeddings `tiles` to `path` in the HDF5 layout of `tool`."""
    corners = 512 * np.column_stack(divmod(np.arange(len(tiles)), 10))
    with h5py.File(path, "w") as file:
        file["feats" if tool == "stamp" else "features"] = tiles.astype(np.float16)
        file["coords"] = corners / 2 if tool == "stamp" else corners
        if tool == "trident":
            file["coords"].attrs["patch_size_level0"] = 512
        if tool == "stamp":
            file.attrs.update(unit="um", tile_size_um=256.0, tile_size_px=224)


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    """80 files of 40 patients. internal.csv lists the first 56, and external.csv the last 28."""
    directory, rows = tmp_path_factory.mktemp("slides"), []
    for index, (tiles, label) in enumerate(
        BagGenerator(bag_count=80, dimension=32, median_size=60, signal_norm=7).generate_bags()
    ):
        write_vector_file(
            directory / f"s{index:02}.h5", tiles, ("trident", "clam", "stamp")[index % 3]
        )
        rows.append((f"s{index:02}.h5", LABELS[label], f"p{index // 4 * 2 + label}", len(tiles)))
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "tiles"])
    table[:56].to_csv(directory / "internal.csv", index=False)
    table[52:].to_csv(directory / "external.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def run(slides):
    return jbc.train(
        slides / "internal.csv", jbc.load_config().with_values(BAG_SETTINGS), out=slides / "run"
    )


def test_predict_reproduces_run_scores_for_vector_files(run, slides, cli):
    test_predictions = run.predictions.set_index("id")
    assert run.metrics["test"]["auc"]["value"] > 0.9
    assert run.details["folds"][0]["pooling"]["bag"]["kind"] == "top-k"
    assert run.details["shortcuts"]["instances"]["auc"]
    manifest = pd.read_csv(slides / "internal.csv").set_index("path")
    assert (
        test_predictions["instances"].tolist() == manifest["tiles"][test_predictions.index].tolist()
    )
    predictions = pd.read_csv(
        io.StringIO(cli("predict", run.folder, slides / "internal.csv").stdout)
    )
    predictions = predictions.set_axis(manifest.index).loc[test_predictions.index]
    np.testing.assert_allclose(predictions["log_odds"], test_predictions["log_odds"], atol=1e-3)
    model = jbc.load(run.folder)
    assert len(model.predict(slides / "internal.csv", by="patient")) == 28
    patient_bags = model.predict(slides / "internal.csv", bag="patient").set_index("id")
    assert (
        patient_bags["instances"].to_dict() == manifest.groupby("patient")["tiles"].sum().to_dict()
    )


def test_patient_bag_model_scores_file_without_patient_as_singleton(run, slides, caplog):
    model, file = jbc.load(run.folder), slides / "s61.h5"
    model = replace(model, config=model.config.with_values({"data.bag_column": "patient"}))
    assert model.predict(file)["predicted"].tolist() == ["malignant"]
    assert "a bag of one" in caplog.text
    with raises_input_error("missing_patient_ids", "--bag patient"):
        model.predict(file, bag="patient")


def test_predict_by_instance_ranks_informative_tile_first_with_box(run, slides):
    files = [slides / f"s{number}.h5" for number in (63, 61, 65)]
    tiles = jbc.load(run.folder).predict(files, by="instance")
    top_tiles = tiles.groupby("bag", sort=False).head(1)
    assert (top_tiles["tile"] <= 3).all()
    np.testing.assert_array_equal(top_tiles["top"], (top_tiles["tile"] - 1) * [512, 512, 256])
    np.testing.assert_array_equal(top_tiles["bottom"] - top_tiles["top"], [512, np.nan, 256])


def test_evaluate_and_calibrate_exclude_training_slides(run, slides, tmp_path):
    splits = run.splits
    training_patients = set(splits["patient"][splits["part"] != "test"])
    external_manifest = pd.read_csv(slides / "external.csv")
    expected = external_manifest["path"][~external_manifest["patient"].isin(training_patients)]
    assert 24 <= len(expected) < 28
    for command in (jbc.evaluate, jbc.calibrate):
        results = command(run.folder, slides / "external.csv", out=tmp_path / command.__name__)
        assert sorted(results.predictions["id"]) == list(expected)
        assert results.metrics["test"]["auc"]["value"] > 0.9
    (tmp_path / "copies/benign").mkdir(parents=True)
    (tmp_path / "copies/malignant").mkdir()
    for row in splits[splits["part"] == "train"].itertuples():
        shutil.copy(slides / row.path, tmp_path / "copies" / row.label / f"{row.Index}.h5")
    with raises_input_error("no_unseen_patients"):
        jbc.evaluate(run.folder, tmp_path / "copies", out=tmp_path / "again")


def test_bag_with_unreadable_file_is_scored_and_referred(run, slides, tmp_path):
    write_vector_file(tmp_path / "narrow.h5", np.ones((3, 8)), "clam")
    files, errors = [slides / "s61.h5", tmp_path / "narrow.h5", tmp_path / "absent.h5"], []
    table = jbc.load(run.folder).predict(files, bag=["a", "a", "b"], on_unreadable=errors.append)
    assert table[["id", "predicted", "refer"]].to_numpy().tolist() == [["a", "malignant", True]]
    width_error, missing_file_error = errors
    assert "narrow.h5" in str(width_error) and "absent.h5" in str(missing_file_error)
    assert re.findall(r"\d+", width_error.reason) == ["8", "32"]


def test_image_bags_score_consistently_in_train_predict_and_embed(images, small_config, tmp_path):
    values = {"data.pattern": "{label}/{patient}/*", "data.bag_column": "folder"}
    head = {"classifier.kind": "network", "training.epochs": 0}
    config = small_config.with_values(BAG_SETTINGS | head | values | {"features.families": ()})
    results = jbc.train(images, config, out=tmp_path / "run")
    test_predictions = results.predictions.set_index("id")
    assert results.noun == "bag"
    assert (test_predictions["instances"] == 3).all()
    model = jbc.load(results.folder)
    predictions = model.predict([images / bag for bag in test_predictions.index])
    np.testing.assert_allclose(predictions["log_odds"], test_predictions["log_odds"], atol=0.05)
    instances = model.predict(images / test_predictions.index[0], by="instance")
    assert instances["contribution"].sum() == pytest.approx(predictions["log_odds"][0], abs=0.05)
    heatmap_paths = jbc.write_heat_maps(
        model, images / test_predictions.index[0], tmp_path / "maps"
    )
    assert len(heatmap_paths) == 3
    assert model.heatmap_scale > 0
    for out in ("rows.npz", "bags"):
        jbc.embed(images, config, out=tmp_path / out)
        data = tmp_path / (out if out.endswith("npz") else "bags/bags.csv")
        embedding_run = jbc.train(
            data, jbc.load_config().with_values(BAG_SETTINGS | head), out=tmp_path / f"run-{out}"
        )
        assert (
            embedding_run.predictions["split_group"].tolist()
            == test_predictions["split_group"].tolist()
        )
        np.testing.assert_allclose(
            embedding_run.predictions["log_odds"], test_predictions["log_odds"], atol=0.05
        )
