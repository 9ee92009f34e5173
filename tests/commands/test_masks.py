"""End-to-end runs that train on masks, with a small randomly initialised transformer trunk."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from skimage.draw import disk

import jbc
from jbc.commands.encoder_search import search_encoders
from jbc.commands.experiment import Experiment
from jbc.encoders.registry import build_extractor
from jbc.encoders.robust import POOLED
from jbc.model.stages.gate import GateStage
from jbc.nn.trunks import TRUNKS
from jbc.nn.trunks.vit import VitTrunk
from jbc.segmentation.dice import compute_dice
from tests.assertions import assert_cli_error, raises_input_error

IMAGE_SHAPE = (64, 64)
MASK_SETTINGS = {
    "robust.trunk": "tiny",
    "robust.weights": "random",
    "masks.steps": 80,
    "masks.size": (112, 126),
}


@pytest.fixture(scope="module", autouse=True)
def tiny_trunk():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TRUNKS, "tiny", VitTrunk(width=32, depth=2, heads=2, hidden=32))
        yield


def write_scans(root, seed, patient_count=8):
    """Write speckled scans with masks, and return the path of their manifest.

    A benign scan has a dark disc, a malignant scan a striped one, and a normal scan none.
    """
    rng, rows = np.random.default_rng(seed), []
    root.mkdir()
    for label in ("benign", "malignant", "normal"):
        for number in range(2 * patient_count):
            name, lesion = f"{label}{number}", np.zeros(IMAGE_SHAPE, bool)
            lesion[disk(rng.uniform(14, np.array(IMAGE_SHAPE) - 14), 12)] = label != "normal"
            lesion_level = 20 + 50 * (label == "malignant") * (np.arange(IMAGE_SHAPE[1]) % 2)
            scan = rng.normal(np.where(lesion, lesion_level, 170), 8).clip(0, 255).astype(np.uint8)
            Image.fromarray(scan).save(root / f"{name}.png")
            Image.fromarray(lesion).save(root / f"{name}_mask.png")
            rows.append((f"{name}.png", label, f"{seed}{label}{number // 2}", f"{name}_mask.png"))
    pd.DataFrame(rows, columns=["path", "label", "patient", "mask"]).to_csv(
        root / "t.csv", index=False
    )
    return root / "t.csv"


def train_model(data, out, overrides=()):
    values = {"network.trunk": "resnet18", "network.weights": "random", "network.flips": 1}
    values |= {"features.families": (), "selection.optimizer": "none", "training.epochs": 0}
    return jbc.train(
        data, jbc.load_config().with_values(values | MASK_SETTINGS | dict(overrides)), out=out
    )


@pytest.fixture(scope="module")
def training_manifest(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("masks") / "internal", seed=0)


@pytest.fixture(scope="module")
def run(training_manifest):
    return train_model(training_manifest, training_manifest.parent.parent / "run")


def test_reported_dice_matches_masks_from_segment(run, training_manifest, tmp_path):
    table = run.predictions
    assert table["dice"].isna().tolist() == (table["label"] == "normal").tolist()
    assert run.metrics["test"]["dice"]["value"] == pytest.approx(table["dice"].mean())
    assert table["dice"].mean() > 0.75 and np.isfinite(table["score"]).all()
    assert run.metrics["rules"]["robust"]["auc"]["value"] > 0.9
    case = table[table["label"] == "benign"].iloc[0]
    (row,) = jbc.segment(
        training_manifest.parent / case["path"], tmp_path, run=run.folder
    ).itertuples()
    ground_truth = Image.open(training_manifest.parent / case["path"].replace(".", "_mask."))
    assert row.method == "learnt"
    assert compute_dice(
        np.array(Image.open(row.mask)) > 0, np.array(ground_truth)
    ) == pytest.approx(case["dice"], abs=0.01)
    model = jbc.load(run.folder)
    prediction = model.predict(training_manifest.parent / case["path"])
    assert prediction["log_odds"][0] == pytest.approx(case["log_odds"], abs=0.05)
    overlap = run.metrics["heat_maps"]
    assert overlap["inside_masks"]["value"] > 2 * overlap["mask_area"]


@pytest.mark.parametrize("edges", [(1e6, 2e6), (-2e6, -1e6)], ids=["head", "robust"])
def test_heatmap_mean_matches_log_odds_with_lesion_pooling(
    run, training_manifest, heat_maps, edges
):
    model = jbc.load(run.folder)
    (fold,) = model.folds
    fold = fold.update_stage(GateStage, lambda gate: GateStage(replace(gate.site, edges=edges)))
    model = replace(model, config=model.config.with_values({"network.fuzzy": False}), folds=(fold,))
    scans = [training_manifest.parent / path for path in run.predictions["path"][::2]]
    log_probs = (
        model.score(model.encode(scans)).log_probabilities[:, -1] / fold.calibration.slope[-1]
    )
    means = np.mean(heat_maps(model, scans), axis=(1, 2))
    assert np.ptp(log_probs[:, -1] - log_probs[:, 0] - means) < 0.02 * np.ptp(means)


def test_border_does_not_change_dice_or_log_odds(run, tmp_path):
    manifest = write_scans(tmp_path / "original", seed=7, patient_count=2)
    shutil.copytree(manifest.parent, tmp_path / "framed")
    for path in (tmp_path / "framed").glob("*.png"):
        ImageOps.expand(Image.open(path), (30, 5, 0, 12)).save(path)
    expected, actual = (
        jbc.evaluate(run.folder, tmp_path / name / "t.csv", out=tmp_path / f"{name}-results")
        for name in ("original", "framed")
    )
    for column in ("dice", "log_odds"):
        np.testing.assert_allclose(
            actual.predictions[column], expected.predictions[column], atol=0.03
        )


def test_report_withholds_scan_pixels_from_mask_figures(run):
    examples = run.details["outlines"]
    assert examples and all(case["withheld"] for case in examples)
    assert np.median(Image.open(run.folder / "figures" / examples[0]["image"])) < 40
    assert "Dice is the mean" in run.summary()
    assert "Mean Dice" in (run.folder / "report.html").read_text()


def test_test_set_masks_affect_dice_but_not_log_odds(run, training_manifest, tmp_path):
    copy = shutil.copytree(training_manifest.parent, tmp_path / "data")
    for path in run.predictions["path"]:
        mask = copy / path.replace(".", "_mask.")
        pixels = np.array(Image.open(mask))
        Image.fromarray(np.roll(pixels, len(pixels) // 2, axis=0)).save(mask)
    retrained = train_model(copy / "t.csv", tmp_path / "run")
    assert np.allclose(retrained.predictions["log_odds"], run.predictions["log_odds"], atol=1e-4)
    assert retrained.metrics["test"]["dice"]["value"] < 0.2


def test_histology_with_masks_keeps_stain_invariant_tiles(training_manifest, tmp_path, heat_maps):
    results = train_model(
        training_manifest, tmp_path / "run", {"robust.view": "tissue", "data.mpp": 0.84}
    )
    model = jbc.load(results.folder)
    assert "dice" in results.metrics["test"] and POOLED in model.folds[0].get_robust_terms()
    assert "restained" in dict(
        build_extractor(model.config.encoder_options, model.trunks, learns_masks=True).encoders
    )
    assert np.isfinite(heat_maps(model, [np.eye(64, dtype=np.uint8) * 200])).all()


def test_evaluate_computes_dice_only_for_usable_masks(run, tmp_path):
    data = write_scans(tmp_path / "external", seed=1, patient_count=2)
    Image.new("1", (9, 9)).save(data.parent / "benign0_mask.png")
    results = jbc.evaluate(run.folder, data, out=tmp_path / "out", noise=())
    assert len(results.predictions) == 12 and results.metrics["masks"]["scored"] == 7
    assert any(
        "another size" in note and "benign0.png" in note
        for note in results.details["data"]["notes"]
    )


def test_segmenter_trains_on_unlabelled_manifest(training_manifest, tmp_path):
    rows = pd.read_csv(training_manifest).drop(columns="label")
    data = training_manifest.parent / "unlabelled.csv"
    rows.to_csv(data, index=False)
    results = jbc.train(
        data, jbc.load_config("segment").with_values(MASK_SETTINGS), out=tmp_path / "run"
    )
    assert (
        results.config.masks.network == "tokens" and results.metrics["test"]["dice"]["value"] > 0.75
    )
    assert results.splits.groupby("patient")["part"].nunique().max() == 1
    training_paths = results.splits.query("part == 'train'")["path"]
    rows[rows["path"].isin(training_paths)].to_csv(
        training_manifest.parent / "seen.csv", index=False
    )
    with raises_input_error("no_unseen_patients"):
        jbc.evaluate(results.folder, training_manifest.parent / "seen.csv", out=tmp_path / "out")


def write_tiles(root, seed, count, size):
    """Write `count` stained tiles of shape `size` with their masks of nuclei, and return `root`."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        nuclei = np.zeros(size, bool)
        for centre in rng.uniform(0, size, (25, 2)):
            nuclei[disk(centre, 4, shape=size)] = True
        tile = rng.normal(np.where(nuclei[..., None], (85, 55, 140), (225, 160, 200)), 8)
        for directory_name, values in (
            ("images", tile.clip(0, 255).astype(np.uint8)),
            ("masks", nuclei),
        ):
            (root / directory_name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(root / directory_name / f"{number}.png")
    return root


def test_pixel_network_segments_nuclei_at_any_size_and_scale(cli, tmp_path):
    training_data, external_data = (
        write_tiles(tmp_path / "a", 0, 6, (90, 90)),
        write_tiles(tmp_path / "b", 1, 2, (45, 301)),
    )
    arguments = [
        "train",
        training_data,
        "--config",
        "segment",
        "--set",
        "masks.steps=60",
        "--out",
        "run",
    ]
    assert "Dice" in cli(*arguments).stdout and cli(*arguments, "--resume").exit_code == 0
    results = jbc.evaluate("run", external_data, out="out")
    assert results.config.masks.network == "pixels" and results.predictions["dice"].min() > 0.8
    masks = jbc.segment(external_data / "images", "masks", run="run", truth=external_data / "masks")
    assert np.allclose(masks["dice"], results.predictions["dice"])
    for path in external_data.glob("*/*.png"):
        resampling = Image.Resampling.NEAREST if "masks" in path.parts else Image.Resampling.BICUBIC
        Image.open(path).crop((0, 0, 60, 45)).resize((240, 180), resampling).save(path)
    enlarged = jbc.segment(
        external_data / "images", "enlarged", run="run", mask=external_data / "masks"
    )
    assert enlarged["dice"].min() > 0.8
    assert_cli_error(cli("predict", "run", external_data / "images"), "segmentation_run", "--run")
    assert_cli_error(cli("compare", "run", "out"), "segmentation_run")
    result = cli("train", training_data / "images", "--config", "segment")
    assert_cli_error(result, "no_usable_masks")


def test_search_encoders_holds_out_sites_and_shifts_gain_of_scans_with_masks(tmp_path):
    data = write_scans(tmp_path / "scans", 0)
    table = pd.read_csv(data)
    table.assign(site=table.index // 2 % 2).to_csv(data, index=False)
    values = MASK_SETTINGS | {"network.weights": "random", "features.families": ()}
    experiment = Experiment.prepare(data, jbc.load_config().with_values(values))
    details = search_encoders(experiment, "agwoa")
    assert (details["held_out"], details["shift"]) == ("sites", "at another gain")
