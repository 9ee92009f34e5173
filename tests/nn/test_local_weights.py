"""Storage of local checkpoints by reference in saved runs."""

import json
import shutil

import jax
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache

import jbc
from jbc.errors import InputError
from jbc.nn.trunks import TRUNKS, open_trunk
from jbc.runs.trunk_store import load_trunks, save_trunks


@pytest.fixture
def switch_machine(monkeypatch, tmp_path):
    """A function that points the cache and data directories at those of a named machine."""

    def set_directories(name):
        monkeypatch.setenv("JBC_CACHE", str(tmp_path / name / "cache"))
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / name / "data"))

    set_directories("first")
    return set_directories


def count_stored_weights(directory, variables):
    """Count the kernels in `variables` whose first values occur in a file under `directory`."""
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    kernels = [np.asarray(leaf) for leaf in jax.tree.leaves(variables) if leaf.ndim > 1]
    return sum(kernel.ravel()[:4].tobytes() in content for kernel in kernels)


def test_local_weights_are_stored_by_reference(save_vit, switch_machine, tmp_path, monkeypatch):
    directory = save_vit("phikon")
    weights = open_trunk(str(directory), "imagenet", None)
    saved = {"trunks": save_trunks(tmp_path / "model", [weights])}
    assert not (tmp_path / "model").exists() and str(tmp_path) not in json.dumps(saved)

    shutil.rmtree(tmp_path / "first/cache")
    (loaded,) = load_trunks(tmp_path / "model", saved)
    assert loaded.hash == weights.hash
    # `jbc calibrate` saves a loaded model again.
    assert save_trunks(tmp_path / "model", [loaded]) == saved["trunks"]
    assert not (tmp_path / "model").exists()

    switch_machine("second")
    with pytest.raises(InputError, match=r"phikon.*JBC_WEIGHTS"):
        load_trunks(tmp_path / "model", saved)
    for location in (directory, directory.parent):
        monkeypatch.setenv("JBC_WEIGHTS", str(location))
        assert load_trunks(tmp_path / "model", saved)[0].hash == weights.hash


@pytest.mark.parametrize("name", ["resnet18", "dinov2-small"])
def test_local_copy_of_published_weights_is_recognized_as_open(name):
    repository = TRUNKS[name].published_weights.removeprefix("hf:")
    path = try_to_load_from_cache(repository, "model.safetensors")
    if not isinstance(path, str):
        pytest.skip(f"{repository} is not in the hub's cache")
    assert not open_trunk(name, path, None).is_stored_by_reference


def test_fine_tuned_trunk_is_stored_as_a_delta_from_local_weights(
    save_vit, switch_machine, images, tmp_path, monkeypatch
):
    directory = save_vit("h-optimus")
    network = {"trunk": str(directory), "frozen": False, "side": 28, "cascade_width": 0}
    values = {"network": network, "features.families": [], "training.epochs": 2}
    run = jbc.train(images, jbc.load_config().with_values(values), out=tmp_path / "run")
    trained = jbc.load(run.folder).folds[0].head["variables"]["params"]["trunk"]
    base = open_trunk(str(directory), "imagenet", None).variables
    assert count_stored_weights(run.folder, [trained, base]) == 0
    assert count_stored_weights(tmp_path / "first/data", base) > 0

    switch_machine("second")
    with pytest.raises(InputError, match="JBC_WEIGHTS"):
        jbc.load(run.folder)
    monkeypatch.setenv("JBC_WEIGHTS", str(directory))
    predictions = jbc.load(run.folder).predict([images / path for path in run.predictions["path"]])
    np.testing.assert_allclose(predictions["score"], run.predictions["score"], atol=1e-5)
