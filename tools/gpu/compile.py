"""Compile jbc's programs for an H100 on a machine without a GPU, each within a time limit.

    python -m tools.gpu.compile [JOB ...] [--limit 30]

The tool requires the `cuda13` extra. Small runs execute their GPU code paths on the CPU, and each
jitted function is also passed to XLA's CUDA compiler, without autotuning or execution. A program
fails if compilation raises an error or exceeds --limit, or if a product has no explicit precision.
"""

import argparse
import faulthandler
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple
from unittest import mock

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.extend.core import jaxpr_as_fun

from jbc.runtime import devices
from tools.benchmarks.timing import format_table

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
  shared_memory_per_core: 233472 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


class Program(NamedTuple):
    name: str
    jaxpr: Any


class CompilationResult(NamedTuple):
    name: str
    seconds: float
    megabytes: float
    failure: str


class RecordingJit:
    """Replaces `jax.jit`, and records the jaxpr of each top-level call."""

    jit = staticmethod(jax.jit)
    programs: ClassVar[dict[int, Program]] = {}

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        update_wrapper(self, function, updated=())
        self._jitted = self.jit(function, **options)
        self._name = getattr(function, "__name__", "function")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            self.record(*args, **kwargs)
        return self._jitted(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def record(self, *args: Any, **kwargs: Any) -> None:
        # JAX caches traces, so a repeated call returns the same jaxpr object.
        jaxpr = self._jitted.trace(*args, **kwargs).jaxpr
        self.programs.setdefault(id(jaxpr.jaxpr), Program(self._name, jaxpr))


def record_programs(job: Callable[[], object], gigabytes: float) -> list[Program]:
    """Run `job` on the CPU with a mock GPU, and return the programs that it newly traced."""
    memory = {"bytes_limit": gigabytes * 2**30}
    # The mock has the device attributes that jbc reads. Arrays remain on the CPU.
    mock_gpu = SimpleNamespace(
        platform="gpu", device_kind="H100", compute_capability="9.0", memory_stats=lambda: memory
    )
    previous_count = len(RecordingJit.programs)
    with mock.patch.object(devices, "get_current_device", lambda: mock_gpu):
        job()
    return list(RecordingJit.programs.values())[previous_count:]


def iter_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield the equations of `jaxpr`, including those of nested jaxprs."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from iter_equations(inner)


def has_unspecified_precision(jaxpr: Any) -> bool:
    """Return whether `jaxpr` has a float32 product without an explicit precision."""
    return any(
        equation.primitive.name in ("dot_general", "conv_general_dilated")
        and equation.invars[0].aval.dtype == np.float32
        and equation.params["precision"] is None
        for equation in iter_equations(jaxpr)
    )


def compile_program(gpu: Any, program: Program, limit: float) -> CompilationResult:
    """Compile `program` for `gpu`, and check it against `limit` CPU-seconds."""
    sharding = jax.sharding.SingleDeviceSharding(gpu)
    shapes = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
        for aval in program.jaxpr.in_avals
    ]
    start = time.process_time()
    # Compilation cannot be interrupted, so a timeout terminates the process.
    faulthandler.dump_traceback_later(20 * limit, exit=True)
    try:
        function = RecordingJit.jit(jaxpr_as_fun(program.jaxpr), out_shardings=sharding)
        memory = function.lower(*shapes).compile().memory_analysis()
    except Exception as error:
        return CompilationResult(program.name, 0, 0, f"{type(error).__name__}: {str(error)[:300]}")
    finally:
        faulthandler.cancel_dump_traceback_later()
    seconds, failure = time.process_time() - start, ""
    if seconds > limit:
        failure = f"takes {seconds:.0f} CPU-seconds"
    elif has_unspecified_precision(program.jaxpr):
        failure = "has a float32 product without an explicit precision"
    return CompilationResult(
        program.name, seconds, getattr(memory, "temp_size_in_bytes", 0) / 1e6, failure
    )


def trace_kernels(kernels: dict[str, Callable[..., Any]]) -> None:
    """Record each of `kernels` for a batch of 16 images of 700×460 pixels."""
    images = jax.ShapeDtypeStruct((16, 460, 700), np.float32)
    for name, kernel in kernels.items():
        function = partial(kernel)
        function.__name__ = name
        RecordingJit(function).record(images)


def main() -> None:
    # Decorators read `jax.jit` when their module is imported, so it is replaced first.
    mock.patch.object(jax, "jit", RecordingJit).start()
    from tools.gpu.jobs import KERNELS, RUNS

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = ["kernels", *RUNS]
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(names)}")
    parser.add_argument("--limit", type=float, default=30, help="CPU-seconds for one program")
    parser.add_argument(
        "--gigabytes",
        type=float,
        default=0.5,
        help="mock GPU memory, which determines the batch sizes; an H100 gives JAX 60",
    )
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(names):
        parser.error(f"unknown jobs: {', '.join(sorted(unknown))}")
    (gpu,) = get_topology_desc("h100", "cuda", topology="1x1x1", target_config=H100).devices

    print(format_table(["Job", "New programs", "CPU-seconds", "Slowest", "Scratch, MB"], []))
    logging.getLogger("jbc").setLevel(logging.ERROR)
    failures = []
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JBC_CACHE"] = f"{directory}/cache"
        for name in options.jobs or names:
            job = (
                partial(RUNS[name], Path(directory, name))
                if name in RUNS
                else partial(trace_kernels, KERNELS)
            )
            programs = record_programs(job, options.gigabytes)
            results = [compile_program(gpu, program, options.limit) for program in programs]
            failures += [
                f"{name}: {result.name} {result.failure}" for result in results if result.failure
            ]
            slowest = max(results, key=lambda result: result.seconds)
            print(
                f"| {name} | {len(results)} | {sum(result.seconds for result in results):.0f} "
                f"| `{slowest.name}`, {slowest.seconds:.1f} "
                f"| {max(result.megabytes for result in results):.0f} |",
                flush=True,
            )
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
