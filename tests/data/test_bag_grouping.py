"""Grouping rows, images and vector files into bags."""

import h5py
import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.config.resolution import load_and_summarise
from jbc.data.dataset import CaseType, DataOptions
from jbc.data.load import load_dataset, read_source, scan_cases
from jbc.data.sources.spec import InputSpec
from jbc.data.vectors.slides import read_slide_vectors
from jbc.io.tiling import TilingRequirements
from jbc.splitting.training_record import TrainingSetRecord
from tests.assertions import raises_input_error


def load_cases(data, **options):
    return load_dataset(data, DataOptions(**options))


@pytest.fixture
def tiles(table):
    """40 slides of three rows each, shuffled."""
    return table.assign(slide=table["patient"].str.replace("p", "S")).sample(frac=1, random_state=0)


def test_slide_column_groups_rows_regardless_of_spelling(tiles):
    spellings = tiles["slide"].mask(tiles.index % 3 == 0, tiles["slide"].str.lower() + " ")
    dataset = load_cases(tiles.drop(columns="slide").assign(**{"Slide ": spellings}))
    assert len(dataset.cases) == 40
    assert dataset.case_type is CaseType.SLIDE
    for slide, label, rows in zip(
        dataset.cases["id"], dataset.cases["label"], dataset.instance_features, strict=True
    ):
        expected_rows = tiles[tiles["slide"] == slide]
        assert label == expected_rows["label"].iloc[0]
        np.testing.assert_allclose(rows, expected_rows.filter(like="f"), rtol=1e-6)
    assert len(load_cases(tiles, bag_column="none").cases) == 120


@pytest.mark.parametrize(("column", "value"), [("label", "benign"), ("patient", "p77")])
def test_inconsistent_bag_is_rejected_if_requested_and_ungrouped_if_detected(tiles, column, value):
    tiles.loc[4, column] = value
    conflict_pattern = rf"more than one {column}: S01 \(.*{value}"
    with raises_input_error("inconsistent_bag", column, "S01", value):
        load_cases(tiles, bag_column="slide")
    dataset = load_cases(tiles, patient_column="patient")
    assert len(dataset.cases) == 120
    assert pd.Series(dataset.notes).str.contains(conflict_pattern).any()


def test_bag_columns_are_joined_and_missing_value_gives_bag_of_one(table):
    sides = table.assign(side=["L", "L", "R"] * 39 + ["L", "", "n/a"])
    dataset = load_cases(sides, bag_column="patient, Side")
    assert dataset.cases["id"].tolist()[:2] == ["p00/L", "p00/R"]
    assert dataset.instance_features.sizes.tolist() == [2, 1] * 39 + [1, 1, 1]
    with raises_input_error("inconsistent_bag"):
        load_cases(sides, bag_column="side")


def test_bags_without_patients_share_split_unit_with_their_duplicates(images, tmp_path):
    files = sorted(images.rglob("*.png"))
    copy = tmp_path / "copy.png"
    copy.write_bytes(files[1].read_bytes())
    rows = [(file, file.parts[-3], file.parts[-2]) for file in files]
    manifest = pd.DataFrame([*rows, (copy, *rows[3][1:])], columns=["path", "label", "exam"])
    dataset = load_cases(manifest, bag_column="exam", patient_column="none")
    assert [len(bag.images) for bag in dataset.case_refs] == [3, 4] + [3] * 14
    assert dataset.groups[0] == dataset.groups[1]
    assert len({*dataset.groups}) == 15
    by_pattern = load_cases(images, pattern="{label}/{bag}/*")
    assert by_pattern.cases["id"].tolist() == dataset.cases["id"].tolist()
    record = TrainingSetRecord().add_cases(dataset, np.array([1]))
    assert np.flatnonzero(record.find_overlap(by_pattern).seen).tolist() == [0, 1]


def test_fine_tuning_ignores_slide_column_and_rejects_requested_bags(images):
    files = sorted(images.rglob("*.png"))
    rows = [(file, file.parts[-3], file.parts[-2]) for file in files]
    manifest = pd.DataFrame(rows, columns=["path", "label", "slide"])
    config = jbc.load_config("cnn-pso")
    assert len(load_and_summarise(manifest, config)[0].cases) == 48
    with raises_input_error("bags_require_frozen_trunk"):
        load_and_summarise(manifest, config.with_values({"data.bag_column": "slide"}))


def test_model_input_uses_training_bag_column_or_pattern(tmp_path):
    def load_bag_names(source, default_column, **options):
        spec = InputSpec(group_bags=True, default_bag_column=default_column)
        return load_dataset(source, DataOptions(**options), spec=spec).instances["bag"].tolist()

    for name in "abc":
        (tmp_path / f"{name}_1.png").touch()
    manifest = tmp_path / "manifest.csv"
    manifest.write_text("path,exam,patient\na_1.png,7,x\nb_1.png,7.0,x\nc_1.png,,y\n")
    assert load_bag_names(manifest, "exam") == ["7", "7", ""]
    assert load_bag_names(tmp_path, "exam", pattern="{bag}_*") == ["a", "b", "c"]
    manifest.write_text("path,slide,patient\na_1.png,1,x\nb_1.png,1,y\nc_1.png,2,y\n")
    with raises_input_error("inconsistent_bag", "patient"):
        load_bag_names(manifest, "")


def test_take_keeps_the_instances_of_the_selected_bags(tiles):
    dataset = load_cases(tiles).take(np.array([5, 2]))
    instances = dataset.instances
    assert len(instances) == 6
    assert dataset.cases["id"][instances["case_index"]].tolist() == instances["bag"].tolist()


def write_hdf5(path, **arrays):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.mark.parametrize(
    ("arrays", "code", "expected_values"),
    [
        (
            {"coords": np.zeros((3, 2))},
            "missing_vectors_array",
            ("'features'", "'feats'", "coords"),
        ),
        ({"features": np.zeros((0, 4))}, "no_tiles", ()),
        ({"feats": np.zeros((2, 3, 4))}, "invalid_array_shape", ("[tiles, columns]",)),
        ({"features": h5py.ExternalLink("other.h5", "features")}, "missing_vectors_array", ()),
    ],
)
def test_read_slide_vectors_rejects_file_without_vectors(tmp_path, arrays, code, expected_values):
    write_hdf5(tmp_path / "other.h5", features=np.ones((2, 4)))
    with raises_input_error(code, "a.h5", *expected_values):
        read_slide_vectors(write_hdf5(tmp_path / "a.h5", **arrays))


def test_load_dataset_handles_unreadable_vector_files_like_images(tmp_path):
    write_hdf5(tmp_path / "benign/a.h5", features=np.ones((1, 5, 4)))
    write_hdf5(tmp_path / "malignant/b.H5", features=np.zeros(4))
    write_hdf5(tmp_path / "malignant/c.h5", features=np.full((2, 4), np.nan))
    (tmp_path / "benign/d.h5").write_bytes(b"cut short")
    with raises_input_error("unreadable_files", "d.h5", "c.h5", "--skip-unreadable"):
        load_cases(tmp_path)
    errors = scan_cases(
        read_source(tmp_path, DataOptions()), DataOptions(), TilingRequirements()
    ).errors
    assert {path: error.code for path, error in errors.items()} == {
        "benign/d.h5": "corrupt_archive",
        "malignant/c.h5": "non_finite_vectors",
    }
    assert load_cases(tmp_path, skip_unreadable=True).instance_features.sizes.tolist() == [5, 1]
    assert len(jbc.audit(tmp_path)["unreadable"]) == 2
    write_hdf5(tmp_path / "benign/d.h5", features=np.ones((5, 4), np.float16))
    manifest_columns = {
        "path": [tmp_path / "benign" / name for name in ("a.h5", "d.h5")],
        "patient": [1, 2],
    }
    assert load_cases(
        pd.DataFrame(manifest_columns).assign(label=["no", "yes"])
    ).groups.tolist() == [0, 0]
    write_hdf5(tmp_path / "benign/d.h5", features=np.ones((2, 6)))
    with raises_input_error("mixed_feature_widths", "4 columns", "6 columns", "d.h5"):
        load_cases(tmp_path, skip_unreadable=True)
