"""Matching of manifest rows that label one breast with directories that contain both breasts."""

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset
from jbc.data.sources.spec import InputSpec, VolumeHandling
from jbc.data.volumes.laterality import parse_side
from tests.assertions import raises_input_error
from tests.data.volumes.exam_files import (
    generate_voxels,
    load_cases,
    write_dicom,
    write_mr_series,
)

VIEWS = [("L", "CC"), ("L", "MLO"), ("R", "CC"), ("R", "MLO")]


def write_exam(directory, encoding="ImageLaterality"):
    """Write four views with the laterality in the tag or path `encoding`. Return sides by path."""
    sides = {}
    for index, (side, view) in enumerate(VIEWS):
        path = directory / f"{index}.dcm"
        pixels = generate_voxels(path)[0]
        if "{" in encoding:
            path = directory / encoding.format(side=side, view=view)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
        elif encoding == "FrameLaterality":
            anatomy, group = pydicom.Dataset(), pydicom.Dataset()
            anatomy.FrameLaterality, group.FrameAnatomySequence = side, [anatomy]
            write_dicom(path, pixels, SharedFunctionalGroupsSequence=[group])
        else:
            write_dicom(path, pixels, **{encoding: side} if encoding else {})
        sides[path] = side
    return sides


def write_manifest(directory, text):
    (directory / "rows.csv").write_text(text.replace(";", "\n"))
    return directory / "rows.csv"


def get_labels_by_file(dataset):
    images = dataset.unbagged
    return dict(zip(images.files, images.cases["label"], strict=True))


@pytest.mark.parametrize("bag_column", ["", "none"])
@pytest.mark.parametrize(
    "encoding",
    [
        "ImageLaterality",
        "Laterality",
        "FrameLaterality",
        "{side}_{view}.png",
        "scan7{side}{view}.png",
        "{side}/{view}.png",
    ],
)
def test_manifest_row_labels_only_images_of_matching_laterality(tmp_path, encoding, bag_column):
    sides = write_exam(tmp_path / "a", encoding) | write_exam(tmp_path / "b", encoding)
    text = "path,left or right breast,label;a,LEFT,benign;b,r,benign;b,L,malignant"
    dataset = load_cases(write_manifest(tmp_path, text), bag_column=bag_column)
    labels = {("a", "L"): "benign", ("b", "R"): "benign", ("b", "L"): "malignant"}
    breasts = {path: (path.relative_to(tmp_path).parts[0], side) for path, side in sides.items()}
    expected = {path: labels[breast] for path, breast in breasts.items() if breast in labels}
    assert get_labels_by_file(dataset) == expected
    assert len(dataset.cases) == (6 if bag_column else 3)
    assert "volume" not in dataset.description
    assert any("2 images" in note for note in dataset.notes)


@pytest.mark.parametrize(("value", "bag_count"), [("B", 2), ("bilateral", 2), ("", 1)])
def test_manifest_row_with_bilateral_or_empty_side_keeps_both_breasts(tmp_path, value, bag_count):
    sides = write_exam(tmp_path / "a")
    write_exam(tmp_path / "b")
    dataset = load_cases(write_manifest(tmp_path, f"path,side,label;a,{value},no;b,L,yes"))
    assert sides.keys() <= get_labels_by_file(dataset).keys()
    assert (dataset.cases["label"] == "no").sum() == bag_count


@pytest.mark.parametrize(
    "text",
    [
        "path,label,Seite;a,no,L;b,yes,R",
        "path,label,Seite,side,biopsy side;a,no,L,L,R;b,yes,R,R,R",
        "path,label,Seite,laterality;a,no,L,0;b,yes,R,1",
    ],
)
def test_ambiguous_laterality_column_requires_option(tmp_path, text):
    write_exam(tmp_path / "a")
    write_exam(tmp_path / "b")
    manifest = write_manifest(tmp_path, text)
    with raises_input_error("ambiguous_laterality_column", "--laterality Seite"):
        load_cases(manifest)
    names = [
        path.name for path in get_labels_by_file(load_cases(manifest, laterality_column="Seite"))
    ]
    assert names == ["0.dcm", "1.dcm", "2.dcm", "3.dcm"]
    assert len(get_labels_by_file(load_cases(manifest, laterality_column="none"))) == 8


@pytest.mark.parametrize(
    ("encoding", "text", "options", "code"),
    [
        ("", "path,side,label;a,L,no", {}, "unknown_image_laterality"),
        (
            "Laterality",
            "path,side,label;a,L,no;a,left,yes",
            {"path": "path"},
            "conflicting_breast_labels",
        ),
        ("Laterality", "path,side,label;a,L,no;a,upper,no", {}, "invalid_laterality"),
        (
            "Laterality",
            "path,left_cancer;a,1",
            {"label_column": "left_cancer"},
            "ambiguous_laterality_column",
        ),
        ("Laterality", "path,side,label;a,L,no", {"laterality_column": "sied"}, "unknown_column"),
    ],
)
def test_match_laterality_rejects_unmatchable_rows(tmp_path, encoding, text, options, code):
    write_exam(tmp_path / "a", encoding)
    with raises_input_error(code, "rows.csv"):
        load_cases(write_manifest(tmp_path, text), **options)


def test_mr_volume_is_excluded_only_if_directory_has_both_sides(tmp_path):
    write_mr_series(tmp_path / "untagged", 1)
    write_mr_series(tmp_path / "tagged", 1, Laterality="R")
    write_mr_series(tmp_path / "pair", 1, axis=0, Laterality="R")
    write_mr_series(tmp_path / "pair", 2, axis=0, Laterality="L")
    text = "path,side,label;untagged,L,no;untagged,R,no;tagged,L,no;pair,L,yes"
    dataset = load_cases(write_manifest(tmp_path, text))
    assert [len(source.images) for source in dataset.case_refs] == [3, 3, 3]
    assert {path.name[0] for path in get_labels_by_file(dataset) if path.parent.name == "pair"} == {
        "2"
    }


@pytest.mark.parametrize(("contralateral_label", "image_count"), [("cancer", 2), ("normal", 4)])
def test_manifest_file_is_excluded_if_label_is_copied_from_opposite_breast(
    tmp_path, contralateral_label, image_count
):
    sides = write_exam(tmp_path)
    labels = ["cancer" if side == "L" else contralateral_label for side in sides.values()]
    rows = pd.DataFrame({"path": [*sides], "label": labels, "side": "L", "patient": "p"})
    assert [path.name for path in load_cases(rows).files] == [path.name for path in sides][
        :image_count
    ]


@pytest.mark.parametrize(
    ("name", "side"),
    [("P3_R_CC", "R"), ("lmlo", "L"), ("cc-r", "R"), ("LeftCC", "L"), ("7_l", "L"), ("RT MLO", "R")]
    + [(name, "") for name in ("tile_r_3_c_4", "R12", "bright", "XCCL", "ER", "left_right")],
)
def test_parse_side_recognizes_laterality_tokens(name, side):
    assert parse_side(name) == side


@pytest.mark.parametrize("bag_column", ["", "path,Seite"])
def test_prediction_reads_the_same_breasts_as_training(tmp_path, bag_column):
    write_exam(tmp_path / "a")
    write_exam(tmp_path / "b")
    text = "path,Seite,patient,size,label;a,L,p1,11,no;b,R,p2,22,no;b,L,p2,33,yes"
    manifest = write_manifest(tmp_path, text)
    options = {"path": "path", "laterality_column": "Seite", "bag_column": bag_column}
    expected = load_cases(manifest, with_columns=("size",), **options).unbagged

    spec = InputSpec(
        volumes=VolumeHandling.GROUP_SLICES, group_bags=True, clinical_columns=("size",)
    )
    instances = load_dataset(manifest, DataOptions(**options), spec=spec).instances
    assert [*instances["path"]] == [*map(str, expected.files)]
    assert [*instances["case_index"]] == [*expected.cases["case_index"]]
    assert [*instances["column size"]] == [*expected.cases["column size"]]
