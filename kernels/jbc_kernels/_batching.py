"""Map a kernel over any batch axes, with a strategy that depends on the platform and sharding.

A kernel is written once, for arrays with exactly one leading batch axis.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

# The number of input elements in one chunk on a CPU: large enough to use all threads, and small
# enough that the intermediate arrays stay in the last-level cache.
CHUNK_ELEMENTS = 700_000


def materialise(x: Array) -> Array:
    """Return `x` unchanged, but force XLA to store `x` instead of recomputing it per consumer.

    The CPU compiler removes optimisation barriers before fusion, but never fuses through a scatter.
    Multiplying two elements by one in place is a scatter of negligible cost.
    """

    def scatter_identity(x: Array) -> Array:
        corner = (0,) * (x.ndim - 1) + (np.arange(min(2, x.shape[-1])),)
        return x.at[corner].multiply(1, unique_indices=True, mode="promise_in_bounds")

    if x.size == 0:
        return x
    return lax.platform_dependent(x, cpu=scatter_identity, default=lax.optimization_barrier)


def _map_in_chunks(kernel: Callable[[Any], Any], max_size: int, arrays: Any) -> Any:
    """Apply `kernel` sequentially to chunks of at most `max_size` batch items of `arrays`."""
    batch_size = len(jax.tree.leaves(arrays)[0])
    # A chunk size that divides the batch avoids the copies that pad the input and trim the output.
    chunk_size = next(
        (
            chunk_size
            for chunk_size in range(max_size, max_size // 16, -1)
            if batch_size % chunk_size == 0
        ),
        max_size,
    )

    def process_chunk(chunk: Any) -> Any:
        # XLA does not vectorise arithmetic that is fused with the loop's dynamic slice.
        return kernel(jax.tree.map(lambda x: x if x.dtype == bool else materialise(x), chunk))

    if chunk_size == 1:
        # With a chunk axis of length one, XLA would copy the whole batch into another layout.
        def process_item(item: Any) -> Any:
            return jax.tree.map(
                lambda y: y[0], process_chunk(jax.tree.map(lambda x: x[None], item))
            )

        return lax.map(process_item, arrays)

    def split_into_chunks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -batch_size % chunk_size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(-1, chunk_size, *x.shape[1:])

    results = lax.map(process_chunk, jax.tree.map(split_into_chunks, arrays))
    return jax.tree.map(lambda y: lax.collapse(y, 0, 2)[:batch_size], results)


def _map_on_device(
    kernel: Callable[[Any], Any], batch_rank: int, chunk_elements: int, arrays: Any
) -> Any:
    """Flatten the first `batch_rank` axes of `arrays`, apply `kernel`, and restore those axes."""
    batch_shape = jax.tree.leaves(arrays)[0].shape[:batch_rank]
    batch_size = math.prod(batch_shape)
    flat = jax.tree.map(lambda x: x.reshape(batch_size, *x.shape[batch_rank:]), arrays)
    item_elements = sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(flat))
    max_chunk_size = max(1, chunk_elements // item_elements)
    if batch_size == 0:
        placeholder = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), flat)
        results = jax.tree.map(lambda y: y[:0], kernel(placeholder))
    elif batch_size <= max_chunk_size or batch_size * item_elements <= 2 * chunk_elements:
        # A loop adds copies, which cost more than two chunks would save.
        results = kernel(flat)
    else:
        chunked = partial(_map_in_chunks, kernel, max_chunk_size)
        results = lax.platform_dependent(flat, cpu=chunked, default=kernel)
    return jax.tree.map(lambda y: y.reshape((*batch_shape, *y.shape[1:])), results)


def _map_across_devices(run: Callable[[Any], Any], batch_rank: int, arrays: Any) -> Any:
    """Apply `run` to each device's shard of the batch axes of `arrays`.

    `shard_map` is required because a loop over a sharded axis would gather that axis.
    """
    first = jax.tree.leaves(arrays)[0]
    sharding = jax.typeof(first).sharding
    mesh = sharding.mesh
    if mesh.explicit_axes:
        spec = PartitionSpec(*sharding.spec[:batch_rank])
        arrays = jax.reshard(arrays, sharding.update(spec=spec))
        if not any(sharding.spec[:batch_rank]):
            return run(arrays)
    elif mesh.auto_axes and not mesh.manual_axes and batch_rank and len(first) % mesh.size == 0:
        spec = PartitionSpec(mesh.auto_axes)
    else:
        return run(arrays)
    return jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)(arrays)


def map_batch(
    kernel: Callable[..., Any],
    arrays: Any,
    options: tuple[Any, ...] = (),
    *,
    axes: tuple[int, ...] = (-2, -1),
    chunk: int = CHUNK_ELEMENTS,
) -> Any:
    """Compile and call `kernel(arrays, *options)`, with all axes except `axes` as one batch axis.

    Args:
        kernel: A function of arrays that have exactly one leading batch axis.
        arrays: A pytree whose leaves have the same batch axes.
        options: Further arguments of `kernel`. JAX arrays are traced; all other leaves are static.
        axes: The axes that `kernel` operates on. Unless these are the trailing axes, each output
            must have the rank of the input.
        chunk: The approximate number of elements that a CPU processes at a time. Other platforms
            process the whole batch.
    """
    leaves, structure = jax.tree.flatten(options)
    variables = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Array)}
    constants = tuple(None if index in variables else leaf for index, leaf in enumerate(leaves))
    return _map_batch(kernel, arrays, variables, constants, structure, axes, chunk)


@partial(jax.jit, static_argnums=(0, 3, 4, 5, 6))
def _map_batch(
    kernel: Callable[..., Any],
    arrays: Any,
    variables: dict[int, Array],
    constants: tuple[Hashable, ...],
    structure: Any,
    axes: tuple[int, ...],
    chunk: int,
) -> Any:
    """Reassemble the options from `variables` and `constants`, and map `kernel` over the batch."""
    options = structure.unflatten(variables.get(*item) for item in enumerate(constants))
    trailing_axes = tuple(range(-len(axes), 0))
    batch_rank = jax.tree.leaves(arrays)[0].ndim - len(axes)
    run = partial(_map_on_device, lambda batch: kernel(batch, *options), batch_rank, chunk)
    if axes == trailing_axes:
        return _map_across_devices(run, batch_rank, arrays)
    moved = jax.tree.map(lambda x: jnp.moveaxis(x, axes, trailing_axes), arrays)
    return jax.tree.map(
        lambda y: jnp.moveaxis(y, trailing_axes, axes), _map_across_devices(run, batch_rank, moved)
    )
