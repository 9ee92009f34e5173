"""`ablate --outside` reads the external data as `evaluate` does, before it trains."""

from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.config.resolution import load_and_summarise


def write_table(path, seed):
    features = np.random.default_rng(seed).normal(size=(20, 3))
    table = pd.DataFrame(features).add_prefix("feature_")
    table["biopsy"] = ["benign", "malignant"] * 10
    table["donor"] = [f"P{index}" for index in range(20)]
    table.to_csv(path, index=False)
    return path


def test_ablate_asks_about_shared_patient_ids_before_training(cli, tmp_path):
    internal_path = write_table(tmp_path / "internal.csv", seed=0)
    external_path = write_table(tmp_path / "external.csv", seed=1)
    output_directory = tmp_path / "ablation"
    result = cli(
        *("ablate", internal_path, "--outside", external_path, "--out", output_directory),
        *("--label", "biopsy", "--patient", "donor", "--variants", "resnet,fuzzy"),
    )
    assert result.exit_code == 2
    assert "--other-patients" in result.stderr
    assert not output_directory.exists()


@pytest.mark.parametrize("classes", [("benign", "malignant"), ("benign", "carcinoma")])
def test_load_external_dataset_applies_only_classes_that_exist(classes, tmp_path, monkeypatch):
    module, loaded_classes = import_module("jbc.commands.ablate"), []

    def load_and_record(source, config, **options):
        result = load_and_summarise(source, config, **options)
        loaded_classes.append(config.data.classes)
        return result

    monkeypatch.setattr(module, "load_and_summarise", load_and_record)
    values = {"classes": classes, "label_column": "biopsy", "patient_column": "donor"}
    config = jbc.load_config().with_values({"data": values})
    _, settings = module._load_external_dataset(write_table(tmp_path / "a.csv", seed=0), config)
    expected_classes = classes if "malignant" in classes else ()
    assert loaded_classes == [expected_classes]
    assert settings.get("data.classes", ()) == expected_classes
