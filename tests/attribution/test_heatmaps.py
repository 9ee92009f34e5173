"""Heatmaps localise synthetic lesions in a noise background."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

import jbc
from jbc.attribution.heatmaps import select_class_pairs
from jbc.commands.heatmaps import predict_with_heatmaps
from jbc.encoders.trunk_encoder import TrunkEncoder
from jbc.imaging.attribution import distribute_logit
from jbc.imaging.planes import resize
from jbc.model.scores import Scores
from jbc.nn.pooling import attribute_spread_pooling, pool_stages
from jbc.report.heatmaps import COLOURS, get_class_colours

SIZE_PX = 128
CLASSES = ("normal", "benign", "malignant")


def generate_image(label, rng):
    """Return an image and its mask. A malignant lesion is noisy, and a benign one is dark."""
    tissue = 128 + 150 * ndimage.gaussian_filter(
        rng.normal(size=(SIZE_PX, SIZE_PX)), 2, mode="wrap"
    )
    centre = rng.uniform(22, SIZE_PX - 22, (2, 1, 1))
    mask = (np.hypot(*np.indices(tissue.shape) - centre) < 18) & (label != "normal")
    lesion = rng.normal(128, 50, tissue.shape) if label == "malignant" else 50
    return np.where(mask, lesion, tissue).clip(0, 255).astype(np.uint8), mask


def write_dataset(directory, count, seed):
    """Write `count` images of each class with their masks, and return the manifest's path."""
    rng, rows = np.random.default_rng(seed), []
    for number, label in enumerate(CLASSES * count):
        pixels, mask = generate_image(label, rng)
        Image.fromarray(pixels).save(directory / f"{number}.png")
        Image.fromarray(mask).save(directory / f"{number}_mask.png")
        rows.append((f"{number}.png", f"{number}_mask.png", label, f"p{seed}-{number}"))
    pd.DataFrame(rows, columns=["path", "mask", "label", "patient"]).to_csv(
        directory / "cases.csv", index=False
    )
    return directory / "cases.csv"


@pytest.fixture(scope="module")
def train(tmp_path_factory, small_config):
    cases = write_dataset(tmp_path_factory.mktemp("planted"), 16, seed=0)
    values = {"features.families": [], "network.cascade_width": 0, "training.epochs": 0}
    config = small_config.with_values(values | {"data.burnt_in_pictures": True})

    def train(name, values=(), labels=CLASSES):
        table = pd.read_csv(cases).replace({"label": dict(zip(CLASSES, labels, strict=True))})
        manifest = cases.with_stem(name)
        table.to_csv(manifest, index=False)
        return jbc.train(manifest, config.with_values(dict(values)), out=cases.parent / name)

    return train


@pytest.fixture(scope="module")
def run(train):
    return train("default")


@pytest.fixture(scope="module")
def model(run):
    return jbc.load(run.folder)


def compute_test_heatmaps(model, heat_maps, label, count):
    """Return the heatmaps of `count` new images of `label` versus normal, and their masks."""
    rng, target_class = np.random.default_rng(1), label.replace("normal", "malignant")
    images, masks = zip(*(generate_image(label, rng) for _ in range(count)), strict=True)
    heatmaps = heat_maps(
        model, images, [model.classes.index(name) for name in ("normal", target_class)]
    )
    return np.array([resize(heatmap, (SIZE_PX, SIZE_PX)) for heatmap in heatmaps]), masks


@pytest.mark.parametrize("label", ["benign", "malignant"])
def test_heatmap_localises_lesion_on_shared_scale(model, heat_maps, label):
    heatmaps, masks = compute_test_heatmaps(model, heat_maps, label, 8)
    for heatmap, mask in zip(heatmaps, masks, strict=True):
        assert ndimage.binary_dilation(mask, iterations=4).flat[heatmap.argmax()]
        assert heatmap[mask].mean() > 4 * abs(heatmap[~mask]).mean()
    assert 0.5 < np.median(heatmaps.max((1, 2))) / model.heatmap_scale < 3
    normal_heatmaps, _ = compute_test_heatmaps(model, heat_maps, "normal", 8)
    assert np.quantile(normal_heatmaps, 0.99) < 0.15 * model.heatmap_scale


def test_mean_heatmap_of_normal_images_has_no_spatial_bias(train, heat_maps):
    """Use no flips or centre window, which would mask an asymmetry or an edge artefact."""
    model = jbc.load(train("slides", {"network.pooling": "spread", "network.flips": 1}).folder)
    heatmaps, _ = compute_test_heatmaps(model, heat_maps, "normal", 48)
    heatmaps -= heatmaps.mean((1, 2), keepdims=True)
    # Averaging 48 independent heatmaps would scale the standard deviation by 1 / sqrt(48) = 0.14.
    assert heatmaps.mean(0).std() < 0.16 * heatmaps.std()
    assert abs(heatmaps.mean(0)).max() < 0.02 * model.heatmap_scale
    assert heatmaps[:, :, [0, -1]].std() < heatmaps.std() / 2


def test_heatmap_mean_equals_head_logit(model, heat_maps):
    linear_model = replace(model, config=model.config.with_values({"network.fuzzy": False}))
    (fold,) = linear_model.folds
    images = [generate_image(label, np.random.default_rng(2))[0] for label in CLASSES]
    log_probs = linear_model.head.predict_log_probs(fold.head, linear_model.encode(images))[:, -1]
    means = np.mean(heat_maps(linear_model, images, (0, 2)), axis=(1, 2))
    # The heatmaps omit only the bias, which is constant across images.
    assert np.ptp(log_probs[:, 2] - log_probs[:, 0] - means) < 0.02 * np.ptp(means)


def test_heatmap_uses_malignancy_head_for_subtype_versus_benign(train, heat_maps):
    model = jbc.load(train("subtypes", labels=("benign", "in situ", "invasive")).folder)
    pixels, mask = generate_image("benign", np.random.default_rng(4))
    benign, in_situ, invasive = map(model.classes.index, ("benign", "in situ", "invasive"))
    in_situ_heatmap, invasive_heatmap, subtype_heatmap = (
        resize(heat_maps(model, [pixels], pair)[0], mask.shape)
        for pair in ((benign, in_situ), (benign, invasive), (in_situ, invasive))
    )
    np.testing.assert_array_equal(in_situ_heatmap, invasive_heatmap)
    assert subtype_heatmap[mask].mean() < 0 < in_situ_heatmap[mask].mean()


def test_run_reports_attribution_inside_masks(run):
    localisation = run.metrics["heat_maps"]
    assert localisation["images"] == (run.predictions["label"] != "normal").sum()
    assert localisation["mask_area"] == pytest.approx(np.pi * 18**2 / SIZE_PX**2, rel=0.02)
    assert localisation["inside_masks"]["value"] > 3 * localisation["mask_area"]
    assert localisation["peaks_inside"] >= 0.75 * localisation["images"]
    page = (run.folder / "report.html").read_text()
    assert f"{localisation['inside_masks']['value']:.0%} of the attribution" in page
    examples = run.details["successes"]
    assert [example["label"] for example in examples][::3] == ["malignant"] * 2
    assert all((run.folder / "figures" / example["heat"]).exists() for example in examples)


def test_predict_with_heatmaps_encodes_once_and_uses_predicted_class_colour(
    model, tmp_path, monkeypatch
):
    cases, call_counts, encode = (
        write_dataset(tmp_path, 1, seed=3),
        Counter(),
        TrunkEncoder.__call__,
    )
    monkeypatch.setattr(TrunkEncoder, "compute_grids", None)
    monkeypatch.setattr(
        TrunkEncoder,
        "__call__",
        lambda encoder, images: (
            call_counts.update(images=len(images.refs)) or encode(encoder, images)
        ),
    )
    table, files = predict_with_heatmaps(model, cases, tmp_path / "maps")
    assert (call_counts["images"], table["predicted"].tolist()) == (3, [*CLASSES])
    pd.testing.assert_frame_equal(table, model.predict(cases), atol=0.02)
    colours = dict(zip(model.classes, get_class_colours(model), strict=True))
    for number in (1, 2):
        inside = np.asarray(Image.open(files[number]))[
            np.asarray(Image.open(tmp_path / f"{number}_mask.png"))
        ]
        correlations = {
            name: np.corrcoef(inside.mean(0), COLOURS[colour])[0, 1]
            for name, colour in colours.items()
        }
        assert max(correlations, key=correlations.get) == CLASSES[number]


def test_select_class_pairs_returns_predicted_and_most_probable_other_class():
    log_probs = np.log([[0.6, 0.3, 0.1], [0.2, 0.7, 0.1], [0.3, 0.45, 0.25], [0.3, 0.1, 0.6]])[
        :, None
    ]
    scores = Scores(log_probs, np.zeros(4, bool), np.inf, np.inf, 0)
    assert select_class_pairs(scores) == [(0, 1), (0, 1), (0, 1), (0, 2)]
    assert select_class_pairs(scores._replace(threshold=-1.5)) == [(0, 1), (0, 1), (1, 2), (0, 2)]


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (3, 3), (12, 17)])
def test_distribute_logit_preserves_total_and_ignores_border(shape):
    logits, weights = np.random.default_rng(0).random((2, *shape))
    heatmap = distribute_logit(3.0, logits, weights)
    assert heatmap.mean() == pytest.approx(3)
    logits[:, -1] += 100
    np.testing.assert_allclose(distribute_logit(3.0, logits, weights), heatmap)


def test_attribute_spread_pooling_assigns_variance_to_lesion():
    rng = np.random.default_rng(0)
    background, slope = rng.normal(size=(40, 40, 16)), np.eye(16)[0]
    with_lesion = background.copy()
    with_lesion[10:18, 10:18, 0] *= 10
    before, after = np.asarray(pool_stages([np.stack([background, with_lesion])], "spread"))
    total = (after - before) @ slope
    heatmap = distribute_logit(total, attribute_spread_pooling(with_lesion, slope, before))
    assert heatmap[10:18, 10:18].sum() / heatmap.size == pytest.approx(total, rel=0.1)


@pytest.mark.parametrize("name", ["format-1/resnet-ga", "format-2/fs-resnet-paper"])
def test_older_formats_derive_heatmap_scale_from_weights(name, tmp_path):
    run = Path(__file__).parents[1] / "runs/saved" / name
    model = jbc.load(run)
    (file,) = jbc.write_heat_maps(model, run.parent / "probe.png", tmp_path)
    tint = np.ptp(np.asarray(Image.open(file)), axis=-1)
    assert model.heatmap_scale is None
    assert tint.any()
