"""Read generic tiled TIFF and OME-TIFF slides, whose SubIFD levels OpenSlide does not support."""

import threading
from functools import lru_cache
from itertools import product
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from jbc.io.frames import Provenance, UnreadableImageError, require_within_limits
from jbc.io.integrity.tiff import require_intact_segment
from jbc.io.slides.mosaic import SceneMosaic
from jbc.io.slides.pyramid import (
    DamagedRegionError,
    Pyramid,
    composite_over_white,
    require_slide_within_limits,
)
from jbc.io.slides.scenes import Scene, find_scenes

_CACHE_PIXELS = 2**24


def open_tiff_slide(stream: BinaryIO) -> Pyramid:
    """Open all scenes of `stream` as one slide. Closing the slide closes `stream`."""
    scenes, lock = find_scenes(stream), threading.Lock()
    for number, scene in enumerate(scenes, 1):
        if not scene.is_rgb:
            raise UnreadableImageError(
                f"scene {number} of {len(scenes)} is a stack or is not 8-bit RGB; export only the "
                "RGB scenes",
                code="unsupported_pixel_format",
            )
    pyramids = [TiledTiff(stream, lock, scene, _CACHE_PIXELS // len(scenes)) for scene in scenes]
    return pyramids[0] if len(pyramids) == 1 else SceneMosaic(pyramids)


class TiledTiff(Pyramid):
    """One scene of a tiled TIFF file. `lock` guards `stream`, which the file's scenes share."""

    def __init__(self, stream: BinaryIO, lock: threading.Lock, scene: Scene, cache_pixels: int):
        self._stream, self._lock, self._levels = stream, lock, scene.levels
        first_page = scene.page
        require_slide_within_limits(first_page.imagewidth, first_page.imagelength)
        for level in self._levels:
            require_within_limits(*_get_tile_size(level[0]))
        for page in self._levels[0]:
            data_end = np.add(page.dataoffsets, page.databytecounts).max()
            if data_end > page.parent.filehandle.size:
                raise UnreadableImageError(
                    f"the TIFF pixel data is truncated: expected at least {data_end:,} bytes, "
                    f"but the file has {page.parent.filehandle.size:,}; copy the file again",
                    code="corrupt_image",
                )
        self.bounds, self.mpp = (
            (0, 0, first_page.imagewidth, first_page.imagelength),
            scene.mpp or None,
        )
        self.downsamples = [_compute_downsample(level[0], first_page) for level in self._levels]
        self.provenance = Provenance("tiled TIFF", getattr(first_page.compression, "name", ""))
        # Tiles are cached, because adjacent regions usually overlap the same tiles.
        tile_width, tile_height = _get_tile_size(first_page)
        self._get_tile = lru_cache(max(4, cache_pixels // (tile_width * tile_height)))(
            self._decode_tile
        )

    def read(self, level: int, left: int, top: int, width: int, height: int) -> Image.Image:
        page, image = self._levels[level][0], Image.new("RGB", (width, height), "white")
        tile_width, tile_height = _get_tile_size(page)
        right, bottom = min(left + width, page.imagewidth), min(top + height, page.imagelength)
        rows = range(top - top % tile_height, bottom, tile_height)
        columns = range(left - left % tile_width, right, tile_width)
        for y, x in product(rows, columns):
            if tile := self._get_tile(level, x, y):
                image.paste(tile, (x - left, y - top))
        return image

    def close(self) -> None:
        self._get_tile.cache_clear()
        self._stream.close()

    def _decode_tile(self, level: int, left: int, top: int) -> Image.Image | None:
        """Return the tile whose corner is (`left`, `top`), or None for an unscanned tile."""
        pages = self._levels[level]
        first_page = pages[0]
        tile_width, tile_height = _get_tile_size(first_page)
        column_count = -(-first_page.imagewidth // tile_width)
        tile_count = column_count * -(-first_page.imagelength // tile_height)
        tile_index = top // tile_height * column_count + left // tile_width
        # A page of separate samples stores all tiles of one sample before the next sample's tiles.
        indices = [tile_index + plane * tile_count for plane in range(first_page.shaped[0])]
        segments = list(product(pages, indices))
        try:
            if not any(page.databytecounts[index] for page, index in segments):
                return None
            values = np.dstack([self._decode_segment(page, index) for page, index in segments])
        # Decoders raise many exception types for damaged data.
        except Exception:
            raise DamagedRegionError from None
        values = values[: first_page.imagelength - top, : first_page.imagewidth - left]
        if any(first_page.extrasamples):
            return composite_over_white(Image.fromarray(values))
        return Image.fromarray(values[..., :3])

    def _decode_segment(self, page: Any, index: int) -> np.ndarray:
        """Return the pixels of the strip or tile `index` of `page`, after an integrity check."""
        with self._lock:
            self._stream.seek(page.dataoffsets[index])
            content = self._stream.read(page.databytecounts[index])
        require_intact_segment(page, content)
        return page.decode(content, index, jpegtables=page.jpegtables)[0][0]


def _get_tile_size(page: Any) -> tuple[int, int]:
    """Return the width and height of a tile of `page`, or of a strip for an untiled page."""
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, page.rowsperstrip


def _compute_downsample(page: Any, base_page: Any) -> float:
    """Return the downsample factor of `page` relative to `base_page`.

    Level widths are rounded, so the result is an integer if an integer factor is consistent with
    the width of `page`.
    """
    ratio = base_page.imagewidth / page.imagewidth
    is_integer = abs(base_page.imagewidth / round(ratio) - page.imagewidth) < 1
    return round(ratio) if is_integer else ratio
