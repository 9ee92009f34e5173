"""Loading of local checkpoints: shards, invalid files and trunk names."""

import json
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jbc.nn.trunks import LoadedTrunk, open_trunk, validate_trunk_name
from jbc.nn.weights import hash_weights
from tests.assertions import raises_input_error

KEY = jax.random.key(0)
INDEX_FILE = "model.safetensors.index.json"


def shard_checkpoint(directory, dtype=np.float32):
    """Replace the weights file in `directory` by three shards of `dtype` and their index."""
    weights_file = directory / "model.safetensors"
    tensors, weight_map = load_file(weights_file), {}
    for index in range(3):
        shard = {name: tensors[name].astype(dtype) for name in sorted(tensors)[index::3]}
        file_name = f"model-{index}.safetensors"
        save_file(shard, directory / file_name)
        weight_map |= dict.fromkeys(shard, file_name)
    weights_file.unlink()
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jax.numpy.bfloat16])
def test_sharded_checkpoint_of_any_float_dtype_matches_single_file(save_vit, dtype):
    directory = save_vit("phikon")
    unsharded = open_trunk(str(directory), "imagenet", KEY)
    shard_checkpoint(directory, dtype)
    sharded = open_trunk(str(directory), "imagenet", KEY)
    rounded = jax.tree.map(
        lambda leaf: np.asarray(leaf).astype(dtype).astype(np.float32), unsharded.variables
    )
    assert sharded.trunk == unsharded.trunk
    assert sharded.hash == hash_weights(rounded)
    assert hash_weights(unsharded.trunk.load_variables(sharded.source, KEY)) == sharded.hash


@pytest.mark.parametrize(
    ("file_name", "content", "code", "expected_values"),
    [
        ("model-1.safetensors", None, "missing_checkpoint_shard", ["model-1.safetensors"]),
        (
            INDEX_FILE,
            '{"weight_map": {"a": "../phikon/config.json"}}',
            "missing_checkpoint_shard",
            ["../phikon/config.json"],
        ),
        (INDEX_FILE, "{}", "invalid_shard_index", [INDEX_FILE, "weight_map"]),
        ("config.json", None, "missing_checkpoint_config", ["config.json"]),
        ("config.json", "{", "invalid_checkpoint_json", ["config.json"]),
        ("config.json", "3", "invalid_checkpoint_json", ["config.json"]),
        (
            "preprocessor_config.json",
            None,
            "missing_checkpoint_normalisation",
            ["image_mean", "preprocessor_config.json"],
        ),
    ],
)
def test_open_trunk_reports_missing_or_corrupt_file(
    save_vit, file_name, content, code, expected_values
):
    directory = save_vit("phikon")
    shard_checkpoint(directory)
    (directory / file_name).unlink()
    if content:
        (directory / file_name).write_text(content)
    with raises_input_error(code, *expected_values):
        open_trunk(str(directory), "imagenet", KEY)


@pytest.mark.parametrize("relative_path", ["my model", "my model/pytorch_model.bin"])
def test_open_trunk_rejects_pickle_with_conversion_command(tmp_path, relative_path):
    directory = tmp_path / "my model"
    directory.mkdir()
    pickle_file = directory / "pytorch_model.bin"
    pickle_file.write_bytes(b"PK")
    with raises_input_error("pickled_checkpoint", pickle_file) as exception_info:
        open_trunk(str(tmp_path / relative_path), "imagenet", KEY)
    _, _, script, *arguments = shlex.split(str(exception_info.value).splitlines()[-1])
    assert "save_file" in compile(script, "", "exec").co_names
    assert arguments == [str(pickle_file), str(directory / "model.safetensors")]


def test_checkpoint_trunk_accepts_random_weights_but_not_second_checkpoint(save_vit):
    directory = str(save_vit("phikon"))
    pretrained = open_trunk(directory, "imagenet", KEY)
    untrained = open_trunk(directory, "random", KEY)
    assert pretrained.trunk == untrained.trunk
    assert pretrained.hash != untrained.hash
    with raises_input_error("conflicting_checkpoints", directory, "network.weights=hf:lab/other"):
        open_trunk(directory, "hf:lab/other", KEY)


def test_validated_directory_name_remains_valid_after_directory_is_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tissue").mkdir()
    stored_name = validate_trunk_name("tissue")
    Path("tissue").rmdir()
    assert validate_trunk_name(stored_name) == stored_name


def test_validate_trunk_name_suggests_closest_name():
    with raises_input_error("unknown_trunk", "'dinov2_small'", "'dinov2-small'"):
        validate_trunk_name("dinov2_small")


def test_large_pretrained_weights_are_stored_by_reference():
    vit_base, vit_large = (
        {"all": np.broadcast_to(np.float32(0), millions * 10**6)} for millions in (87, 300)
    )
    assert not LoadedTrunk(None, vit_base, "hf:a/b@c").is_stored_by_reference
    assert LoadedTrunk(None, vit_large, "hf:a/b@c").is_stored_by_reference
    assert not LoadedTrunk(None, vit_large, "random").is_stored_by_reference
