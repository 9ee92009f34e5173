"""End-to-end runs with a robust branch, on a small randomly initialised transformer."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jbc
from jbc.config.image_resolution import derive_robust_values
from jbc.config.robust import RobustOptions
from jbc.config.summary import ImageSummary
from jbc.encoders.robust import POOLED
from jbc.io.frames import Frame
from jbc.model.stages.gate import GateStage
from jbc.nn.trunks import TRUNKS
from jbc.nn.trunks.vit import VitTrunk
from jbc.serve.request_options import RequestOptions
from jbc.serve.scorer import Scorer

TINY_TRUNK = VitTrunk(width=16, depth=2, heads=2, hidden=32, layer_scale=False)


@pytest.fixture(scope="module")
def config(small_config):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TRUNKS, "tiny", TINY_TRUNK)
        robust = {"trunk": "tiny", "weights": "random", "directions": 2}
        second_view = {"blocks": (1, 2), "pooling": ("mean", "token"), "mpp": 1.68}
        robust["views"] = [{"trunk": "tiny", "weights": "random", **second_view}]
        values = {"features.families": (), "training.epochs": 0, "network.cascade_width": 0}
        yield small_config.with_values({"robust": robust, "data.mpp": 0.84, **values})


@pytest.fixture(scope="module")
def run(images, config, tmp_path_factory):
    return jbc.train(images, config, out=tmp_path_factory.mktemp("robust") / "run")


@pytest.fixture(scope="module")
def model(run):
    return jbc.load(run.folder, mpp=0.84)


@pytest.mark.parametrize(
    "values",
    [{"network.weights": "random"}, {"network.trunk": "resnet34"}, {"network.frozen": False}],
)
def test_robust_branch_is_disabled_for_customised_trunk(values):
    config = jbc.load_config()
    assert config.disable_unsupported_robust_branch().robust.on
    assert not config.with_values(values).disable_unsupported_robust_branch().robust.on


def test_robust_branch_is_enabled_only_in_default_and_large_presets():
    names = jbc.config.schema.list_presets()
    enabled_presets = {name for name in names if jbc.load_config(name).robust.on}
    assert enabled_presets - {"segment"} == {"fs-resnet", "fs-resnet-large"}


@pytest.mark.parametrize(
    ("colour", "size_px", "mpp", "view", "tile"),
    [
        ((230, 170, 210), 700, 0, "tissue", 224),
        ((230, 170, 210), 224, 0.42, "tissue", 112),
        ((200, 200, 200), 50, 0, "whole", 56),
        ((90, 60, 20), 700, 0, "whole", 224),
    ],
)
def test_derive_robust_values_tiles_only_histology_and_fits_tile_size(
    colour, size_px, mpp, view, tile
):
    images, sizes = [np.full((size_px, size_px, 3), colour, np.uint8)], np.full((1, 2), size_px)
    resolved = derive_robust_values(RobustOptions(), ImageSummary(images, sizes), sizes, mpp)
    assert resolved == {"view": view, "usual_mpp": mpp, "tile": tile}


def test_log_odds_are_gated_sum_of_branches_in_train_predict_and_serve(run, model, images):
    predictions = run.predictions
    gated_log_odds = sum(
        predictions[f"rule_{branch}"] * predictions[f"log_odds_{branch}"]
        for branch in ("residual", "robust")
    )
    np.testing.assert_allclose(predictions["log_odds"], gated_log_odds, atol=1e-6)
    assert run.metrics["rules"]["robust"]["strength"] == pytest.approx(
        predictions["rule_robust"].mean()
    )
    assert "stain-invariant branch" in (run.folder / "report.html").read_text()
    row, columns = predictions.iloc[-1], ["log_odds", "log_odds_robust", "rule_robust", "mpp"]
    single_prediction = model.predict(images / row["path"]).iloc[0]
    scorer = Scorer(model.grid_model, "")
    dataset = scorer.load_cases((images / row["path"]).read_bytes(), RequestOptions())
    served = scorer.score_case(dataset, 0).model_dump()
    for actual in (single_prediction, pd.Series(served)):
        assert list(actual[columns]) == pytest.approx(list(row[columns]), abs=1e-3)


def test_declared_mpp_compensates_for_upscaling_and_missing_mpp_is_estimated(run, model, images):
    image = Image.open(images / run.predictions["path"].iloc[0])
    large = np.asarray(image.resize((128, 128), Image.Resampling.LANCZOS))
    original, declared_scale, wrong_scale = model.encode(
        [np.asarray(image), Frame(large, mpp=0.42), large]
    )[POOLED]
    assert np.linalg.norm(declared_scale - original) < 0.3 * np.linalg.norm(wrong_scale - original)
    assert not model.predict(large)["mpp_estimated"].any()
    assert jbc.load(run.folder).predict(large)["mpp_estimated"].all()


def test_unusual_images_get_finite_scores_and_heatmaps_of_same_aspect(model, heat_maps):
    rng = np.random.default_rng(0)
    unusual_images = [
        rng.integers(256, size=(20, 80, 3), dtype=np.uint8),
        np.zeros((5, 5), np.uint8),
    ]
    table = model.predict(unusual_images)
    assert np.isfinite(table["log_odds"]).all()
    assert table["unfamiliar"].all()
    heatmaps = heat_maps(model, unusual_images)
    assert [heatmap.shape for heatmap in heatmaps] == [(32, 128), (64, 64)]
    assert np.isfinite(heatmaps[1]).all() and heatmaps[0].any()


def test_robust_heatmap_is_positive_on_highest_scoring_tile(model, images, heat_maps):
    values = {"robust.cover": 1, "data.mpp": model.config.robust.mpp}
    (fold,) = model.get_folds(1)
    edges = np.array([-2e6, -1e6])
    fold = fold.update_stage(GateStage, lambda gate: GateStage(replace(gate.site, edges=edges)))
    model = replace(model, config=model.config.with_values(values), folds=(fold,))
    tiles = [np.asarray(Image.open(path))[:56, :56] for path in sorted(images.glob("*/*/0.png"))]
    ranked = np.argsort(model.predict(tiles)["log_odds"].to_numpy())
    glass = np.full((56, 56, 3), 255, np.uint8)
    (heatmap,) = heat_maps(model, [np.hstack([tiles[ranked[0]], glass, tiles[ranked[-1]]])])
    left, _, right = np.array_split(heatmap, 3, axis=1)
    assert left.mean() < 0 < right.mean()


def test_ablate_runs_internal_and_external_validation(images, config, tmp_path):
    for path in images.rglob("*.png"):
        copy = tmp_path / "other" / path.parts[-3] / path.parts[-2] / path.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(len(str(copy))).integers(
            256, size=(64, 64, 3), dtype=np.uint8
        )
        Image.blend(
            Image.open(path).rotate(30, fillcolor="pink"), Image.fromarray(noise), 0.1
        ).save(copy)
    # The external set reuses the training set's patient ids, as --other-patients declares.
    config = config.with_values({"seen.matching_ids": "other"})
    arguments = {
        "variants": ["resnet", "blind"],
        "outside": tmp_path / "other",
        "out": tmp_path / "a",
    }
    table = jbc.ablate(images, config, **arguments)
    aucs = table[table["metric"] == "auc"].set_index("tested")["value"]
    internal, external = (
        pd.read_csv(tmp_path / "a" / subdirectory / "blind/predictions.csv")
        for subdirectory in ("", "outside")
    )
    assert list(aucs.index) == ["home", "outside"]
    assert (len(external), external["rule_robust"].min(), internal["rule_robust"].min()) == (
        48,
        1,
        1,
    )
    pd.testing.assert_frame_equal(jbc.ablate(images, config, **arguments, resume=True), table)


def test_branch_scores_exclude_clinical_covariates(images, config, tmp_path):
    files = sorted(images.rglob("*.png"))
    manifest = pd.DataFrame(
        [(str(file), *file.parts[-3:-1]) for file in files], columns=["path", "label", "patient"]
    )
    patient_indices = pd.factorize(manifest["patient"])[0]
    manifest["age"] = 45 + 9 * (manifest["label"] == "malignant") + patient_indices * 5 % 13
    manifest.to_csv(tmp_path / "cases.csv", index=False)
    image_run, clinical_run = (
        jbc.train(
            tmp_path / "cases.csv",
            config.with_values({"data.with_columns": columns}),
            out=tmp_path / f"run-{columns}",
        )
        for columns in ("", "age")
    )
    for branch in ("residual", "robust"):
        column = f"log_odds_{branch}"
        np.testing.assert_allclose(
            clinical_run.predictions[column], image_run.predictions[column], atol=1e-4
        )
        assert clinical_run.metrics["rules"][branch] == image_run.metrics["rules"][branch]
    assert clinical_run.get_image_auc() == image_run.metrics["test"]["auc"]
    comparison = jbc.compare([clinical_run.folder] * 2).set_index("metric")
    assert comparison["value"]["auc_images"] == image_run.metrics["test"]["auc"]["value"]

    # Another prevalence shifts every log-odds by the same amount.
    original, shifted = (
        jbc.load(clinical_run.folder, mpp=0.84, prevalence=prevalence)
        .predict(files[0], columns={"age": 50})
        .filter(like="log_odds")
        for prevalence in (0.5, 0.1)
    )
    np.testing.assert_allclose(shifted - original, np.log(1 / 9), atol=1e-4)
