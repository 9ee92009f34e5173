"""Check jbc on this machine's GPU within eight minutes, without network access or data sets.

    make gpu-check
    python -m tools.gpu.check --rehearse     # the same steps on the CPU, at a small size

The numerical tests run on the GPU while one small run is trained on both the GPU and the CPU. The
benchmark then runs alone. Steps that require a missing package are skipped and name it.
"""

import argparse
import csv
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
# Deadlines, in seconds from the start.
CHECKS_DEADLINE, TIMINGS_DEADLINE = 270, 465
RUN_PACKAGES = ("pydantic", "platformdirs", "pywt", "tomli_w", "imagecodecs")
OPTIONAL_PACKAGES = (*RUN_PACKAGES, "pydicom", "torch", "pytest", "xdist")
TESTS = [f"tests/{name}" for name in ("kernels", "nn", "selection", "swarm", "classifiers")]
REHEARSED_TESTS = ["tests/kernels/test_moments.py", "tests/selection/test_pca.py"]
# Training amplifies rounding errors, but a wrong kernel or TF32 exceeds this tolerance.
LOG_ODDS_TOLERANCE = 0.01


def find_missing_packages() -> list[str]:
    return [name for name in OPTIONAL_PACKAGES if not importlib.util.find_spec(name)]


def start_process(
    arguments: list[Any], device: str, directory: Path, **environment: str
) -> subprocess.Popen:
    """Start Python on the checkout's code with an empty cache, logging to `directory`/log."""
    # A run records jbc's version, and the checkout need not be installed.
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    metadata = directory / f"jbc-{version}.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: jbc\nVersion: {version}\n")
    paths = [
        ROOT,
        ROOT / "kernels",
        directory,
        *filter(None, [os.getenv("PYTHONPATH")]),
    ]
    environment |= {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "JBC_CACHE": str(directory / "cache"),
        "JAX_DEFAULT_DEVICE": device,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES": "none",
    } | ({"JAX_PLATFORMS": "cpu"} if device == "cpu" else {})
    with (directory / "log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | environment,
            stdout=log,
            stderr=log,
            process_group=0,
        )


def wait_for_process(process: subprocess.Popen, deadline: float) -> str:
    """Wait until `deadline`, then kill the process group. Return "passed" or the failure."""
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
        return f"FAILED with status {status}" if status else "passed"
    except subprocess.TimeoutExpired:
        return "FAILED: timeout"
    finally:
        kill_process_group(process)


def kill_process_group(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def compare_runs(candidate: Path, reference: Path) -> str:
    """Compare the log-odds and selected features of two runs, and describe the outcome."""

    def read_log_odds(run: Path) -> dict[str, float]:
        with (run / "predictions.csv").open() as file:
            return {row["id"]: float(row["log_odds"]) for row in csv.DictReader(file)}

    def read_selected_features(run: Path) -> set[str]:
        return set(json.loads((run / "details.json").read_text())["folds"][0]["features"])

    actual, expected = read_log_odds(candidate), read_log_odds(reference)
    differences = [abs(actual[case] - value) for case, value in expected.items()]
    changed = len(read_selected_features(candidate) ^ read_selected_features(reference))
    agree = not changed and all(difference <= LOG_ODDS_TOLERANCE for difference in differences)
    return (
        f"{'passed' if agree else 'FAILED'}: log-odds differ by up to {max(differences):.1e}, "
        f"and {changed} of the chosen features differ"
    )


def run_checks(
    device: str, scratch: Path, start_time: float, timeout_scale: float
) -> dict[str, str]:
    """Run the tests, the two training runs and the benchmark, and return each step's outcome."""
    missing, outcomes, running = find_missing_packages(), {}, {}
    checks_end, timings_end = (
        start_time + timeout_scale * end for end in (CHECKS_DEADLINE, TIMINGS_DEADLINE)
    )
    try:
        if "pytest" in missing:
            outcomes["tests"] = "skipped: needs pytest"
        else:
            arguments = [
                "-m",
                "pytest",
                "-q",
                "-rfEs",
                "--tb=line",
                "-p",
                "tools.gpu.pytest_plugin",
            ]
            arguments += REHEARSED_TESTS if device == "cpu" else TESTS
            if "xdist" not in missing and device != "cpu":
                arguments += ["-n", "auto", "--maxprocesses", "12", "--dist", "worksteal"]
            # The public functions set this precision, but the tests call internal ones.
            precision = {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
            running["tests"] = start_process(arguments, device, scratch / "tests", **precision)
        missing_run_packages = [name for name in RUN_PACKAGES if name in missing]
        if not missing_run_packages:
            for name, platform in {"run": device, "CPU's run": "cpu"}.items():
                arguments = ["-m", "tools.gpu.jobs", "float32", scratch / name]
                running[name] = start_process(arguments, platform, scratch / name)
        outcomes |= {
            name: wait_for_process(process, checks_end) for name, process in running.items()
        }
        if missing_run_packages:
            outcomes["comparison"] = f"skipped: needs {', '.join(missing_run_packages)}"
        elif outcomes["run"] == outcomes["CPU's run"] == "passed":
            outcomes["comparison"] = compare_runs(scratch / "run/run", scratch / "CPU's run/run")
        arguments = ["-m", "tools.gpu.benchmark"]
        if device == "cpu":
            arguments.append("--small")
        running["timings"] = start_process(arguments, device, scratch / "timings")
        outcomes["timings"] = wait_for_process(running["timings"], timings_end)
    finally:
        for process in running.values():
            kill_process_group(process)
    for name in running:
        if name in ("tests", "timings") or outcomes[name] != "passed":
            print(f"\n## {name}\n\n{(scratch / name / 'log').read_text()[-6000:]}")
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with no time limit")
    rehearse, start_time = parser.parse_args().rehearse, time.monotonic()
    device = "cpu" if rehearse else "gpu"
    probe = f"import jax; print(jax.devices({device!r})[0].device_kind, 'jax', jax.__version__)"
    probe_result = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if probe_result.returncode:
        sys.exit(
            f"{sys.executable} finds no JAX GPU:\n  {probe_result.stderr.splitlines()[-1]}\n"
            'Install the cuda12 or cuda13 extra, or rehearse on the CPU with "--rehearse".'
        )
    print(
        f"{probe_result.stdout}Missing: {', '.join(find_missing_packages()) or 'none'}",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = run_checks(
            device, Path(scratch), start_time, timeout_scale=100 if rehearse else 1
        )
    print(f"## After {time.monotonic() - start_time:.0f} s on the {device.upper()}\n")
    print("\n".join(f"- {name}: {outcome}" for name, outcome in outcomes.items()))
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
