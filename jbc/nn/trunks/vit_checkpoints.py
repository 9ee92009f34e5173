"""Infer a ViT's hyperparameters and read the ViT's tensors from a timm or transformers checkpoint.

Tensor names from transformers are first mapped to timm's. The tensor shapes then determine most
hyperparameters, and the config determines the rest.
"""

import math
import re
from typing import Any

from jbc.nn.checkpoint import Checkpoint
from jbc.nn.weights import Shapes, VariablePath, Variables

_TRANSFORMERS_TO_TIMM = (
    (r"^(vit|dinov2|dinov2_with_registers)\.", ""),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.", ""),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"attention\.(?:attention\.)?(q|k|v)(?:uery|ey|alue|_proj)\.", r"attn.\1."),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out|mlp\.down_proj", "mlp.fc2"),
    (r"mlp\.gate_proj", "mlp.fc1_g"),
    (r"mlp\.up_proj", "mlp.fc1_x"),
)
_FLAX_TO_TIMM = (
    (r"^embed\.class_token", "cls_token"),
    (r"^embed\.registers", "reg_token"),
    (r"^embed\.positions", "pos_embed"),
    (r"\.(qkv|proj)\.", r".attn.\1."),
    (r"^embed\.patches", "patch_embed.proj"),
    (r"\.(fc\d)\.", r".mlp.\1."),
    (r"gain(\d)", r"ls\1.gamma"),
    (r"(kernel|scale)$", "weight"),
)
# The names of the separate tensors in which some checkpoints store each fused projection.
_UNFUSED_NAMES = {"qkv": ("q", "k", "v"), "fc1": ("fc1_g", "fc1_x")}
# Task heads and the mask token of pretraining are not read.
_UNUSED_TENSOR_PATTERN = r"^(head|classifier|pooler|decoder)\.|^mask_token$"
_TIMM_ARCHITECTURE_PATTERN = re.compile(
    r"(?:vit|deit3?|flexivit)_(?P<size>[a-z]+)(?:_patch\d+)?(?:_reg\d+)?"
    r"(?:_\d+|(?P<dinov2>_dinov2))?"
)
# The width and head count for each size in a timm name, since configs rarely list the head count.
_TIMM_SIZES = {
    "tiny": (192, 3),
    "small": (384, 6),
    "medium": (512, 8),
    "base": (768, 12),
    "large": (1024, 16),
    "huge": (1280, 16),
    "giant": (1408, 16),
    "gigantic": (1664, 16),
}
_DINOV2_GIANT_SIZE = (1536, 24)
_DEFAULT_HEAD_WIDTH = 64
# These arguments of timm are either evident from the tensors or have no effect on the tokens.
_IGNORED_TIMM_ARGUMENTS = re.compile(
    r"img_size|patch_size|in_chans|embed_dim|depth|num_heads|mlp_ratio|init_values|reg_tokens"
    r"|no_embed_class|class_token|(qkv|proj)_bias|qk_norm|(pre|final|fc)_norm|scale_(attn|mlp)_norm"
    r"|num_classes|global_pool|pool_include_prefix|dynamic_img_(size|pad)|\w*drop\w*_rate"
    r"|weight_init|fix_init"
)
# Whether each supported `model_type` of transformers antialiases its position embedding.
_ANTIALIAS_BY_MODEL_TYPE = {"vit": False, "dinov2": False, "dinov2_with_registers": True}


def infer_trunk_fields(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the `VitTrunk` fields for `checkpoint`, or None for an unsupported architecture."""
    timm_match = None
    if checkpoint.is_timm_format:
        timm_match = _TIMM_ARCHITECTURE_PATTERN.fullmatch(checkpoint.architecture)
    is_timm_vit = timm_match is not None and timm_match["size"] in _TIMM_SIZES
    if not is_timm_vit and checkpoint.architecture not in _ANTIALIAS_BY_MODEL_TYPE:
        return None
    shapes = checkpoint.get_shapes(_TRANSFORMERS_TO_TIMM)
    for name in ("patch_embed.proj.weight", "pos_embed", "blocks.0.mlp.fc2.weight"):
        if name not in shapes:
            raise checkpoint.build_missing_tensor_error("ViT", name)
    width, _, patch, _ = shapes["patch_embed.proj.weight"]
    hidden = shapes["blocks.0.mlp.fc2.weight"][1]
    registers = shapes.get("reg_token", (1, 0))[1]
    swiglu = shapes.get("blocks.0.mlp.fc1.weight") != (hidden, width)
    if timm_match:
        config_fields, image_size = _parse_timm_config(checkpoint, timm_match, width, swiglu)
    else:
        config_fields, image_size = _parse_transformers_config(checkpoint, swiglu)
    position_grid, positioned_tokens = _infer_position_layout(
        checkpoint, shapes["pos_embed"][1], registers, image_size, patch
    )
    return config_fields | {
        "width": width,
        "depth": len({name.split(".")[1] for name in shapes if name.startswith("blocks.")}),
        "hidden": hidden,
        "patch": patch,
        "registers": registers,
        "layer_scale": "blocks.0.ls1.gamma" in shapes,
        "swiglu": swiglu,
        "position_grid": position_grid,
        "positioned_tokens": positioned_tokens,
    }


def _parse_timm_config(
    checkpoint: Checkpoint, architecture_match: re.Match[str], width: int, swiglu: bool
) -> tuple[dict[str, Any], Any]:
    """Return the `VitTrunk` fields and the image size in the timm config of `checkpoint`."""
    config = checkpoint.config
    arguments = config.get("model_args") or {}
    settings = {
        key: value for key, value in arguments.items() if not _IGNORED_TIMM_ARGUMENTS.fullmatch(key)
    }
    checkpoint.require_settings(
        settings, {"act_layer": "silu" if swiglu else "gelu", "pos_embed": "learn"}
    )
    nominal_width, heads = _TIMM_SIZES[architecture_match["size"]]
    if architecture_match["size"] == "giant" and architecture_match["dinov2"]:
        nominal_width, heads = _DINOV2_GIANT_SIZE
    if width != arguments.get("embed_dim", nominal_width):
        # Some models, such as UNI2, override the architecture only in the code on the model card.
        heads = width // _DEFAULT_HEAD_WIDTH if width % _DEFAULT_HEAD_WIDTH == 0 else 0
    image_size = (
        arguments.get("img_size")
        or config.get("pretrained_cfg", config).get("input_size", [0])[-2:]
    )
    return {"heads": arguments.get("num_heads", heads), "antialias": True}, image_size


def _parse_transformers_config(checkpoint: Checkpoint, swiglu: bool) -> tuple[dict[str, Any], Any]:
    """Return the `VitTrunk` fields and image size in the transformers config of `checkpoint`."""
    config, model_type = checkpoint.config, checkpoint.architecture
    # `auto_map` selects custom model code in the repository, whose computation is unknown.
    supported: dict[str, Any] = {"auto_map": None}
    if not swiglu:
        supported["hidden_act"] = "gelu"
    checkpoint.require_settings({key: config[key] for key in supported if key in config}, supported)
    fields = {
        "heads": config.get("num_attention_heads", 12),
        "epsilon": float(config.get("layer_norm_eps", 1e-12 if model_type == "vit" else 1e-6)),
        "antialias": _ANTIALIAS_BY_MODEL_TYPE[model_type],
    }
    return fields, config.get("image_size", 224)


def _infer_position_layout(
    checkpoint: Checkpoint, position_count: int, registers: int, image_size: Any, patch: int
) -> tuple[tuple[int, int], int]:
    """Return the patch grid (rows, columns) and prefix token count of the position embedding.

    The embedding has `position_count` rows: one for each prefix token and each patch.
    """
    lengths = image_size if isinstance(image_size, list) else [image_size]
    config_grid = lengths[0] // patch, lengths[-1] // patch
    # The config's size may be the recommended inference size rather than the training size.
    square_grid = math.isqrt(position_count), math.isqrt(position_count)
    for grid in (config_grid, square_grid):
        prefix_count = position_count - math.prod(grid)
        if prefix_count in (0, 1, 1 + registers):
            return grid, prefix_count
    reason = (
        f"the {position_count} position embeddings form neither a square grid nor the config's "
        f"{config_grid[0]}×{config_grid[1]} grid"
    )
    raise checkpoint.build_mismatch_error("ViT", reason, code="invalid_position_embedding")


def read_variables(checkpoint: Checkpoint, shapes: Shapes, architecture: str) -> Variables:
    """Return the ViT variables of `shapes` in `checkpoint`. Error messages name `architecture`."""
    stored_shapes = checkpoint.get_shapes(_TRANSFORMERS_TO_TIMM)

    def get_tensor_names(path: VariablePath) -> list[str]:
        name = _get_timm_name(path)
        if name not in stored_shapes:
            for fused, components in _UNFUSED_NAMES.items():
                names = [name.replace(f".{fused}.", f".{component}.") for component in components]
                if names[0] in stored_shapes:
                    return names
        return [name]

    return checkpoint.read(
        shapes,
        architecture=architecture,
        renames=_TRANSFORMERS_TO_TIMM,
        get_tensor_names=get_tensor_names,
        unused_pattern=_UNUSED_TENSOR_PATTERN,
    )


def _get_timm_name(path: VariablePath) -> str:
    """Return timm's tensor name for the variable at `path`.

    For example, params/block1/qkv/kernel maps to blocks.0.attn.qkv.weight.
    """
    name = ".".join(path[1:])
    for pattern, replacement in _FLAX_TO_TIMM:
        name = re.sub(pattern, replacement, name)
    return re.sub(r"^block(\d+)", lambda match: f"blocks.{int(match[1]) - 1}", name)
