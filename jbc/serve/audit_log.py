"""The audit log: one line of JSON per request, with no client-supplied text or file content."""

import errno
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO


@dataclass
class AuditEntry:
    """The log record of one request. The route sets `content_hash` and `results`."""

    client: str | None
    """The IP address of the peer."""
    route: str | None
    """The request's URL path, or None for an unknown path, which may contain a file name."""
    model_hash: str
    content_hash: str | None = None
    results: list[dict[str, Any]] = field(default_factory=list)

    def write(self, log: BinaryIO, status: int) -> None:
        """Append this entry and the HTTP `status` to `log`. A partial write raises `OSError`."""
        timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = (json.dumps({"time": timestamp, "status": status, **vars(self)}) + "\n").encode()
        if log.write(line) < len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        log.flush()


@contextmanager
def open_audit_log(path: Path | None) -> Iterator[BinaryIO]:
    """Yield `path` opened for appending (mode 0600 if new), or standard error if `path` is None."""
    if path is None:
        yield sys.stderr.buffer
        return
    # With a buffer, a line whose write failed could be flushed later.
    with open(path, "ab", buffering=0, opener=_open_owner_only) as file:
        yield file


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
