from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import pytest

from jbc.runtime import locations
from jbc.runtime.cache_keys import build_cache_key
from jbc.runtime.padding import round_up
from jbc.runtime.traces import cache_trace


class ScaleOutput(NamedTuple):
    scaled: jax.Array
    unused: None


@dataclass(frozen=True)
class Gain:
    value: object


@pytest.fixture
def traced_gains():
    return []


@pytest.fixture
def build_scale(monkeypatch, tmp_path, traced_gains):
    """A factory of jitted functions with empty in-memory caches, as in a new process."""
    monkeypatch.setenv("JBC_CACHE", str(tmp_path))
    monkeypatch.setattr(locations, "is_compilation_cache_enabled", True)

    def scale(gain, values):
        traced_gains.append(gain)
        return ScaleOutput(values * (2 if callable(gain.value) else gain.value), None)

    # Only top-level functions of jbc are cacheable.
    scale.__module__, scale.__qualname__ = "jbc.errors", "scale"
    return lambda: jax.jit(cache_trace(scale), static_argnums=0)


def test_cache_trace_traces_once_per_static_argument_shape_and_precision(build_scale, traced_gains):
    for _ in range(2):
        for gain, size in [(2, 3), (3, 3), (3, 4)]:
            output = build_scale()(Gain(gain), np.ones(size))
            assert (output.scaled.tolist(), output.unused) == ([gain] * size, None)
        with jax.default_matmul_precision("bfloat16"):
            build_scale()(Gain(2), np.ones(3))
    assert len(traced_gains) == 4


def test_cache_trace_retraces_corrupt_entry_and_closure(build_scale, traced_gains, tmp_path):
    build_scale()(Gain(2), np.ones(3))
    (entry,) = tmp_path.rglob("*.entry")
    entry.write_bytes(entry.read_bytes()[:-9])
    closure_gain = Gain(lambda: 0)
    for gain in (Gain(2), closure_gain, closure_gain):
        assert build_scale()(gain, np.ones(3)).scaled.tolist() == [2] * 3
    assert len(traced_gains) == 4


def test_build_cache_key_accepts_only_functions_of_jbc():
    assert build_cache_key(round_up)
    assert build_cache_key(test_build_cache_key_accepts_only_functions_of_jbc) is None
