"""A job gives the same results on several devices, and in several processes, as on one device."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jbc
from jbc import swarm
from jbc.classifiers import steps

SETTINGS = {
    "network.trunk": "cascaded",
    "network.weights": "random",
    "network.cascade_width": 4,
    "features.families": "glcm",
    "selection.steps": 4,
    "training.epochs": 1,
    "tuning.optimizer": "gwo",
    "tuning.population": 3,
    "tuning.steps": 1,
    "tuning.epochs": 1,
}


@pytest.fixture
def all_devices():
    default_device = jax.config.jax_default_device
    jax.config.update("jax_default_device", None)
    yield
    jax.config.update("jax_default_device", default_device)


@pytest.fixture(scope="module")
def single_device_results(images, tmp_path_factory):
    config = jbc.load_config().with_values(SETTINGS)
    return jbc.train(images, config, out=tmp_path_factory.mktemp("alone") / "run")


def assert_same_results(run, single_device_results):
    predictions = pd.read_csv(run / "predictions.csv")
    np.testing.assert_allclose(
        predictions["log_odds"], single_device_results.predictions["log_odds"], atol=1e-3
    )
    (actual_fold,), (expected_fold,) = (
        type(single_device_results).read(run).details["folds"],
        single_device_results.details["folds"],
    )
    assert actual_fold["features"] == expected_fold["features"]
    assert actual_fold["tuning"].get("values") == expected_fold["tuning"].get("values")
    losses = [
        [epoch["validation_loss"] for epoch in fold["history"]]
        for fold in (actual_fold, expected_fold)
    ]
    np.testing.assert_allclose(*losses, atol=1e-3)


def run_slurm_tasks(commands, directory, device_count=1):
    """Run `commands` as `srun` would, on loopback. Return each (stdout, stderr, exit status)."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = {
        name: value for name, value in os.environ.items() if name != "JAX_DEFAULT_DEVICE"
    }
    environment |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(device_count),
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": str(len(commands)),
    }
    tasks = [
        subprocess.Popen(
            [sys.executable, "-m", "jbc", *map(str, command)],
            cwd=directory,
            env=environment
            | {
                "SLURM_PROCID": f"{n}",
                "SLURM_LOCALID": f"{n}",
                "JBC_CACHE": f"{directory}/cache{n}",
            },
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for n, command in enumerate(commands)
    ]
    try:
        return [(*task.communicate(timeout=600), task.returncode) for task in tasks]
    finally:
        for task in tasks:
            task.kill()


def test_minimize_shards_population_across_devices_by_default(all_devices):
    shard_sizes = []

    def compute_sphere(positions):
        shard_sizes.append(len(positions))
        return jnp.sum(positions**2, axis=1)

    options = {"key": jax.random.key(0), "population": 12, "steps": 5, "batched": True}
    sharded = swarm.minimize(compute_sphere, -np.ones(3), np.ones(3), **options)
    assert set(shard_sizes) == {12 // jax.device_count()} != {12}
    with jax.default_device(jax.devices()[0]):
        single = swarm.minimize(compute_sphere, -np.ones(3), np.ones(3), **options)
    np.testing.assert_allclose(sharded.history, single.history, rtol=1e-5)

    centre = jax.device_put(np.ones(3), jax.devices()[1])
    assert (sharded.position + centre).devices() == centre.devices()

    def minimize_shifted_sphere(centre):
        return swarm.minimize(
            lambda x: compute_sphere(x - centre), -np.ones(3), np.ones(3), **options
        ).cost

    assert np.isfinite(jax.jit(minimize_shifted_sphere)(centre))


def test_train_on_local_devices_matches_single_device(
    single_device_results, images, tmp_path, all_devices, monkeypatch
):
    programs, step = [], steps.train_step
    compiled = jax.jit(step.__wrapped__, static_argnums=(0, 1))

    def record_program(*arguments):
        programs.append(compiled.lower(*arguments).compile().as_text() if not programs else "")
        return step(*arguments)

    monkeypatch.setattr(steps, "train_step", record_program)
    monkeypatch.setenv("JBC_CACHE", str(tmp_path / "cache"))
    jbc.train(images, jbc.load_config().with_values(SETTINGS), out=tmp_path / "run")
    assert "all-gather" in programs[0]
    assert_same_results(tmp_path / "run", single_device_results)


def test_sharded_trunk_training_matches_single_device(images, tmp_path, all_devices):
    values = {"preprocess.size": 32, "training": {"epochs": 2, "batch_size": 9, "refit": False}}
    config = jbc.load_config("psownn-cnn").with_values(values)
    sharded = jbc.train(images, config, out=tmp_path / "shared").predictions
    with jax.default_device("cpu"):
        single = jbc.train(images, config, out=tmp_path / "single").predictions
    np.testing.assert_allclose(sharded["log_odds"], single["log_odds"], atol=0.02)


def test_train_in_two_processes_writes_one_run(single_device_results, images, tmp_path):
    settings = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    leader, follower = run_slurm_tasks([["train", images, *settings]] * 2, tmp_path)
    assert (leader[2], follower[2]) == (0, 0), (leader, follower)
    assert "AUC" in leader[0]
    assert "AUC" not in follower[0]
    (run,) = (tmp_path / "runs").iterdir()
    assert_same_results(run, single_device_results)
    # Each process scanned all 48 images, and ran three encoders on its shard of 24.
    assert [len(list(tmp_path.glob(f"cache{n}/*/*.entry"))) for n in (0, 1)] == [48 + 3 * 24] * 2


def test_train_supports_more_devices_than_inner_folds(table_csv, tmp_path):
    ((_, log, status),) = run_slurm_tasks(
        [["train", table_csv, "--out", "run"]], tmp_path, device_count=7
    )
    assert status == 0, log
    assert_same_results(tmp_path / "run", jbc.train(table_csv, out=tmp_path / "alone"))


def test_input_error_in_one_task_stops_all_tasks(table_csv, tmp_path):
    for _, message, status in run_slurm_tasks(
        [["train", table_csv], ["train", "absent"]], tmp_path
    ):
        assert status == 2
        assert "absent" in message


def test_tasks_with_different_commands_are_rejected(table_csv, tmp_path):
    commands = [["train", table_csv, "--seed", seed, "--out", f"run{seed}"] for seed in (0, 1)]
    for _, message, status in run_slurm_tasks(commands, tmp_path):
        assert status == 2
        assert "JBC_ALONE" in message
    assert not list(tmp_path.glob("run*"))
