"""A data set that may mix bit depths requires an explicit `data.bits`."""

import numpy as np
from PIL import Image

from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset
from tests.assertions import raises_input_error


def write_images(directory, max_values):
    rng = np.random.default_rng(0)
    for index, max_value in enumerate(max_values):
        path = directory / ("benign", "malignant")[index % 2] / f"{index}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(max_value + 1, size=(32, 32), dtype=np.uint16)).save(path)


def test_load_dataset_rejects_mixed_depths_by_default(tmp_path):
    write_images(tmp_path, [2**16 - 1] * 4 + [2**12 - 1] * 4)
    with raises_input_error("ambiguous_bit_depth", "data.bits=each"):
        load_dataset(tmp_path, DataOptions(patient_column="none"))
    for bits in ("each", 16):
        dataset = load_dataset(tmp_path, DataOptions(patient_column="none", bits=bits))
        assert len(dataset.cases) == 8


def test_load_dataset_infers_depth_despite_blank_image(tmp_path):
    write_images(tmp_path, [2**12 - 1] * 7 + [0])
    assert load_dataset(tmp_path, DataOptions(patient_column="none")).bit_depth == 12
