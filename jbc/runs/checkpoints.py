"""Save and load a run's arrays as safetensors files, which may be untrusted or damaged."""

import re
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import safe_open
from safetensors.numpy import save

from jbc.errors import InputError
from jbc.runs.directory import read_json
from jbc.runtime.locations import write_atomically

_SUFFIX = ".safetensors"


def save_arrays(path: Path, arrays: Any) -> None:
    """Write the nested dictionaries `arrays`, with a checksum, to `path` + `.safetensors`."""
    leaves = flatten_dict(jax.device_get(arrays), sep="/")
    tensors = {name: np.asarray(leaf, order="C") for name, leaf in leaves.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = save(tensors, {"crc32": _compute_checksum(tensors)})
    write_atomically(path.with_suffix(_SUFFIX), contents)


def load_arrays(path: Path) -> Any:
    """Read the arrays that `save_arrays` wrote, or the Orbax checkpoint in the directory `path`."""
    try:
        return _read_orbax(path) if path.is_dir() else _read_safetensors(path.with_suffix(_SUFFIX))
    except Exception as error:  # Both libraries report a failed read as a bare Exception.
        raise InputError(
            f"The checkpoint {path} is missing or damaged. Copy the run again.",
            code="damaged_checkpoint",
        ) from error


def _read_safetensors(file: Path) -> Any:
    """Return the arrays in `file` as nested dictionaries, after verifying the CRC-32 checksum."""
    with safe_open(file, "numpy") as reader:
        tensors = {name: reader.get_tensor(name) for name in sorted(reader.keys())}
        if reader.metadata()["crc32"] != _compute_checksum(tensors):
            raise ValueError(f"The CRC-32 checksum of {file} does not match its contents.")
    return unflatten_dict(tensors, sep="/")


def _compute_checksum(tensors: dict[str, np.ndarray]) -> str:
    """Return the CRC-32 of the names and the bytes of `tensors`, in hexadecimal."""
    checksum = 0
    for name, array in sorted(tensors.items()):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(array.ravel().view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def _read_orbax(directory: Path) -> Any:
    """Return the arrays of the Orbax checkpoint in `directory`, as saved by formats 1 and 2."""
    import orbax.checkpoint as ocp

    entries = read_json(directory / "_METADATA")["tree_metadata"].values()
    names = "".join(str(part["key"]) for entry in entries for part in entry["key_metadata"])
    # Without its database, Orbax interprets an array's name as a path, even an absolute one.
    if not (directory / "manifest.ocdbt").is_file() or re.search(r"[/\\]", names):
        raise ValueError(
            f"The checkpoint {directory} may refer to external files: manifest.ocdbt is missing, "
            "or an array name contains a path separator."
        )
    # Under `jax.distributed`, Orbax would otherwise wait for every process.
    process = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
        return checkpointer.restore(directory.resolve())
