"""Run one job in several processes through `jax.distributed`.

Every process executes the same steps on the same data. Only process 0, the leader, writes files.
"""

import logging
import math
import os
from typing import TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

log = logging.getLogger(__name__)
Tree = TypeVar("Tree")
_MAX_MESSAGE_BYTES = 4096
# A process that fails waits this long for the other processes before it exits.
_SHUTDOWN_TIMEOUT_SECONDS = 20


def join_slurm_step() -> None:
    """Initialise `jax.distributed` if this process is one of several tasks of an `srun` step.

    With `JBC_ALONE` set, each task instead runs independently on one GPU.
    """
    environment = os.environ
    task_count = environment.get("SLURM_STEP_NUM_TASKS") or environment.get("SLURM_NTASKS") or 1
    if "SLURM_STEP_NODELIST" not in environment or int(task_count) == 1:
        return
    if _is_in_interactive_shell():
        return
    if environment.get("JBC_ALONE"):
        _select_task_gpu()
        return
    if environment.get("SLURM_PROCID", "0") == "0":
        log.info(
            "Waiting for all %s Slurm tasks. Set JBC_ALONE=1 to run each task independently.",
            task_count,
        )
    # The preemption service would intercept SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS)


def _select_task_gpu() -> None:
    """Restrict this Slurm task to one GPU. By default, every task would use all visible GPUs."""
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_gpus:
        gpu_index = int(os.environ.get("SLURM_LOCALID", 0)) % len(visible_gpus.split(","))
        jax.config.update("jax_cuda_visible_devices", str(gpu_index))


def _is_in_interactive_shell() -> bool:
    """Return whether this process was started from an interactive `srun --pty` shell.

    In that case, no other task of the Slurm step runs jbc.
    """
    has_terminal = "SLURM_PTY_PORT" in os.environ or os.isatty(0)
    # An `srun jbc` typed in that shell inherits SLURM_PTY_PORT, but jbc is then the task itself.
    return has_terminal and os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def is_leader() -> bool:
    """Return whether this is process 0, which writes the run directory."""
    return jax.process_index() == 0


def gather_messages(text: str = "") -> list[str]:
    """Return the `text` of every process in index order. The call is also a barrier.

    With several processes, each message is truncated to 4,096 bytes.
    """
    if jax.process_count() == 1:
        return [text]
    padded = os.fsencode(text)[:_MAX_MESSAGE_BYTES].ljust(_MAX_MESSAGE_BYTES, b"\0")
    messages = process_allgather(np.frombuffer(padded, np.uint8))
    return [os.fsdecode(message.tobytes().rstrip(b"\0")) for message in messages]


def get_local_rows(row_count: int) -> np.ndarray:
    """Return the indices of this process's shard of `row_count` rows.

    All shards have the same size, so the last shard may wrap around to row 0.
    """
    shard_size = math.ceil(row_count / jax.process_count())
    return (shard_size * jax.process_index() + np.arange(shard_size)) % row_count


def gather_rows(arrays: Tree, row_count: int) -> Tree:
    """Return the first `row_count` rows of all processes' `arrays`, concatenated in order.

    Each process passes the rows that `get_local_rows` assigns to that process.
    """
    if jax.process_count() == 1:
        return arrays
    return jax.tree.map(lambda rows: rows[:row_count], process_allgather(arrays, tiled=True))
