"""Combine the scenes (separately scanned regions) of one file into one slide."""

import math
from collections.abc import Sequence
from itertools import product

from PIL import Image

from jbc.io.slides.pyramid import MAX_SLIDE_SIZE_PX, Pyramid, require_slide_within_limits

# Offsets are multiples of this, so that they are integers at every power-of-two level.
_ALIGNMENT_PX = 1024
# A scene without a pyramid is read from its finest level, in blocks of at most this size.
_MAX_BLOCK_PX = 2048


class SceneMosaic(Pyramid):
    """A slide of scenes arranged from left to right on white, at the finest scene resolution.

    The first scene starts at (0, 0).
    """

    def __init__(self, scenes: Sequence[Pyramid]) -> None:
        self._scenes, self.provenance = scenes, scenes[0].provenance
        self.mpp = min((scene.mpp for scene in scenes if scene.mpp), default=None)
        self._boxes: list[tuple[int, int, int, int]] = []
        left = top = right = bottom = 0
        downsamples = {1.0}
        for scene in scenes:
            scale = scene.mpp / self.mpp if scene.mpp and self.mpp else 1.0
            width, height = (round(size * scale) for size in scene.size)
            if left + width > MAX_SLIDE_SIZE_PX:
                left, top = 0, _align_offset(bottom)
            self._boxes.append((left, top, left + width, top + height))
            right, bottom = max(right, left + width), max(bottom, top + height)
            left = _align_offset(left + width)
            downsamples.update(round(scale * downsample, 2) for downsample in scene.downsamples)
        require_slide_within_limits(right, bottom)
        self.bounds, self.downsamples = (0, 0, right, bottom), sorted(downsamples)

    def read(self, level: int, left: int, top: int, width: int, height: int) -> Image.Image:
        image = Image.new("RGB", (width, height), "white")
        for scene, box in zip(self._scenes, self._boxes, strict=True):
            # The scene's box in this level's pixels, relative to the requested region.
            scene_left, scene_right = (round(x / self.downsamples[level]) - left for x in box[::2])
            scene_top, scene_bottom = (round(y / self.downsamples[level]) - top for y in box[1::2])
            if scene_left < scene_right and scene_top < scene_bottom:
                _paste_scene(image, scene, (scene_left, scene_top, scene_right, scene_bottom))
        return image

    def close(self) -> None:
        for scene in self._scenes:
            scene.close()


def _paste_scene(image: Image.Image, scene: Pyramid, box: tuple[int, int, int, int]) -> None:
    """Paste `scene`, resized to `box`, into `image`. Only the overlap with `image` is read."""
    left, top, right, bottom = box
    x_scale, y_scale = scene.size[0] / (right - left), scene.size[1] / (bottom - top)
    level = scene.select_level(x_scale)
    step = max(1, int(_MAX_BLOCK_PX * scene.downsamples[level] / x_scale))
    right, bottom = min(right, image.width), min(bottom, image.height)
    for y, x in product(range(max(top, 0), bottom, step), range(max(left, 0), right, step)):
        width, height = min(step, right - x), min(step, bottom - y)
        source_box = (
            (x - left) * x_scale,
            (y - top) * y_scale,
            (x + width - left) * x_scale,
            (y + height - top) * y_scale,
        )
        image.paste(scene.read_region(source_box, (width, height), level), (x, y))


def _align_offset(offset: int) -> int:
    return math.ceil(offset / _ALIGNMENT_PX) * _ALIGNMENT_PX
