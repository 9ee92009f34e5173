"""The user's secret key for hashing patient ids. The key is never written to a run directory."""

import hmac
import logging
import os
import secrets
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

from jbc.errors import InputError

log = logging.getLogger(__name__)
SECRET_VARIABLE = "JBC_SECRET"
_MIN_SECRET_LENGTH = 32


def get_secret_path() -> Path:
    """Return the path of the secret's file, which is in the config directory, not the cache."""
    return platformdirs.user_config_path("jbc") / "secret"


def read_secret() -> str:
    """Return `JBC_SECRET`, or else the content of the secret's file, created on first use."""
    environment_secret = os.environ.get(SECRET_VARIABLE, "").strip()
    secret = environment_secret or _load_or_create_secret(get_secret_path())
    if len(secret) < _MIN_SECRET_LENGTH:
        source = SECRET_VARIABLE if environment_secret else get_secret_path()
        raise InputError(
            f"The secret in {source} must have at least {_MIN_SECRET_LENGTH} characters, but has "
            f"{len(secret)}. Generate a secret with `openssl rand -hex 32`.",
            code="secret_too_short",
        )
    return secret


def compute_keyed_hashes(texts: Iterable[str]) -> list[str]:
    """Return the hexadecimal HMAC-SHA256 of each of `texts`, keyed by the secret."""
    key = os.fsencode(read_secret())
    return [hmac.digest(key, text.encode(errors="replace"), "sha256").hex() for text in texts]


@cache
def _load_or_create_secret(path: Path) -> str:
    """Return the secret stored at `path`, creating the file if necessary.

    After an I/O error, the result is a random secret that is valid only in this process.
    """
    new_secret = secrets.token_hex(32)
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A temporary file has mode 600. If several processes race, only one link succeeds.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:
                print(new_secret, file=file, flush=True)
                os.fsync(file.fileno())
                with suppress(FileExistsError):
                    path.hardlink_to(file.name)
        return path.read_text("ascii", "replace").strip()
    except OSError as error:
        log.warning(
            "Cannot store a secret in %s: %s. Later commands will match this run's patients by "
            "image or row content only, and not by id. Set %s to provide a secret.",
            path,
            error.strerror,
            SECRET_VARIABLE,
        )
        return new_secret
