"""Download files from the Hugging Face hub at a pinned commit, reusing the local cache."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import huggingface_hub as hub

from jbc.errors import InputError

HUB_PREFIX = "hf:"
_REPOSITORY_PATTERN = re.compile(
    r"hf:(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?", re.ASCII
)
_TIMEOUT_S = 10


@dataclass(frozen=True)
class Repository:
    """A hub repository OWNER/NAME at a branch, tag or commit."""

    name: str
    revision: str = "main"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the repository that `text`, of the form hf:OWNER/NAME[@REVISION], specifies."""
        match = _REPOSITORY_PATTERN.fullmatch(text)
        if not match:
            raise InputError(
                f"'{text}' is not a valid repository name. Use hf:OWNER/NAME or "
                "hf:OWNER/NAME@REVISION.",
                code="invalid_repository_name",
            )
        return cls(match[1], match[2] or "main")

    def __str__(self) -> str:
        return f"{HUB_PREFIX}{self.name}@{self.revision}"

    def format_download_command(self, directory: str) -> str:
        """Return the shell command that downloads this revision into `directory`."""
        return shlex.join(
            ["hf", "download", self.name, "--revision", self.revision, "--local-dir", directory]
        )

    def pin_revision(self, files: Sequence[str]) -> tuple[Self, Path] | None:
        """Fetch the first of `files` that exists, preferring the cache to a download.

        Return the pair (this repository pinned to the file's commit, the file's local path), or
        None if the repository contains none of `files`.
        """
        for find_file in (self._find_in_cache, self._download):
            for file in files:
                path = find_file(file)
                if isinstance(path, Path):
                    return replace(self, revision=path.parent.name), path
        return None

    def fetch(self, file: str) -> Path | None:
        """Return the local path of `file`, downloaded if uncached, or None if the hub lacks it."""
        cached_path = self._find_in_cache(file)
        if cached_path is None:
            return self._download(file)
        return cached_path or None

    def is_gated(self, file: str) -> bool:
        """Return whether `file` requires authentication, or True if the hub is unreachable."""
        # huggingface_hub is imported lazily, because the import is slow and prediction does not
        # need it.
        from huggingface_hub import errors

        cache_file = Path(
            hub.constants.HF_ASSETS_CACHE, "jbc", self.name, f"{self.revision}.access"
        )
        with suppress(OSError):
            return cache_file.read_bytes() != b"open"
        try:
            self._fetch_metadata(file, token=False)
            is_gated = False
        except errors.RepositoryNotFoundError:  # The repository is gated or private.
            is_gated = True
        except Exception:  # The exceptions of the hub's HTTP clients have no common base class.
            return True
        with suppress(OSError):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            cache_file.write_bytes(b"gated" if is_gated else b"open")
        return is_gated

    def _find_in_cache(self, file: str) -> Path | Literal[False] | None:
        """Return the path of `file` in the local hub cache.

        Return False if the cache records that the file does not exist, and None on a cache miss.
        """
        entry = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        if entry is None:
            return None
        return Path(entry) if isinstance(entry, str) else False

    def _fetch_metadata(self, file: str, token: bool | None = None) -> None:
        """Request the metadata of `file` once, without retries, and propagate any error."""
        url = hub.hf_hub_url(self.name, file, revision=self.revision)
        hub.get_hf_file_metadata(url, token=token, timeout=_TIMEOUT_S)

    def _download(self, file: str) -> Path | None:
        """Download `file` and return the cached path, or None if the revision lacks `file`."""
        from huggingface_hub import errors

        try:
            # `hf_hub_download` retries connection errors for half a minute, as well as rate limits.
            # This request fails immediately if the hub is unreachable.
            with suppress(errors.HfHubHTTPError):
                self._fetch_metadata(file)
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise self._build_download_error(error) from error

    def _build_download_error(self, error: Exception) -> InputError:
        """Return an `InputError` that describes the hub client's `error` and how to fix it."""
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return InputError(
                f"The repository {self.name} is gated. Request access at "
                f"https://huggingface.co/{self.name}, then run `hf auth login` or set HF_TOKEN.",
                code="hub_repository_gated",
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(
                f"The repository {self.name} has no branch, tag or commit '{self.revision}'. "
                "Check the revision after the @.",
                code="hub_revision_not_found",
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return InputError(
                f"The repository '{self.name}' was not found on the Hugging Face hub. Check the "
                "name, or run `hf auth login` if the repository is private.",
                code="hub_repository_not_found",
            )
        # The client wraps an HTTP error in a generic connection error, so report the inner one.
        cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
        reason = str(cause).strip().partition("\n")[0]
        return InputError(
            f"The pretrained weights {self.name} are not cached, and could not be downloaded from "
            f"the Hugging Face hub ({type(cause).__name__}: {reason}). Either connect to the "
            f"internet once to download the weights, or run "
            f"`{self.format_download_command('DIRECTORY')}` "
            "on another machine and use `--set network.weights=DIRECTORY` (or DIRECTORY instead of "
            "the hf: name). To train without pretraining, which lowers accuracy, set network.trunk "
            "to a registered trunk and use `--set network.weights=random`.",
            code="hub_download_failed",
        )
