"""A disk cache of the outputs of stateless stages, with one file for each image and stage.

A corrupt, full or read-only cache causes recomputation, and never an error.
"""

import errno
import hashlib
import importlib
import logging
import math
import os
import re
import shutil
import tempfile
import time
import zlib
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.util import resolve_name
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from jbc.errors import InputError
from jbc.runtime.locations import (
    PARTIAL_SUFFIX,
    delete_least_recently_used,
    get_cache_directory,
    write_atomically,
)

log = logging.getLogger(__name__)
Arrays = dict[str, np.ndarray]
_NUMERICAL_LIBRARIES = (
    "flax",
    "imagecodecs",
    "jax",
    "numpy",
    "pillow",
    "pydicom",
    "pywavelets",
    "scipy",
    "optax",
    "tifffile",
)
_IMPORT_PATTERN = re.compile(
    r"^ *(import [\w.]+|from [\w.]+ import (?:\([^)]*\)|.*))", re.MULTILINE
)
_DEFAULT_LIMIT_GB = 10
# The run directory is often on the same disk, so the cache leaves this many bytes free, or a tenth
# of the disk if that is less.
_RESERVED_DISK_BYTES = 2**30
_MAX_IN_MEMORY_BYTES = 2**26
_PARTIAL_FILE_TIMEOUT_SECONDS = 3600
_CHECKSUM_BYTES = 4
_WRITE_CHUNK_BYTES = 2**20
_warned_directories: set[Path] = set()


@cache
def compute_code_version(*modules: str) -> str:
    """Return a hash of the source of `modules`, their imports, and numerical library versions.

    Imports are followed only within jbc, jbc_kernels and the packages that contain `modules`.
    """
    packages = {"jbc", "jbc_kernels", *(name.partition(".")[0] for name in modules)}
    sources: dict[str, bytes] = {}
    pending = list(modules)
    while pending:
        name = pending.pop()
        if name not in sources and name.partition(".")[0] in packages:
            sources[name], imported_names = _read_module(name)
            pending += imported_names
    digest = hashlib.sha256(_get_library_versions().encode())
    for name in sorted(sources):
        digest.update(sources[name])
    return digest.hexdigest()


@cache
def _get_library_versions() -> str:
    return " ".join(version(library) for library in _NUMERICAL_LIBRARIES)


@cache
def _read_module(name: str) -> tuple[bytes, list[str]]:
    """Return the source of module `name` and the dotted names that the module imports.

    Both results are empty if `name` is not a module, such as an imported function.
    """
    package, *submodules = name.split(".")
    root = Path(str(importlib.import_module(package).__file__))
    stem = root.parent.joinpath(*submodules)
    candidates = [stem / "__init__.py", stem.with_suffix(".py")] if submodules else [root]
    source_path = next((path for path in candidates if path.is_file()), None)
    if source_path is None:
        return b"", []
    source = source_path.read_bytes()
    parent_package = name if source_path.stem == "__init__" else name.rpartition(".")[0]
    imported_names = []
    for statement in _IMPORT_PATTERN.findall(source.decode()):
        module, *members = re.findall(r"[\w.]+", statement)[1:]
        module = resolve_name(module, parent_package)
        imported_names += [module, *(f"{module}.{member}" for member in members)]
    return source, imported_names


class StageCache:
    """The cache entries of one stage, keyed by image fingerprint.

    Args:
        depends_on: Every value other than the image that determines the stage's output. The `repr`
            of these values is hashed into the file names.
    """

    def __init__(self, *depends_on: object) -> None:
        self._stage_hash = hashlib.sha256(repr(depends_on).encode()).hexdigest()[:20]
        self._directory = _get_entry_directory()
        with suppress(OSError):
            self._directory.mkdir(mode=0o700, exist_ok=True)

    def get(self, fingerprint: str) -> Arrays | None:
        """Return the arrays for `fingerprint`, or None if the entry is missing or corrupt."""
        path = self._get_path(fingerprint)
        try:
            entry = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        checksum, content = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return load(content) if content and checksum == _compute_checksum(content) else None

    def put(self, fingerprint: str, arrays: Arrays) -> None:
        """Store `arrays` under `fingerprint`. A failed write logs one warning per directory."""
        # The header parser of NumPy's .npy format is not thread-safe on Python 3.11.
        content = save({name: np.asarray(array, order="C") for name, array in arrays.items()})
        try:
            _require_disk_space(self._directory, len(content))
            entry = _compute_checksum(content) + content
            write_atomically(self._get_path(fingerprint), entry, durable=False)
        except OSError as error:
            _warn_once(self._directory.parent, error.strerror)

    def _get_path(self, fingerprint: str) -> Path:
        return self._directory / f"{self._stage_hash}-{fingerprint}.entry"


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _get_entry_directory() -> Path:
    return get_cache_directory() / "stage-outputs"


def _require_disk_space(directory: Path, size_bytes: int) -> None:
    """Raise `OSError` if writing `size_bytes` in `directory` would use the reserved space."""
    disk = shutil.disk_usage(directory)
    reserved_bytes = min(_RESERVED_DISK_BYTES, disk.total / 10)
    if disk.free - size_bytes < reserved_bytes:
        raise OSError(
            errno.ENOSPC,
            f"Insufficient free disk space: writing {size_bytes:,} bytes with {disk.free:,} bytes "
            f"free would use the reserved space of {reserved_bytes:,.0f} bytes",
        )


def _warn_once(directory: Path, reason: str | None) -> None:
    if directory in _warned_directories:
        return
    _warned_directories.add(directory)
    log.warning(
        "Cannot write to the cache directory %s: %s. Continuing without caching. Set JBC_CACHE to "
        "a writable directory.",
        directory,
        reason,
    )


def trim_cache() -> None:
    """Evict the least recently used entries down to `JBC_CACHE_GB`, and delete stale temp files."""
    limit_gb = os.environ.get("JBC_CACHE_GB") or _DEFAULT_LIMIT_GB
    try:
        max_bytes = float(limit_gb) * 1e9
    except ValueError:
        raise InputError(
            f"JBC_CACHE_GB={limit_gb!r} is not a number. Set a size in gigabytes, such as 10.",
            code="invalid_cache_size",
        ) from None
    directory = _get_entry_directory()
    delete_least_recently_used(directory.glob("*.entry"), max_bytes)
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _PARTIAL_FILE_TIMEOUT_SECONDS:
                path.unlink()


def allocate_scratch_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialised array of `shape` and `dtype`, memory-mapped above 64 MiB.

    The mapped file is in the cache directory or, if that fails, the system's temporary directory.
    """
    size_bytes = math.prod(shape) * dtype.itemsize
    if size_bytes <= _MAX_IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    zeros = bytes(_WRITE_CHUNK_BYTES)
    for directory in (get_cache_directory(), None):
        # The file is unlinked, so its space is released however the process ends.
        with suppress(OSError), tempfile.TemporaryFile(dir=directory) as file:
            _require_disk_space(directory or Path(tempfile.gettempdir()), size_bytes)
            # Writing to a mapped sparse file on a full disk would kill the process with SIGBUS.
            offsets = range(0, size_bytes, len(zeros))
            file.writelines(zeros[: size_bytes - offset] for offset in offsets)
            file.flush()
            return np.memmap(file, dtype, "r+", shape=shape)
    raise InputError(
        f"Cannot allocate {size_bytes / 1e6:,.0f} MB of disk space for the preprocessed images in "
        f"{get_cache_directory()}. Free disk space, or set JBC_CACHE to another directory.",
        code="scratch_space_unavailable",
    )
