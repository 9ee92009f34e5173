"""Loading and random initialisation of ResNet weights."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub as hub
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from huggingface_hub import constants
from safetensors.numpy import save_file

from jbc.nn import load_trunk
from jbc.nn.blocks import BottleneckBlock
from jbc.nn.trunks import open_trunk
from jbc.nn.weights import draw_random_variables
from tests.assertions import raises_input_error

KEY = jax.random.key(0)
TORCH_SHAPES = json.loads(
    np.load(Path(__file__).parent / "resnet_reference.npz")["shapes18"].item()
)


def save_resnet18(file, dtype=np.float16, **changes):
    """Write a ResNet-18 checkpoint of constant 2 with `changes`, where None omits a tensor."""
    tensors = {name: np.full(shape, 2, dtype) for name, shape in TORCH_SHAPES.items()} | changes
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
    return file


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty hub cache directory, with the client in offline mode."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_load_trunk_converts_headless_half_precision_file_to_float32(tmp_path, dtype):
    file = save_resnet18(tmp_path / "own.safetensors", dtype, **{"fc.weight": None})
    variables = load_trunk("resnet18", str(file), KEY)
    assert set(variables) == {"params", "batch_stats"}
    for leaf in jax.tree.leaves(variables):
        assert leaf.dtype == np.float32
        assert (np.asarray(leaf) == 2).all()


def test_load_trunk_reads_cached_weights_without_request(hub_cache, monkeypatch):
    repository_directory = "models--timm--resnet18.a1_in1k"
    save_resnet18(hub_cache / repository_directory / "snapshots" / ("0" * 40) / "model.safetensors")
    (hub_cache / repository_directory / "refs").mkdir()
    (hub_cache / repository_directory / "refs/main").write_text("0" * 40)
    for request in ("get_hf_file_metadata", "hf_hub_download"):
        monkeypatch.setattr(hub, request, lambda *_, **__: pytest.fail("Unexpected hub request."))
    variables = load_trunk("resnet18", "imagenet", KEY)
    assert variables["batch_stats"]["stem"]["norm"]["var"][0] == 2


def test_offline_download_error_lists_alternatives(hub_cache):
    alternatives = "hf download timm/resnet34.a1_in1k", "weights=DIRECTORY", "weights=random"
    with raises_input_error("hub_download_failed", *alternatives):
        load_trunk("resnet34", "imagenet", KEY)


def test_unreachable_hub_fails_without_retries_or_stderr_output(tmp_path):
    script = """
from jbc.errors import InputError
from jbc.nn import load_trunk
try:
    load_trunk("resnet18", "imagenet", None)
except InputError as error:
    print(error)
"""
    with socket.socket() as closed_port:  # Bound but not listening, so it refuses connections.
        closed_port.bind(("127.0.0.1", 0))
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed_port.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "no_proxy": "127.0.0.1",
        }
        process = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True
        )
    assert "ConnectError" in process.stdout
    assert "network.weights=DIRECTORY" in process.stdout
    assert process.stderr == ""  # The client logs each retry to stderr.


@pytest.mark.parametrize("weights", ["hf:", "hf:a/b/c"])
def test_load_trunk_rejects_malformed_repository_name(hub_cache, weights):
    with raises_input_error("invalid_repository_name", weights):
        load_trunk("resnet18", weights, KEY)


@pytest.mark.parametrize("name", ["absent", "."])
def test_load_trunk_rejects_missing_or_empty_directory(tmp_path, name):
    with raises_input_error("checkpoint_not_found", tmp_path / name, "model.safetensors"):
        load_trunk("resnet18", tmp_path / name, KEY)


@pytest.mark.parametrize("size", [0, 20, 100_000])
def test_load_trunk_rejects_truncated_file(tmp_path, size):
    file = tmp_path / "model.safetensors"
    save_file({"conv1.weight": np.zeros(100_000)}, file)
    os.truncate(file, size)
    with raises_input_error("corrupt_safetensors", file):
        load_trunk("resnet18", tmp_path, KEY)


@pytest.mark.parametrize(
    ("name", "changes", "code", "expected_values"),
    [
        ("resnet34", {}, "missing_tensor", ["resnet34", "layer1.2"]),
        ("resnet50", {}, "missing_tensor", ["resnet50"]),
        ("resnet18", {"layer1.2.bn1.bias": np.ones(64)}, "unexpected_tensor", []),
        ("resnet18", {"conv1.weight": np.ones((64, 1, 7, 7))}, "tensor_shape_mismatch", []),
        ("resnet18", {"bn1.bias": np.full(64, np.nan)}, "non_finite_tensor", []),
    ],
)
def test_load_trunk_rejects_incompatible_tensors(tmp_path, name, changes, code, expected_values):
    file = save_resnet18(tmp_path / "model.safetensors", **changes)
    with raises_input_error(code, *expected_values, *changes):
        load_trunk(name, file, KEY)


def test_open_trunk_reads_resnet_depth_and_normalisation_from_config(tmp_path):
    normalisation = {"mean": [0.5, 0.6, 0.7], "std": [0.1, 0.2, 0.3]}
    save_resnet18(tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": normalisation}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for arguments in [("resnet18", tmp_path), (str(tmp_path), "imagenet")]:
        trunk = open_trunk(*arguments, KEY).trunk
        assert (trunk.depth, trunk.mean, trunk.std) == (18, (0.5, 0.6, 0.7), (0.1, 0.2, 0.3))


@pytest.mark.parametrize(
    ("config", "code", "expected_value"),
    [
        ({"architecture": "resnetblur18"}, "architecture_mismatch", "resnetblur18"),
        ({"architecture": "resnet34", "mean": 0, "std": 1}, "architecture_mismatch", "resnet34"),
        (
            {"architecture": "resnet18", "model_args": {"output_stride": 8}},
            "unsupported_checkpoint_setting",
            "output_stride=8",
        ),
        (
            {"model_type": "resnet", "downsample_in_first_stage": True},
            "unsupported_checkpoint_setting",
            "downsample_in_first_stage",
        ),
    ],
)
def test_load_trunk_rejects_config_of_other_variant(tmp_path, config, code, expected_value):
    save_file({"conv1.weight": np.zeros(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with raises_input_error(code, expected_value):
        load_trunk("resnet18", tmp_path, KEY)


@pytest.mark.parametrize(
    ("name", "code", "expected_value"),
    [("cascaded", "no_pretrained_weights", "weights=random"), ("vgg", "unknown_trunk", "'vgg'")],
)
def test_load_trunk_rejects_trunk_without_pretrained_weights(name, code, expected_value):
    with raises_input_error(code, expected_value):
        load_trunk(name, "imagenet", KEY)


def test_random_weights_are_determined_by_key():
    first, repeated, other = (
        load_trunk("cascaded", "random", jax.random.key(seed))["params"]["stem"]["conv"]["kernel"]
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_draw_random_variables_matches_flax_initialiser_distributions():
    init = jax.jit(BottleneckBlock(64).init)
    expected = flatten_dict(init(jax.random.key(0, impl="rbg"), np.zeros((1, 1, 1, 64), "f")))
    actual = flatten_dict(
        draw_random_variables({path: leaf.shape for path, leaf in expected.items()}, KEY)
    )
    for path, leaf in jax.device_get(expected).items():
        assert actual[path].mean() == pytest.approx(leaf.mean(), abs=0.02)
        assert actual[path].std() == pytest.approx(leaf.std(), rel=0.05)
