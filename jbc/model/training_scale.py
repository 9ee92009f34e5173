"""Reject tissue images that a model without tiling would downsample far below the training scale.

Only micrographs are checked, because more pixels imply a larger field of view. A mammogram or an
ultrasound image covers the same anatomy at any pixel count, so resizing to the input size is valid.
"""

import math
from pathlib import Path

from jbc.config.schema import Config
from jbc.io.frames import LARGE_IMAGE_PIXELS, TILING_MODEL_HINT, UnreadableImageError
from jbc.io.images import ImageRef, decode_image
from jbc.io.images.scale import read_declared_mpp
from jbc.io.images.size import read_pixel_count
from jbc.io.lesions import Lesion, get_frame
from jbc.io.tiling import is_slide_file, is_stained

# The maximum area of an input, relative to the largest training image.
_MAX_PREDICTION_AREA_RATIO = 4


def require_training_scale(config: Config, source: ImageRef) -> None:
    """Raise `UnreadableImageError` if the model of `config` would downsample `source` too far."""
    if config.tiles.on or isinstance(source, Lesion):
        return
    is_slide, pixel_count = is_slide_file(source), read_pixel_count(source)
    training_pixel_count = config.tiles.max_training_pixels
    if pixel_count <= (training_pixel_count if is_slide else LARGE_IMAGE_PIXELS):
        return
    file = get_frame(source).file
    name = file if isinstance(file, Path) else ""
    # A segmentation-only run sets tiles.kind=none itself, so there it is not the user's choice.
    user_disabled_tiling = config.tiles.kind == "none" and config.data.task != "masks"
    if is_slide and not (user_disabled_tiling or training_pixel_count > LARGE_IMAGE_PIXELS):
        reason = (
            f"the file is a whole slide of {pixel_count:,} pixels, and this model does not tile; "
            f"{TILING_MODEL_HINT}"
        )
        raise UnreadableImageError(reason, name)
    is_tissue_model = config.robust.view == "tissue"
    if not training_pixel_count:
        # The run did not record its image sizes. By default, larger fields would have been tiled.
        if user_disabled_tiling or not is_tissue_model:
            return
        training_pixel_count = LARGE_IMAGE_PIXELS
    area_ratio = pixel_count / training_pixel_count
    mpp = read_declared_mpp(source) or config.data.mpp
    if 0 < mpp < config.robust.usual_mpp:
        # A scan at a higher resolution has more pixels for the same field of view.
        area_ratio *= (mpp / config.robust.usual_mpp) ** 2
    if area_ratio <= _MAX_PREDICTION_AREA_RATIO:
        return
    if is_slide or is_tissue_model or _is_stained_tissue(source):
        reason = (
            f"the field of view is {math.sqrt(area_ratio):.1f} times as wide as the largest in "
            f"training (the limit is {math.sqrt(_MAX_PREDICTION_AREA_RATIO):g}), and this model "
            f"does not tile; crop the image into smaller fields, or {TILING_MODEL_HINT}"
        )
        raise UnreadableImageError(reason, name)


def _is_stained_tissue(source: ImageRef) -> bool:
    return is_stained(decode_image(source).image, whole_slide=False)
