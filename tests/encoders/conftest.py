"""Fixtures for the encoder tests: a tiny transformer, random images and an empty cache."""

import jax
import numpy as np
import pytest

from jbc.nn.trunks import TRUNKS, open_trunk
from jbc.nn.trunks.vit import VitTrunk

TINY_VIT = VitTrunk(width=16, depth=2, heads=2, hidden=32, patch=16, layer_scale=False)


@pytest.fixture(autouse=True)
def isolate_trunks_and_cache(monkeypatch, tmp_path):
    monkeypatch.setitem(TRUNKS, "tiny", TINY_VIT)
    monkeypatch.setenv("JBC_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tiny_trunk():
    return open_trunk("tiny", "random", jax.random.key(0))


@pytest.fixture(scope="session")
def pixels():
    return np.random.default_rng(0).integers(256, size=(3, 64, 64, 3), dtype=np.uint8)
