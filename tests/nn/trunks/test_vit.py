"""ViT outputs compared with PyTorch's, and the validation of ViT checkpoints."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import softmax

from jbc.nn import precision, transformer
from jbc.nn.checkpoint import locate_checkpoint
from jbc.nn.trunks import TRUNKS, VitTrunk, open_trunk
from tests.assertions import raises_input_error
from tests.nn.helpers import jit_without_optimisation, load_or_skip
from tools.generators.vit_reference import CHANNEL_STRIDE, generate_image

KEY = jax.random.key(0)
CASES = [
    "uni2",
    "virchow2",
    "h-optimus",
    "timm-unpacked",
    "phikon",
    "phikon-v2",
    "midnight",
    "rad-dino",
    "vit-classifier",
    "registers",
]


@pytest.mark.parametrize("case", CASES)
def test_vit_outputs_match_pytorch(case, save_vit, vit_reference):
    loaded = open_trunk(str(save_vit(case)), "imagenet", KEY)
    trunk = replace(loaded.trunk, blocks=(1, 2))
    grids, token = jit_without_optimisation(trunk.build_module().apply)(
        loaded.variables, generate_image(trunk.patch)
    )
    patches = np.reshape(grids, (2, -1, trunk.width))[..., ::CHANNEL_STRIDE]
    np.testing.assert_allclose(patches, vit_reference[f"{case}_grids"], rtol=0, atol=3e-5)
    np.testing.assert_allclose(token, vit_reference[f"{case}_token"], rtol=0, atol=3e-5)


@pytest.mark.parametrize(
    ("architecture", "width", "heads"),
    [
        ("vit_giant_patch14_224", 1536, 24),  # UNI2, whose config names a narrower model.
        ("vit_giant_patch14_224", 1408, 16),
        ("vit_huge_patch14_224", 1280, 16),  # Virchow.
        ("vit_giant_patch14_reg4_dinov2", 1536, 24),  # H-optimus.
    ],
)
def test_from_checkpoint_infers_head_count_of_large_timm_models(
    save_vit, architecture, width, heads
):
    tensors = {"patch_embed.proj.weight": np.zeros((width, 3, 14, 14), np.float16)}
    directory = save_vit("h-optimus", {"architecture": architecture, "model_args": {}}, tensors)
    assert VitTrunk.from_checkpoint(locate_checkpoint(directory)).heads == heads


def test_published_dinov2_matches_pytorch_and_registry(vit_reference):
    loaded = load_or_skip(open_trunk, "dinov2-small", "imagenet", KEY)
    inferred_trunk = VitTrunk.from_checkpoint(locate_checkpoint(loaded.source))
    assert inferred_trunk == replace(loaded.trunk, published=None)
    token = loaded.trunk.build_inference_function(loaded.variables)(generate_image(14)).token
    np.testing.assert_allclose(token, vit_reference["dinov2-small_token"], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "tensor", "code", "expected_value"),
    [
        ("blocks.0.attn.q_norm.weight", np.ones(64), "unexpected_tensor", "q_norm"),
        ("norm_pre.weight", np.ones(128), "unexpected_tensor", "norm_pre"),
        ("blocks.1.ls2.gamma", None, "missing_tensor", "blocks.1.ls2.gamma"),
        ("pos_embed", None, "missing_tensor", "pos_embed"),
        ("pos_embed", np.ones((1, 250, 128)), "invalid_position_embedding", " 250 "),
        ("norm.bias", np.ones(128, np.int8), "quantised_checkpoint", "int8"),
    ],
)
def test_open_trunk_rejects_unsupported_tensors(save_vit, name, tensor, code, expected_value):
    with raises_input_error(code, expected_value):
        open_trunk(str(save_vit("uni2", tensors={name: tensor})), "imagenet", KEY)


@pytest.mark.parametrize(
    ("case", "key", "architecture"),
    [
        ("uni2", "architecture", "vit_base_patch16_rope_ape_224"),
        ("uni2", "architecture", "vit_base_patch16_clip_quickgelu_224"),
        ("phikon", "model_type", "dinov3_vit"),
    ],
)
def test_open_trunk_rejects_unsupported_architecture(save_vit, case, key, architecture):
    with raises_input_error("unsupported_architecture", architecture):
        open_trunk(str(save_vit(case, {key: architecture})), "imagenet", KEY)


@pytest.mark.parametrize(
    ("case", "config", "setting"),
    [
        ("uni2", {"model_args": {"norm_layer": "rmsnorm"}}, "norm_layer=rmsnorm"),
        ("uni2", {"model_args": {"act_layer": "relu"}}, "act_layer=relu"),
        ("phikon", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act=gelu_pytorch_tanh"),
        ("phikon", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
    ],
)
def test_open_trunk_rejects_unsupported_setting(save_vit, case, config, setting):
    with raises_input_error("unsupported_checkpoint_setting", setting):
        open_trunk(str(save_vit(case, config)), "imagenet", KEY)


@pytest.mark.parametrize(
    ("case", "config", "code", "expected_values"),
    [
        ("uni2", {"model_args": [1]}, "malformed_checkpoint_config", []),
        ("uni2", {"pretrained_cfg": {}}, "missing_checkpoint_normalisation", ['"mean"', '"std"']),
        (
            "uni2",
            {"pretrained_cfg": {"mean": 0, "std": [1, 0, 1]}},
            "invalid_checkpoint_normalisation",
            ["std=[1, 0, 1]"],
        ),
        ("phikon", {"num_attention_heads": 5}, "invalid_vit_heads", ["heads=5"]),
        ("phikon", {"num_attention_heads": "many"}, "malformed_checkpoint_config", []),
    ],
)
def test_open_trunk_rejects_invalid_config(save_vit, case, config, code, expected_values):
    with raises_input_error(code, *expected_values):
        open_trunk(str(save_vit(case, config)), "imagenet", KEY)


@pytest.mark.parametrize(
    ("settings", "mean", "std"),
    [
        ({"image_mean": 0.5, "image_std": 0.25}, 0.5, 0.25),
        ({"do_normalize": False}, 0, 1),
        ({"do_rescale": False, "image_mean": [51] * 3, "image_std": [102] * 3}, 0.2, 0.4),
        ({"rescale_factor": 2 / 255, "image_mean": 1, "image_std": 1}, 0.5, 0.5),
    ],
)
def test_transformers_normalisation_is_rescaled_to_unit_range(save_vit, settings, mean, std):
    directory = save_vit("phikon")
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    trunk = VitTrunk.from_checkpoint(locate_checkpoint(directory))
    assert trunk.mean + trunk.std == pytest.approx((mean,) * 3 + (std,) * 3)


@pytest.mark.parametrize("name", ["dinov2-small", "resnet18"])
def test_registered_trunk_rejects_checkpoint_of_other_architecture(save_vit, name):
    with raises_input_error("architecture_mismatch", TRUNKS[name].architecture):
        open_trunk(name, save_vit("rad-dino"), KEY)


@pytest.mark.parametrize("blocks", [(0,), (13,), (12, 9), (9, 9)])
def test_vit_trunk_rejects_invalid_blocks(blocks):
    with raises_input_error("invalid_vit_blocks", f"blocks={list(blocks)}", 12):
        replace(TRUNKS["dinov2-small"], blocks=blocks)


def test_bfloat16_inference_differs_slightly_from_float32(save_vit):
    loaded = open_trunk(str(save_vit("midnight")), "imagenet", KEY)
    pixels = np.random.default_rng(0).integers(256, size=(2, 28, 28, 3), dtype=np.uint8)
    float32_token, bfloat16_token = (
        loaded.trunk.build_inference_function(loaded.variables, dtype=dtype)(pixels).token
        for dtype in ("float32", "bfloat16")
    )
    assert bfloat16_token.dtype == np.float32
    assert 1e-4 < np.abs(bfloat16_token - float32_token).max() < 0.03


@pytest.mark.parametrize(
    ("platform", "capabilities", "expected"),
    [
        ("cpu", "avx2 avx512f", False),
        ("cpu", "avx512f avx512_bf16", True),
        ("gpu", "7.5", False),
        ("gpu", "10.0", True),
        ("tpu", "", True),
    ],
)
def test_get_fastest_dtype_selects_bfloat16_on_supporting_devices(
    monkeypatch, platform, capabilities, expected
):
    monkeypatch.setattr(precision, "_read_cpu_flags", capabilities.split)
    device = SimpleNamespace(platform=platform, compute_capability=capabilities)
    for name in ("dinov2-small", "resnet18"):
        assert (TRUNKS[name].get_fastest_dtype(device) == "bfloat16") == expected
    assert TRUNKS["ga-cnn"].get_fastest_dtype(device) == "float32"


def test_chunked_attention_matches_full_attention(monkeypatch):
    monkeypatch.setattr(transformer, "_MAX_QUERIES_PER_CHUNK", 4)
    queries, keys, values = np.random.default_rng(0).standard_normal((3, 6, 10, 4), "f")
    expected = softmax(queries @ keys.mT / 2, axis=-1) @ values
    np.testing.assert_allclose(
        jit_without_optimisation(transformer.attend)(queries, keys, values), expected, atol=1e-5
    )
