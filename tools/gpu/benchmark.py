"""Time the trunks, the kernels and a population of 1,024 on the default device, against PyTorch.

    python -m tools.gpu.benchmark [--small]

Weights are random. "Bandwidth" is a kernel's input and output bytes per second, as a fraction of a
memory copy's. A row that requires a missing package names it.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

# Leave device memory for PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

from jbc import swarm
from jbc.nn import TRUNKS
from jbc.runtime.devices import is_on_cpu, use_full_precision
from tools.benchmarks.timing import format_row, format_table, time_call, time_jobs
from tools.gpu.jobs import DB4, KERNELS

Job = Callable[[], object]
POPULATION_SIZE, KEY, RNG = 1024, jax.random.key(0), np.random.default_rng(0)


def defer_torch_job(name: str, *arguments: Any) -> Callable[[], Job]:
    """Return a function that imports PyTorch and builds its job `name`."""

    def build() -> Job:
        from tools.gpu import torch_jobs

        build_job = getattr(torch_jobs, f"build_{name}_job")
        return build_job("cpu" if is_on_cpu() else "cuda", *arguments)

    return build


def report_timing(
    name: str,
    jbc_job: Job,
    build_torch_job: Callable[[], Job] | None = None,
    copy_seconds: float = 0,
) -> None:
    """Time both jobs and print a table row. A memory copy of equal size takes `copy_seconds`."""
    first_call_seconds, jobs, torch_columns = time_call(jbc_job), {"jbc": jbc_job}, ["", ""]
    try:
        jobs |= {"torch": build_torch_job()} if build_torch_job else {}
    except ModuleNotFoundError as error:
        torch_columns[0] = f"needs {error.name}"
    seconds = time_jobs(jobs, seconds=0.3)
    if "torch" in seconds:
        torch_columns = [
            f"{1e3 * seconds['torch']:.2f}",
            f"{seconds['torch'] / seconds['jbc']:.2f}",
        ]
    bandwidth_text = f"{copy_seconds / seconds['jbc']:.0%}" if copy_seconds else ""
    values = [
        name,
        f"{1e3 * seconds['jbc']:.2f}",
        *torch_columns,
        bandwidth_text,
        f"{first_call_seconds:.1f}",
    ]
    print(format_row(values), flush=True)


def pool_mean(grid: jax.Array, level: int) -> jax.Array:
    return grid.mean(axis=(1, 2))


def time_trunk(name: str, size: tuple[int, int], groups: int) -> None:
    """Time a trunk from host pixels to host embeddings. PyTorch computes in bfloat16."""
    trunk = TRUNKS[name]
    variables, count = trunk.load_variables("random", KEY), groups * trunk.get_group_size(size)
    pixels = RNG.integers(256, size=(count, *size, 3), dtype=np.uint8)
    for dtype in dict.fromkeys([trunk.get_fastest_dtype(), "float32"]):
        jbc_job = partial(
            trunk.build_inference_function(variables, dtype=dtype, summarise=pool_mean), pixels
        )
        build_torch_job = defer_torch_job(
            name.partition("-")[0], pixels, trunk.get_batch_size(size)
        )
        report_timing(f"{name}, {dtype}, {count}×{size[0]}×{size[1]}", jbc_job, build_torch_job)


def time_kernel(name: str, images: jax.Array, bandwidth: float) -> None:
    kernel = jax.jit(KERNELS[name])
    results = jax.tree.leaves(kernel.eval_shape(images))
    byte_count = images.nbytes + sum(output.size * output.dtype.itemsize for output in results)
    build_torch_job = {
        "dwt": defer_torch_job("dwt", images, DB4),
        "median": defer_torch_job("median", images),
    }.get(name)
    shape = "×".join(map(str, images.shape))
    report_timing(
        f"{name}, {shape}", partial(kernel, images), build_torch_job, byte_count / bandwidth
    )


@use_full_precision()
def evaluate_rastrigin(positions: jax.Array, rotation: jax.Array) -> jax.Array:
    rotated = positions @ rotation
    return jnp.sum(rotated**2 + 10 - 10 * jnp.cos(2 * np.pi * rotated), axis=1)


def time_swarm(width: int, steps: int) -> None:
    rotation = np.linalg.qr(RNG.standard_normal((width, width)))[0].astype(np.float32)
    bounds, options = (
        np.full(width, 5.0),
        {"population": POPULATION_SIZE, "steps": steps, "batched": True},
    )
    for optimizer in ("gwo", "agwoa"):
        search = partial(
            swarm.minimize, evaluate_rastrigin, -bounds, bounds, key=KEY, optimizer=optimizer
        )
        jbc_job = partial(search, args=(jnp.asarray(rotation),), **options)
        name = f"{optimizer}, {POPULATION_SIZE} wolves, {width} dimensions, {steps} steps"
        report_timing(name, jbc_job, defer_torch_job("gwo", rotation, POPULATION_SIZE, steps))


def time_selection(rows: int, columns: int) -> None:
    try:
        from jbc.selection import SelectionOptions, subset_errors
    except ModuleNotFoundError as error:
        print(f"| feature subsets | needs {error.name} | | | | |", flush=True)
        return
    table, labels = RNG.standard_normal((rows, columns)), np.arange(rows) % 2
    masks = RNG.random((POPULATION_SIZE, columns)) < 1 / 3
    for classifier in ("ridge", "knn"):
        options = SelectionOptions(classifier=classifier)
        jbc_job = partial(subset_errors, table, labels, np.arange(rows), masks, options, KEY)
        report_timing(f"{classifier}, {POPULATION_SIZE} subsets of {rows}×{columns}", jbc_job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--small", action="store_true", help="use small sizes, for a CPU")
    small = parser.parse_args().small
    size = (64, 64) if small else (460, 700)
    images = jax.random.uniform(KEY, (8 if small else 256, *size))
    copy = time_jobs({"copy": partial(jax.jit(jnp.negative), images)})["copy"]
    bandwidth = 2 * images.nbytes / copy
    print(f"A plain copy reads and writes {bandwidth / 1e9:.0f} GB a second.\n")
    print(format_table(["Work", "ms", "PyTorch, ms", "Speed-up", "Bandwidth", "First, s"], []))

    # Run the jobs with speed goals first and the slowest to compile last, in case of a timeout.
    time_kernel("dwt", images, bandwidth)
    time_trunk("dinov2-small", (56, 56) if small else (224, 224), 1 if small else 4)
    time_trunk("resnet18", size, 1 if small else 4)
    time_swarm(*((8, 3) if small else (256, 200)))
    time_selection(*((60, 12) if small else (3000, 300)))
    for name in ["median"] if small else list(KERNELS)[1:]:
        time_kernel(name, images[:32], bandwidth)


if __name__ == "__main__":
    main()
