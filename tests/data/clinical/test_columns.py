"""Parsing, encoding and validation of free-text clinical covariates."""

import numpy as np
import pandas as pd
import pytest

from jbc.data.clinical.column import ClinicalColumn, assign_subgroups
from jbc.data.clinical.training import validate_clinical_columns
from jbc.data.clinical.values import normalize_covariate_value, read_covariate
from jbc.data.csv.parsing import read_table
from tests.assertions import raises_input_error

NAN = np.nan


def read_through_csv(tmp_path, values, separator=","):
    path = tmp_path / "table.csv"
    pd.DataFrame({"label": "x", "c": values}).to_csv(path, index=False, sep=separator)
    return read_covariate(read_table(path, ["label"], ["label", "c"]), " C")


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        (
            ["45 ", " 51", ">90", "90+", "62.0", "NA", "n/a", "", "Unknown", "-", "#N/A"],
            [45, 51, 90, 90, 62, *[NAN] * 6],
        ),
        (["2,5", "1,25", "3", "1.5", "−0,5"], [2.5, 1.25, 3, 1.5, -0.5]),
        (["045Y", "51 years", "62", "[Not Available]"], [45, 51, 62, NAN]),
        (["12 mm", "7,5mm", "30", "None"], [12, 7.5, 30, NAN]),
        (["20%", "35", "5 %"], [20, 35, 5]),
        (["Yes", "no", "Y", "FALSE", "1", "0"], [1, 0, 1, 0, 1, 0]),
        (["neg", "1+", "3+"], [0, 1, 3]),
        (["45", "82", "99", "999", "-9"], [45, 82, 99, NAN, NAN]),
        (["0", "1", "99"], [0, 1, NAN]),
        (["-7", "640", "999", "-9"], [-7, 640, 999, -9]),
    ],
)
def test_numeric_column_parses_units_bounds_and_missing_values(
    tmp_path, separator, values, numbers
):
    values = read_through_csv(tmp_path, values, separator)
    column = ClinicalColumn.from_values("c", values)
    assert not column.categories
    np.testing.assert_array_equal(column.encode_values(values), numbers)


@pytest.mark.parametrize(
    ("values", "categories", "expected_indices"),
    [
        (["a", "a", "A ", "d", "C", "N/A", "-"], ("a", "C", "d"), [0, 0, 0, 2, 1, NAN, NAN]),
        (["3", "4a", "4 A", "4b", "5.0"], ("3", "4a", "4b", "5"), [0, 1, 1, 2, 3]),
        (["<50", ">=50", "< 50"], ("<50", ">=50"), [0, 1, 0]),
        (["40-49", "50-59"], ("40-49", "50-59"), [0, 1]),
        (["+", "-", ""], ("+", "-"), [0, 1, NAN]),
        (["None", "coarse"], ("coarse", "None"), [1, 0]),
    ],
)
def test_categorical_column_merges_spellings(tmp_path, values, categories, expected_indices):
    values = read_through_csv(tmp_path, values)
    column = ClinicalColumn.from_values("c", values)
    assert column.categories == categories
    np.testing.assert_array_equal(column.encode_values(values), expected_indices)


def test_read_covariate_rejects_ambiguous_decimal_mark(tmp_path):
    with raises_input_error("ambiguous_number_format", "'1,200'"):
        read_through_csv(tmp_path, ["1,200", "950"])


@pytest.mark.parametrize("invalid_value", ["fifty", "4x5", "2 cm"])
def test_numeric_column_reports_row_of_invalid_value(tmp_path, invalid_value):
    values = read_through_csv(tmp_path, [*(f"{size} mm" for size in range(20)), invalid_value])
    with raises_input_error("non_numeric_covariate", "mm", "22"):
        ClinicalColumn.from_values("c", values).encode_values(values)


def test_implausible_codes_are_missing_in_new_rows(caplog):
    column = ClinicalColumn.from_values("age", pd.Series(["45", "82", "999"]))
    np.testing.assert_array_equal(
        column.encode_values(pd.Series(["999", "-9", "99"])), [NAN, NAN, 99]
    )
    assert "999, -9" in caplog.text


@pytest.mark.parametrize(
    ("training_values", "expected"),
    [
        ([*range(5, 40)], 99),
        ([1, 2, 3], 99),
        ([*range(5, 40), 99], 99),
        ([*range(5, 40), 999], 99),
        ([*range(5, 40), *["99%"] * 10], 99),
        ([*range(5, 95), *[99] * 20], 99),
        ([*range(5, 40), *[99] * 10], NAN),
        ([1, 2, 3, 99], NAN),
    ],
)
def test_99_is_a_value_unless_training_used_it_as_a_code(training_values, expected):
    column = ClinicalColumn.from_values(
        "size", pd.Series(map(normalize_covariate_value, training_values))
    )
    np.testing.assert_array_equal(column.encode_values(pd.Series(["99"])), [expected])


def test_images_of_one_patient_do_not_make_99_a_code():
    values = pd.Series(map(str, [*range(5, 40), *[99] * 10]))
    assert 99 not in ClinicalColumn.from_values("size", values, np.minimum(np.arange(45), 35)).codes


def test_subgroups_use_the_codes_of_the_model():
    values = pd.Series(map(str, [*range(5, 40), *[99] * 10]))
    assert "missing" in assign_subgroups("size", values).categories
    assert "missing" not in assign_subgroups("size", values, codes=()).categories


def test_unknown_category_is_missing_and_logged(caplog):
    values = pd.Series([*map(normalize_covariate_value, ["B", "e", None, NAN])])
    np.testing.assert_array_equal(
        ClinicalColumn("c", ("a", "b")).encode_values(values), [1, NAN, NAN, NAN]
    )
    assert "never e in training" in caplog.text


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        (
            [*range(95, 115), ""],
            {"95 to 99": 5, "100 to 104": 5, "105 to 109": 5, "110 to 114": 5, "missing": 1},
        ),
        ([0] * 40 + [*range(1, 9)], {"0": 40, "1 to 8": 8}),
        (["yes", "no", "no"], {"no": 2, "yes": 1}),
        ([*"abcdefghijkl" * 2, "p", "q"], dict.fromkeys([*"abcdefghijkl", "2 others"], 2)),
    ],
)
def test_assign_subgroups_bins_numbers_and_merges_rare_categories(values, sizes):
    groups = assign_subgroups("c", pd.Series([*map(normalize_covariate_value, values)]))
    assert [*groups.value_counts().items()] == [*sizes.items()]


PATIENTS = np.repeat(np.arange(60), 2)
LABELS = PATIENTS % 2
SHUFFLED_IDS = np.random.default_rng(0).permutation(60)[PATIENTS]


def validate_column(values, name="c", training_rows=slice(None)):
    table = pd.DataFrame({name: [*map(normalize_covariate_value, values)]})
    return validate_clinical_columns(table, LABELS, PATIENTS, np.arange(120)[training_rows])


@pytest.mark.parametrize(
    ("values", "code"),
    [
        (np.array(["B", "M"])[LABELS], "label_proxy_covariate"),
        (2 + 2 * LABELS, "label_proxy_covariate"),
        (
            np.array(["cyst", "ductal", "adenosis", "lobular"])[PATIENTS % 4],
            "label_proxy_covariate",
        ),
        (np.where(LABELS, 1 + SHUFFLED_IDS % 3, NAN), "single_class_covariate"),
        ([f"S{number}" for number in SHUFFLED_IDS], "identifier_covariate"),
        (SHUFFLED_IDS, "identifier_covariate"),
        (700_000 + 37 * SHUFFLED_IDS, "identifier_covariate"),
        (["F"] * 120, "constant_covariate"),
        ([""] * 120, "constant_covariate"),
    ],
)
def test_validate_clinical_columns_rejects_label_proxies_ids_and_constants(values, code):
    with raises_input_error(code, "'c'", "--with"):
        validate_column(values)


def test_validate_clinical_columns_accepts_valid_columns_and_notes_near_proxy():
    assert (
        len(validate_column(30 + SHUFFLED_IDS, "age")[1])
        == len(validate_column(SHUFFLED_IDS % 2, "prior_benign_biopsy")[1])
        == 1
    )
    biopsy = np.array(["not needed", "core", "open"])[
        (LABELS ^ (PATIENTS < 3)) * (1 + SHUFFLED_IDS % 2)
    ]
    assert "c (AUC 0.95)" in validate_column(biopsy)[1][1]


def test_categories_come_from_the_training_rows():
    values = [*np.array(["a", "b"])[SHUFFLED_IDS[:-2] % 2], "z", "z"]
    assert validate_column(values, training_rows=slice(-2))[0][0].categories == ("a", "b")
