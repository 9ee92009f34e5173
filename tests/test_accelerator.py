"""GPU-specific behaviour, tested with mock devices."""

import os
from types import SimpleNamespace

import jax
import pytest

from jbc.runtime import devices
from jbc.runtime.cluster import join_slurm_step
from jbc.runtime.padding import choose_batch_size


@pytest.fixture
def install_mock_gpu(monkeypatch):
    """A function that installs a mock GPU with the given memory in GiB."""

    def install(gigabytes):
        stats = {"bytes_limit": gigabytes * 2**30}
        device = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
        monkeypatch.setattr(devices, "get_current_device", lambda: device)

    return install


def test_default_device_takes_precedence_over_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device("cpu"):
        assert devices.is_on_cpu()
        assert choose_batch_size((460, 700)) == 1


@pytest.mark.parametrize(("gigabytes", "expected"), [(6, [128, 8, 2, 1]), (60, [256, 128, 16, 1])])
def test_choose_batch_size_scales_with_gpu_memory(install_mock_gpu, gigabytes, expected):
    install_mock_gpu(gigabytes)
    assert [
        choose_batch_size(size) for size in [(64, 64), (224, 224), (460, 700), (4096, 3328)]
    ] == expected


@pytest.mark.parametrize(("gpus", "expected_gpu"), [("0,1,2,3", "2"), ("5", "0")])
def test_join_slurm_step_assigns_one_gpu_to_independent_task(monkeypatch, gpus, expected_gpu):
    step = {"SLURM_STEP_NODELIST": "a", "SLURM_NTASKS": "4", "SLURM_LOCALID": "2"}
    for name, value in (step | {"JBC_ALONE": "1", "CUDA_VISIBLE_DEVICES": gpus}).items():
        monkeypatch.setenv(name, value)
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    join_slurm_step()
    assert settings == {"jax_cuda_visible_devices": expected_gpu}


@pytest.mark.parametrize(
    ("has_pty", "is_task", "expected_call_count"),
    [(True, False, 0), (True, True, 1), (False, False, 1)],
    ids=["interactive shell", "srun from an interactive shell", "batch wrapper script"],
)
def test_join_slurm_step_skips_interactive_shell(
    monkeypatch, has_pty, is_task, expected_call_count
):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "a")
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid() if is_task else os.getppid()))
    if has_pty:
        monkeypatch.setenv("SLURM_PTY_PORT", "40000")
    calls = []
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    join_slurm_step()
    assert len(calls) == expected_call_count
