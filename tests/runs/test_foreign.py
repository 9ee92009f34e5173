"""Loading an untrusted run executes no code, and reads no file outside the run directory."""

import json
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import jbc
from jbc.errors import InputError
from jbc.runs.results import Results
from tests.assertions import raises_input_error

SAVED_RUNS = Path(__file__).parent / "saved/format-1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(SAVED_RUNS / "fs-resnet", tmp_path / "run")


def edit_json(file, update):
    """Apply `update` in place to the contents of the JSON `file`."""
    contents = json.loads(file.read_text())
    update(contents)
    file.write_text(json.dumps(contents))


def test_load_rejects_array_name_outside_run_directory(run, tmp_path):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
        checkpointer.save(tmp_path / "outside", {"private": np.ones(3)})
    entry = {
        "key_metadata": [{"key": str(tmp_path / "outside/private"), "key_type": 2}],
        "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
    }
    trunk = run / "model/trunk"
    trunk.mkdir()
    (trunk / "_METADATA").write_text(
        json.dumps({"tree_metadata": {"('x',)": entry}, "use_ocdbt": False, "use_zarr3": False})
    )
    edit_json(run / "model/model.json", lambda contents: contents.update(has_trunk=True))
    edit_json(
        run / "model/model.json",
        lambda contents: contents["config"]["network"].update(trunk="resnet18"),
    )
    with raises_input_error("damaged_checkpoint", "trunk"):
        jbc.load(run)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("model", jbc.load),
        ("model/model.json", jbc.load),
        ("model/fold-2/d", jbc.load),
        ("predictions.csv", Results.read),
    ],
)
def test_readers_reject_symlink_outside_run_directory(name, read, run, tmp_path):
    (run / name).symlink_to((run / name).rename(tmp_path / "outside"))
    with raises_input_error("unsafe_symlink", Path(name).name):
        read(run)


def test_load_accepts_symlink_to_run_and_unrelated_symlink(run, tmp_path):
    (tmp_path / "latest").symlink_to(run)
    (run / "data").symlink_to(tmp_path)
    assert len(jbc.load(tmp_path / "latest").folds) == 2


def test_load_executes_no_code_from_checkpoint(run, tmp_path, monkeypatch):
    marker = tmp_path / "ran"

    class MarkerWriter:
        def __reduce__(self):
            return marker.touch, ()

    (tmp_path / "trap.py").write_text(f"open({str(marker)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    fold = run / "model/fold-1"
    edit_json(
        fold / "_CHECKPOINT_METADATA",
        lambda contents: contents.update(item_handlers="trap.Handler"),
    )
    assert len(jbc.load(run).folds) == 2
    # Earlier versions of Orbax stored small values in the file "checkpoint".
    for name in ("checkpoint", "manifest.ocdbt", "_METADATA"):
        (fold / name).write_bytes(pickle.dumps(MarkerWriter()))
        with suppress(InputError):
            jbc.load(run)
    assert not marker.exists()
