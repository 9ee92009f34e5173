"""Store the checkpoints and outputs of timm and transformers, so that the tests need neither.

    python -m tools.generators.vit_reference

Each case is a small random model with the architecture options of a published one.
tests/nn/vit_reference.npz holds its JSON files, tensor names and shapes, and outputs. The tests
regenerate the checkpoint and the image with the two seeded functions below. The file also holds one
class token of the pretrained DINOv2.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from tools.generators.resnet_reference import generate_weights

REFERENCE = Path(__file__).parents[2] / "tests/nn/vit_reference.npz"
# The stride at which output channels are stored.
CHANNEL_STRIDE = 8

_MEAN, _STD = [0.7, 0.58, 0.6], [0.21, 0.23, 0.18]
_SMALL = {"embed_dim": 32, "num_heads": 2, "depth": 2}
_SCALED = {"init_values": 1e-5}
# The architecture, the arguments that its config holds, and those that only its card gives.
_TIMM: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "uni2": (
        "vit_giant_patch14_224",
        {},
        {"embed_dim": 128, "num_heads": 2, "depth": 2, "mlp_ratio": 5.33334, "reg_tokens": 8}
        | {"no_embed_class": True, "mlp_layer": "SwiGLUPacked", **_SCALED},
    ),
    "virchow2": (
        "vit_huge_patch14_224",
        {"embed_dim": 80, "depth": 2, "mlp_ratio": 5.3, "reg_tokens": 4, "global_pool": ""}
        | _SCALED,
        {"mlp_layer": "SwiGLUPacked"},
    ),
    "h-optimus": ("vit_giant_patch14_reg4_dinov2", _SMALL | {"img_size": 224}, {}),
    "timm-unpacked": (
        "vit_small_patch16_224",
        _SMALL | {"img_size": [64, 96]},
        {"mlp_layer": "SwiGLU"},
    ),
}
# The class, its config, and whether it is saved under the names of transformers 4.
_TRANSFORMERS: dict[str, tuple[str, dict[str, Any], bool]] = {
    "phikon": ("ViTModel", {"intermediate_size": 64}, True),
    "phikon-v2": ("Dinov2Model", {"patch_size": 16}, True),
    "midnight": ("Dinov2Model", {"use_swiglu_ffn": True, "image_size": 518}, True),
    "rad-dino": ("Dinov2Model", {"image_size": 518}, True),
    "vit-classifier": (
        "ViTForImageClassification",
        {"intermediate_size": 64, "layer_norm_eps": 0.01},
        False,
    ),
    "registers": ("Dinov2WithRegistersModel", {"use_swiglu_ffn": True}, False),
}
CASES = [*_TIMM, *_TRANSFORMERS]


def generate_image(patch: int) -> np.ndarray:
    """Return an image of 3×17 patches, which forces interpolation of the position embeddings."""
    return np.random.RandomState(0).random_sample((1, 3 * patch, 17 * patch, 3)).astype(np.float32)


def write_checkpoint(directory: Path, saved: dict[str, Any]) -> Path:
    """Write the JSON files of `saved`, and seeded weights of its shapes, into `directory`."""
    weights = generate_weights(saved["shapes"])
    # Scale tokens and position embeddings like the patch embeddings, so that errors in them are
    # visible.
    weights = {k: v / v.std() if v.ndim == 3 else v for k, v in weights.items()}
    directory.mkdir(parents=True, exist_ok=True)
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    for name, content in saved["files"].items():
        (directory / name).write_text(json.dumps(content))
    return directory


def _replace_weights(directory: Path) -> dict[str, Any]:
    shapes = {
        name: tensor.shape for name, tensor in load_file(directory / "model.safetensors").items()
    }
    files = {file.name: json.loads(file.read_text()) for file in sorted(directory.glob("*.json"))}
    saved = {"shapes": dict(sorted(shapes.items())), "files": files}
    write_checkpoint(directory, saved)
    return saved


def _make_torch_image(patch: int, mean: Any = _MEAN, std: Any = _STD) -> Any:
    import torch

    return torch.tensor((generate_image(patch) - mean) / std).float().permute(0, 3, 1, 2)


def _run_timm(case: str, directory: Path) -> tuple[dict[str, Any], Any, Any]:
    import timm
    import torch
    from timm.models._hub import save_for_hf

    name, config_arguments, card_arguments = _TIMM[case]
    layer = card_arguments.get("mlp_layer")
    if layer:
        card_arguments = card_arguments | {
            "mlp_layer": getattr(timm.layers, layer),
            "act_layer": torch.nn.SiLU,
        }
    model = timm.create_model(
        name, dynamic_img_size=True, **config_arguments, **card_arguments
    ).eval()
    # timm would write every argument into the config, which the published configs do not.
    export_model = timm.create_model(name, **_SMALL | config_arguments)
    export_model.pretrained_cfg.update(mean=_MEAN, std=_STD)
    export_model.state_dict = model.state_dict
    save_for_hf(export_model, directory, safe_serialization=True)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"model_args": config_arguments}))
    saved = _replace_weights(directory)
    timm.models.load_checkpoint(model, directory / "model.safetensors")
    x = _make_torch_image(model.patch_embed.patch_size[0])
    last, grids = model.forward_intermediates(x, norm=True, output_fmt="NLC")
    return saved, grids, last[:, 0]


def _run_transformers(case: str, directory: Path) -> tuple[dict[str, Any], Any, Any]:
    import transformers

    name, settings, old_names = _TRANSFORMERS[case]
    model_class = getattr(transformers, name)
    small = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
    model_class(model_class.config_class(**small, **settings)).save_pretrained(
        directory, save_original_format=old_names
    )
    transformers.ViTImageProcessor(image_mean=_MEAN, image_std=_STD).save_pretrained(directory)
    saved = _replace_weights(directory)
    model = model_class.from_pretrained(directory).eval().base_model
    forward_options = {"interpolate_pos_encoding": True} if name.startswith("ViT") else {}
    outputs = model(
        _make_torch_image(model.config.patch_size), output_hidden_states=True, **forward_options
    )
    first = 1 + getattr(model.config, "num_register_tokens", 0)
    tokens = model.layernorm(outputs.hidden_states[1]), outputs.last_hidden_state
    return saved, [tensor[:, first:] for tensor in tokens], tokens[-1][:, 0]


def main() -> None:
    import torch
    from transformers import AutoImageProcessor, AutoModel

    torch.set_grad_enabled(False)
    model, processor = (
        model_class.from_pretrained("facebook/dinov2-small")
        for model_class in (AutoModel, AutoImageProcessor)
    )
    token = model(_make_torch_image(14, processor.image_mean, processor.image_std)).pooler_output
    stored = {"dinov2-small_token": token.numpy()}
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory:
            run_model = _run_timm if case in _TIMM else _run_transformers
            saved, grids, token = run_model(case, Path(directory))
        stored[case] = np.array(json.dumps(saved).encode())
        stored[f"{case}_grids"] = torch.cat(grids).numpy()[..., ::CHANNEL_STRIDE]
        stored[f"{case}_token"] = token.numpy()
    np.savez_compressed(REFERENCE, allow_pickle=False, **stored)


if __name__ == "__main__":
    main()
