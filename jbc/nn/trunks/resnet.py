"""ResNet-18, 34, 50 and 152 (He et al. 2016), loaded from timm, torchvision or transformers."""

import re
from dataclasses import dataclass
from typing import Self

import flax.linen as nn
import jax

from jbc.errors import InputError
from jbc.nn.blocks import LAST_LAYER, BasicBlock, BottleneckBlock
from jbc.nn.checkpoint import Checkpoint
from jbc.nn.trunks.residual import STAGES, ResidualTrunk, Stages, apply_optional_head, apply_stem
from jbc.nn.weights import VariablePath, Variables, infer_variable_shapes

# The block class and the number of blocks in each stage, by depth.
_LAYOUTS: dict[int, tuple[type[BasicBlock | BottleneckBlock], tuple[int, ...]]] = {
    18: (BasicBlock, (2, 2, 2, 2)),
    34: (BasicBlock, (3, 4, 6, 3)),
    50: (BottleneckBlock, (3, 4, 6, 3)),
    152: (BottleneckBlock, (3, 8, 36, 3)),
}
# Substitutions from the tensor names of the transformers library, which numbers stages and layers
# from 0, to those of timm, which numbers them from 1.
_TRANSFORMERS_TO_TIMM = (
    (r"^resnet\.", ""),
    (r"^classifier\.1\.", "fc."),
    (r"^embedder\.embedder\.", "layer.0."),
    *((rf"^encoder\.stages\.{stage}\.layers", f"layer{stage + 1}") for stage in STAGES),
    *((rf"layer\.{layer}\.convolution", f"conv{layer + 1}") for layer in range(3)),
    *((rf"layer\.{layer}\.normalization", f"bn{layer + 1}") for layer in range(3)),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
)
# These arguments of timm do not affect the stages' outputs.
_IGNORED_TIMM_ARGUMENTS = re.compile(r"num_classes|global_pool|drop\w*_rate|zero_init_last")
_SUPPORTED_TIMM_SETTINGS = {"in_chans": 3, "output_stride": 32, "act_layer": "relu"}
_SUPPORTED_TRANSFORMERS_SETTINGS = {
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
    "hidden_act": "relu",
    "auto_map": None,
}
_TORCH_LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


class ResNet(nn.Module):
    """The standard residual network, for NHWC images of any size.

    Args:
        depth: The number of layers: 18, 34, 50 or 152.
        num_classes: The number of logits, or None to return feature maps.
        stage_indices: The zero-based stages to run. Unless stage 0 is included, the input is the
            feature map of the preceding stage.

    Returns:
        When called with normalised `images` [B, H, W, 3] and `train`, logits [B, num_classes] or a
        tuple of the stages' feature maps, at 1/4, 1/8, 1/16 and 1/32 of the size, rounded up.

    Example:
        >>> import numpy as np
        >>> from jbc.nn import load_trunk, normalise
        >>> variables = load_trunk("resnet18", "random", jax.random.key(0))
        >>> images = normalise(np.ones((1, 32, 32, 3), np.float32))
        >>> [maps.shape for maps in jax.jit(ResNet(18).apply)(variables, images)]
        [(1, 8, 8, 64), (1, 4, 4, 128), (1, 2, 2, 256), (1, 1, 1, 512)]
    """

    depth: int = 18
    num_classes: int | None = None
    stage_indices: range = STAGES

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array | Stages:
        if self.depth not in _LAYOUTS:
            raise InputError(
                f"ResNet does not support depth={self.depth!r}. Use one of {list(_LAYOUTS)}.",
                code="unsupported_resnet_depth",
            )
        block_class, block_counts = _LAYOUTS[self.depth]
        x = apply_stem(images, 64, train) if 0 in self.stage_indices else images
        stages = []
        for stage in self.stage_indices:
            for index in range(block_counts[stage]):
                stride = 2 if stage > 0 and index == 0 else 1
                x = block_class(64 * 2**stage, stride, name=f"stage{stage + 1}_{index}")(x, train)
            stages.append(x)
        return apply_optional_head(stages, self.num_classes)


@dataclass(frozen=True, kw_only=True)
class ResNetTrunk(ResidualTrunk):
    """The trunk for a `ResNet` with `depth` layers."""

    family = "resnet"

    depth: int

    def network(self) -> ResNet:
        return ResNet(self.depth, self.num_classes)

    @property
    def published_weights(self) -> str:
        return f"hf:timm/resnet{self.depth}.a1_in1k"

    @property
    def architecture(self) -> str:
        return f"resnet{self.depth}"

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        if checkpoint.is_timm_format:
            depth = _infer_timm_depth(checkpoint)
        else:
            depth = _infer_transformers_depth(checkpoint)
        return None if depth is None else cls(depth=depth, **checkpoint.read_normalisation())

    def read(self, checkpoint: Checkpoint) -> Variables:
        is_bottleneck = _LAYOUTS[self.depth][0] is BottleneckBlock
        return checkpoint.read(
            infer_variable_shapes(self.network()),
            architecture=self.architecture,
            renames=_TRANSFORMERS_TO_TIMM,
            get_tensor_names=lambda path: [_get_torch_name(path, is_bottleneck)],
            unused_pattern=r"^(?!layer)|num_batches_tracked$",
        )


def _infer_timm_depth(checkpoint: Checkpoint) -> int | None:
    """Return the ResNet depth in the timm config of `checkpoint`, or None if non-standard.

    The architecture name must match exactly, because a variant such as resnetaa50 has the same
    tensors but different pooling.
    """
    depths_by_name = {f"resnet{depth}": depth for depth in _LAYOUTS}
    if checkpoint.architecture not in depths_by_name:
        return None
    arguments = checkpoint.config.get("model_args") or {}
    settings = {
        key: value for key, value in arguments.items() if not _IGNORED_TIMM_ARGUMENTS.fullmatch(key)
    }
    checkpoint.require_settings(settings, _SUPPORTED_TIMM_SETTINGS)
    return depths_by_name[checkpoint.architecture]


def _infer_transformers_depth(checkpoint: Checkpoint) -> int | None:
    """Return the ResNet depth in the transformers config of `checkpoint`; None if unsupported."""
    if checkpoint.architecture != "resnet":
        return None
    config = checkpoint.config
    settings = {key: config[key] for key in _SUPPORTED_TRANSFORMERS_SETTINGS if key in config}
    checkpoint.require_settings(settings, _SUPPORTED_TRANSFORMERS_SETTINGS)
    block_class = BasicBlock if config.get("layer_type") == "basic" else BottleneckBlock
    layout = block_class, tuple(config.get("depths", _LAYOUTS[50][1]))
    return next((depth for depth in _LAYOUTS if _LAYOUTS[depth] == layout), None)


def _get_torch_name(path: VariablePath, is_bottleneck: bool) -> str:
    """Return the PyTorch tensor name of the variable at `path`.

    For example, params/stage2_0/first/norm/scale maps to layer2.0.bn1.weight.
    """
    _, module_name, *submodule_names, leaf_name = path
    torch_leaf_name = _TORCH_LEAF_NAMES[leaf_name]
    if module_name == "head":
        return f"fc.{torch_leaf_name}"
    is_convolution = submodule_names[-1] == "conv"
    prefix = "conv" if is_convolution else "bn"
    if module_name == "stem":
        return f"{prefix}1.{torch_leaf_name}"
    layer_names = {
        "first": f"{prefix}1",
        "middle": f"{prefix}2",
        LAST_LAYER: f"{prefix}3" if is_bottleneck else f"{prefix}2",
        "shortcut": "downsample.0" if is_convolution else "downsample.1",
    }
    block_name = module_name.replace("stage", "layer").replace("_", ".")
    return f"{block_name}.{layer_names[submodule_names[0]]}.{torch_leaf_name}"
