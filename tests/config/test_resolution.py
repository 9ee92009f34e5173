"""`resolve_config` replaces the placeholders of a config, based on a summary of the dataset."""

import numpy as np
import pytest

from jbc.config import trunk_resolution
from jbc.config.resolution import resolve_config
from jbc.config.resolved import ResolvedConfig
from jbc.config.schema import Config, list_presets, load_config
from jbc.config.summary import DatasetSummary, ImageSummary, MaskSummary
from jbc.config.trunk_set import TrunkSet
from jbc.errors import InputError
from jbc.nn.trunks import TRUNKS, LoadedTrunk
from jbc.nn.trunks.vit import VitTrunk
from tests.assertions import raises_input_error

PINNED_WEIGHTS = "hf:owner/name@" + 40 * "a"
TINY_VIT = VitTrunk(width=16, depth=2, heads=2, hidden=32, patch=16, layer_scale=False)
STAIN_COLOUR, GREY_COLOUR = (230, 170, 210), (120, 120, 120)


@pytest.fixture(autouse=True)
def trunks_without_weights(monkeypatch):
    """Register the trunk "tiny", and load every trunk without reading its weights."""

    def open_trunk(name, weights, key):
        source = PINNED_WEIGHTS if weights == "imagenet" else weights
        return LoadedTrunk(TRUNKS.get(name, TINY_VIT), {}, source)

    monkeypatch.setitem(TRUNKS, "tiny", TINY_VIT)
    monkeypatch.setattr(trunk_resolution, "open_trunk", open_trunk)


def build_summary(in_colour=True, size=(460, 700), **fields):
    image = np.full((64, 64, 3), STAIN_COLOUR if in_colour else GREY_COLOUR, np.uint8)
    return DatasetSummary(images=ImageSummary([image], np.array([size]), in_colour), **fields)


def resolve(values, preset="fs-resnet", in_colour=True):
    config = load_config(preset).with_values({"preprocess.size": (460, 700), **values})
    return resolve_config(config, build_summary(in_colour)).config


@pytest.mark.parametrize("preset", list_presets())
@pytest.mark.parametrize("in_colour", [True, False])
def test_resolve_config_is_idempotent_and_round_trips_through_toml(preset, in_colour, tmp_path):
    summary = build_summary(in_colour, positive_class="malignant")
    resolved, _ = resolve_config(load_config(preset), summary)
    assert isinstance(resolved, ResolvedConfig)
    assert resolved.data.positive == "malignant"
    (tmp_path / "config.toml").write_text(resolved.to_toml(), encoding="utf-8")
    reloaded = load_config(tmp_path / "config.toml")
    assert reloaded == resolved
    assert hash(reloaded) == hash(resolved)
    assert resolve_config(reloaded, summary).config == resolved


@pytest.mark.parametrize(
    ("key", "placeholder"),
    [
        ("preprocess.size", ()),
        ("network.flips", 0),
        ("network.pooling", ()),
        ("robust.view", "auto"),
        ("robust.dtype", "auto"),
    ],
)
def test_resolved_config_rejects_placeholder(key, placeholder):
    config = resolve({}).with_values({key: placeholder})
    assert type(config) is Config
    with pytest.raises(ValueError, match=key):
        ResolvedConfig.from_config(config, build_summary())


def test_resolve_config_loads_no_trunk_for_tabular_data():
    config, trunks = resolve_config(Config(), DatasetSummary())
    assert (config.robust.trunk, trunks) == ("none", ())


def test_resolve_config_tiles_large_images():
    config, _ = resolve_config(Config(), build_summary(in_colour=False, size=(4096, 3328)))
    assert (config.tiles.kind, config.tiles.long_side) == ("scan", 2048)


@pytest.mark.parametrize(
    ("has_many_objects", "network", "trunk_count"), [(False, "tokens", 1), (True, "pixels", 0)]
)
def test_resolve_config_selects_mask_network(has_many_objects, network, trunk_count):
    summary = build_summary(in_colour=False, masks=MaskSummary((500, 500), has_many_objects))
    config, trunks = resolve_config(load_config("segment"), summary)
    masks = config.masks
    assert (masks.network, masks.size, masks.colour) == (network, (280, 280), "drop")
    assert len(trunks) == trunk_count


def test_trunk_set_stores_robust_trunks_in_reverse_order():
    trunks = TrunkSet(views=("a", "b"), robust=("c", "d"))
    assert trunks.stored_order == ("a", "b", "d", "c")
    assert TrunkSet.from_stored_order(trunks.stored_order, robust_count=2) == trunks


@pytest.mark.parametrize(
    ("values", "code", "expected_values"),
    [
        ({"views": "dinov2-smal"}, "invalid_config_value", ["'views.trunk'", "'dinov2-small'"]),
        ({"views": "lstm"}, "invalid_config_value", ["'views'", "lstm"]),
        ({"views": [{"frozen": False}]}, "invalid_config_value", ["'views.frozen'"]),
        ({"views.trunk": "resnet18"}, "unknown_config_key", ["[[views]]"]),
        ({"network.pooling": "token"}, "pooling_requires_class_token", ["resnet18"]),
        ({"network.blocks": 3}, "blocks_require_transformer", ["resnet18", "[3]"]),
    ],
)
def test_invalid_trunk_options_are_rejected(values, code, expected_values):
    with raises_input_error(code, *expected_values):
        resolve(values)


def test_block_beyond_transformer_depth_is_rejected():
    with pytest.raises(InputError, match=r"\b1\b.*\b2\b"):
        resolve({"views": [{"trunk": "tiny", "blocks": 3}]})


def test_explicit_trunk_replaces_all_preset_trunks():
    assert resolve({}, "fs-resnet-large", in_colour=False).network.trunk == "resnet50"
    assert len(resolve({}, "fs-resnet-large").robust.all_views) == 3
    robust = resolve({"robust.trunk": "dinov2-base"}, "fs-resnet-large").robust
    assert (robust.views, robust.blocks) == ((), ())
    config = resolve({"network.trunk": "resnet34"}, "fs-resnet-large", in_colour=False)
    assert [view.trunk for view in config.all_views] == ["resnet34"]


def test_changing_trunk_resets_resolved_trunk_options():
    resolved = resolve({"views": "resnet50"})
    assert [view.weights for view in resolved.all_views] == [PINNED_WEIGHTS, PINNED_WEIGHTS]
    (view,) = resolved.with_values({"network.trunk": "dinov2-small"}).all_views
    assert (view.weights, view.pooling, view.dtype) == ("imagenet", (), "auto")


@pytest.mark.parametrize("size", [(460, 700), (64, 64), (774, 508), (250, 260), (100, 1000)])
def test_transformer_input_size_preserves_aspect_ratio_and_bounds_patch_count(size):
    network = resolve({"network.trunk": "dinov2-small", "preprocess.size": size}).network
    row_count, column_count = np.divide(network.size, 14)
    assert row_count.is_integer()
    assert column_count.is_integer()
    assert 240 <= row_count * column_count <= 410
    assert row_count / column_count == pytest.approx(size[0] / size[1], rel=0.07)
    assert network.pooling == ("token", "mean")


@pytest.mark.parametrize(
    ("requested", "fastest", "expected"),
    [
        ("auto", "bfloat16", "bfloat16"),
        ("auto", "float32", "float32"),
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "float32", "float32"),
    ],
)
def test_resolve_config_records_effective_dtype(requested, fastest, expected, monkeypatch):
    monkeypatch.setattr(VitTrunk, "get_fastest_dtype", lambda _: fastest)
    assert resolve({"network.trunk": "tiny", "network.dtype": requested}).network.dtype == expected


def test_default_pooling_follows_model_card():
    views = [{"trunk": "tiny", "weights": f"hf:{name}"} for name in ("MahmoodLab/UNI2-h", "a/b")]
    poolings = [view.pooling for view in resolve({"views": views}).views]
    assert poolings == [("token",), ("token", "mean")]


def test_fine_tuned_trunk_has_pinned_weights_and_no_frozen_options():
    network = resolve({"network.trunk": "tiny", "network.frozen": False}).network
    assert (network.weights, network.dtype, network.size) == (PINNED_WEIGHTS, "auto", ())


def test_resolved_config_contains_no_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    views = ["/home/henrietta/uni", {"weights": str(tmp_path / "models/r18")}]
    first, second = resolve({"views": views}).views
    assert (first.trunk, second.weights) == ("./uni", "./models/r18")
