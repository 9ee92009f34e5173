"""The cache directory, JAX's compilation cache, and atomic file writes."""

import os
import secrets
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
_MAX_COMPILATION_CACHE_BYTES = 2**30
_JAX_CACHE_WARNING = "Error (reading|writing) persistent compilation cache entry"
is_compilation_cache_enabled = False


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Write `content` to a temporary file, and rename that file to `path`.

    A killed process or a full disk therefore never leaves a partial file at `path`. With `durable`,
    the content is synchronised to disk first, and also survives a power failure.
    """
    temporary_path = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def get_cache_directory() -> Path:
    """Return the path `JBC_CACHE` or the user's cache directory, creating it if possible.

    Callers must tolerate a directory that is missing, full or read-only.
    """
    # Imported here, so that the trunks depend only on JAX and Flax.
    import platformdirs

    directory = Path(os.environ.get("JBC_CACHE") or platformdirs.user_cache_dir("jbc")).expanduser()
    with suppress(OSError):
        # The directory is private, since it holds patient thumbnails and executable code.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def delete_least_recently_used(files: Iterable[Path], max_bytes: float) -> None:
    """Delete the least recently used `files` until the remaining size is at most `max_bytes`."""
    entries = []
    for file in files:
        with suppress(OSError):
            status = file.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, file))
    total_bytes = 0
    for _, size_bytes, file in sorted(entries, reverse=True):
        total_bytes += size_bytes
        if total_bytes > max_bytes:
            with suppress(OSError):
                file.unlink()


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache by setting environment variables.

    JAX reads the variables at import time.
    """
    global is_compilation_cache_enabled
    is_compilation_cache_enabled = True
    directory = get_cache_directory() / "programs"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    # On a GPU, XLA would store its autotuning results there too, and aborts if that write fails.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    # JAX's size limit is not used: it cannot read a read-only cache, blocks on the lock of a paused
    # process, and may stop writing after a kill between the two files of an entry.
    delete_least_recently_used(directory.glob("*-cache"), _MAX_COMPILATION_CACHE_BYTES)
    # A corrupt or unwritable entry only causes a recompilation.
    warnings.filterwarnings("ignore", _JAX_CACHE_WARNING)
