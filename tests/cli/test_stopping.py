"""Termination by a signal, while the main thread runs Python, runs compiled code or is blocked."""

import signal
import subprocess
import sys

import pytest

# The script adds a subcommand that does not import JAX to the real command group.
SCRIPT = """
import hashlib, signal, time
from concurrent.futures import ThreadPoolExecutor
from jbc.cli import stopping
from jbc.cli.main import main
from jbc.runs.directory import choose_run_directory, open_run

# The tests may run as a background job, which ignores Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
stopping._CLEANUP_TIMEOUT_SECONDS = 0.3

@main.command()
def work():
    path = choose_run_directory(None, "train", False)
    with open_run(path, {}, False), ThreadPoolExecutor() as pool:
        print(flush=True)
        %s

main(["work"])
"""
WORKLOADS = {
    "python": "time.sleep(600)",
    "compiled": "hashlib.pbkdf2_hmac('sha512', b'', b'', 10**9)",
    "thread": "pool.submit(time.sleep, 600).result()",
}


@pytest.mark.parametrize(
    ("signal_number", "workload"),
    [(signal.SIGINT, "python"), (signal.SIGTERM, "compiled"), (signal.SIGINT, "thread")],
)
def test_signal_terminates_command_and_prints_resume_options(signal_number, workload, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT % WORKLOADS[workload]],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.1)
            process.send_signal(signal_number)
            stderr = process.communicate(timeout=300)[1]
        finally:
            process.kill()
    (run,) = tmp_path.glob("runs/*")
    assert process.returncode == 128 + signal_number
    start_message, stop_message = stderr.splitlines()
    assert f"runs/{run.name}" in start_message
    assert f"--out runs/{run.name} --resume" in stop_message
