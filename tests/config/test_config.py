"""Loading, parsing and validation of configs."""

import pytest

from jbc.config.schema import Config, list_presets, load_config, parse_settings
from jbc.errors import InputError
from tests.assertions import raises_input_error


def test_default_preset_equals_field_defaults():
    assert load_config("fs-resnet") == Config()


@pytest.mark.parametrize("preset", list_presets())
def test_to_toml_round_trips_through_load_config(preset, tmp_path):
    config = load_config(preset).with_values({"selection.keep": ["a, b", "é"]})
    (tmp_path / "c.toml").write_text(config.to_toml(), encoding="utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "c.toml") == config


def test_parse_settings_accepts_any_case_spaces_quotes_and_lists():
    settings = [
        "Training.Epochs = 3",
        "preprocess.size=96",
        "data.classes=['a', b]",
        "data.positive=1",
        "network.fuzzy=False",
        "features.families=[]",
        'network.trunk="none"',
    ]
    config = Config().with_values(parse_settings(settings))
    assert (config.training.epochs, config.preprocess.size) == (3, (96, 96))
    assert (config.data.classes, config.data.positive) == (("a", "b"), "1")
    assert (config.network.fuzzy, config.network.trunk) == (False, "none")
    assert config.features.families == ()


@pytest.mark.parametrize(
    ("setting", "code", "expected_values"),
    [
        ("training.epoch=3", "unknown_config_key", ["'training.epoch'", "'training.epochs'"]),
        ("learning_rate=1", "unknown_config_key", ["'training.learning_rate'"]),
        ("nonsense=1", "unknown_config_key", ["'nonsense'", "data, split"]),
        ("training.learning_rate=nan", "invalid_config_value", ["'training.learning_rate'", "nan"]),
        ("training.optimizer=lion", "invalid_config_value", ["'lion'", "'adam'"]),
        ("features.wavelet=db44", "invalid_config_value", ["'features.wavelet'", "'db44'"]),
        ("classifier.kind=logistik", "invalid_config_value", ["'classifier.kind'", "'logistic'"]),
        ("training.epochs", "malformed_setting", ["KEY=VALUE"]),
    ],
)
def test_invalid_setting_raises_error_with_key(setting, code, expected_values):
    with raises_input_error(code, *expected_values):
        Config().with_values(parse_settings([setting]))


def test_load_config_accepts_any_case_and_numeric_class_names(tmp_path):
    text = "[Data]\nclasses = [0, 1]\npositive = 1\n[training]\noptimizer = 'Adam'\n"
    (tmp_path / "c.toml").write_text(text)
    config = load_config(tmp_path / "c.toml")
    assert (config.data.classes, config.data.positive) == (("0", "1"), "1")
    assert config.training.optimizer == "adam"


def test_load_config_parses_views_from_names_and_tables(tmp_path):
    config = load_config().with_values({"views": "dinov2-small, resnet50"})
    assert [view.trunk for view in config.all_views] == ["resnet18", "dinov2-small", "resnet50"]
    path = tmp_path / "c.toml"
    path.write_text(
        '[[views]]\nTrunk = "dinov2-small"\npooling = "Mean"\nblocks = [9, 12]\nsize = 224\n'
    )
    config = load_config(path)
    (view,) = config.views
    assert (view.pooling, view.blocks, view.size) == (("mean",), (9, 12), (224, 224))
    path.write_text(config.to_toml())
    assert load_config(path) == config


@pytest.mark.parametrize(
    ("content", "code", "expected_values"),
    [
        (rb'split.official = "C:\Users\me"', "invalid_toml", ["Windows"]),
        (rb'split.official = "C:\temp\folds"', "control_character_in_config", ["Windows"]),
        ("data.positive = “a”".encode(), "invalid_toml", ["line 1"]),
        (b"seed = " + 5000 * b"[", "invalid_toml", []),
    ],
    ids=["invalid escape", "valid escape", "curly quotes", "deep nesting"],
)
def test_load_config_rejects_malformed_toml(tmp_path, content, code, expected_values):
    (tmp_path / "c.toml").write_bytes(content)
    with raises_input_error(code, "c.toml", *expected_values):
        load_config(tmp_path / "c.toml")


def test_load_config_rejects_utf16(tmp_path):
    (tmp_path / "c.toml").write_bytes("seed = 1".encode("utf-16"))
    with pytest.raises(InputError, match="UTF-8"):
        load_config(tmp_path / "c.toml")


def test_load_config_rejects_oversized_file_without_reading_it(tmp_path):
    with (tmp_path / "c.toml").open("wb") as sparse_file:
        sparse_file.truncate(2**32)
    with pytest.raises(InputError, match="64 MiB"):
        load_config(tmp_path / "c.toml")


def test_invalid_union_value_is_reported_under_its_key():
    with raises_input_error("invalid_config_value", "'decision.prevalence'"):
        Config().with_values({"decision.prevalence": 3})
