import json
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
import pytest

import jbc
from jbc.errors import InputError
from jbc.nn.trunks import TRUNKS, LoadedTrunk, Trunk, loading
from jbc.runs.trunk_store import load_trunks, save_trunks
from tests.assertions import raises_input_error

PINNED = "hf:owner/name@" + 40 * "a"
HUB = {}


@dataclass(frozen=True, kw_only=True)
class StubTrunk(Trunk):
    """A trunk whose weights are one array, in a directory or in `HUB`."""

    family = "plain"

    def network(self):
        raise NotImplementedError

    def load_variables(self, weights, key):
        if weights in HUB:
            return HUB[weights]
        file = Path(weights, "w.npy")
        if not file.is_file():
            raise InputError(f"No weights at {weights}.")
        return {"params": {"w": np.load(file)}}


@pytest.fixture
def trunk(monkeypatch, tmp_path):
    monkeypatch.setitem(TRUNKS, "plain", StubTrunk())
    monkeypatch.setenv("JBC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    directory = tmp_path / "henrietta/uni"
    directory.mkdir(parents=True)
    np.save(directory / "w.npy", np.arange(4, dtype=np.float32))
    return LoadedTrunk(
        StubTrunk(mean=(0.1, 0.2, 0.3)), StubTrunk().load_variables(directory, None), str(directory)
    )


def save_description(directory, *trunks):
    text = json.dumps({"trunks": save_trunks(directory, trunks)})
    assert "henrietta" not in text
    return json.loads(text)


def test_small_open_weights_are_copied_once(trunk, tmp_path):
    tuned = LoadedTrunk(TRUNKS["resnet18"], {})
    description = save_description(tmp_path / "model", tuned, trunk, trunk)
    Path(trunk.source, "w.npy").unlink()
    assert len([*(tmp_path / "model").iterdir()]) == 1
    loaded = load_trunks(tmp_path / "model", description)
    assert [(entry.trunk, entry.hash) for entry in loaded] == [
        (entry.trunk, entry.hash) for entry in (tuned, trunk, trunk)
    ]


def test_gated_weights_are_referenced_by_revision_and_verified(trunk, tmp_path, monkeypatch):
    description = save_description(tmp_path / "model", replace(trunk, source=PINNED, gated=True))
    assert not (tmp_path / "model").exists()
    with raises_input_error("referenced_weights_not_found", PINNED):
        load_trunks(tmp_path / "model", description)
    monkeypatch.setitem(HUB, PINNED, jax.tree.map(np.negative, trunk.variables))
    with raises_input_error("referenced_weights_not_found", f"\n{PINNED} contains"):
        load_trunks(tmp_path / "model", description)
    monkeypatch.setitem(HUB, PINNED, trunk.variables)
    assert load_trunks(tmp_path / "model", description)[0].hash == trunk.hash


def test_large_local_weights_load_from_recorded_location_or_jbc_weights(
    trunk, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "_MAX_COPIED_BYTES", 8)
    description = save_description(tmp_path / "model", trunk)
    assert not (tmp_path / "model").exists()
    assert load_trunks(tmp_path / "model", description)[0].hash == trunk.hash

    monkeypatch.setenv("JBC_CACHE", str(tmp_path / "another machine"))
    assert load_trunks(tmp_path / "model", description)[0].hash == trunk.hash
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another machine"))
    description["trunks"][0]["source"] = trunk.source  # A path in a run is never followed.
    with raises_input_error("referenced_weights_not_found", "JBC_WEIGHTS"):
        load_trunks(tmp_path / "model", description)
    monkeypatch.setenv("JBC_WEIGHTS", trunk.source)
    assert load_trunks(tmp_path / "model", description)[0].hash == trunk.hash


def test_format_2_trunk_loads_and_can_be_saved_again(tmp_path):
    model = jbc.load(Path(__file__).parent / "saved/format-2/fs-resnet")
    (old,) = model.trunks
    assert old.trunk == TRUNKS["resnet18"]
    assert sum(map(np.size, jax.tree.leaves(old.variables["params"]))) == 11_176_512
    assert load_trunks(tmp_path, save_description(tmp_path, old))[0].hash == old.hash
