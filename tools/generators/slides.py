"""Assemble synthetic whole-slide images from BACH's microscopy images.

    python -m tools.generators.slides BACH OUT

Each slide has four images on a glass background. In a malignant slide, one of the four shows a
carcinoma. No image is used twice, but BACH has no patient ids, so one patient may be in two slides.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from imagecodecs import jpeg8_encode
from PIL import Image

BACH_MPP, TILE_SIZE_PX, GLASS_COLOR = 0.84, 256, (243, 242, 244)
_GAP_PX = 256


def write_levels(
    path: Path, sizes: list[tuple[int, int]], get_tile: Callable[[int, int, int], bytes], mpp: float
) -> None:
    """Write an SVS file with one level per (width, height) in `sizes`.

    `get_tile(level, left, top)` returns the JPEG bytes of one tile.
    """

    def iter_tiles(level: int, width: int, height: int) -> Iterator[bytes]:
        return (
            get_tile(level, x, y)
            for y in range(0, height, TILE_SIZE_PX)
            for x in range(0, width, TILE_SIZE_PX)
        )

    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for level, (width, height) in enumerate(sizes):
            writer.write(
                iter_tiles(level, width, height),
                shape=(height, width, 3),
                dtype=np.uint8,
                tile=(TILE_SIZE_PX, TILE_SIZE_PX),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                description=f"Aperio format, built\n{width}x{height}|MPP = {mpp}",
                metadata=None,
            )


def encode_tile(image: Image.Image, left: int = 0, top: int = 0) -> bytes:
    pixels = np.asarray(image.crop((left, top, left + TILE_SIZE_PX, top + TILE_SIZE_PX)))
    return bytes(jpeg8_encode(pixels, level=90, subsampling=(2, 2)))


def write_slide(path: Path, image: Image.Image, mpp: float) -> None:
    levels = [image, image.reduce(4)]
    sizes = [level.size for level in levels]
    write_levels(path, sizes, lambda level, x, y: encode_tile(levels[level], x, y), mpp)


def write_giant_slide(
    path: Path, size: tuple[int, int], tissue_size_px: int, source_image: Image.Image
) -> None:
    """Write a 40× slide in which a patch of `source_image` tiles a square of `tissue_size_px`."""
    mpp, downsample_factors = 0.25, (1, 4, 16, 64)
    period = 1024 * 4
    patch = source_image.resize((period, period), box=(0, 0, *[min(source_image.size)] * 2))
    patterns = [patch.reduce(factor) for factor in downsample_factors]
    small = Image.fromarray(np.tile(patterns[-1], (4, 4, 1)))
    patterns[-1], tile_cache = small, {}
    glass = encode_tile(Image.new("RGB", (TILE_SIZE_PX, TILE_SIZE_PX), GLASS_COLOR))

    def get_tile(level: int, left: int, top: int) -> bytes:
        inside = tissue_size_px // downsample_factors[level]
        if max(left, top) >= inside:
            return glass
        pattern = patterns[level]
        key = (
            level,
            left % pattern.width,
            top % pattern.height,
            *np.clip([inside - left, inside - top], 0, TILE_SIZE_PX),
        )
        if key not in tile_cache:
            tile_image = Image.new("RGB", (TILE_SIZE_PX, TILE_SIZE_PX), GLASS_COLOR)
            tile_image.paste(pattern.crop((key[1], key[2], key[1] + key[3], key[2] + key[4])))
            tile_cache[key] = encode_tile(tile_image)
        return tile_cache[key]

    write_levels(
        path,
        [(size[0] // factor, size[1] // factor) for factor in downsample_factors],
        get_tile,
        mpp,
    )


def write_slides(bach: Path, out: Path, seed: int = 0) -> Path:
    """Write the slides into `out`, and return a manifest that also locates each carcinoma."""
    rng, source_table = np.random.default_rng(seed), pd.read_csv(bach / "manifest.csv")
    is_carcinoma = source_table["path"].str.startswith(("insitu", "invasive"))
    carcinomas = list(rng.permutation(source_table["path"][is_carcinoma]))
    others = list(rng.permutation(source_table["path"][~is_carcinoma]))
    out.mkdir(parents=True)
    rows = []
    for number in range(2 * (len(others) // 7)):
        malignant, carcinoma_index = number % 2, rng.integers(4)
        paths = [
            carcinomas.pop() if malignant and n == carcinoma_index else others.pop()
            for n in range(4)
        ]
        images = [Image.open(bach / path) for path in paths]
        width, height = (length + _GAP_PX for length in images[0].size)
        slide = Image.new("RGB", (2 * width + _GAP_PX, 2 * height + _GAP_PX), GLASS_COLOR)
        corners = [(_GAP_PX + n % 2 * width, _GAP_PX + n // 2 * height) for n in range(4)]
        for image, corner in zip(images, corners, strict=True):
            slide.paste(image, corner)
        name = f"slide{number:02}.svs"
        write_slide(out / name, slide, BACH_MPP)
        carcinoma_corner = "{} {}".format(*corners[carcinoma_index]) if malignant else ""
        rows.append((name, ("benign", "malignant")[malignant], f"p{number:02}", carcinoma_corner))
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "carcinoma_corner"])
    table.to_csv(out / "slides.csv", index=False)
    return out / "slides.csv"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bach", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    print(write_slides(**vars(parser.parse_args())))
