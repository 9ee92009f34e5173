"""Measure the time and peak memory of reading tables, and of rejecting oversized ones.

    python -m tools.benchmarks.tables

The baseline is `pandas.read_csv`. Each read runs in a new process. A rejection is limited to 1 GiB
of data and 10 CPU seconds. Linux only.
"""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.dataset import DataOptions
from jbc.data.read import read_dataset
from jbc.errors import InputError

SHAPES = [(10_000, 100), (100_000, 100), (100_000, 300), (5_000, 2_048)]
TOO_LARGE = [(3_000_000, 10), (200_000, 600), (100, 30_000)]


def write_table(path: Path, rows: int, columns: int, digits: int) -> None:
    values = np.random.default_rng(0).normal(size=(97, columns)).round(digits)
    lines = [",".join(map(str, row)) for row in values]
    with path.open("w") as file:
        file.write("patient,label," + ",".join(f"f{n}" for n in range(columns)) + "\n")
        file.writelines(f"p{n // 4},{'BM'[n // 4 % 2]},{lines[n % 97]}\n" for n in range(rows))


def read_table(path: Path) -> None:
    read_dataset(path, DataOptions())


def expect_rejection(path: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    try:
        read_table(path)
    except InputError:
        return
    raise RuntimeError(f"{path} exceeds the size limit, but read_dataset accepted it.")


def _measure_job(job: Callable[[Path], object], path: Path) -> str:
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    job(path)
    memory_growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return f"{time.process_time() - start:.2f} s, {memory_growth / 1024:.0f} MiB"


def measure_in_subprocess(job: Callable[[Path], object], path: Path) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure_job, job, path).result()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        for rows, columns in SHAPES:
            write_table(path, rows, columns, 6)
            jbc_cost, pandas_cost = (
                measure_in_subprocess(read_table, path),
                measure_in_subprocess(pd.read_csv, path),
            )
            print(f"| {rows:,} × {columns:,} | {jbc_cost} | {pandas_cost} |")
        for rows, columns in TOO_LARGE:
            write_table(path, rows, columns, 0)
            cost = measure_in_subprocess(expect_rejection, path)
            print(f"| {rows:,} × {columns:,} | rejected in {cost} | |")
