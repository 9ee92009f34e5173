import io
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.config.schema import list_presets
from jbc.swarm import OPTIMIZERS

NO_TRUNK = (
    "--set",
    "network.trunk=none",
    "--set",
    "features.families=glcm",
    "--set",
    "training.epochs=0",
)


def test_help_imports_nothing_heavy():
    script = "import sys, jbc.cli.main as cli; cli.main(['train', '--help'], standalone_mode=False)"
    script += (
        "; sys.exit(str({'jax', 'numpy', 'pydantic', 'rich'} & set(sys.modules) or '') or None)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_help_names_every_optimizer_and_preset(cli):
    text = "".join(cli("search", "--help").stdout.split())
    assert all(name in text for name in (*OPTIMIZERS, *list_presets()))


@pytest.fixture
def mistakes(images, tmp_path):
    (tmp_path / "empty").mkdir()
    shutil.copytree(images / "benign", tmp_path / "one/benign")
    broken = shutil.copytree(images, tmp_path / "broken")
    (broken / "benign/synthetic-000/bad.png").write_text("not an image")
    (broken / "malignant/synthetic-001/worse.jpg").touch()
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/mine.txt").write_text("precious")
    (tmp_path / "typo.toml").write_text("[training]\nepoks = 3")
    (tmp_path / "images").symlink_to(images)


@pytest.mark.parametrize(
    ("command", "causes"),
    [
        ("train empty", ["no images in empty"]),
        ("train absent", ["absent does not exist"]),
        ("train one", ["only one class, 'benign'"]),
        ("train images --folds 9", ["Too few patients", "9 patients", "8 benign"]),
        ("train images --set training.epoks=3", ["training.epoks"]),
        ("train images --config typo.toml", ["training.epoks", "typo.toml"]),
        ("train images --config fs-resnot", ["Did you mean 'fs-resnet'"]),
        ("train images --classes benign,maligned", ["'maligned'"]),
        ("train images --set network.weights=nowhere", ["nowhere"]),
        ("train broken", ["bad.png", "worse.jpg"]),
        ("train images --out taken", ["taken already exists"]),
        ("search --out taken", ["taken already exists"]),
        ("search --optimizer wolves", ["'wolves'", "agwoa"]),
        ("predict taken images", ["taken is not a run directory"]),
        ("features images --out taken/mine.txt", ["mine.txt already exists"]),
    ],
)
def test_mistakes_give_status_2_and_leave_nothing(cli, mistakes, tmp_path, command, causes):
    before = sorted(tmp_path.rglob("*"))
    result = cli(*command.split())
    assert result.exit_code == 2
    assert all(cause in result.stderr for cause in causes), result.stderr
    assert not result.stdout
    assert sorted(tmp_path.rglob("*")) == before
    assert (tmp_path / "taken/mine.txt").read_text() == "precious"


def test_without_data_search_uses_wisconsin_and_train_takes_its_config(cli):
    assert "Wisconsin" in cli("search", "--optimizer", "agwoa", "--out", "found").stdout
    assert "Wisconsin" in cli("train", "--config", "found/config.toml", "--out", "run").stdout
    predictions = pd.read_csv("run/predictions.csv")
    assert (predictions["label"] == predictions["predicted"]).mean() > 0.9
    assert list(predictions["id"]) == list(pd.read_csv("found/predictions.csv")["id"])


def test_without_data_train_says_that_its_images_are_synthetic(cli, tmp_path):
    assert "synthetic images" in cli("train", *NO_TRUNK).stdout
    (report,) = tmp_path.glob("runs/*/report.html")
    assert "These images are synthetic" in report.read_text()


def test_a_table_of_features_trains_the_model_that_its_images_do(cli, images):
    assert cli("features", images, "--out", "f.csv", *NO_TRUNK).exit_code == 0
    cli("train", images, "--out", "images", *NO_TRUNK)
    cli("train", "f.csv", "--out", "table", *NO_TRUNK)
    expected = pd.read_csv("images/predictions.csv", index_col="id")["log_odds"]
    scored = pd.read_csv(io.StringIO(cli("predict", "table", "f.csv").stdout), index_col="id")
    np.testing.assert_allclose(scored["log_odds"][expected.index], expected, atol=1e-3)
    shuffled = pd.read_csv("f.csv").iloc[:, ::-1]
    np.testing.assert_allclose(
        jbc.load("table").predict(shuffled)["score"], scored["score"], atol=1e-6
    )


def test_predict_scores_what_it_can_and_names_the_rest(cli, mistakes):
    cli("train", "images", "--out", "run", *NO_TRUNK)
    result = cli("predict", "run", "broken")
    assert result.exit_code == 2
    assert "bad.png" in result.stderr
    assert len(pd.read_csv(io.StringIO(result.stdout))) == 48
