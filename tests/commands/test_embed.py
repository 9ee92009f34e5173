"""`jbc embed` writes embeddings that reproduce the features and splits of their images."""

import shutil

import numpy as np
import pytest

import jbc
from jbc.commands.experiment import Experiment
from jbc.encoders.registry import build_extractor
from jbc.runs.result_tables import build_split_table
from tests.assertions import raises_input_error


@pytest.fixture(scope="module")
def config(small_config):
    return small_config.with_values({"features.families": (), "split.folds": 3, "seed": 4})


@pytest.fixture(scope="module")
def anonymous_images(images, tmp_path_factory):
    """A copy of `images` without the patient directories."""
    directory = tmp_path_factory.mktemp("anonymous")
    for number, file in enumerate(sorted(images.rglob("*.png"))):
        class_directory = directory / file.parent.parent.name
        class_directory.mkdir(exist_ok=True)
        shutil.copy(file, class_directory / f"{number}.png")
    return directory


@pytest.mark.parametrize(
    ("fixture_name", "suffix"),
    [("images", ".h5"), ("anonymous_images", ".npz"), ("anonymous_images", ".csv")],
)
def test_embed_output_reproduces_trunk_features_and_splits(
    fixture_name, suffix, config, request, tmp_path
):
    data, output_path = request.getfixturevalue(fixture_name), tmp_path / f"vectors{suffix}"
    jbc.embed(data, config, out=output_path)
    expected, actual = Experiment.prepare(data, config), Experiment.prepare(output_path, config)
    expected_splits = build_split_table(expected.dataset, expected.splits)
    assert build_split_table(actual.dataset, actual.splits).to_csv() == expected_splits.to_csv()
    assert list(actual.dataset.cases["own_patient"]) == list(expected.dataset.cases["own_patient"])
    extractor = build_extractor(expected.config.encoder_options, expected.trunks)
    features = extractor(expected.dataset.image_refs, expected.dataset.fingerprints)
    np.testing.assert_allclose(actual.dataset.table, features["view1"], atol=1e-5)


def test_embed_column_names_depend_on_encoder(images, config):
    first = jbc.embed(images, config)
    second = jbc.embed(images, config.with_values({"network.pooling": "mean"}))
    assert first.shape == second.shape
    assert not any(name.startswith("view") for name in first.columns.intersection(second.columns))


@pytest.mark.parametrize(
    ("preset", "output_name", "code", "expected_value"),
    [
        ("psownn", "new.npz", "no_frozen_trunk", "network.frozen"),
        ("fs-resnet-paper", "new.npz", "no_frozen_trunk", "network.frozen"),
        ("fs-resnet", "new.pkl", "unsupported_output_format", "new.pkl"),
        ("fs-resnet", "old.h5", "output_exists", "old.h5"),
        ("fs-resnet", "absent/new.h5", "output_directory_not_found", "absent"),
    ],
)
def test_embed_validates_arguments_before_loading_data(
    preset, output_name, code, expected_value, tmp_path
):
    (tmp_path / "old.h5").touch()
    with raises_input_error(code, expected_value):
        jbc.embed("no data", preset, out=tmp_path / output_name)
