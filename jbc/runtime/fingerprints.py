"""Content fingerprints: truncated SHA-256 digests, used as cache keys and stored in saved runs."""

import hashlib
from pathlib import Path

_HEX_DIGIT_COUNT = 20


def compute_fingerprint(content: bytes) -> str:
    """Return the first 20 hexadecimal digits of the SHA-256 digest of `content`."""
    return hashlib.sha256(content).hexdigest()[:_HEX_DIGIT_COUNT]


def compute_file_fingerprint(path: Path) -> str:
    """Return the fingerprint of the file at `path`, without loading the whole file into memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_HEX_DIGIT_COUNT]
