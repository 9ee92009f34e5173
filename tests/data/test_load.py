"""`load_dataset` on labelled images: unreadable files, bit depths and missing labels."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jbc.config.resolution import load_and_summarise
from jbc.data.dataset import CaseType, DataOptions
from jbc.data.load import load_dataset
from jbc.io.images import open_image
from jbc.splitting.training_record import TrainingSetRecord
from tests.assertions import raises_input_error
from tests.inputs import load_images


def test_load_dataset_reports_every_unreadable_file_and_notes_skipped_ones(images, tmp_path):
    root = shutil.copytree(images, tmp_path / "data")
    unreadable_paths = sorted(root.rglob("0.png"))
    for path in unreadable_paths:
        path.write_bytes(path.read_bytes()[:200])
    unreadable_paths.append(root / "benign/dangling.png")
    unreadable_paths[-1].symlink_to("nonexistent")
    with raises_input_error("unreadable_files", "--skip-unreadable", *unreadable_paths):
        load_dataset(root, DataOptions())

    dataset = load_dataset(root, DataOptions(skip_unreadable=True))
    assert len(dataset.cases) == len(dataset.traits["colour"]) == 32
    for path in unreadable_paths:
        assert any(path.relative_to(root).as_posix() in note for note in dataset.notes)

    for path in (root / "malignant").rglob("*.png"):
        path.write_bytes(b"")
    with raises_input_error("unreadable_files") as exception_info:
        load_dataset(root, DataOptions(skip_unreadable=True))
    assert "malignant" in str(exception_info.value).splitlines()[-1]


@pytest.mark.parametrize("bits", [12, 16])
def test_load_dataset_infers_one_bit_depth_that_prediction_reuses(tmp_path, small_config, bits):
    rng = np.random.default_rng(0)
    arrays = [
        rng.integers(0, 2**bits // divisor, (16, 16), dtype=np.uint16) for divisor in (1, 1, 3, 20)
    ]
    for index, array in enumerate(arrays):
        Image.fromarray(array).save(tmp_path / f"{index}.png")
    dataset, summary = load_and_summarise(tmp_path, small_config, labelled=False)
    assert summary.bit_depth == bits
    (darkest_image,) = load_images(tmp_path / "3.png", bits=summary.bit_depth).image_refs
    for image, array in zip(
        [*dataset.image_refs, darkest_image], [*arrays, arrays[3]], strict=True
    ):
        expected = np.rint(array * (255 / (2**bits - 1)))
        np.testing.assert_array_equal(np.asarray(open_image(image))[..., 0], expected)
    assert dataset.traits["colour"][3, 0] == pytest.approx(expected.mean())

    assert small_config.with_values({"data.bits": str(bits)}).data.bits == bits

    # At another depth a file has another cache key, but is still recognised as the same case.
    per_image = load_dataset(tmp_path, DataOptions(bits="each"), require_labels=False)
    assert set(per_image.fingerprints).isdisjoint(dataset.fingerprints)
    assert TrainingSetRecord().add_cases(dataset, np.arange(4)).find_overlap(per_image).seen.all()


def test_load_dataset_notes_blank_images(tmp_path):
    Image.new("I;16", (16, 16)).save(tmp_path / "black.png")
    Image.effect_noise((16, 16), 50).save(tmp_path / "noise.png")
    dataset = load_dataset(tmp_path, DataOptions(), require_labels=False)
    assert "1 images are blank: black.png." in dataset.notes


def test_load_dataset_keeps_unlabelled_rows_unless_labels_are_required(images):
    paths = sorted(images.rglob("*.png"))[:5]
    manifest = pd.DataFrame({"path": paths, "label": ["benign", "malignant", "", "NA", "unknown"]})
    dataset = load_dataset(manifest, DataOptions(), require_labels=False)
    assert dataset.cases["label"].tolist() == ["benign", "malignant", *["unlabelled"] * 3]
    assert len(load_dataset(manifest, DataOptions()).cases) == 2


def test_load_dataset_treats_an_image_as_a_bag_of_one(images):
    dataset = load_dataset(images, DataOptions())
    assert dataset.case_type is CaseType.IMAGE
    assert dataset.instances["case_index"].tolist() == list(range(48))


def test_load_dataset_lists_mixed_sources_in_order_without_decoding(tmp_path):
    path = tmp_path / "empty.png"
    path.touch()
    pixels = np.zeros((8, 8, 3), np.uint8)
    dataset = load_images([path, pixels, Image.fromarray(pixels), path])
    assert dataset.cases["id"].tolist() == [str(path), "2", "3", str(path)]
    assert dataset.cases["path"].tolist() == [str(path), "", "", str(path)]
