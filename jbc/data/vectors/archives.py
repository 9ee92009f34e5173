"""Read and write named arrays in NPZ and HDF5 files.

The readers never unpickle objects and never follow references to other files.
"""

import io
import json
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jbc.data.vectors.limits import require_hdf5_size, require_shape, require_size
from jbc.errors import InputError

ARCHIVE_SUFFIXES = (".npz", ".h5", ".hdf5")
MAX_MAGNITUDE = 1e30
"""The absolute value at or above which a feature value is treated as non-finite."""
_TEXT_CODEC = ("utf-8", "surrogateescape")


def is_archive(path: Path) -> bool:
    """Return whether `path` has an NPZ or HDF5 extension and is not a directory."""
    return path.suffix.lower() in ARCHIVE_SUFFIXES and not path.is_dir()


def pack_arrays(
    arrays: Mapping[str, np.ndarray], suffix: str, attributes: Mapping[str, Any]
) -> bytes:
    """Serialize `arrays` and `attributes` in the file format that `suffix` denotes.

    NPZ has no attributes, so `attributes` are stored as JSON in the ZIP comment.
    """
    buffer = io.BytesIO()
    if suffix.lower() == ".npz":
        np.savez(buffer, allow_pickle=False, **arrays)
        with zipfile.ZipFile(buffer, "a") as npz_archive:
            npz_archive.comment = json.dumps(dict(attributes)).encode()
        return buffer.getvalue()
    import h5py

    with h5py.File(buffer, "w") as archive:
        archive.attrs.update(attributes)
        for name, array in arrays.items():
            if array.dtype.kind == "U":
                encoded = np.char.encode(array, *_TEXT_CODEC).astype(object)
                archive.create_dataset(name, data=encoded, dtype=h5py.string_dtype())
            else:
                archive[name] = array
    return buffer.getvalue()


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the top-level arrays of the file `path` by name, with text decoded to Unicode."""
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a regular file.", code="file_not_found")
    suffix = path.suffix.lower()
    try:
        arrays = _read_npz(path) if suffix == ".npz" else _read_hdf5(path)
        return {name: _decode_text(array, path) for name, array in arrays.items()}
    except (InputError, PermissionError):
        raise
    except Exception as error:  # NumPy and h5py raise many exception types for a corrupt file.
        raise InputError(
            f"{path} is corrupt, or is not a {suffix} file ({type(error).__name__} while "
            "reading). Export the file again.",
            code="corrupt_archive",
        ) from error


def read_attributes(path: Path, array_name: str) -> dict[str, Any]:
    """Return the file attributes of the archive `path`, updated with the attributes of an array.

    `array_name` names the array. Only HDF5 files have per-array attributes.
    """
    if path.suffix.lower() == ".npz":
        with suppress(ValueError, TypeError), zipfile.ZipFile(path) as npz_archive:
            return dict(json.loads(npz_archive.comment))
        return {}
    import h5py

    with h5py.File(path, "r") as archive:
        dataset = list_hdf5_datasets(archive).get(array_name, archive)
        return {**archive.attrs, **dataset.attrs}


def list_hdf5_datasets(archive: Any) -> dict[str, Any]:
    """Return the top-level datasets of the open HDF5 `archive` by name, without loading data.

    Links, external storage and virtual datasets can refer to other files, and are omitted.
    """
    import h5py

    datasets = {}
    for name in archive:
        if archive.get(name, getlink=True, getclass=True) is not h5py.HardLink:
            continue
        member = archive[name]
        if isinstance(member, h5py.Dataset) and not (member.external or member.is_virtual):
            datasets[name] = member
    return datasets


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of the NPZ file `path` by name, rejecting pickled and oversized arrays."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        require_size(path, sum(member.file_size for member in members), path)
        for member in members:
            name = member.filename.removesuffix(".npy")
            try:
                with archive.open(member) as file:
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
            except ValueError as error:
                # NumPy has no specific exception type for a pickled array.
                if "allow_pickle" not in str(error):
                    raise
                raise InputError(
                    f"{path}: '{name}' is a pickled array, which is not loaded because unpickling "
                    f"can execute code. Save text as np.array({name}, dtype=str).",
                    code="pickled_array",
                ) from None
            require_shape(arrays[name].shape, path)
    return arrays


def _read_hdf5(path: Path) -> dict[str, np.ndarray]:
    import h5py

    with h5py.File(path, "r") as archive:
        datasets = list_hdf5_datasets(archive)
        require_hdf5_size(path, datasets.values(), path)
        return {name: np.asarray(dataset[()]) for name, dataset in datasets.items()}


def _decode_text(array: np.ndarray, path: Path) -> np.ndarray:
    """Return `array` with byte strings decoded to Unicode. Other dtypes are returned unchanged.

    `path` is the source file, whose size limits the decoded size.
    """
    if array.dtype.kind not in "SO":
        return array
    if array.dtype.kind == "O":
        # NumPy pads every string to the length of the longest.
        require_size(path, array.size * max(map(len, array.flat), default=0), path)
    return np.char.decode(array.astype(bytes), *_TEXT_CODEC)
