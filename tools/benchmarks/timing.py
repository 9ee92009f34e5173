"""Time several implementations of one job side by side, and format the results as Markdown."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax

Job = Callable[[], object]
Clock = Callable[[], float]


def time_call(job: Job, clock: Clock = time.perf_counter) -> float:
    """Return the seconds that `job` takes, including the wait for the JAX arrays it returns."""
    start = clock()
    jax.block_until_ready(job())
    return clock() - start


def time_jobs(
    jobs: Mapping[str, Job],
    *,
    seconds: float = 0.5,
    rounds: int = 3,
    clock: Clock = time.perf_counter,
) -> dict[str, float]:
    """Return the median seconds per call of each job, after one warm-up call.

    The jobs are interleaved over `rounds` rounds, so that background load affects all of them
    equally. Each job runs for about `seconds` in total, and at least once per round.
    """
    for job in jobs.values():
        time_call(job)
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            deadline = time.perf_counter() + seconds / rounds
            samples[name].append(time_call(job, clock))
            while time.perf_counter() < deadline:
                samples[name].append(time_call(job, clock))
    return {name: statistics.median(durations) for name, durations in samples.items()}


def format_row(values: Iterable[object]) -> str:
    """Format `values` as one row of a Markdown table."""
    return "| " + " | ".join(map(str, values)) + " |"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format `header` and `rows` as a Markdown table."""
    return "\n".join(map(format_row, [header, ["---"] * len(header), *rows]))
