"""Measure a `jbc serve` process: latency, memory, agreement with `jbc predict`, and concurrency.

    python -m tools.benchmarks.serve RUN IMAGE...

The targets assume 700x460 images, as in BreaKHis. Peak memory is read from Linux's /proc. The exit
status is 1 if a target is missed.
"""

import argparse
import base64
import io
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import numpy as np
import pandas as pd
import pydicom
from PIL import Image

from jbc.serve.upload import MAX_BYTES
from tools.benchmarks.timing import format_table, time_jobs

JBC = [sys.executable, "-m", "jbc"]
CLIENT_COUNT = 16
MAX_SECONDS, MAX_MEGABYTES, MAX_DIFFERENCE = 1, 2000, 1e-4


@contextmanager
def start_server(run: str) -> Iterator[tuple[httpx2.Client, int]]:
    """Start `jbc serve` for `run`, and yield an HTTP client and the server's process id."""
    command = [*JBC, "serve", run, "--port", "0", "--log", "/dev/null"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            startup_words = server.stdout.readline().split()
            if not startup_words:
                sys.exit("The server did not start.")
            with httpx2.Client(base_url=startup_words[-1], timeout=300, trust_env=False) as client:
                yield client, server.pid
        finally:
            server.send_signal(signal.SIGINT)


def read_peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def generate_mammogram() -> bytes:
    """Return a 16-bit DICOM file of 5,000x3,000 pixels of noise."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.DigitalMammographyXRayImageStorageForPresentation
    pixels = np.random.default_rng(0).integers(2**16, size=(5000, 3000), dtype=np.uint16)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


def post_concurrently(client: httpx2.Client, files: list[bytes], status: int) -> tuple[int, float]:
    """Post `files` concurrently, half of them as multipart forms.

    Return the number of responses whose status code is not `status`, and the elapsed seconds.
    """

    def post_file(number: int) -> bool:
        file = io.BytesIO(files[number])
        body = {"files": {"file": file}} if number % 2 else {"content": file}
        try:
            return client.post("/predict", **body).status_code != status
        except httpx2.HTTPError:
            return True

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return sum(pool.map(post_file, range(len(files)))), time.perf_counter() - start


def compare_heatmaps(run: str, image: Path, data_url: str) -> int:
    """Return the largest pixel difference between `data_url` and `jbc predict --heatmaps`."""
    served = Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])))
    with tempfile.TemporaryDirectory() as directory:
        subprocess.check_output([*JBC, "predict", run, image, "--heatmaps", directory])
        (expected_file,) = Path(directory).iterdir()
        return np.abs(np.asarray(served, int) - Image.open(expected_file)).max()


def measure_server(run: str, images: list[Path]) -> Iterator[tuple[str, str, bool]]:
    """Yield each measurement's name, its formatted value, and whether it meets its target."""
    printed = subprocess.check_output([*JBC, "predict", run, *images])
    expected = pd.read_csv(io.BytesIO(printed), dtype={"predicted": str})
    files, start = [image.read_bytes() for image in images], time.perf_counter()
    with start_server(run) as (client, pid):
        yield "Start, with the warm-up", f"{time.perf_counter() - start:.1f} s", True

        def request_prediction(file: bytes, heat_map: bool = True) -> dict:
            response = client.post("/predict", content=file, params={"heat_map": heat_map})
            return response.raise_for_status().json()["results"][0]

        start = time.perf_counter()
        first = request_prediction(files[0])
        seconds = {"First request": time.perf_counter() - start}
        jobs = {
            "Median, with the heatmap": lambda: request_prediction(files[0]),
            "Median, without it": lambda: request_prediction(files[0], heat_map=False),
        }
        for name, duration in (seconds | time_jobs(jobs, seconds=2)).items():
            yield name, f"{duration:.2f} s", duration < MAX_SECONDS

        served = pd.DataFrame([request_prediction(file, heat_map=False) for file in files])
        numeric_columns, class_columns = ["score", "log_odds", "confidence"], ["predicted", "refer"]
        max_difference = (served[numeric_columns] - expected[numeric_columns]).abs().max(axis=None)
        is_equal = (
            served[class_columns].equals(expected[class_columns])
            and max_difference < MAX_DIFFERENCE
        )
        yield (
            f"Largest difference from `jbc predict`, {len(files)} images",
            f"{max_difference:.1g}",
            is_equal,
        )
        if "heat_map" in first:
            levels = compare_heatmaps(run, images[0], first["heat_map"])
            yield "Largest difference from its heatmap", f"{levels} of 255", levels <= 1

        load_tests = {
            "the images": ([files[k % len(files)] for k in range(2 * CLIENT_COUNT)], 200),
            "a 5,000×3,000 16-bit DICOM": ([generate_mammogram()] * CLIENT_COUNT, 200),
            "an unreadable file at the limit": ([bytes(MAX_BYTES - 1024)] * CLIENT_COUNT, 422),
        }
        for name, (posted, status) in load_tests.items():
            errors, duration = post_concurrently(client, posted, status)
            peak = read_peak_megabytes(pid)
            yield (
                f"{CLIENT_COUNT} clients post {name}",
                f"{len(posted)} requests in {duration:.1f} s, {errors} errors, peak {peak:,.0f} MB",
                not errors and peak < MAX_MEGABYTES,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("images", nargs="+", type=Path)
    rows = list(measure_server(**vars(parser.parse_args())))
    table_rows = [(name, figure + ("" if is_met else " (missed)")) for name, figure, is_met in rows]
    print(format_table(["Measure", "Result"], table_rows))
    sys.exit(not all(is_met for *_, is_met in rows))
