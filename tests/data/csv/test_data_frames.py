"""A data frame is read like the CSV file that it would be saved as, without being serialised."""

import numpy as np
import pandas as pd

from jbc.data.csv.parsing import read_table
from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset


def test_read_table_gives_same_rows_for_data_frame_and_csv_file(tmp_path):
    frame = pd.DataFrame(
        {
            "label": pd.Categorical(["benign", None, "malignant", "benign"]),
            " count ": pd.array([1, None, 3, 4], "Int64"),
            "size": ["1.5", None, "NA", 2],
            "grade": ["4a", "", "?", "3"],
            "empty": np.nan,
        },
        pd.Index(["007", None, "7", "8"], name="patient"),
    )
    frame.to_csv(tmp_path / "table.csv")
    expected = read_table(tmp_path / "table.csv", ["label"], ["label", "patient"])
    actual = read_table(frame, ["label"], ["label", "patient"])
    pd.testing.assert_frame_equal(actual.rows, expected.rows)


def test_load_dataset_keeps_exact_floats_of_data_frame(table):
    rows = table.assign(f0=np.random.default_rng(0).normal(size=len(table)))
    np.testing.assert_array_equal(load_dataset(rows, DataOptions()).table[:, 0], rows["f0"])
