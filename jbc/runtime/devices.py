"""Query JAX's devices, including remote `jax.distributed` devices, and shard arrays.

Compiled code partitions an axis with `shard_axis`, and copies the complete result to every process
with `replicate`. On a single device, both functions return the input unchanged.
"""

from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbc.runtime import locations

Tree = TypeVar("Tree")
# The assumed device memory if the allocator does not report a limit.
_DEFAULT_MEMORY_BYTES = 2**33
_MESH_AXIS = "devices"


def get_local_devices() -> list[Any]:
    """Return this process's devices, or only the device that `jax.default_device` selects."""
    default_device = jax.default_device.value
    if isinstance(default_device, str):
        return jax.local_devices(backend=default_device)[:1]
    return [default_device] if default_device else jax.local_devices()


def get_current_device() -> Any:
    """Return the device on which this thread's unsharded computations run."""
    return get_local_devices()[0]


def is_on_cpu() -> bool:
    """Return whether the current device is a CPU, which may differ from JAX's default backend."""
    return bool(get_current_device().platform == "cpu")


def is_caching_cpu_programs() -> bool:
    """Return whether the compilation cache is enabled and all work runs on one CPU device."""
    return (
        locations.is_compilation_cache_enabled
        and jax.default_backend() == "cpu"
        and len(get_mesh_devices()) == 1
    )


def get_accelerator_memory_bytes() -> int:
    """Return the number of bytes that JAX may allocate on the current device."""
    memory_stats = get_current_device().memory_stats() or {}
    return int(memory_stats.get("bytes_limit", _DEFAULT_MEMORY_BYTES))


def use_full_precision() -> Any:
    """Return a context manager or decorator that requests float32 matrix products.

    By default, an accelerator rounds float32 operands to 10 mantissa bits.
    """
    return jax.default_matmul_precision("highest")


def get_worker_devices() -> list[Any]:
    """Return the values of `jax.default_device` that worker threads use in round-robin order.

    With one device, the result is this thread's setting, since any other value causes retracing.
    """
    devices = get_local_devices()
    return devices if len(devices) > 1 else [jax.default_device.value]


def get_mesh_devices() -> list[Any]:
    """Return the devices of all processes, or only the device that `jax.default_device` selects."""
    return get_local_devices() if jax.default_device.value else jax.devices()


def connect_devices() -> None:
    """Open the connections between devices, by running one collective operation.

    Call this function while the processes are synchronised, because the first collective operation
    times out if a process is 30 seconds late.
    """
    if jax.process_count() > 1:
        run_collective = jax.jit(lambda values: replicate(shard_axis(values) + 1))
        run_collective(np.zeros(jax.device_count())).block_until_ready()


def shard_axis(tree: Tree, axis: int = 0) -> Tree:
    """Partition `axis` of every array in `tree` across the mesh devices, inside `jit`."""
    device_count = len(get_mesh_devices())
    if any(leaf.shape[axis] % device_count for leaf in jax.tree.leaves(tree)):
        # XLA would otherwise propagate the uneven sharding to an argument, where it is invalid.
        tree = replicate(tree)
    return _apply_sharding(tree, PartitionSpec(*[None] * axis, _MESH_AXIS))


def replicate(tree: Tree) -> Tree:
    """Replicate every array in `tree` on all mesh devices, inside `jit`."""
    return _apply_sharding(tree, PartitionSpec())


def _apply_sharding(tree: Tree, spec: PartitionSpec) -> Tree:
    devices = get_mesh_devices()
    if len(devices) == 1:
        return tree
    sharding = NamedSharding(Mesh(np.array(devices), (_MESH_AXIS,)), spec)
    return lax.with_sharding_constraint(tree, sharding)
