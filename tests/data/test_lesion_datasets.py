"""Read lesion positions from the MIAS annotation table and from manifests."""

import numpy as np
import pytest
from PIL import Image

from jbc.data.dataset import DataOptions
from jbc.data.labels import resolve_classes
from jbc.data.read import read_dataset
from jbc.io.images import open_image
from tests.assertions import raises_input_error
from tests.inputs import load_images

ANNOTATION_TABLE = """The table's first column names a film, such as mdb001.
REFNUM BG CLASS SEVERITY X Y RADIUS
mdb001 G CIRC B 60 30 20
mdb002 F MISC B 40 125 29\r
mdb002 F MISC M 70 50 3
mdb003 D NORM 
mdb004 F CIRC B
mdb005 D CALC M *NOTE 3* 
mdb006 G SPIC M 50 50 20
"""  # noqa: W291


@pytest.fixture
def mias_directory(tmp_path):
    """Write mammograms with a breast on the left, a label on the right, and a dot at 60,30."""
    mammogram = np.zeros((128, 160), np.uint8)
    mammogram[:, :100], mammogram[4:20, 130:150], mammogram[127 - 30, 60] = 150, 200, 255
    for name in ("mdb001.pgm", "mdb001.png", "mdb002.png", "mdb003.png", "mdb004.png"):
        Image.fromarray(mammogram).save(tmp_path / name)
    (tmp_path / "Info.txt").write_text(ANNOTATION_TABLE)
    return tmp_path


def read_labelled_dataset(path, **options):
    return resolve_classes(read_dataset(path, DataOptions(**options)), DataOptions(**options))


def test_mias_reader_handles_irregular_annotation_rows(mias_directory):
    dataset = read_labelled_dataset(mias_directory)
    assert list(dataset.cases["label"]) == ["benign", "benign", "malignant"]
    assert dataset.cases["id"].is_unique
    assert set(dataset.cases["patient"]) == {"mdb001-002"}
    no_position_note, missing_file_note = dataset.notes[:2]
    assert "mdb004, mdb005" in no_position_note
    assert "mdb005, mdb006" in missing_file_note
    crop_with_dot, crop_at_edge, smallest_crop = (
        np.asarray(open_image(lesion))[..., 0] for lesion in dataset.image_refs
    )
    assert np.argwhere(crop_with_dot == 255).tolist() == [[20, 20]]
    assert crop_at_edge.shape == (58, 58)
    assert crop_at_edge.min() == 150
    assert smallest_crop.shape == (32, 32)


@pytest.mark.parametrize("options", [{"task": "abnormal"}, {"classes": ("normal", "abnormal")}])
def test_normal_crops_are_inside_breast_and_deterministic(mias_directory, options):
    dataset = read_labelled_dataset(mias_directory, **options)
    assert dataset.classes == ("normal", "abnormal")
    normal = dataset.cases.query("label == 'normal'")
    assert len(normal) == 3
    assert set(normal["radius"]) <= {20, 29, 3}
    assert (normal["x"] + normal["radius"] <= 100).all()
    assert dataset.cases.equals(read_labelled_dataset(mias_directory, **options).cases)


def test_real_mias_table_has_119_lesions(real_data):
    cases = read_labelled_dataset(real_data / "mias").cases
    assert cases["label"].value_counts().to_dict() == {"benign": 68, "malignant": 51}
    assert set(cases.query("path == 'mdb144.pgm'")["label"]) == {"benign", "malignant"}


@pytest.mark.parametrize(("origin", "y"), [("auto", 97), ("bottom-left", 30)])
def test_manifest_may_mix_lesions_and_full_images(mias_directory, origin, y):
    rows = f"mdb002.png,a,60,{y},20\nmdb002.png,b,9,9,9\nmdb003.png,b,,,\n"
    (mias_directory / "m.csv").write_text("path,label,X,Y,Radius\n" + rows)
    dataset = read_labelled_dataset(mias_directory / "m.csv", origin=origin)
    assert not any("not used" in note for note in dataset.notes)
    for sources in (
        dataset.image_refs,
        load_images(mias_directory / "m.csv", dataset.origin).image_refs,
    ):
        crop_with_dot, _, full_image = map(open_image, sources)
        assert crop_with_dot.getpixel((20, 20)) == (255, 255, 255)
        assert full_image.size == (160, 128)


@pytest.mark.parametrize(
    ("text", "code", "expected_values"),
    [
        ("x,radius\nmdb002.png,a,1,2", "incomplete_lesion_columns", ["radius"]),
        ("x,y,radius\nmdb002.png,a,1,2,0", "invalid_lesion_position", ["'radius'", "row 2"]),
        (
            "x,y,radius\nmdb002.png,a,1,2,3\nmdb003.png,a,,2,3",
            "invalid_lesion_position",
            ["'x'", "row 3"],
        ),
        (
            "x,y,radius\nmdb002.png,a,1,2,3\nmdb002.png,b,1,2,3",
            "conflicting_duplicate_rows",
            ["mdb002.png"],
        ),
    ],
)
def test_manifest_with_invalid_lesion_position_is_rejected(
    mias_directory, text, code, expected_values
):
    (mias_directory / "m.csv").write_text("path,label," + text)
    with raises_input_error(code, *expected_values):
        read_labelled_dataset(mias_directory / "m.csv")
