"""Measure the Dice score of `jbc segment` on real images.

    python -m tools.benchmarks.segmentation DATA [--sets nuclei mri busi] [--run RUN] [--learnt]

DATA contains nuclei/ and mri/, each with images/ and masks/, and busi/ in its published layout.
`--run` takes a run on DATA/mias with data.task=abnormal, and scores the sliding window on the
mammograms of its test lesions, against the radiologists' circles. `--learnt` trains segmenters on
nuclei-train/, busi/ and bus-uclm/, and tests each internally and on an external set.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from skimage.draw import disk

import jbc
from jbc.commands.segmentation_methods import SegmentationMethod
from jbc.data.discovery import find_images
from jbc.data.ground_truth_masks import read_mask
from jbc.evaluation.formatting import format_estimate
from jbc.io.images import open_image
from jbc.segmentation.baselines.ground_truth import find_ground_truth_masks
from jbc.segmentation.dice import compute_dice
from tools.benchmarks.timing import format_table

METHODS = {
    "nuclei": ("nuclei", "saliency", "spectral"),
    "mri": ("bright",),
    "busi": ("bright",),
}
PAIRS = (
    ("nuclei-train", "nuclei"),
    ("busi", "bus-uclm/manifest.csv"),
    ("bus-uclm/manifest.csv", "busi"),
)
Cases = Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]


def iter_masked_images(directory: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each image whose ground-truth mask is not empty, and that mask."""
    for image, masks in find_ground_truth_masks(find_images(directory), directory).items():
        pixels = np.asarray(open_image(image))
        ground_truth = read_mask(masks, pixels)
        if ground_truth.any():
            yield pixels, ground_truth


def iter_test_mammograms(directory: Path, run: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each mammogram with a test lesion of `run`, and the mask of its lesions' circles."""
    lesions = pd.read_csv(run / "predictions.csv").query("label != 'normal'")
    for path, ids in lesions.groupby("path")["id"]:
        pixels = np.asarray(open_image(directory / path))
        flipped_mask = np.zeros(pixels.shape[:2], bool)
        for name in ids:
            x, y, radius = map(float, name.rpartition("@")[2].split(","))
            flipped_mask[disk((y, x), radius, shape=flipped_mask.shape)] = True
        yield pixels, flipped_mask[::-1]


def measure_method(segmenter: SegmentationMethod, cases: Cases) -> list[str]:
    rows = []
    for pixels, ground_truth in cases():
        start = time.perf_counter()
        mask, _ = segmenter(pixels)
        seconds = time.perf_counter() - start
        rows.append(
            (
                compute_dice(mask, ground_truth),
                compute_dice(np.ones_like(ground_truth), ground_truth),
                seconds,
            )
        )
    scores, full_mask_scores, seconds = np.array(rows).T
    return [
        str(len(rows)),
        f"{scores.mean():.3f}",
        f"{scores.min():.2f} to {scores.max():.2f}",
        f"{full_mask_scores.mean():.3f}",
        f"{1000 * np.median(seconds):.0f}",
    ]


def measure_trained_segmenters(data: Path) -> str:
    rows = []
    for training_set, external_set in PAIRS:
        with tempfile.TemporaryDirectory() as scratch:
            start = time.perf_counter()
            run = jbc.train(data / training_set, "segment", out=Path(scratch, "run"))
            seconds = time.perf_counter() - start
            external = jbc.evaluate(run.folder, data / external_set, out=Path(scratch, "outside"))
        scores = [format_estimate(results.metrics["test"]["dice"]) for results in (run, external)]
        rows.append([training_set, f"{seconds:.0f}", scores[0], external_set, scores[1]])
    return format_table(("Trained on", "Seconds", "Dice", "Tested on", "Dice there"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--run", type=Path)
    parser.add_argument("--learnt", action="store_true")
    args = parser.parse_args()
    if args.learnt:
        jbc.tune_process()
        print(measure_trained_segmenters(args.data))
        return
    if args.run:
        cases = partial(iter_test_mammograms, args.data / "mias", args.run)
        rows = [["mias", "window", *measure_method(SegmentationMethod("window", args.run), cases)]]
    else:
        rows = [
            [
                name,
                method,
                *measure_method(
                    SegmentationMethod(method), partial(iter_masked_images, args.data / name)
                ),
            ]
            for name in args.sets
            for method in METHODS[name]
        ]
    header = ("Data", "Method", "Images", "Mean Dice", "Range", "Marking all", "ms per image")
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
