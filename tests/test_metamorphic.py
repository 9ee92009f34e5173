"""Predictions must be invariant to borders, scale bars and re-encoding of an image."""

from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

import jbc
from jbc.data.builtin import write_synthetic_images
from jbc.nn.trunks import TRUNKS
from jbc.nn.trunks.vit import VitTrunk
from tests.config.resolution_steps import resolve_image_options
from tests.imaging import annotations
from tests.imaging.annotations import compress_jpeg, encode_image, make_tissue

SIZE_PX = 128
BRANCH_COLUMNS = ["log_odds_residual", "log_odds_robust"]
TINY_TRUNK = VitTrunk(width=16, depth=2, heads=2, hidden=32, layer_scale=False)
LOSSY_CHANGES = {
    "painted_frame": partial(annotations.paint_frame, color="black", width_px=4),
    "jpeg_frame": lambda image: compress_jpeg(ImageOps.expand(image, 11, "black"), 95),
    "field_stop": annotations.paint_field_stop,
    "rotation_corners": partial(annotations.paint_corners, color="black"),
    "rectangle": partial(annotations.paint_rectangle, color="black"),
    "scale_bar": partial(annotations.paint_scale_bar, color="black"),
    "jpeg": partial(compress_jpeg, quality=95),
}


@pytest.fixture(scope="module")
def model(small_config, tmp_path_factory):
    """Train a model with the default's two branches, on randomly initialised trunks."""
    directory = tmp_path_factory.mktemp("metamorphic")
    write_synthetic_images(
        directory / "images", patient_count=20, images_per_patient=2, size_px=SIZE_PX
    )
    settings = {
        "robust": {"trunk": "tiny", "weights": "random", "directions": 2, "views": []},
        "features.families": (),
        "training.epochs": 0,
        "network.cascade_width": 0,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TRUNKS, "tiny", TINY_TRUNK)
        jbc.train(directory / "images", small_config.with_values(settings), out=directory / "run")
        yield jbc.load(directory / "run")


@pytest.fixture(scope="module")
def originals():
    """Return tissue images that alternate between benign and malignant."""
    return [make_tissue(seed, SIZE_PX, grade=1.4 * (seed % 2) - 0.2) for seed in range(6)]


@pytest.fixture(scope="module")
def expected(model, originals):
    return predict_images(model, originals)


def predict_images(model, images):
    return model.predict([np.asarray(image) for image in images]).drop(columns=["id", "path"])


def assert_same_predictions(actual, expected):
    for column in ["log_odds", "mpp", *BRANCH_COLUMNS]:
        np.testing.assert_allclose(actual[column], expected[column], atol=1e-4)
    for column in ["predicted", "refer", "unfamiliar"]:
        assert actual[column].equals(expected[column])


@pytest.mark.parametrize(
    ("color", "widths"),
    [
        ("black", 3),
        ("black", 20),
        ("white", 8),
        ("gray", (0, 40, 0, 40)),
        ("navy", (15, 0, 0, 0)),
        ("red", (4, 9, 0, 17)),
    ],
)
def test_added_border_keeps_prediction(model, originals, expected, color, widths):
    framed = [ImageOps.expand(image, widths, color) for image in originals]
    assert_same_predictions(predict_images(model, framed), expected)


@pytest.mark.parametrize(
    ("image_format", "options"),
    [("PNG", {}), ("TIFF", {"compression": "tiff_lzw"}), ("BMP", {}), ("WEBP", {"lossless": True})],
)
def test_lossless_encoding_keeps_prediction(
    model, originals, expected, tmp_path, image_format, options
):
    paths = [tmp_path / f"{index}.{image_format.lower()}" for index in range(len(originals))]
    for path, image in zip(paths, originals, strict=True):
        path.write_bytes(encode_image(image, image_format, **options))
    assert_same_predictions(model.predict(paths), expected)


@pytest.mark.parametrize("change", LOSSY_CHANGES)
def test_lossy_change_shifts_log_odds_less_than_class_separation(
    model, originals, expected, change
):
    """Each `change` alters pixels, so a branch may shift by a fraction of the class separation."""
    actual = predict_images(model, map(LOSSY_CHANGES[change], originals))
    for column in BRANCH_COLUMNS:
        class_separation = expected[column][1::2].mean() - expected[column][::2].mean()
        assert (actual[column] - expected[column]).abs().mean() < class_separation / 3
    assert actual["predicted"].equals(expected["predicted"])


def test_heatmap_follows_content_inside_border(model, originals, heat_maps):
    framed = ImageOps.expand(originals[1], (SIZE_PX, 0, 0, SIZE_PX // 2), "black")
    expected_heatmap, heatmap = heat_maps(model, [np.asarray(originals[1]), np.asarray(framed)])
    row_count, column_count = heatmap.shape[0] * 2 // 3, heatmap.shape[1] // 2
    assert not heatmap[row_count:].any()
    assert not heatmap[:, :column_count].any()
    content_heatmap = Image.fromarray(np.float32(heatmap[:row_count, column_count:])).resize(
        expected_heatmap.shape[::-1]
    )
    np.testing.assert_allclose(
        content_heatmap, expected_heatmap, atol=0.05 * np.abs(expected_heatmap).max()
    )


def test_framed_training_images_resolve_same_view_and_size(originals):
    framed = [np.asarray(ImageOps.expand(image, 20, "black")) for image in originals]
    config = resolve_image_options(
        jbc.load_config(), framed, np.array([image.shape[:2] for image in framed])
    )
    assert config.robust.view == "tissue"
    assert config.preprocess.size == (SIZE_PX, SIZE_PX)
