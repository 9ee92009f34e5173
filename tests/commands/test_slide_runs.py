"""End-to-end runs on synthetic slides: the report, heatmaps, GeoJSON and the server."""

import io
import json
import threading

import h5py
import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from PIL import Image, ImageDraw

import jbc
from jbc.config.image_resolution import describe_downsampling
from jbc.config.summary import ImageSummary
from jbc.encoders import tiles
from jbc.encoders.feature_set import BOXES, WEIGHTS
from jbc.encoders.tiler import Tiling
from jbc.errors import InputError
from jbc.io.frames import Frame
from jbc.serve.app import create_app
from jbc.serve.schema import Result
from jbc.serve.scorer import Scorer
from tests.assertions import raises_input_error
from tests.config.resolution_steps import resolve_image_options
from tests.slide_files import (
    corrupt_tiles,
    create_tissue_image,
    write_dicom_slide,
    write_mirax_slide,
    write_tiff_slide,
)

pytest.importorskip("openslide")

SETTINGS = {
    "network": {"trunk": "cascaded", "weights": "random", "cascade_width": 0, "fuzzy": False},
    "training": {"epochs": 0, "inner_folds": 2},
    "bags.pooling": "top-k",
    "tiles": {"side": 56, "mpp": 2},
}


def create_slide_image(seed, tumour=None, size=(512, 256), left=0):
    """Return two rows of four tissue tiles at 1 micron per pixel.

    `tumour` is the top-left corner of a tile to fill with dark nuclei.
    """
    image = create_tissue_image(*size, [(left, 0, left + 448, 224)], seed)
    if tumour:
        for x, y in np.random.default_rng(seed).integers(104, size=(70, 2)) + tumour:
            ImageDraw.Draw(image).ellipse((x, y, x + 7, y + 7), (70, 35, 120))
    return image


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slides")
    for number in range(16):
        label = ("benign", "malignant")[number % 2]
        patient_directory = directory / f"data/{label}/P{number:02}"
        patient_directory.mkdir(parents=True)
        image = create_slide_image(number, (112 * (number // 4), 0) if number % 2 else None)
        write_tiff_slide(
            patient_directory / f"s{number}.svs", image, (1,), aperio_metadata="|MPP = 1"
        )
    return jbc.train(
        directory / "data", jbc.load_config().with_values(SETTINGS), out=directory / "run"
    )


def test_train_reports_tile_scale_and_tissue_masks_without_slide_labels(run):
    assert run.metrics["test"]["auc"]["value"] == 1
    assert "tiles of 112 µm" in (run.folder / "report.html").read_text(encoding="utf-8")
    assert len(list(run.folder.glob("tissue/s*.jpg"))) == 16
    assert list(run.folder.glob("figures/success-*-heat.jpg"))
    for image_path in run.folder.rglob("*.jpg"):
        red, green, _ = np.asarray(Image.open(image_path), int).T
        assert np.mean(green - red > 128) < 0.05


def test_embed_writes_tile_embeddings_with_coordinates(run, tmp_path):
    slide, config = (
        run.folder.parent / "data/benign/P00/s0.svs",
        jbc.load_config().with_values(SETTINGS),
    )
    jbc.embed(slide, config, out=tmp_path / "s0.h5")
    with h5py.File(tmp_path / "s0.h5") as file:
        vectors, corners = file["features"][()], file["coords"][()]
        assert file["coords"].attrs["patch_size_level0"] == 112
        assert file["features"].attrs["tile_size_px"] == config.tiles.side
        assert file["features"].attrs["tile_size_um"] == config.tiles.mpp * config.tiles.side
    assert sorted(corners.tolist()) == [[x, y] for x in range(0, 448, 112) for y in (0, 112)]
    rows = jbc.embed(run.folder.parent / "data", config, out=tmp_path / "all.npz")
    slide_rows = rows[rows["slide"] == "benign/P00/s0.svs"]
    assert [tile_id.partition("@")[2] for tile_id in slide_rows["id"]] == [
        f"{x},{y}" for x, y in corners
    ]
    np.testing.assert_allclose(slide_rows.filter(like="view1"), vectors, atol=1e-4)


def test_embed_writes_clinical_columns_to_manifest(run, tmp_path):
    paths = [run.folder.parent / f"data/benign/P0{n}/s{n}.svs" for n in (0, 2)]
    manifest = pd.DataFrame({"path": paths, "label": "benign", "Age": ["54", "n/a"]})
    manifest.to_csv(tmp_path / "s.csv", index=False)
    config = jbc.load_config().with_values(SETTINGS | {"data.with_columns": ["age"]})
    jbc.embed(tmp_path / "s.csv", config, out=tmp_path / "out")
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "out/bags.csv")["age"], [54, np.nan])


def test_predict_localizes_tumour_in_qupath_coordinates(run, cli, tmp_path):
    image = create_slide_image(99, (256 + 224, 112), (768, 256), left=256)
    write_mirax_slide(tmp_path / "a.mrxs", image, 1, lambda left, _: left < 256)
    write_tiff_slide(tmp_path / "unscaled.svs", image, aperio_metadata="")
    result = cli("predict", run.folder, tmp_path, "--heatmaps", "maps", "--out", "scores.csv")
    assert result.exit_code == 2 and "unscaled.svs" in result.output and "--mpp" in result.output
    (row,) = pd.read_csv("scores.csv").itertuples()
    assert (row.predicted, row.instances) == ("malignant", 8)
    assert row.top_tiles.startswith("x=480 y=112;")
    written = sorted(path.name for path in (tmp_path / "maps").iterdir())
    assert written == ["a.geojson", "a.png", "a.tissue.png", "a.top.png"]
    first, *others = json.loads((tmp_path / "maps/a.geojson").read_text())["features"]
    assert first["geometry"]["coordinates"] == [
        [[224, 112], [336, 112], [336, 224], [224, 224], [224, 112]]
    ]
    assert first["properties"]["classification"]["name"] == "malignant"
    assert [feature["properties"]["objectType"] for feature in others].count("detection") == 7
    red, _, blue = np.moveaxis(np.asarray(Image.open("maps/a.png"), int), -1, 0)
    assert (red - blue)[180, 290] > 50 and np.median((red - blue)[:224, :224]) < 20
    assert red[60, 490] == blue[60, 490]


def test_server_matches_predict_and_reports_damaged_tiles(run, tmp_path, caplog):
    image = create_tissue_image(1280, 256, [(0, 0, 1280, 224)])
    image.paste(create_slide_image(98, (112, 0)).crop((0, 0, 448, 224)))
    path = corrupt_tiles(
        write_tiff_slide(tmp_path / "a.svs", image, (1,), aperio_metadata="|MPP = 1"), [3]
    )
    scorer = Scorer.from_run(run.folder)
    scorer.warm_up()
    log = io.BytesIO()
    client = TestClient(create_app(scorer, log), "http://localhost")
    (response,) = client.post("/predict", content=path.read_bytes()).json()["results"]
    result, (row,) = Result(**response), scorer.model.predict(path).iloc
    assert b"top_tiles" in log.getvalue() and b"data:image" not in log.getvalue()
    assert result.log_odds == pytest.approx(row["log_odds"])
    assert result.top_tiles[0].box == [112, 0, 224, 112]
    assert result.heat_map and result.top_tiles_picture and result.damaged_tiles
    assert "damaged tiles" in caplog.text.lower()


def test_predict_refers_only_slide_with_mostly_damaged_tiles(run, monkeypatch):
    model, read = jbc.load(run.folder), Tiling.read

    def read_with_failures(tiling, box, size_px):
        return None if tiling.pyramid.image.width == 768 and box[0] else read(tiling, box, size_px)

    monkeypatch.setattr(Tiling, "read", read_with_failures)
    slides = [Frame(np.asarray(create_slide_image(0, size=(n, 256))), mpp=1) for n in (768, 512)]
    table = model.predict(slides)[["instances", "damaged_tiles", "refer"]]
    assert table.to_numpy().tolist() == [[2, 6, True], [8, 0, False]]
    assert model.predict(slides, by="patient", patient="none")["refer"].tolist() == [True, False]


def test_encode_caches_slide_as_one_entry_with_tile_boxes(run, tmp_path, monkeypatch):
    monkeypatch.setenv("JBC_CACHE", str(tmp_path))
    model, slide = jbc.load(run.folder), Frame(np.asarray(create_slide_image(0)), mpp=1)
    first = model.encode([slide], ["a"])
    assert len(list(tmp_path.rglob("*.entry"))) == 1
    monkeypatch.setattr(tiles.Tiler, "open", None)
    cached = model.encode([slide], ["a"])
    assert list(cached.arrays) == list(first.arrays)
    for name in ("view1", BOXES):
        np.testing.assert_array_equal(
            cached.get_instances(name).read(0), first.get_instances(name).read(0)
        )


def test_encode_processes_two_slides_concurrently(run, monkeypatch):
    barrier, encode = threading.Barrier(2, timeout=20), tiles.encode_tiles

    def encode_after_barrier(*arguments):
        barrier.wait()
        return encode(*arguments)

    monkeypatch.setattr("jbc.encoders.extractor.encode_tiles", encode_after_barrier)
    slides = [Frame(np.asarray(create_slide_image(seed)), mpp=1) for seed in (0, 1)]
    assert len(jbc.load(run.folder).encode(slides)) == 2


def test_evaluate_excludes_training_slide_in_another_format(run, tmp_path):
    splits = pd.read_csv(run.folder / "splits.csv")
    training_slide_number = int(splits["id"][splits["part"] == "train"].iloc[0].split("/s")[1][:-4])
    for number in (training_slide_number, *range(40, 44)):
        class_directory = tmp_path / "new" / ("benign", "malignant")[number % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        image = create_slide_image(number, (112 * (number // 4 % 4), 0) if number % 2 else None)
        write_dicom_slide(class_directory, image, 1, f"1.2.{number}")
    results = jbc.evaluate(run.folder, tmp_path / "new", out=tmp_path / "out")
    assert len(results.predictions) == 4 and results.metrics["test"]["auc"]["value"] == 1


def test_search_on_slides_defaults_to_hyperparameter_target(run, tmp_path, monkeypatch):
    def raise_with_target(_run, experiment, _optimizer, target):
        raise InputError(f"{target} by {experiment.config.tuning.optimizer}")

    monkeypatch.setattr("jbc.commands.search._complete_search", raise_with_target)
    config = jbc.load_config().with_values(SETTINGS | {"features.families": ()})
    with pytest.raises(InputError, match="hyperparameters by agwoa"):
        jbc.search(run.folder.parent / "data", config, out=tmp_path / "out")


def test_ablate_on_slides_excludes_cnn_variant_before_training(run, tmp_path):
    data, config = run.folder.parent / "data", jbc.load_config().with_values(SETTINGS)
    with raises_input_error("too_few_variants", "resnet"):
        jbc.ablate(data, config, variants=["resnet", "cnn-pso"], out=tmp_path / "out")


def test_large_images_are_tiled_unless_config_sets_size():
    mammogram, sizes = np.zeros((64, 48), np.uint8), np.array([[4096, 3328]])
    stained = np.full((64, 48, 3), (220, 140, 190), np.uint8)

    def resolve_options(image, sizes=sizes, **values):
        return resolve_image_options(jbc.load_config().with_values(values), [image], sizes)

    scan_tiles, tissue_tiles = resolve_options(mammogram).tiles, resolve_options(stained).tiles
    assert (scan_tiles.kind, scan_tiles.long_side) == ("scan", 2048)
    assert (tissue_tiles.kind, tissue_tiles.mpp) == ("tissue", 1)
    assert not resolve_options(mammogram, np.array([[1536, 2048]])).tiles.on
    downsampled = resolve_options(mammogram, preprocess={"size": (512, 416)})
    note = describe_downsampling(downsampled, ImageSummary([mammogram], sizes))[0]
    assert "416×512" in note and "12%" in note
    with raises_input_error("tiling_requires_frozen_trunk"):
        resolve_options(mammogram, tiles={"kind": "scan"}, network={"frozen": False})


def test_slide_embedding_weights_tiles_by_haematoxylin(run):
    slide = Frame(np.asarray(create_slide_image(0, tumour=(224, 112))), mpp=1)
    features = jbc.load(run.folder).encode([slide])
    boxes, weights, vectors = (
        features.get_instances(name).read(0) for name in (BOXES, WEIGHTS, "view1")
    )
    assert boxes[weights.argmax()].tolist() == [224, 112, 336, 224]
    assert weights.max() > 1.5 * np.median(weights)
    np.testing.assert_allclose(features["view1"][0], weights @ vectors / weights.sum(), atol=1e-5)
