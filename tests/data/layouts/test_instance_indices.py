"""A slice, tile or frame index in a file name must not be read as the patient id."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jbc.data.dataset import DataOptions
from jbc.data.directories import read_class_directories
from jbc.errors import InputError
from tests.assertions import raises_input_error

CLASSES = ("benign", "malignant")
FIRST_SLICE_FUNCTIONS = {
    "same range within a class": lambda label, rng: 100 + 50 * label,
    "similar range within a class": lambda label, rng: 20 + 40 * label + rng.integers(4),
    "same range in both classes": lambda label, rng: 100 + rng.integers(6),
    "random ranges": lambda label, rng: rng.integers(100, 150),
}


def read_patient_ids(paths, pattern=""):
    root = Path("/data")
    dataset = read_class_directories(
        root, [root / path for path in paths], DataOptions(pattern=pattern)
    )
    return dataset.cases["patient"]


def generate_slices(patient_count, get_first_slice, step=1):
    rng, rows = np.random.default_rng(patient_count), []
    for label, class_name in enumerate(CLASSES):
        for patient in range(1, patient_count + 1):
            first_slice = get_first_slice(label, rng)
            for index in range(first_slice, first_slice + 7):
                rows.append({"label": class_name, "patient": patient, "index": step * index})
    return pd.DataFrame(rows)


def has_one_id_per_patient(rows, patient_ids):
    ids_per_patient = patient_ids.groupby([rows["label"], rows["patient"]]).nunique()
    return (ids_per_patient == 1).all() and (patient_ids != "").all()


@pytest.mark.parametrize("slice_ranges", FIRST_SLICE_FUNCTIONS)
@pytest.mark.parametrize(
    ("template", "patient_count", "step"),
    [
        ("{index}-{patient}", 12, 1),
        ("{index}-{patient}", 4, 1),
        ("{patient}_{index:04}", 9, 1),
        ("img_{index}_{patient:02}", 15, 5),
        ("slice{index}_{patient}", 10, 1),
        ("{patient}_frame_{index}", 10, 1),
        ("tile{index}/{patient}", 10, 1),
        ("{index}_S{patient}", 10, 1),
    ],
)
def test_read_class_directories_infers_or_suggests_patients_instead_of_index(
    template, patient_count, step, slice_ranges
):
    rows = generate_slices(patient_count, FIRST_SLICE_FUNCTIONS[slice_ranges], step)
    paths = [f"{{label}}/{template}.png".format(**row) for row in rows.to_dict("records")]
    try:
        interpretations = [read_patient_ids(paths)]
    except InputError as error:
        options = [line for line in str(error).splitlines() if line.startswith("  --pattern")]
        interpretations = [read_patient_ids(paths, shlex.split(option)[1]) for option in options]
    assert any(has_one_id_per_patient(rows, patient_ids) for patient_ids in interpretations)


def test_read_class_directories_rejects_named_index_as_only_grouping():
    rows = generate_slices(6, FIRST_SLICE_FUNCTIONS["same range within a class"])
    paths = [f"{row.label}/slice{row.index}_{row.Index}.png" for row in rows.itertuples()]
    with raises_input_error("ambiguous_path_patients", "--pattern '{label}/*'"):
        read_patient_ids(paths)


@pytest.mark.parametrize("suffix", ["_{tile}", "_{x}_{y}", "_tile{tile}"])
@pytest.mark.parametrize(
    ("prefix", "benign_ids", "malignant_ids"),
    [
        ("", range(1, 13), range(13, 25)),
        ("", range(100, 124, 2), range(101, 125, 2)),
        ("", [8863, 8917, 9022, 9257, 9383], [10253, 10308, 12749, 12826, 14155]),
        ("H", range(101, 113), range(201, 213)),
    ],
)
def test_read_class_directories_accepts_unambiguous_ids(prefix, benign_ids, malignant_ids, suffix):
    paths, expected = [], []
    for class_name, numbers in zip(CLASSES, (benign_ids, malignant_ids), strict=True):
        for number in numbers:
            for tile in range(9):
                name_suffix = suffix.format(tile=tile, x=256 * (tile + 2), y=256 * (tile % 3 + 4))
                paths.append(f"{class_name}/{prefix}{number}{name_suffix}.png")
                expected.append(f"{prefix}{number}")
    assert read_patient_ids(paths).tolist() == expected
