"""The life cycle of a run directory: created, locked while written, and resumable until finished.

The identity file starts in `unfinished/`. Moving that file to the run directory, in one atomic
rename, marks the run as finished.
"""

import hashlib
import json
import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jbc.errors import InputError, format_truncated_list
from jbc.runs.resume_hint import format_resume_hint, open_run_paths
from jbc.runtime.directories import require_depth_limit
from jbc.runtime.locations import PARTIAL_SUFFIX, write_atomically
from jbc.runtime.step_store import StepCheckpointStore

log = logging.getLogger(__name__)
UNFINISHED_DIRECTORY = "unfinished"
IDENTITY_FILE = "identity.json"
_LOCK_FILE = "lock"


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically. NaN and infinity, which JSON lacks, become null."""
    value = json.loads(json.dumps(value), parse_constant=lambda _: None)
    write_atomically(path, (json.dumps(value, indent=1) + "\n").encode())


@dataclass(frozen=True)
class OpenRun:
    """A run directory that `open_run` has opened."""

    path: Path
    is_finished: bool = False
    """Whether an earlier attempt finished this run, so that nothing remains to be written."""
    is_writer: bool = True
    """Whether this process writes the run. In a distributed job, only the leader does."""

    @property
    def step_store(self) -> StepCheckpointStore:
        """The checkpoints of the completed steps, from which the run can resume."""
        return StepCheckpointStore(self.path / UNFINISHED_DIRECTORY, self.is_writer)


def require_finished(run: str | Path, *files: str) -> Path:
    """Return the path of `run`, after checking that the run is finished and contains `files`.

    The run may be untrusted, so a symbolic link under the top-level entry of any of `files` must
    resolve to a file inside the run.
    """
    run = Path(run).expanduser()
    if (run / UNFINISHED_DIRECTORY).exists() and not (run / IDENTITY_FILE).exists():
        raise InputError(
            f"{run} is unfinished. Repeat the original command with --resume.",
            code="unfinished_run",
        )
    for file in files:
        if not (run / file).is_file():
            raise InputError(f"{run} is not a run directory with a {file}.", code="run_not_found")
        entry = run / Path(file).parts[0]
        require_depth_limit(entry)
        for link in filter(Path.is_symlink, [entry, *entry.rglob("*")]):
            if not (link.is_file() and link.resolve().is_relative_to(run.resolve())):
                raise InputError(
                    f"{link} is a symbolic link, but jbc reads only files inside the run "
                    "directory. If you trust the run, copy the directory with links "
                    "dereferenced (cp -rL).",
                    code="unsafe_symlink",
                )
    return run


def choose_run_directory(out: str | Path | None, command: str, resume: bool | None) -> Path:
    """Return the run's path, which is `out` or a generated name, without creating the directory.

    Raise `InputError` if the directory exists and cannot be resumed. `resume` is None for a
    `command` that has no --resume option.
    """
    if out is None:
        if resume:
            raise InputError(
                "--resume requires --out, the directory of the run to resume.",
                code="resume_requires_out",
            )
        # The random suffix separates batch jobs that start in the same second.
        return Path(f"runs/{command}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(3)}")
    path = Path(out).expanduser()
    if path.exists():
        _require_resumable(path, resume)
    return path


@contextmanager
def open_run(path: Path, identity: dict[str, Any], resume: bool | None) -> Iterator[OpenRun]:
    """Yield the created or resumed run at `path`, locked, and mark the run finished on exit.

    A resumed run must have the same `identity`. Error messages list the keys of `identity` whose
    values differ.
    """
    identity = {"version of jbc": version("jbc"), **identity}
    digests = {key: compute_digest(value) for key, value in identity.items()}
    try:
        path.mkdir(parents=True)
    except FileExistsError:
        _require_resumable(path, resume)
    unfinished = path / UNFINISHED_DIRECTORY
    was_finished = (path / IDENTITY_FILE).exists()
    if not was_finished:
        with _lock_run(path):
            # Another process may have finished the run before the lock was acquired.
            was_finished = (path / IDENTITY_FILE).exists()
            if not was_finished:
                with _guard_attempt(path, digests, resumable=resume is not None):
                    yield OpenRun(path)
                (unfinished / IDENTITY_FILE).replace(path / IDENTITY_FILE)
    if was_finished:
        _check_identity(path, path / IDENTITY_FILE, digests)
        log.info("%s is already complete.", path)
    shutil.rmtree(unfinished, ignore_errors=True)
    if was_finished:
        yield OpenRun(path, is_finished=True)


def _require_resumable(path: Path, resume: bool | None) -> None:
    """Raise `InputError` unless `resume` is true and the existing `path` is a run directory."""
    is_started = (path / UNFINISHED_DIRECTORY / IDENTITY_FILE).exists()
    if resume and (is_started or (path / IDENTITY_FILE).exists() or _is_empty_run(path)):
        return
    if is_started and resume is not None:
        raise InputError(
            f"{path} already exists and contains an unfinished run. Finish the run with "
            "--resume, or choose another --out.",
            code="unfinished_run_exists",
        )
    detail = " The directory contains no unfinished run to resume." if resume else ""
    raise InputError(
        f"{path} already exists, and jbc never overwrites a run.{detail} Choose another --out.",
        code="output_exists",
    )


def _is_empty_run(path: Path) -> bool:
    """Return whether the directory `path` has at most a lock file and partially written files.

    A run that was interrupted before the identity file was written is in this state.
    """
    unfinished = path / UNFINISHED_DIRECTORY
    expected = {unfinished, unfinished / _LOCK_FILE, *unfinished.glob(f".*{PARTIAL_SUFFIX}")}
    return path.is_dir() and all(entry in expected for entry in path.rglob("*"))


@contextmanager
def _lock_run(path: Path) -> Iterator[None]:
    """Acquire the file lock of the run `path` for the `with` block.

    Raise `InputError` if another process has acquired the lock.
    """
    (path / UNFINISHED_DIRECTORY).mkdir(exist_ok=True)
    try:
        lock = FileLock(path / UNFINISHED_DIRECTORY / _LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another jbc process is writing {path}.", code="run_locked") from None
    with lock:
        yield


@contextmanager
def _guard_attempt(path: Path, digests: dict[str, str], resumable: bool) -> Iterator[None]:
    """Start or resume the run `path`, and clean up if the `with` block raises.

    A failed run is deleted if `resumable` is false, or if the first attempt raised `InputError`
    before saving a step or a report. Any other failed run can be resumed.
    """
    identity_file = path / UNFINISHED_DIRECTORY / IDENTITY_FILE
    is_first_attempt = not identity_file.exists()
    if is_first_attempt:
        write_json(identity_file, digests)
    _check_identity(path, identity_file, digests)
    for partial_file in list(path.rglob(f".*{PARTIAL_SUFFIX}")):
        partial_file.unlink()
    log.info("%s %s.", "Writing" if is_first_attempt else "Resuming", path)
    if resumable:
        open_run_paths.append(path)
    try:
        yield
    except BaseException as error:
        is_input_error = isinstance(error, InputError)
        outputs = [*path.rglob(f"{UNFINISHED_DIRECTORY}/step-*"), *path.rglob("report.html")]
        if not resumable or (is_input_error and is_first_attempt and not outputs):
            # The directory has no resumable work. Deleting it lets a corrected command reuse the
            # path.
            shutil.rmtree(path, ignore_errors=True)
        elif not is_input_error and format_resume_hint() not in getattr(error, "__notes__", ()):
            error.add_note(format_resume_hint())
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(path)
        raise
    finally:
        if resumable:
            open_run_paths.remove(path)


def compute_digest(value: Any) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 hash of `value` as JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _check_identity(path: Path, file: Path, digests: dict[str, str]) -> None:
    """Raise `InputError` unless the digests in the identity `file` of `path` equal `digests`."""
    try:
        saved = dict(read_json(file))
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Cannot resume {path}: {file} is damaged. Expected a JSON object ({error}).",
            code="damaged_run",
        ) from None
    changed_keys = [key for key in digests | saved if digests.get(key) != saved.get(key)]
    if changed_keys:
        raise InputError(
            f"Cannot resume {path}: the run was started with another "
            f"{format_truncated_list(changed_keys)}. Repeat the original command with --resume, "
            "or choose another --out.",
            code="run_identity_mismatch",
        )
