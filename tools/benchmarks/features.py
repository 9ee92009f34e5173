"""Time each preprocessing step and each feature family, per image.

    python -m tools.benchmarks.features [DIRECTORY] [--size 460 700] [--images 4] [--only NAME ...]

DIRECTORY contains H&E images; the default is synthetic ones. A family's time includes grayscale
conversion, and for nuclei, graph and SURF also the shared segmentation or keypoint detection.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

from jbc.data.builtin import write_synthetic_images
from jbc.data.discovery import find_images
from jbc.features import FeatureOptions, feature_names, image_features
from jbc.features.families import FAMILIES
from jbc.imaging.preprocess import PreprocessOptions, preprocess
from jbc.io.images import read_pixels
from tools.benchmarks.timing import format_table, time_call, time_jobs


def read_batch(directory: Path | None, count: int, size: tuple[int, int]) -> np.ndarray:
    """Read `count` evenly spaced images from `directory` as uint8 [count, *size, 3]."""
    with tempfile.TemporaryDirectory() as scratch:
        if directory is None:
            directory = Path(scratch)
            write_synthetic_images(
                directory, patient_count=count, images_per_patient=1, size_px=min(size)
            )
        paths = find_images(directory)
        indices = np.linspace(0, len(paths) - 1, count).astype(int)
        return np.stack([read_pixels(paths[row], size) for row in indices])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(460, 700))
    parser.add_argument("--images", type=int, default=4)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    args = parser.parse_args()
    size = tuple(args.size)
    pixels = read_batch(args.directory, args.images, size)

    steps = {"reinhard": PreprocessOptions(stain="reinhard")} | {
        name: PreprocessOptions(grey=True, filters=[name]) for name in ("median", "wienmed", "hats")
    }
    families = {name: FeatureOptions(families=[name]) for name in FAMILIES}
    families["nuclei by saliency"] = FeatureOptions(families=["nuclei"], nuclei="saliency")
    prepare = jax.jit(preprocess, static_argnums=1)
    jobs = {name: partial(prepare, pixels, options) for name, options in steps.items()}
    for name, options in families.items():
        jobs[name] = partial(image_features, pixels, PreprocessOptions(), options)
    jobs = {name: job for name, job in jobs.items() if not args.only or name in args.only}

    first_call_seconds = {name: time_call(job) for name, job in jobs.items()}
    rows = [
        (
            name,
            len(feature_names(size, families[name])) if name in families else "",
            f"{1000 * seconds / len(pixels):.1f}",
            f"{first_call_seconds[name]:.1f}",
        )
        for name, seconds in time_jobs(jobs, seconds=0.2).items()
    ]
    print(format_table(("Step", "Columns", "ms per image", "First call, s"), rows))


if __name__ == "__main__":
    main()
