"""Measure accuracy, memory and speed on whole-slide images assembled from BACH's images.

    python -m tools.benchmarks.slides accuracy BACH [--seeds 3] [--set KEY=VALUE]
    python -m tools.benchmarks.slides giant BACH
    python -m tools.benchmarks.slides speed BACH [--peer-python PYTHON]

`accuracy` runs 5-fold cross-validation on slides in which one image in four shows a carcinoma.
`giant` extracts the default embeddings from slides of up to 200,000×100,000 pixels. `speed`
compares
DINOv2-small on 500 tiles with peers/slides.py; run it once beforehand to download the weights.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from tools.benchmarks.processes import run_python
from tools.benchmarks.timing import format_table
from tools.generators.slides import write_giant_slide, write_slides

SOURCE_CLASS = "invasive"
GIANT_SLIDES = (
    ((20_000, 20_000), 16_384, 100),
    ((100_000, 60_000), 16_384, 100),
    ((200_000, 100_000), 16_384, 100),
    ((100_000, 60_000), 49_152, 100),
    ((100_000, 60_000), 49_152, 500),
)
"""The slide size, the size of its tissue square and `tiles.most` of each measurement."""


def measure_accuracy(args: argparse.Namespace, scratch: Path) -> None:
    import jbc
    from jbc.config.schema import parse_settings

    rows = []
    for seed in range(args.seeds):
        manifest = write_slides(args.data, scratch / f"slides-{seed}", seed)
        config = jbc.load_config().with_values({"split.folds": 5, **parse_settings(args.set)})
        results = jbc.train(manifest, config, out=scratch / f"run-{seed}")
        auc = results.metrics["test"]["auc"]
        rows.append([seed, len(results.predictions), *map("{:.2f}".format, auc.values())])
    print(format_table(["Seed", "Slides", *auc], rows))


def measure_giant_slides(args: argparse.Namespace, scratch: Path) -> None:
    rows = []
    for size, tissue_size_px, max_tiles in GIANT_SLIDES:
        slide = scratch / f"{size[0]}-{tissue_size_px}.svs"
        if not slide.exists():
            write_giant_slide(slide, size, tissue_size_px, _open_source_image(args.data))
        process = run_python(
            "-m", __spec__.name, "extract", slide, "--set", f"tiles.most={max_tiles}", cache=scratch
        )
        timings = json.loads(process.output.splitlines()[-1])
        figures = (f"{timings[name]:.1f}" for name in ("seconds", "cpu_seconds"))
        rows.append(
            [
                "{:,}×{:,}".format(*size),
                timings["tile_count"],
                max_tiles,
                *figures,
                f"{process.megabytes:.0f}",
            ]
        )
    header = ["Pixels", "Tiles of tissue", "Used", "Seconds", "CPU seconds", "Peak MB"]
    print(format_table(header, rows))


def measure_speed(args: argparse.Namespace, scratch: Path) -> None:
    slide = scratch / "slide.svs"
    write_giant_slide(slide, (60_000, 40_000), 24_576, _open_source_image(args.data))
    settings = [f"--set={setting}" for setting in ("network.trunk=dinov2-small", *args.set)]
    process = run_python("-m", __spec__.name, "extract", slide, *settings, cache=scratch)
    timings, start = json.loads(process.output.splitlines()[-1]), time.perf_counter()
    peer_output = subprocess.check_output(
        [args.peer_python, "-m", "tools.benchmarks.peers.slides", slide, slide.with_suffix(".npy")]
    )
    peer = float(peer_output.split()[-1]), time.perf_counter() - start
    rows = [
        ["The script", *peer],
        ["jbc", timings["seconds"], process.seconds],
        ["Times as fast", peer[0] / timings["seconds"], peer[1] / process.seconds],
    ]
    header = ["", "Seconds from slide to vectors", "Including startup, with cold caches"]
    print(format_table(header, [[name, *map("{:.1f}".format, values)] for name, *values in rows]))
    print(f"Reading alone is {timings['reading'] / timings['cpu_seconds']:.0%} of jbc's CPU time.")


def extract_embeddings(args: argparse.Namespace, _: Path) -> None:
    """Encode one slide after a warm-up that compiles the trunks, and print the timings as JSON."""
    import jbc
    from jbc.config.resolution import resolve_config
    from jbc.config.schema import parse_settings
    from jbc.config.summary import DatasetSummary, ImageSummary
    from jbc.encoders.feature_set import BOXES
    from jbc.encoders.registry import build_extractor
    from jbc.encoders.tiles import TILING_METADATA
    from jbc.io.frames import Frame

    config = jbc.load_config().with_values({"tiles.kind": "tissue", **parse_settings(args.set)})
    pixels = np.random.default_rng(0).normal((220, 140, 190), 9, (896, 896, 3))
    warm_up_image = Frame(pixels.astype(np.uint8), mpp=1)
    images = ImageSummary([warm_up_image], np.array([pixels.shape[:2]]))
    config, trunks = resolve_config(config, DatasetSummary(images=images))
    extractor = build_extractor(config.encoder_options, trunks)
    extractor([warm_up_image])
    start = time.perf_counter(), time.process_time()
    features = extractor([args.data])
    end = time.perf_counter(), time.process_time()
    boxes = features[BOXES].read(0)
    np.save(args.data.with_suffix(".npy"), boxes)
    with extractor.tiler.open(args.data) as tiling:
        before = time.process_time()
        for box in boxes.tolist():
            tiling.read(box, config.tiles.side)
    timings = dict(zip(("seconds", "cpu_seconds"), np.subtract(end, start), strict=True))
    timings |= {
        "reading": time.process_time() - before,
        "tile_count": int(features[TILING_METADATA].means[0, 2]),
    }
    print(json.dumps(timings))


def _open_source_image(bach: Path) -> Image.Image:
    return Image.open(min((bach / SOURCE_CLASS).iterdir()))


def main() -> None:
    jobs = {
        "accuracy": measure_accuracy,
        "giant": measure_giant_slides,
        "speed": measure_speed,
        "extract": extract_embeddings,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--peer-python", default=sys.executable)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        jobs[args.job](args, Path(scratch))


if __name__ == "__main__":
    main()
