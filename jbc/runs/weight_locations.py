"""Record the paths of the local weights that runs reference.

The records are stored outside the run, because a path may disclose a user name or a disk layout.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

from jbc.nn.trunks import LoadedTrunk
from jbc.runs.checkpoints import save_arrays
from jbc.runtime.locations import get_cache_directory, write_atomically

log = logging.getLogger(__name__)


def shorten_hash(digest: str) -> str:
    """Return a prefix of the untrusted `digest` that is safe to use in a file name."""
    return re.sub(r"[^0-9a-f]", "", digest)[:12]


def record_location(weights: LoadedTrunk) -> None:
    """Add the absolute path `weights.source` to the recorded locations of `weights`."""
    path = os.fsencode(weights.source)
    name = f"weights-{shorten_hash(weights.hash)}-{hashlib.sha256(path).hexdigest()[:8]}.path"
    for directory in _list_record_directories():
        with suppress(OSError):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(directory / name, path)


def list_recorded_locations(digest: str) -> Iterator[Path]:
    """Yield every recorded path of the weights whose hash is `digest`."""
    for directory in _list_record_directories():
        for record in sorted(directory.glob(f"weights-{shorten_hash(digest)}*.path")):
            with suppress(OSError):
                yield Path(os.fsdecode(record.read_bytes()))


def get_backup_path(digest: str) -> Path:
    """Return the path at which `save_backup` stores the weights whose hash is `digest`."""
    return platformdirs.user_data_path("jbc") / f"weights-{shorten_hash(digest)}.safetensors"


def save_backup(weights: LoadedTrunk) -> None:
    """Copy a fine-tuned trunk's base `weights`, needed to decode deltas, to the backup path."""
    path = get_backup_path(weights.hash)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            save_arrays(path, weights.variables)
    except OSError as error:
        log.warning(
            "Cannot write %s: %s. Keep the base weights %s, which loading the fine-tuned trunk "
            "requires.",
            path,
            error.strerror,
            weights.source,
        )


def _list_record_directories() -> tuple[Path, Path]:
    """Return the user data directory and the cache directory, which both store location records.

    Both are used because the cache may be deleted, and the data directory may be read-only.
    """
    return platformdirs.user_data_path("jbc"), get_cache_directory()
