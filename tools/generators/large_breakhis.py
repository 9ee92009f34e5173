"""Write synthetic PNG files under the file names of one of BreaKHis's official fold lists.

    python -m tools.generators.large_breakhis dsfold1.txt OUT [--images 800] [--size 460 700]

All 7,909 images take about 5 GB at 700×460. A smaller set uses evenly spaced names, and therefore
includes most patients.
"""

import argparse
import zlib
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from jbc.data.builtin import draw_tissue
from jbc.runtime.threads import map_in_threads

SLIDE_SIZE_PX = 1024


def write_slide(out: Path, size: list[int], slide: str, names: list[str]) -> None:
    """Write one image per name, as a random crop of one synthetic tissue plus noise."""
    rng = np.random.default_rng(zlib.crc32(slide.encode()))
    grade = slide.startswith("SOB_M") + rng.normal(0, 0.5)
    tissue = 255 * (draw_tissue(rng, SLIDE_SIZE_PX, grade) * rng.normal(1, 0.05, 3)).clip(
        0.02, 0.98
    )
    tissue = np.tile(tissue.astype(np.uint8), (2, 2, 1))
    for name in names:
        top, left = rng.integers(SLIDE_SIZE_PX, size=2)
        pixels = tissue[top : top + size[0], left : left + size[1]]
        noise = rng.integers(4, size=pixels.shape, dtype=np.uint8)
        Image.fromarray(pixels + noise).save(out / name, compress_level=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int)
    parser.add_argument("--size", type=int, nargs=2, default=[460, 700])
    args = parser.parse_args()
    names = sorted(line.partition("|")[0] for line in args.names.read_text().split())
    names = [
        names[row] for row in np.linspace(0, len(names) - 1, args.images or len(names), dtype=int)
    ]
    args.out.mkdir(parents=True)
    slides = [
        (slide, list(slide_names))
        for slide, slide_names in groupby(names, lambda name: name.rsplit("-", 2)[0])
    ]
    list(map_in_threads(lambda slide: write_slide(args.out, args.size, *slide), slides))


if __name__ == "__main__":
    main()
