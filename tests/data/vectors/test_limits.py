"""The size limits of NPZ and HDF5 files apply before any array is allocated."""

import tracemalloc

import h5py
import numpy as np
import pytest

from jbc.data.vectors.archives import read_arrays
from jbc.data.vectors.slides import read_slide_vectors
from tests.assertions import raises_input_error


def assert_rejected_without_allocation(read, path):
    tracemalloc.start()
    try:
        with raises_input_error("array_too_large", path.name):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("read", [read_arrays, read_slide_vectors])
@pytest.mark.parametrize("array_name", ["features", "coords"])
@pytest.mark.parametrize(
    "layout",
    [
        {"shape": (200_000_000, 2), "dtype": "i1"},
        {"shape": (200_000_000, 0), "dtype": "f4"},
        {"shape": (100_000, 1024), "dtype": "f4", "chunks": (16, 1024)},
        {"shape": (4, 2), "dtype": "f4", "chunks": (10**8, 2), "maxshape": (None, 2)},
    ],
)
def test_hdf5_readers_reject_arrays_larger_than_the_file(read, array_name, layout, tmp_path):
    with h5py.File(tmp_path / "slide.h5", "w") as file:
        file.create_dataset(array_name, **layout)
        file["coords" if array_name == "features" else "features"] = np.ones((4, 2))
    assert_rejected_without_allocation(read, tmp_path / "slide.h5")


@pytest.mark.parametrize("shape", [(4000, 8000), (200_000_000, 0)])
def test_read_arrays_rejects_npz_arrays_larger_than_the_file(shape, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", vectors=np.ones((4, 2)), label=np.zeros(shape, "S1"))
    assert_rejected_without_allocation(read_arrays, tmp_path / "a.npz")


def test_read_arrays_rejects_strings_that_exceed_limit_when_padded(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["id"] = ["x" * 100_000, *["x"] * 10_000]
    assert_rejected_without_allocation(read_arrays, tmp_path / "a.h5")


def test_read_slide_vectors_accepts_compressed_sparse_features(tmp_path):
    features = np.maximum(np.random.default_rng(0).normal(-1.5, size=(5000, 1024)), 0).astype("f4")
    with h5py.File(tmp_path / "slide.h5", "w") as file:
        file.create_dataset("features", data=features, compression="gzip", compression_opts=1)
    np.testing.assert_array_equal(read_slide_vectors(tmp_path / "slide.h5").vectors, features)
