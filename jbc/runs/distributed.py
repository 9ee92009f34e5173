"""Share one run directory among the processes of a job. Only the leader process writes files."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from jbc.errors import InputError
from jbc.runs.directory import (
    IDENTITY_FILE,
    OpenRun,
    choose_run_directory,
    compute_digest,
    open_run,
)
from jbc.runtime.cluster import gather_messages, is_leader
from jbc.runtime.devices import connect_devices
from jbc.runtime.secret import SECRET_VARIABLE, read_secret


def choose_shared_run_directory(out: str | Path | None, command: str, resume: bool) -> Path:
    """Return the same run directory in every process, as chosen by `choose_run_directory`.

    If `out` is None, every process uses the leader's generated path. Every process also adopts the
    leader's secret, the key with which patient ids are hashed.
    """
    with synchronize_errors():
        path = choose_run_directory(out, command, resume)
        secret = read_secret()
    connect_devices()
    # With different secrets, processes would match different patients, and so split differently.
    leader_secret = gather_messages(secret)[0]
    if leader_secret != secret:
        os.environ[SECRET_VARIABLE] = leader_secret
    return Path(gather_messages(str(path))[0]) if out is None else path


@contextmanager
def open_distributed_run(path: Path, identity: dict[str, Any], resume: bool) -> Iterator[OpenRun]:
    """Yield an `OpenRun` in every process, and wait for all processes when the block exits.

    Only the leader calls `open_run`. The other processes receive a read-only handle.
    """
    if len(set(gather_messages(compute_digest([str(path), identity])))) > 1:
        raise InputError(
            "The tasks of this job share one run, but the data, config or --out differ between "
            f"tasks (this task has --out {path}). Run the same command in every task, or set "
            "JBC_ALONE=1 for a separate run per task.",
            code="task_identity_mismatch",
        )
    with ExitStack() as stack:
        with synchronize_errors():
            if is_leader():
                run = stack.enter_context(open_run(path, identity, resume))
        with synchronize_errors():
            if not is_leader():
                run = _open_as_worker(path)
        yield run
    gather_messages()


def _open_as_worker(path: Path) -> OpenRun:
    """Return a read-only handle of the run `path`, which the leader has opened."""
    if not path.is_dir():
        raise InputError(
            f"{path} is not visible to every task. Put --out on a shared file system.",
            code="run_directory_not_shared",
        )
    return OpenRun(path, is_finished=(path / IDENTITY_FILE).exists(), is_writer=False)


@contextmanager
def synchronize_errors() -> Iterator[None]:
    """Propagate an `InputError` or `OSError` in any process to all processes, avoiding deadlock."""
    try:
        yield
    except (InputError, OSError) as error:
        gather_messages(str(error))
        raise
    for message in gather_messages():
        if message:
            raise InputError(message, code="other_task_failed")
