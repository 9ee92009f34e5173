"""Checkpoint the results of completed steps, so that an interrupted run can resume."""

import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from jbc.runtime.locations import write_atomically


@dataclass(frozen=True)
class StepCheckpointStore:
    """A checkpoint store with one JSON value per step.

    Several threads may use the store concurrently if each thread uses different step names.
    """

    directory: Path | None = None
    """The directory of the checkpoints, or None to store no checkpoints."""
    is_writer: bool = True
    """Whether this process writes to `directory`. In a distributed job, only process 0 writes."""
    scope: str = "step"
    """The prefix of this store's file names."""

    def create_scope(self, name: str) -> Self:
        """Return a store for the substeps of the step `name`."""
        return replace(self, scope=f"{self.scope}-{name}")

    def get_or_compute(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return the stored value of the step `name`, or call `compute` and store its result.

        The result must be JSON-serialisable. Storing the result deletes the step's checkpoint
        directory.
        """
        if self.directory is None:
            return compute()
        scope = self.create_scope(name).scope
        path = self.directory / f"{scope}.json"
        with suppress(FileNotFoundError, ValueError):
            return json.loads(path.read_bytes())
        serialized = json.dumps(compute())
        if self.is_writer:
            write_atomically(path, serialized.encode())
            shutil.rmtree(self.directory / scope, ignore_errors=True)
        # Decoding gives a first run the same types as a resumed run.
        return json.loads(serialized)

    def get_checkpoint_path(self, name: str) -> Path | None:
        """Return a path for intermediate state `name`, which is deleted when the step completes."""
        if self.directory is None:
            return None
        return self.directory / self.scope / name


NULL_STEP_STORE = StepCheckpointStore()
