"""Time jbc_kernels against other libraries side by side, and print one table per kernel.

    python -m tools.benchmarks.kernels --summary      # one short table, in under three minutes
    python -m tools.benchmarks.kernels                # every kernel, at its default shapes
    python -m tools.benchmarks.kernels dwt idwt --shape 4x460x700 --wavelet db10

This requires the `bench` extra. "Speed-up" is relative to the fastest peer, excluding OpenCV and
the memory copy. The kernels are called directly, without `jbc.tune_process`.
"""

import argparse
import inspect
import sys
import time
from contextlib import redirect_stdout

import jax
import numpy as np

from tools.benchmarks import kernel_jobs
from tools.benchmarks.timing import format_row, format_table, time_call, time_jobs

ONE_IMAGE = ["1x64x64", "1x224x224", "1x460x700", "1x1024x1024", "1x4096x3328"]
BATCHES = ["256x64x64", "32x224x224", "4x460x700", "4x1024x1024", "32x460x700"]
MIXED = ["256x64x64", "32x224x224", "4x460x700", "1x1024x1024", "1x4096x3328"]
DEFAULT_SHAPES = {
    "dwt": BATCHES + ONE_IMAGE,
    "idwt": BATCHES + ONE_IMAGE,
    "dwt_gradient": ONE_IMAGE,
    "modwt": MIXED,
    "glcm": MIXED,
    "curvelet": ["32x64x64", "4x224x224", "1x460x700", "1x1024x1024"],
    "shearlet": ["1x224x224", "1x256x256"],
    "curvelet_statistics": ["4x460x700", "1x4096x3328"],
    "shearlet_statistics": ["4x460x700"],
    "median": MIXED,
    "wiener": MIXED,
    "hats": MIXED,
}
_SMALL_BATCH_AND_MAMMOGRAM = ["1x224x224", "16x460x700", "1x4096x3328"]
SUMMARY_SHAPES = {
    "dwt": ["1x224x224", "256x64x64", "96x299x299", "12x512x512", "20x768x896", "1x4096x3328"],
    **dict.fromkeys(
        ["idwt", "modwt", "glcm", "median", "wiener", "hats"], _SMALL_BATCH_AND_MAMMOGRAM
    ),
    "curvelet": ["1x224x224"],
    "shearlet": ["1x224x224"],
}
NOT_PEERS = ("jbc", "jbc under jit", "copy", "OpenCV")


def measure_kernel(
    kernel: str, shape: str, options: argparse.Namespace
) -> tuple[dict[str, float], float]:
    """Return the median seconds of each implementation, and the seconds of jbc's first call."""
    images = np.random.default_rng(0).random(tuple(map(int, shape.split("x"))), np.float32)
    build_jobs = getattr(kernel_jobs, f"build_{kernel}_jobs")
    _, *option_names = inspect.signature(build_jobs).parameters
    # Some peers print a banner on import.
    with redirect_stdout(sys.stderr):
        jobs = build_jobs(images, **{name: getattr(options, name) for name in option_names})
    jobs = {name: job for name, job in jobs.items() if name not in options.skip}
    first_call = time_call(jobs["jbc"], options.clock)
    seconds = time_jobs(jobs, seconds=options.seconds, rounds=options.rounds, clock=options.clock)
    return seconds, first_call


def format_milliseconds(seconds: float) -> str:
    return f"{float(f'{1e3 * seconds:.3g}'):g}"


def find_fastest_peer(seconds: dict[str, float]) -> str | None:
    return min(seconds.keys() - NOT_PEERS, key=seconds.__getitem__, default=None)


def measure_row(kernel: str, shape: str, options: argparse.Namespace) -> dict[str, str]:
    """Return the table row of `kernel` at `shape`, keyed by column name."""
    seconds, first_call = measure_kernel(kernel, shape, options)
    row = {"Shape": shape.replace("x", "×")}
    row |= {f"{name}, ms": format_milliseconds(value) for name, value in seconds.items()}
    peer = find_fastest_peer(seconds)
    if peer:
        row["Speed-up"] = f"{seconds[peer] / seconds['ours']:.1f}"
    if "copy" in seconds:
        row["Fraction of copy bandwidth"] = f"{seconds['copy'] / seconds['ours']:.0%}"
    return row | {"First call, s": f"{first_call:.1f}"}


def print_summary(options: argparse.Namespace) -> None:
    """Print one table with the speed-up of each kernel at `SUMMARY_SHAPES`."""
    header = ["Kernel", "Shape", "ms", "Fastest peer", "Speed-up", "Under `jit`", "Copies"]
    print(format_table(header, []))
    # jaxwavelets is never the fastest peer and dominates the run time. OpenCV is not a peer.
    options.skip += ["jaxwavelets", "OpenCV"]
    for kernel in options.kernels or SUMMARY_SHAPES:
        for shape in options.shape or SUMMARY_SHAPES[kernel]:
            seconds, _ = measure_kernel(kernel, shape, options)
            jbc_seconds, peer = seconds["jbc"], find_fastest_peer(seconds)
            values = [
                f"`{kernel}`",
                shape.replace("x", "×"),
                format_milliseconds(jbc_seconds),
                peer,
            ]
            for slower, faster in (peer, "jbc"), (peer, "jbc under jit"), ("jbc", "copy"):
                values.append(
                    f"{seconds[slower] / seconds[faster]:.1f}" if faster in seconds else ""
                )
            print(format_row(values), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kernels", nargs="*", help=f"any of {', '.join(DEFAULT_SHAPES)}")
    parser.add_argument("--summary", action="store_true", help="one table of the main shapes")
    parser.add_argument("--shape", nargs="+", help="BATCHxROWSxCOLUMNS")
    parser.add_argument("--wavelet", default="db4")
    parser.add_argument("--levels", type=int, default=8, help="grey levels of the GLCM")
    parser.add_argument("--window", type=int, default=3, help="median and Wiener window size")
    parser.add_argument("--skip", nargs="+", default=[], help="peers to exclude")
    parser.add_argument("--seconds", type=float, default=0.3, help="seconds per implementation")
    parser.add_argument("--rounds", type=int, default=3, help="number of interleaved rounds")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="measure CPU time, which is less sensitive to load; use with `taskset -c 0`",
    )
    options = parser.parse_args()
    unknown = set(options.kernels) - set(SUMMARY_SHAPES if options.summary else DEFAULT_SHAPES)
    if unknown:
        parser.error(f"unknown kernels: {', '.join(sorted(unknown))}")
    # Exclude JAX's initialization from the first call.
    jax.numpy.zeros(1).block_until_ready()
    if options.summary:
        print_summary(options)
        return
    for kernel in options.kernels or DEFAULT_SHAPES:
        rows = [
            measure_row(kernel, shape, options) for shape in options.shape or DEFAULT_SHAPES[kernel]
        ]
        header = list(max(rows, key=len))
        table = format_table(header, [[row.get(name, "") for name in header] for row in rows])
        print(f"{kernel}\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
