"""The environment and the fixtures that all tests share."""

import gc
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytest_plugins = ["tests.browser"]

# Set before JAX is imported. Workers and subprocesses inherit these, and share compiled programs.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
# Tests use only the first device, which is faster, unless they request both. `make gpu-check`
# selects the GPU.
if os.environ.setdefault("JAX_DEFAULT_DEVICE", "cpu") == "cpu":
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# httpcore2 overflows on a timeout above 24 days, which an environment may set to disable it.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
# Prevents the first run from creating a secret in the user's home directory.
os.environ["JBC_SECRET"] = "the secret of every run in the tests"
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jbc-tests-", ignore_cleanup_errors=True)
    os.environ["JBC_CACHE"] = _cache.name
    # Prevents the locations of local weights from being recorded in the user's home directory.
    os.environ["XDG_DATA_HOME"] = f"{_cache.name}/data"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_cache.name}/compiled")
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**31))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")

# As in `jbc.tune_process`: tracing creates millions of long-lived objects.
gc.set_threshold(500_000, 20, 20)
# As `jbc.runtime.library_settings` does, for the tests that call below the public functions.
pd.set_option("mode.string_storage", "python")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real data sets. Tests that request it are skipped if it is absent."""
    directory = os.environ.get("JBC_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("JBC_DATA is not set to a directory of real data")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """48 synthetic images of 16 patients, as CLASS/PATIENT/N.png. Tests must not modify them."""
    from jbc.data.builtin import write_synthetic_images

    directory = tmp_path_factory.mktemp("images")
    write_synthetic_images(directory, patient_count=16, images_per_patient=3, size_px=64)
    return directory


@pytest.fixture(scope="session")
def small_config():
    """The default preset with random weights and few steps, which requires no download."""
    import jbc

    return jbc.load_config().with_values(
        {"network.weights": "random", "selection.steps": 5, "training.epochs": 2}
    )


@pytest.fixture(scope="session")
def table():
    """120 rows of 40 patients with 12 features, of which f0, f1 and f2 are informative."""
    rng = np.random.default_rng(0)
    patients = np.repeat(np.arange(40), 3)
    values = rng.normal(size=(120, 12)) + 0.5 * rng.normal(size=(40, 12))[patients]
    values[:, :3] += 1.5 * (patients % 2)[:, None]
    return (
        pd.DataFrame(values.round(4))
        .add_prefix("f")
        .assign(
            patient=[f"p{patient:02}" for patient in patients],
            label=np.array(["benign", "malignant"])[patients % 2],
        )
    )


@pytest.fixture(scope="session")
def table_csv(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    table.to_csv(path, index=False)
    return path


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """A function that runs a command in this process, in a temporary working directory."""
    from click.testing import CliRunner

    from jbc.cli.main import main

    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(
        main, list(map(str, arguments)), catch_exceptions=False
    )


@pytest.fixture(scope="session")
def heat_maps():
    """A function that returns a model's heatmaps of `images`, for the second class of `pair`."""
    from jbc.attribution.heatmaps import compute_heatmap
    from jbc.io.images import open_image

    def compute_heatmaps(model, images, pair=(0, -1)):
        features = model.grid_model.encode(images)
        return [
            compute_heatmap(model, features.take([row]), open_image(image), pair)
            for row, image in enumerate(images)
        ]

    return compute_heatmaps
