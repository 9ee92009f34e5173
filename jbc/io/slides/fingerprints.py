"""Fingerprint the content of a slide, with a cache that avoids rehashing large files."""

from pathlib import Path

import numpy as np

from jbc.io.slides.files import list_slide_files
from jbc.runtime.cache import StageCache
from jbc.runtime.fingerprints import compute_file_fingerprint, compute_fingerprint

_MIN_CACHED_FILE_BYTES = 2**26


def compute_slide_fingerprint(path: Path) -> str:
    """Return a fingerprint of the content of all files of the slide at `path`, ignoring names."""
    fingerprints = sorted(_compute_cached_fingerprint(file) for file in list_slide_files(path))
    if len(fingerprints) == 1:
        return fingerprints[0]
    return compute_fingerprint(" ".join(fingerprints).encode())


def _compute_cached_fingerprint(path: Path) -> str:
    """Return the file's fingerprint, which for a large file is cached by inode and timestamps."""
    status = path.stat()
    if status.st_size < _MIN_CACHED_FILE_BYTES:
        return compute_file_fingerprint(path)
    version = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    cache, key = StageCache(__name__), compute_fingerprint(repr(version).encode())
    entry = cache.get(key)
    if entry is None:
        entry = {"hash": np.frombuffer(compute_file_fingerprint(path).encode(), np.uint8)}
        cache.put(key, entry)
    return entry["hash"].tobytes().decode()
