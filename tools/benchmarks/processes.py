"""Run a command in a subprocess, and measure its wall time and peak memory. Linux only."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class ProcessResult(NamedTuple):
    """The wall time, CPU time, peak resident memory and output of a finished process."""

    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str


def run_python(*arguments: object, cache: Path | None = None) -> ProcessResult:
    """Run the interpreter with `arguments`, and exit if the subprocess fails.

    `cache` is the directory of cached features and compiled programs. An empty directory gives a
    cold run.
    """
    environment = os.environ | ({"JBC_CACHE": str(cache)} if cache else {})
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        output.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
        cpu_seconds = usage.ru_utime + usage.ru_stime
        return ProcessResult(seconds, cpu_seconds, usage.ru_maxrss * 1024 / 1e6, output.read())


def run_jbc(*arguments: object, cache: Path) -> ProcessResult:
    """Run the `jbc` command with `arguments` and the cache directory `cache`."""
    return run_python("-m", "jbc", *arguments, cache=cache)
