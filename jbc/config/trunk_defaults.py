"""The default input size, pooling and dtype of a trunk.

`resolve_config` records these values. The encoders apply the same functions, because runs of
formats 1 and 2 did not record the values, and because the dtype depends on the current hardware.
"""

import math
from typing import Any

from jbc.config.trunk import TrunkOptions
from jbc.imaging.preprocess import PreprocessOptions
from jbc.nn.trunks import LoadedTrunk, Trunk

# Transformers are pretrained on 256 patches, and 384 is the practical limit on two CPU cores.
_MIN_PATCH_COUNT = 256
_MAX_PATCH_COUNT = 384
_MIN_PATCHES_PER_SIDE = 3
# The model cards of these repositories recommend the class token alone. Their configs do not.
_CLASS_TOKEN_REPOSITORY_PREFIXES = (
    "bioptimus/h-optimus-",
    "google/vit-",
    "mahmoodlab/uni",
    "microsoft/rad-dino",
    "owkin/phikon",
)


def get_patch_size(trunk: Trunk) -> int:
    """Return the patch size of a transformer in pixels, or 0 for any other `trunk`."""
    return getattr(trunk, "patch", 0)


def choose_trunk_input_size(
    options: TrunkOptions, trunk: Trunk, preprocess: PreprocessOptions
) -> tuple[int, int]:
    """Return `options.size`, or the default size, as a (height, width) that `trunk` accepts."""
    height, width = options.size or preprocess.size
    patch_px = get_patch_size(trunk)
    if patch_px and not options.size:
        patch_count = height * width / patch_px**2
        target_count = min(max(patch_count, _MIN_PATCH_COUNT), _MAX_PATCH_COUNT)
        scale = math.sqrt(target_count / patch_count)
        height, width = (
            patch_px * max(_MIN_PATCHES_PER_SIDE, round(size_px * scale / patch_px))
            for size_px in (height, width)
        )
    return trunk.input_size((height, width))


def choose_pooling(options: TrunkOptions, loaded: LoadedTrunk, in_colour: bool) -> tuple[Any, ...]:
    """Return `options.pooling`, or the default for `loaded` on colour or greyscale images."""
    if options.pooling:
        return options.pooling
    repository = loaded.source.casefold().removeprefix("hf:")
    if repository.startswith(_CLASS_TOKEN_REPOSITORY_PREFIXES):
        return ("token",)
    if loaded.trunk.recommended_pooling:
        return loaded.trunk.recommended_pooling
    # A greyscale scan is usually centred on its lesion, whereas a histology image has no centre.
    return ("spread",) if in_colour else ("spread", "centre")


def choose_dtype(requested_dtype: str, trunk: Trunk) -> str:
    """Return "float32" if requested, and otherwise the fastest dtype of `trunk` on this hardware.

    A model accepts embeddings of either dtype, and emulated bfloat16 is slower than float32.
    """
    return "float32" if requested_dtype == "float32" else trunk.get_fastest_dtype()
