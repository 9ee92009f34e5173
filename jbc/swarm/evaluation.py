"""Evaluate a population in one vectorised call, in chunks, or sharded across devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jbc.runtime.devices import get_mesh_devices
from jbc.swarm.base import check_count
from jbc.swarm.bounds import PyTree


@dataclass(frozen=True)
class Evaluator:
    """A callable that evaluates `objective(position, *args)` for every row of a population.

    Attributes:
        objective: The function to evaluate.
        batched: Whether `objective` takes a batch of positions. Otherwise it is mapped with `vmap`.
        chunk: The maximum number of positions evaluated at a time on each device.
        devices: The devices across which the population is sharded, or None for no sharding.
    """

    objective: Callable[..., Any]
    batched: bool = False
    chunk: int | None = None
    devices: tuple[Any, ...] | None = None

    def __post_init__(self) -> None:
        if self.chunk is not None:
            check_count("chunk", self.chunk, 1)
        if self.devices is not None:
            check_count("len(devices)", len(self.devices), 1)

    def get_batch_shape(self, population: int) -> tuple[int, ...]:
        """Return the leading shape of the positions passed to `objective`; () if not batched."""
        if not self.batched:
            return ()
        device_count = len(self.devices) if self.devices else 1
        shard_size = -(-population // device_count)
        return (min(shard_size, self.chunk or shard_size),)

    def __call__(self, positions: PyTree, args: tuple[Any, ...]) -> Array:
        """Return the costs [population, ...] of `positions`."""
        if self.devices is None:
            return self._evaluate_in_chunks(positions, args)
        shard_size = -(-_count_rows(positions) // len(self.devices))

        # The positions are replicated; otherwise XLA would also shard the optimiser's reductions.
        def evaluate_shard(positions: PyTree, args: tuple[Any, ...]) -> Array:
            start = shard_size * lax.axis_index("population")
            rows = jax.tree.map(
                lambda leaf: lax.dynamic_slice_in_dim(leaf, start, shard_size), positions
            )
            return lax.all_gather(self._evaluate_in_chunks(rows, args), "population", tiled=True)

        sharded = jax.shard_map(
            evaluate_shard,
            mesh=Mesh(np.array(self.devices), ("population",)),
            in_specs=PartitionSpec(),
            out_specs=PartitionSpec(),
            check_vma=False,  # Lets the objective use loops that are unaware of the mesh.
        )
        return sharded(_pad(positions, len(self.devices)), args)[: _count_rows(positions)]

    def _evaluate_in_chunks(self, positions: PyTree, args: tuple[Any, ...]) -> Array:
        """Return the costs of `positions`, evaluated sequentially, at most `chunk` at a time."""
        count = _count_rows(positions)
        chunk = self.chunk
        if chunk is None or chunk >= count:
            return self._evaluate_batch(positions, args)
        # Padding to equal chunks avoids a second compilation for a shorter final chunk.
        chunks = jax.tree.map(
            lambda leaf: leaf.reshape(-1, chunk, *leaf.shape[1:]), _pad(positions, chunk)
        )
        costs = lax.map(lambda rows: self._evaluate_batch(rows, args), chunks)
        return costs.reshape(-1, *costs.shape[2:])[:count]

    def _evaluate_batch(self, positions: PyTree, args: tuple[Any, ...]) -> Array:
        """Return the costs of all `positions`, evaluated in one vectorised call."""
        if self.batched:
            return jnp.asarray(self.objective(positions, *args))
        return jax.vmap(lambda position: jnp.asarray(self.objective(position, *args)))(positions)


def create_sharded_evaluator(objective: Callable[..., Any], batched: bool = False) -> Evaluator:
    """Create an `Evaluator` that shards the population across all available devices."""
    devices = tuple(get_mesh_devices())
    return Evaluator(objective, batched, devices=devices if len(devices) > 1 else None)


def _count_rows(positions: PyTree) -> int:
    return len(jax.tree.leaves(positions)[0])


def _pad(positions: PyTree, multiple: int) -> PyTree:
    """Pad `positions` to a multiple of `multiple` rows by repeating the last row.

    Unlike zeros, the repeated row is always within the bounds.
    """
    padding_rows = -_count_rows(positions) % multiple
    return jax.tree.map(
        lambda leaf: jnp.concatenate([leaf, jnp.repeat(leaf[-1:], padding_rows, axis=0)]), positions
    )
