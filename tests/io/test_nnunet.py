import json

import pytest

from jbc.io.nnunet import read_channel_names, read_label_names


@pytest.mark.parametrize(
    "metadata",
    [
        {"modality": {"0": "T1"}, "labels": {"0": "background", "1": "tumor"}},
        {"channel_names": {"0": "T1"}, "labels": {"background": 0, "tumor": 1, "region": [0, 1]}},
    ],
    ids=["version_1", "version_2"],
)
def test_dataset_json_gives_channel_and_label_names(tmp_path, metadata):
    (tmp_path / "dataset.json").write_text(json.dumps(metadata))
    assert read_channel_names(tmp_path) == {"0": "T1"}
    assert read_label_names(tmp_path) == {0: "background", 1: "tumor"}


@pytest.mark.parametrize(
    "text",
    [None, "{", "[]", '{"modality": 3, "labels": 3}', '{"labels": {"tumor": Infinity}}'],
)
def test_missing_or_malformed_dataset_json_gives_no_names(tmp_path, text):
    if text is not None:
        (tmp_path / "dataset.json").write_text(text)
    assert read_channel_names(tmp_path) == read_label_names(tmp_path) == {}
