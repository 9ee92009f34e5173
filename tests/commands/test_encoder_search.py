"""The search over subsets of encoders: config restriction and complete runs."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.commands.encoder_search import (
    restrict_encoders,
    search_encoders,
)
from jbc.commands.experiment import Experiment
from jbc.encoders.registry import build_extractor
from jbc.nn.trunks import TRUNKS
from jbc.nn.trunks.vit import VitTrunk
from tests.assertions import raises_input_error
from tests.config.resolution_steps import open_trunks

TINY_TRUNK = {"trunk": "tiny", "weights": "random"}


@pytest.fixture(scope="module")
def config(small_config):
    """A config with two residual encoders, two robust encoders, and named features."""
    with pytest.MonkeyPatch.context() as patch:
        trunk = VitTrunk(width=16, depth=2, heads=2, hidden=32, layer_scale=False)
        patch.setitem(TRUNKS, "tiny", trunk)
        second_robust = TINY_TRUNK | {"blocks": (1, 2), "pooling": ("mean", "token"), "mpp": 0.42}
        yield small_config.with_values(
            {
                "robust": TINY_TRUNK | {"directions": 2, "views": [second_robust]},
                "views": [TINY_TRUNK | {"size": 56}],
                "features.families": "glcm",
                "data.mpp": 0.84,
                "training.epochs": 0,
                "network.cascade_width": 0,
            }
        )


@pytest.mark.parametrize(
    "subset", [("view1", "view2", "robust"), ("view1", "features", "robust", "robust2")]
)
def test_restrict_encoders_matches_reopened_config(images, config, subset):
    restricted = restrict_encoders(Experiment.prepare(images, config), subset)
    reopened_config, trunks = open_trunks(restricted.config, in_colour=True)
    assert reopened_config == restricted.config
    assert [loaded.trunk for loaded in trunks] == [loaded.trunk for loaded in restricted.trunks]
    names = {
        name for name, _ in build_extractor(restricted.config.encoder_options, trunks).encoders
    }
    assert names & {"view1", "view2", "features", "robust", "robust2"} == set(subset)


def test_search_encoders_holds_out_sites_and_reads_no_test_image(images, config, tmp_path):
    paths = sorted(images.rglob("*.png"))
    patients = [path.parent.name for path in paths]
    manifest = pd.DataFrame(
        {
            "path": paths,
            "label": [path.parent.parent.name for path in paths],
            "patient": patients,
            "site": pd.factorize(np.array(patients))[0] % 2,
        }
    )
    manifest.to_csv(tmp_path / "manifest.csv", index=False)
    experiment = Experiment.prepare(tmp_path / "manifest.csv", config)
    details = search_encoders(experiment, "agwoa")
    assert details["held_out"] == "sites"

    cases = experiment.dataset.cases.copy()
    cases.loc[experiment.splits[0].test, ["path", "fingerprint"]] = "missing.png"
    without_test_images = replace(experiment, dataset=replace(experiment.dataset, cases=cases))
    assert search_encoders(without_test_images, "agwoa") == details


def test_search_writes_pareto_front_configs_that_record_searched_patients(images, config, tmp_path):
    results = jbc.search(images, config, out=tmp_path / "run")
    details = results.details["search"]
    selected = details["recipes"][details["recipe"] - 1]
    assert (details["target"], details["shift"]) == ("views", "restained")
    assert details["images"] == np.sum(results.splits["part"] != "test")
    assert details["recipes"][0]["seconds"] < details["start"]["seconds"]
    assert selected["name"] in results.summary()
    assert selected["name"] in (results.folder / "report.html").read_text()
    configs = [
        jbc.load_config(results.folder / f"recipes/{candidate['number']}.toml")
        for candidate in details["recipes"]
    ]
    assert configs[details["recipe"] - 1] == results.config
    assert all(candidate_config.robust.on for candidate_config in configs)
    reseeded = Experiment.prepare(images, configs[0].with_values({"seed": 7}))
    test_ids = reseeded.dataset.cases["id"][reseeded.splits[0].test]
    assert set(test_ids) == set(results.predictions["id"])


def test_search_rejects_views_target_for_table(table_csv, tmp_path):
    with raises_input_error("no_views_to_search", "--target views"):
        jbc.search(table_csv, target="views", out=tmp_path / "run")
