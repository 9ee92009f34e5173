import errno
import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from jbc.runtime import cache as cache_module
from jbc.runtime.cache import StageCache, allocate_scratch_array, trim_cache
from tests.assertions import raises_input_error


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JBC_CACHE", str(tmp_path))


def test_get_returns_none_for_corrupt_entry(tmp_path):
    cache = StageCache("stage")
    cache.put("a", {"x": np.arange(1000)})
    assert cache.get("a")["x"][-1] == 999
    (entry,) = tmp_path.rglob("*.entry")
    content = entry.read_bytes()
    for corrupt_content in (b"", content[:-30], content[:4000] + b"?" + content[4001:]):
        entry.write_bytes(corrupt_content)
        assert cache.get("a") is None


def test_trim_cache_evicts_least_recently_used_entry(monkeypatch, tmp_path):
    cache = StageCache("stage")
    for name in "abc":
        cache.put(name, {"x": np.zeros(10_000, np.uint8)})
    for entry in tmp_path.rglob("*.entry"):
        os.utime(entry, (0, 0))
    cache.get("a")
    cache.get("c")
    monkeypatch.setenv("JBC_CACHE_GB", "25e-6")
    trim_cache()
    assert [cache.get(name) is not None for name in "abc"] == [True, False, True]


def test_trim_cache_rejects_non_numeric_limit(monkeypatch):
    monkeypatch.setenv("JBC_CACHE_GB", "10GB")
    with raises_input_error("invalid_cache_size", "JBC_CACHE_GB", "10GB"):
        trim_cache()


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_put_on_full_disk_warns_once_and_leaves_no_partial_file(tmp_path, monkeypatch):
    warnings, cache = [], StageCache("stage")
    monkeypatch.setattr(cache_module.log, "warning", lambda *parts: warnings.append(parts))
    with limit_file_size(100):
        for name in "ab":
            cache.put(name, {"x": np.arange(1000)})
    assert len(warnings) == 1
    assert not any((tmp_path / "stage-outputs").iterdir())


def test_put_preserves_reserved_disk_space(monkeypatch):
    disk = shutil.disk_usage(".")._replace(total=10**12, free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    cache = StageCache("stage")
    cache.put("a", {"x": np.arange(3)})
    assert cache.get("a") is None


def test_get_reads_from_read_only_cache(monkeypatch):
    def raise_read_only_error(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    StageCache("stage").put("a", {"x": np.arange(3)})
    monkeypatch.setenv("JBC_CACHE_GB", "0")
    with monkeypatch.context() as patch:
        for name in ("utime", "mkdir", "unlink", "replace"):
            patch.setattr(os, name, raise_read_only_error)
        trim_cache()
        StageCache("stage").put("b", {"x": np.arange(3)})
        assert StageCache("stage").get("a")["x"][-1] == 2


def test_concurrent_access_returns_only_complete_entries(monkeypatch):
    def write_and_read(iteration):
        cache = StageCache("stage")
        cache.put("a", {"x": np.full(50_000, iteration)})
        if iteration % 8 == 0:
            trim_cache()
        return cache.get("a")

    monkeypatch.setenv("JBC_CACHE_GB", "0")
    monkeypatch.setattr(cache_module.log, "warning", pytest.fail)
    with ThreadPoolExecutor(4) as pool:
        arrays = [entry["x"] for entry in pool.map(write_and_read, range(64)) if entry]
    assert arrays
    assert all(len(x) == 50_000 and np.ptp(x) == 0 for x in arrays)


def test_trim_cache_deletes_only_stale_partial_files(tmp_path):
    StageCache("stage")
    stale_path, active_path = (tmp_path / f"stage-outputs/.{name}.partial" for name in "bc")
    stale_path.touch()
    active_path.touch()
    os.utime(stale_path, (0, 0))
    trim_cache()
    assert list(tmp_path.rglob("*.partial")) == [active_path]


def test_allocate_scratch_array_reserves_disk_space_or_raises(monkeypatch, tmp_path):
    monkeypatch.setattr(cache_module, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(cache_module, "_RESERVED_DISK_BYTES", 0)
    with (
        limit_file_size(10**5),
        raises_input_error("scratch_space_unavailable", "3 MB", "JBC_CACHE"),
    ):
        allocate_scratch_array((3, 10**6), np.dtype(np.uint8))
    (tmp_path / "file").touch()
    monkeypatch.setenv("JBC_CACHE", str(tmp_path / "file/cache"))
    array = allocate_scratch_array((3, 10**6), np.dtype(np.uint8))
    array[-1] = 7
    assert isinstance(array, np.memmap)
    assert array.sum() == 7 * 10**6


def test_compute_code_version_depends_only_on_imported_modules(monkeypatch, tmp_path):
    files = {
        "__init__": "",
        "stage": "from sample.parts import (\n    first,\n)\ndef run():\n    from . import late",
        "parts/__init__": "",
        "parts/first": "import sample.constants",
        "constants": "",
        "late": "",
        "unused": "",
    }
    (tmp_path / "sample/parts").mkdir(parents=True)
    for name, source in files.items():
        (tmp_path / f"sample/{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def compute_version():
        cache_module._read_module.cache_clear()
        return cache_module.compute_code_version.__wrapped__("sample.stage")

    for name, source in files.items():
        before = compute_version()
        (tmp_path / f"sample/{name}.py").write_text(f"{source}\nEDITED = 1")
        assert (compute_version() == before) == (name == "unused"), name


def test_truncated_compilation_cache_entry_is_recompiled_silently(tmp_path):
    script = """
import os, pathlib
from jbc.runtime.locations import enable_compilation_cache
enable_compilation_cache()
import jax
def run():
    jax.clear_caches()
    assert float(jax.jit(lambda x: x + 1)(1.0)) == 2
    (entry,) = pathlib.Path(os.environ["JBC_CACHE"]).rglob("*-cache")
    return entry
run().write_bytes(run().read_bytes()[:99])
run()
"""
    environment = {name: value for name, value in os.environ.items() if "JAX_" not in name}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert "compilation cache" not in result.stderr
