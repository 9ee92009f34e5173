"""Rows without a label, extra header rows, and ids that end in a file extension."""

import io

import numpy as np
import pandas as pd
import pytest

from jbc.data.csv.tables import read_csv
from jbc.data.csv.unlabelled import read_manifest_images, read_named_features
from jbc.data.dataset import DataOptions
from jbc.data.labels import resolve_classes
from jbc.data.read import read_dataset
from tests.assertions import raises_input_error

HEADER = "patient,label,size,shape"
ROWS = [f"P{n},{('benign', 'malignant')[n % 2]},{n * 7 % 5}.5,{n * 3 % 7}.25" for n in range(8)]


@pytest.fixture(params=["file", "data frame"])
def read_lines(request, tmp_path):
    def read_table(lines, **options):
        text = "\n".join(lines) + "\n"
        source = tmp_path / "table.csv"
        source.write_text(text, encoding="utf-8")
        if request.param == "data frame":
            source = pd.read_csv(io.StringIO(text))
        return read_csv(source, DataOptions(**options))

    return read_table


def assert_same_data(actual, expected):
    pd.testing.assert_frame_equal(
        actual.cases[["patient", "label"]], expected.cases[["patient", "label"]]
    )
    assert actual.columns == expected.columns
    np.testing.assert_array_equal(actual.table, expected.table)


@pytest.mark.parametrize(
    "token",
    [
        *("", " ", "NA", "n.a.", "#N/A", "#REF!", "'--", "-", "?", ".", "<NA>", "999", "NX"),
        *("[Not Evaluated]", "[Not Available]", "not_reported", "Unknown", "[Discrepancy]"),
    ],
)
@pytest.mark.parametrize("classes", [(), ("benign", "malignant")])
def test_read_csv_excludes_and_counts_rows_with_missing_labels(read_lines, token, classes):
    lines = [HEADER, f"P20,{token},1.5,2.5", *ROWS, f",{token},,broken"]
    dataset = read_lines(lines, classes=classes)
    assert_same_data(dataset, read_lines([HEADER, *ROWS]))
    assert any(note.startswith("2 rows have no label") for note in dataset.notes)
    assert dataset.cases["id"].tolist() == list("23456789")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (("+", "-"), ()),
        (("NAT", "tumor"), ()),
        (("blank", "unknown primary"), ()),
        (("97", "98", "99"), ()),
        (("benign", "unknown"), ("benign", "Unknown")),
    ],
)
def test_read_csv_preserves_classes_that_resemble_missing_values(read_lines, labels, classes):
    rows = [f"P{index},{label},{index}.5,1.5" for index, label in enumerate(labels)]
    assert tuple(read_lines([HEADER, *rows], classes=classes).cases["label"]) == labels


def test_read_csv_requires_classes_if_none_occurs_with_two_diagnoses(read_lines):
    lines = [HEADER, *ROWS, "P20,none,1.5,2.5"]
    with raises_input_error("ambiguous_none_label", "--classes benign,malignant"):
        read_lines(lines)
    assert len(read_lines(lines, classes=("none", "benign", "malignant")).cases) == 9


def test_read_csv_excludes_shuffled_counter_after_dropping_rows(read_lines):
    counter = np.random.default_rng(0).permutation(30)
    rows = [f"{('a', 'b', 'NA')[n % 3]},{counter[n]},{n}.5" for n in range(30)]
    assert read_lines(["label,order,size", *rows]).columns == ("size",)


def test_resolve_classes_excludes_directory_named_unknown(tmp_path):
    for name in ("benign", "malignant", "unknown"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").touch()
    dataset = read_dataset(tmp_path, DataOptions())
    assert resolve_classes(dataset, DataOptions()).classes == ("benign", "malignant")
    assert len(resolve_classes(dataset, DataOptions(), require_labels=False).cases) == 3


@pytest.mark.parametrize(
    "lines",
    [
        [HEADER, ",,mm,mm2", *ROWS],
        [HEADER, 'Patient code,"0=benign, 1=malignant",Diameter (mm),Index 2', *ROWS],
        [HEADER, "Identifier,Diagnosis,Size,Roundness", "text,text,mm,%", *ROWS],
        [HEADER, "barcode,status,size,form", "CDE_ID:1,CDE_ID:2,CDE_ID:,CDE_ID:4", *ROWS],
        [HEADER, "# exported from the registry", *ROWS],
        [HEADER, *ROWS[:4], HEADER, *ROWS[4:], "\ufeff" + HEADER.upper()],
        [HEADER, HEADER, *ROWS],
        [
            "#Patient Identifier,Label,Size,Shape",
            "#Unique identifier,Diagnosis,Size in mm,Shape",
            "#STRING,STRING,NUMBER,NUMBER",
            "#1,1,1,1",
            HEADER,
            *ROWS,
        ],
    ],
)
def test_read_csv_skips_and_counts_extra_header_rows(read_lines, tmp_path, lines):
    dataset = read_lines(lines)
    _, predicted_table = read_named_features(tmp_path / "table.csv", dataset.columns)
    np.testing.assert_array_equal(predicted_table, dataset.table)
    assert_same_data(dataset, read_lines([HEADER, *ROWS]))
    expected_note = f"{len(lines) - len(ROWS) - 1} extra header rows"
    assert any(note.startswith(expected_note) for note in dataset.notes)


def test_read_csv_error_row_number_includes_skipped_rows(read_lines):
    with raises_input_error("non_finite_feature", "row 12 ('big')"):
        read_lines([HEADER, ',,"mm,\nrounded",mm', *ROWS, HEADER, "P9,benign,big,1"])


def test_read_csv_reports_invalid_first_row_instead_of_skipping_it(read_lines):
    with raises_input_error("non_finite_feature", "row 2 ('big')"):
        read_lines([HEADER, "Smith,benign,big,round", *ROWS])


def test_read_csv_rejects_repeated_header_in_different_order(read_lines):
    with raises_input_error("reordered_header", "row 10"):
        read_lines([HEADER, *ROWS, "patient,label,shape,size", "P9,benign,1,2"])


def test_read_csv_keeps_label_equal_to_its_column_name(read_lines):
    lines = ["0,1,tumor", "0.5,0.1,tumor", "0.2,0.3,normal", "0.7,0.9,tumor", "0,1,tumor"]
    assert len(read_lines(lines, label_column="tumor").cases) == 3


def test_read_manifest_images_skips_extra_headers_and_keeps_unlabelled_rows(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.png").touch()
    path = tmp_path / "list.csv"
    path.write_text("path,label\nImage file,Diagnosis\na.png,benign\nb.png,\nc.png,malignant\n")
    assert read_manifest_images(path) == [tmp_path / f"{name}.png" for name in "abc"]
    assert read_csv(path, DataOptions()).cases["path"].tolist() == ["a.png", "c.png"]
    assert len(read_csv(path, DataOptions(task="masks")).cases) == 3


@pytest.mark.parametrize("template", ["bags/{slide_id}.h5", "*/{slide_id}.h5"])
def test_path_template_strips_extension_only_if_file_is_absent(tmp_path, template):
    expected = {
        "a.1.svs": "a.1.h5",
        "b.NDPI": "b.h5",
        "c.ome.tiff": "c.h5",
        "d.svs": "d.svs.h5",
        "e": "e.h5",
    }
    (tmp_path / "bags").mkdir()
    for name in (*expected.values(), "d.h5"):
        (tmp_path / "bags" / name).touch()
    path = tmp_path / "slides.csv"
    pd.DataFrame({"slide_id": list(expected), "label": "benign"}).to_csv(path, index=False)
    paths = read_csv(path, DataOptions(path=template)).cases["path"]
    assert paths.tolist() == [f"bags/{name}" for name in expected.values()]
    assert read_manifest_images(path, template=template) == [tmp_path / name for name in paths]
