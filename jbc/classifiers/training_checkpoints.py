"""Checkpoint a long training run with Orbax, so that training can resume after an interruption.

Orbax is imported on first use, because the import is slow and most runs never save a checkpoint.
"""

import json
import logging
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jbc.classifiers.cases import ValidationScores
from jbc.classifiers.steps import TrainState
from jbc.nn.weights import Variables
from jbc.runtime.step_store import NULL_STEP_STORE, StepCheckpointStore

log = logging.getLogger(__name__)
# The minimum time between checkpoints. Shorter work is cheaper to repeat than to save.
SAVE_INTERVAL_SECONDS = 30.0


class EpochResult(NamedTuple):
    """The variables and losses after an epoch. Each array's first axis indexes candidates."""

    epoch: int
    variables: Variables
    training_loss: np.ndarray
    validation: ValidationScores


class TrainingCheckpointer:
    """Saves and restores one candidate's training state, under `name` in `step_store`.

    If `step_store` has no directory, nothing is saved and Orbax is not imported.
    """

    def __init__(self, step_store: StepCheckpointStore = NULL_STEP_STORE, name: str = "") -> None:
        self._directory = step_store.get_checkpoint_path(name)
        self._is_writer = step_store.is_writer
        self._last_save_time = time.monotonic()
        self._restored = _restore_latest(self._directory) if self._directory else {}
        self.history = [_deserialize_result(tree) for tree in self._restored.pop("history", [])]
        """Each completed epoch's result. Only epoch 0 and the first best epoch store variables."""

    def resume(self, state: TrainState, rng: np.random.Generator) -> tuple[int, TrainState]:
        """Return the number of completed epochs and the checkpointed state, and restore `rng`.

        Without a checkpoint, return 0 and the initial `state`.
        """
        restored, self._restored = self._restored, {}
        if not restored:
            return 0, state
        epoch_count = int(restored["epoch_count"])
        log.info("Resuming training after epoch %d.", epoch_count)
        rng.bit_generator.state = json.loads(restored["rng"])
        return epoch_count, jax.tree.unflatten(jax.tree.structure(state), restored["state"])

    def record(self, result: EpochResult) -> None:
        """Append `result` to `history`, and drop the variables that can no longer be selected."""
        if self._directory is None:
            return
        results = [*self.history, result]
        best = min(results, key=lambda entry: entry.validation.loss[0])
        self.history = [
            entry if entry is best or entry.epoch == 0 else entry._replace(variables={})
            for entry in results
        ]

    def save(self, epoch_count: int, state: TrainState, rng: np.random.Generator) -> None:
        """Checkpoint `state`, `rng` and `history`, at most once per `SAVE_INTERVAL_SECONDS`."""
        is_due = time.monotonic() - self._last_save_time >= SAVE_INTERVAL_SECONDS
        if self._directory is None or not (self._is_writer and is_due and epoch_count > 0):
            return
        tree = {
            "epoch_count": epoch_count,
            "state": jax.tree.leaves(state),
            # The generator's state has 128-bit integers, which no array type can hold.
            "rng": json.dumps(rng.bit_generator.state),
            "history": [_serialize_result(result) for result in self.history],
        }
        _save_step(self._directory, epoch_count, jax.device_get(tree))
        self._last_save_time = time.monotonic()


def _serialize_result(result: EpochResult) -> dict[str, Any]:
    return result._asdict() | {"validation": result.validation._asdict()}


def _deserialize_result(tree: dict[str, Any]) -> EpochResult:
    validation = ValidationScores(**tree["validation"])
    return EpochResult(int(tree["epoch"]), tree["variables"], tree["training_loss"], validation)


def _save_step(directory: Path, step: int, tree: dict[str, Any]) -> None:
    """Write `tree` atomically as `step`, and delete the earlier steps in `directory`."""
    import orbax.checkpoint as ocp

    directory.mkdir(parents=True, exist_ok=True)
    with _open_manager(directory, read_only=False) as manager:
        manager.save(step, args=ocp.args.PyTreeSave(tree))


def _restore_latest(directory: Path) -> dict[str, Any]:
    """Return the latest complete checkpoint in `directory`, or an empty dictionary."""
    if not directory.is_dir():
        return {}
    with _open_manager(directory, read_only=True) as manager:
        step = manager.latest_step()
        # Without its OCDBT database, Orbax would treat array names from the file as paths.
        if step is None or not any(directory.glob(f"{step}/*/manifest.ocdbt")):
            return {}
        return dict(manager.restore(step))


def _open_manager(directory: Path, read_only: bool) -> Any:
    """Return a synchronous `CheckpointManager` that retains only the latest step in `directory`."""
    import orbax.checkpoint as ocp

    # Under `jax.distributed`, Orbax would otherwise wait for every process.
    process_index = jax.process_index()
    single_process = ocp.options.MultiprocessingOptions(
        primary_host=process_index,
        active_processes={process_index},
        barrier_sync_key_prefix=f"process-{process_index}",
    )
    options = ocp.CheckpointManagerOptions(
        max_to_keep=None if read_only else 1,
        create=False,
        cleanup_tmp_directories=not read_only,
        enable_async_checkpointing=False,
        multiprocessing_options=single_process,
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=single_process)
    return ocp.CheckpointManager(directory.resolve(), options=options, item_handlers=handler)
