"""Parsing of CSV dialects, selection of feature columns, and escaping of written formulas."""

import csv
import io

import numpy as np
import pandas as pd
import pytest

from jbc.data.builtin import read_wisconsin
from jbc.data.csv.parsing import MAX_COLUMNS, MAX_ROWS, read_table, write_csv
from jbc.data.csv.tables import read_csv
from jbc.data.csv.unlabelled import read_named_features
from jbc.data.dataset import DataOptions
from jbc.data.labels import resolve_classes
from tests.assertions import raises_input_error

BASE_CSV = "id,patient,label,size,shape\n1,007,benign,1.5,-2\n2,7,malignant,0.25,3e2\n"


def read_content(tmp_path, text, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_csv(path, DataOptions(**options))


@pytest.mark.parametrize(
    "text",
    [
        BASE_CSV,
        "\ufeff" + BASE_CSV.replace("\n", "\r\n"),
        BASE_CSV.replace("\n", "\r"),
        BASE_CSV.replace(",", "\t"),
        BASE_CSV.replace(",", " , "),
        BASE_CSV.replace(",", ";").replace(".", ","),
        BASE_CSV.replace("\n", ",,\n"),
        BASE_CSV.replace("\n", "\n,,,,\n\n"),
        BASE_CSV.replace("id,patient,label", "ID,Patient_Id,DIAGNOSIS"),
        BASE_CSV.replace("1.5", '"1,5"').replace("0.25", '"0,25"'),
        BASE_CSV.replace("0.25", "25%").replace("1.5", "１．５").replace("-2", "−2"),
        BASE_CSV.replace("size", '"size\n"'),
        BASE_CSV + "Total,,,1.75,298\n",
        f"```csv\n{BASE_CSV}```\n",
        'Our "study",,\nClass,2\n\n' + BASE_CSV,
        "".join(
            f"{index},{line}\n" for index, line in zip(["", 0, 1], BASE_CSV.split(), strict=True)
        ),
    ],
)
def test_read_csv_parses_dialect_variants(tmp_path, text):
    dataset = read_content(tmp_path, text)
    assert dataset.columns == ("size", "shape")
    np.testing.assert_array_equal(dataset.table, [[1.5, -2], [0.25, 300]])
    assert list(dataset.cases["patient"]) == ["007", "7"]
    assert list(dataset.cases["label"]) == ["benign", "malignant"]


@pytest.mark.parametrize(
    ("text", "code", "expected_values"),
    [
        (BASE_CSV.replace("0.25", ""), "non_finite_feature", ["'size'", "row 3"]),
        (BASE_CSV.replace("0.25", "big"), "non_finite_feature", ["row 3 ('big')"]),
        (
            BASE_CSV.replace("benign", "NA").replace("malignant", ""),
            "empty_label_column",
            ["'label'"],
        ),
        (BASE_CSV.replace("007", "NA"), "missing_value", ["'patient'", "row 2"]),
        (BASE_CSV.replace("label", "kind"), "ambiguous_label_column", ["--label kind"]),
        (BASE_CSV.replace("shape", "Size"), "duplicate_column_name", ["'size'"]),
        (BASE_CSV.replace("1.5", "1,5"), "malformed_row", ["row 2"]),
        (
            BASE_CSV.replace(",", ";").replace("1.5", "1,500"),
            "ambiguous_number_format",
            ["'1,500'"],
        ),
        (BASE_CSV.encode("utf-16"), "invalid_encoding", ["UTF-8"]),
        (BASE_CSV.split()[0], "empty_table", ["table.csv"]),
        (BASE_CSV.replace("007", "1.23457E+11"), "rounded_id", ["row 2"]),
        (BASE_CSV.replace("007", "#REF!"), "missing_value", ["'patient'", "row 2"]),
        (
            '"A\ntitle"\n' + BASE_CSV.replace("7,m", '"7\n",m') + "3,8,a,,1\n",
            "non_finite_feature",
            ["row 5"],
        ),
        ("sep=,\n" + BASE_CSV.replace("0.25", "x"), "non_finite_feature", ["row 3"]),
        ("title\n" + BASE_CSV.replace("3e2", "3,4,5"), "malformed_row", ["row 4"]),
        ("title\n" + BASE_CSV.replace("1.5", "1,5,5"), "malformed_row", ["row 3"]),
        ("title\n" + BASE_CSV.replace("3e2", '"3'), "malformed_row", ["row 4"]),
        ("label;area\na;1.200\nb;900\n", "ambiguous_number_format", ["'1.200'"]),
        (
            "label,malignant,x\nbenign,0,1\nbenign,1,2\n",
            "conflicting_label_columns",
            ["'malignant'", "row 3"],
        ),
        (
            "label,class,x\n0,a,1\n0,a,2\n1,b,3\n1,b,4\n1,a,5\n",
            "conflicting_label_columns",
            ["'class'", "row 6 "],
        ),
        ("", "empty_table", ["table.csv"]),
        ("path,label\nabsent.png,benign\n", "manifest_files_not_found", ["absent.png"]),
    ],
)
def test_read_csv_reports_cause_and_location_of_invalid_input(
    tmp_path, text, code, expected_values
):
    with raises_input_error(code, *expected_values):
        read_content(tmp_path, text)


def test_read_csv_excludes_ids_and_labels_from_features(tmp_path):
    text = "Unnamed: 0,slide_id,outcome,who,malignant,size\n0,11,1,5,1,2\n1,12,0,6,0,3\n"
    assert read_content(tmp_path, text, label_column="Outcome", patient_column="who").columns == (
        "size",
    )


def test_write_csv_escapes_formulas_and_round_trips(tmp_path):
    rows = pd.DataFrame({"label": ["=1+1", "@x"], "size": [-1.5, 2.0]})
    write_csv(rows, text := io.StringIO())
    assert text.getvalue() == "label,size\n'=1+1,-1.5\n'@x,2.0\n"
    assert list(read_content(tmp_path, text.getvalue()).cases["label"]) == ["=1+1", "@x"]


def test_read_csv_uses_case_id_as_patient_and_excludes_other_ids(tmp_path):
    rows = "".join(f"{n // 2},{97 * n % 31},{n + 5},{n // 15}.0,{n % 7}\n" for n in range(30))
    dataset = read_content(tmp_path, "CaseID,SampleID,serial,label,centroid\n" + rows)
    assert dataset.columns == ("centroid",)
    assert dataset.cases["patient"].nunique() == 15
    assert set(dataset.cases["label"]) == {"0", "1"}


def test_read_csv_infers_patients_from_breakhis_file_names(tmp_path):
    (tmp_path / "SOB_B_A-14-22549AB-40-001.png").touch()
    text = "path,filename,x,y,label\nSOB_B_A-14-22549AB-40-001.png,a,1,2,benign\n"
    assert (
        read_content(tmp_path, text, ignore_columns=["filename", "x"]).cases["patient"][0]
        == "14-22549"
    )


def test_read_named_features_finds_numbered_columns_after_index_column(tmp_path):
    pd.DataFrame([[0.5, 1.5, 2.5]]).assign(label="a").to_csv(tmp_path / "embeddings.csv")
    assert read_named_features(tmp_path / "embeddings.csv", "012")[1].tolist() == [[0.5, 1.5, 2.5]]


@pytest.mark.parametrize(
    "text",
    [
        'label,a,b\nx,"1,234.5","1,200"\n',
        "label;a;b\nx;1.234,5;1.200\n",
        "label;a;b\nx;1\u00a0234,5;1\u202f200\n",
        "label;a;b\nx;1'234.5;1’200\n",
    ],
)
def test_read_csv_parses_thousands_separators(tmp_path, text):
    assert read_content(tmp_path, text).table.tolist() == [[1234.5, 1200]]


def test_read_csv_normalizes_patient_ids_formatted_as_numbers(tmp_path):
    text = "label;x;patient\na;1;1001\na;2;1,001\na;3;1\u00a0001\na;4;1001.0\na;5;1.001\n"
    assert list(read_content(tmp_path, text).cases["patient"]) == [*4 * ["1001"], "1.001"]


def test_read_csv_validates_rows_at_pandas_chunk_boundaries(tmp_path):
    """pandas parses chunks of 2,048 such rows, and skips the width check on each first row."""
    lines = ["label;" + ";".join(f"f{n}" for n in range(299)), *2050 * ["a" + 299 * ";0,5"]]
    lines[-1] = lines[-1].replace("0,5", "−0,5", 1)
    assert read_content(tmp_path, "\n".join(lines)).table[[0, -1], 0].tolist() == [0.5, -0.5]
    lines[2049] += ";1;2"
    with raises_input_error("malformed_row", "row 2050"):
        read_content(tmp_path, "\n".join(lines))


def test_read_csv_excludes_label_proxies_and_shuffled_counters(tmp_path):
    rng = np.random.default_rng(0)
    subtype = rng.permutation(60) % 4
    malignant = subtype // 2
    legitimate_features = {
        "grade": np.maximum(malignant, rng.random(60) < 0.1),
        "separating": malignant + rng.random(60) / 2,
        "target_volume": rng.integers(0, 30, 60),
        "original_glcm_Id": rng.random(60),
    }
    rows = pd.DataFrame(legitimate_features).assign(
        label=malignant,
        diagnosis=np.array(["benign", "malignant"])[malignant],
        y=2 + 2 * malignant,
        flag=malignant == 0,
        patchy=np.where(rng.random(60) < 0.2, np.nan, malignant),
        outcome_v1=malignant ^ (np.arange(60) == 0),
        histotype=subtype,
        order=rng.permutation(60),
        accession=rng.integers(10**6, size=60),
    )
    dataset = read_content(tmp_path, rows.to_csv())
    assert dataset.columns == tuple(legitimate_features)
    assert set(dataset.cases["label"]) == {"benign", "malignant"}
    assert "y, flag, patchy, outcome_v1, histotype" in "".join(dataset.notes)


def test_read_csv_parses_uci_and_kaggle_wdbc_files(tmp_path):
    expected = read_wisconsin()
    rows = pd.DataFrame(expected.table, columns=expected.columns)
    rows.insert(0, "diagnosis", expected.cases["label"].str[0].str.upper())
    rows.insert(0, "id", np.random.default_rng(0).permutation(10**4)[: len(rows)])
    uci = rows.to_csv(index=False, header=False, float_format="%f")
    kaggle = "".join(f'"{name}",' for name in rows) + "\n" + uci
    for text in (uci, kaggle, rows.assign(**{"Unnamed: 32": np.nan}).to_csv()):
        dataset = resolve_classes(read_content(tmp_path, text), DataOptions())
        assert (dataset.columns, dataset.positive) == (expected.columns, "M")
        np.testing.assert_allclose(dataset.table, expected.table, atol=1e-6)


def test_read_csv_groups_repeated_samples_of_original_wisconsin_table(tmp_path):
    text = "100001,5,1,1,1,2,1,3,1,1,2\n100001,4,1,1,1,2,1,3,1,1,2\n100002,8,9,9,8,7,10,9,7,1,4\n"
    for header in ("", "Sample code number,a,b,c,d,e,f,g,h,i,Class\n"):
        dataset = read_content(tmp_path, header + text)
        assert dataset.table.shape == (3, 9)
        assert list(dataset.cases["patient"]) == ["100001", "100001", "100002"]
    with raises_input_error("non_finite_feature", "'bare nuclei'", "row 3"):
        read_content(tmp_path, text.replace(",10,", ",?,"))


def test_resolve_classes_merges_spellings_of_one_class(tmp_path):
    names = [
        "benign",
        "benign",
        " BENIGN ",
        "Benign.",
        "ｂｅｎｉｇｎ",
        "benign\u200b",
        "Malignant.",
    ]
    dataset = read_content(tmp_path, "label,x\n" + "".join(f"{name},0.5\n" for name in names))
    options = DataOptions(positive="malignant")
    assert resolve_classes(dataset, options).classes == ("benign", "Malignant.")


def test_read_csv_keeps_missing_images_and_drops_duplicates(tmp_path):
    (tmp_path / "a.png").touch()
    text = "path,label\na.png,benign\ngone\\b.png,malignant\n./a.png,Benign\n"
    dataset = read_content(tmp_path, text)
    assert list(dataset.cases["path"]) == ["a.png", "gone/b.png"]
    assert dataset.notes[-1].endswith(": 4.")
    with raises_input_error(
        "conflicting_duplicate_rows", "2 (a.png: benign), 4 (a.png: malignant)"
    ):
        read_content(tmp_path, text.replace("Benign", "malignant"))


def test_write_csv_escapes_random_text_and_round_trips(tmp_path):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice([*"=+-@'\";,\t\r\n aé"], 4)) + "z" for _ in range(300)]
    write_csv(pd.DataFrame({"id": texts, "=name": texts}), path := tmp_path / "out.csv")
    for separator in ",;\t":
        with path.open(encoding="utf-8", newline="") as file:
            values = [value for row in csv.reader(file, delimiter=separator) for value in row]
        assert not [value for value in values if value.lstrip(" ").startswith(tuple("=+-@"))]
    table = read_table(path, ["id"], ["id", "=name"])
    assert list(table.get_nonempty_strings("=name")) == [text.strip() for text in texts]


def test_read_csv_rejects_oversized_files_before_parsing(tmp_path, monkeypatch):
    monkeypatch.setattr(pd, "read_csv", None)
    wide_header = "label," + ",".join(map(str, range(1000)))
    for text, code, limit in [
        ("label,x" + (MAX_ROWS + 1) * "\n", "table_too_large", "1,048,576 rows"),
        ("label" + MAX_COLUMNS * "," + "\n", "table_too_large", "20,000 columns"),
        (wide_header + 100_001 * "\n", "table_too_large", "100,000,000 cells"),
        ("label,x\n" + 2**22 * ",", "line_too_long", "2 MiB"),
    ]:
        with raises_input_error(code, limit):
            read_content(tmp_path, text)
    with (tmp_path / "table.csv").open("wb") as sparse_file:
        sparse_file.truncate(2**32)
    with raises_input_error("file_too_large", "2,048 MiB"):
        read_csv(tmp_path / "table.csv", DataOptions())
