"""The result files of earlier versions gain the typed fields that they lack."""

import json
import shutil
from pathlib import Path

import pytest

from jbc.data.dataset import CaseType, SplitUnit
from jbc.runs.migrations.result_files import migrate_data_details
from jbc.runs.results import Results
from tests.assertions import raises_input_error

SAVED_RUNS = Path(__file__).parent / "saved"


@pytest.fixture
def bag_run(tmp_path):
    shutil.unpack_archive(SAVED_RUNS / "format-3/fs-resnet-bags.zip", tmp_path)
    return tmp_path


def test_read_derives_typed_fields_of_format_2_run():
    results = Results.read(SAVED_RUNS / "format-2/fs-resnet")
    assert (results.case_type, results.split_units) == (CaseType.IMAGE, SplitUnit.PATIENT)

    assert results.predictions["split_group"].equals(results.predictions["patient"])


def test_read_derives_typed_fields_of_bag_run(bag_run):
    assert "case_type" not in json.loads((bag_run / "details.json").read_text())["data"]
    results = Results.read(bag_run)
    assert (results.case_type, results.split_units) == (CaseType.BAG, SplitUnit.PATIENT)


@pytest.mark.parametrize(
    ("description", "unit", "case_type", "split_units"),
    [
        ("mini-MIAS crops", "patients and images", "lesion", ["patient", "case"]),
        ("slides' vectors", "clusters of similar feature vectors", "slide", ["cluster"]),
        ("rows of a feature table", "split groups", "row", ["split_group"]),
        ("volumes in a manifest", "bags", "volume", ["case"]),
    ],
)
def test_migrate_data_details_parses_descriptions(description, unit, case_type, split_units):
    data = migrate_data_details({"kind": description, "unit": unit})
    assert (data["case_type"], data["split_units"]) == (case_type, split_units)


def test_migrate_data_details_preserves_typed_fields():
    data = {
        "kind": "images in a manifest",
        "unit": "patients",
        "case_type": "lesion",
        "split_units": ["cluster"],
    }
    assert migrate_data_details(data) == data


@pytest.mark.parametrize("content", ["{", "[]", "{}"])
def test_read_rejects_invalid_details(bag_run, content):
    (bag_run / "details.json").write_text(content)
    with raises_input_error("damaged_run", "details.json"):
        Results.read(bag_run)
