"""Train on synthetic bags, and print the test AUC, selected pooling, time and peak memory.

    python -m tools.benchmarks.bags            # every small scenario
    python -m tools.benchmarks.bags large      # 500 bags of 10,000 vectors: 5 GB of disk

Each scenario runs `jbc train` with the default preset on .h5 files in Trident's layout.
"""

import json
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from tools.benchmarks.processes import run_python
from tools.generators.synthetic_bags import BagGenerator

SMALL_SCENARIOS = {
    "sparse": BagGenerator(seed=11),
    "sparse-wide": BagGenerator(
        bag_count=150, dimension=1024, median_size=500, signal_norm=6, seed=12
    ),
    "sparse-few": BagGenerator(
        bag_count=80, dimension=192, median_size=1000, log_size_std=1.2, stain_std=0.5, seed=13
    ),
    "sparse-small": BagGenerator(
        bag_count=400, dimension=768, median_size=60, log_size_std=0.3, signal_norm=6, seed=14
    ),
    "sparse-faint": BagGenerator(signal_norm=3.5, seed=15),
    "three-classes": BagGenerator(bag_count=240, class_count=3, seed=16),
    "diffuse": BagGenerator(median_size=100, signal_fraction=1, signal_norm=1.5, seed=17),
    "none": BagGenerator(median_size=100, signal_norm=0, seed=18),
}
LARGE_SCENARIOS = {
    "large": BagGenerator(bag_count=500, dimension=512, median_size=10_000, log_size_std=0, seed=19)
}


def write_bags(generator: BagGenerator, directory: Path) -> Path:
    """Write one .h5 file per bag into `directory`, and return the path of their manifest."""
    rows = []
    for index, (tiles, label) in enumerate(generator.generate_bags()):
        with h5py.File(directory / f"{index}.h5", "w") as file:
            file["features"] = tiles.astype(np.float16)
            file["coords"] = 256 * np.column_stack(divmod(np.arange(len(tiles)), 100))
            file["coords"].attrs["patch_size_level0"] = 256
        rows.append((f"{index}.h5", ("benign", "malignant", "other")[label], f"P{index:03}"))
    manifest = directory / "slides.csv"
    pd.DataFrame(rows, columns=["path", "label", "patient"]).to_csv(manifest, index=False)
    return manifest


def measure_scenario(name: str) -> str:
    """Train on the scenario `name`, and return a one-line summary."""
    generator = (SMALL_SCENARIOS | LARGE_SCENARIOS)[name]
    fold_count = 1 if name in LARGE_SCENARIOS else 3
    with tempfile.TemporaryDirectory() as directory:
        run = Path(directory, "run")
        manifest = write_bags(generator, Path(directory))
        options = ["--folds", fold_count, "--out", run, "--positive", "malignant"]
        process = run_python("-m", "jbc", "train", manifest, *options)
        auc = json.loads((run / "metrics.json").read_text())["test"]["auc"]
        folds = json.loads((run / "details.json").read_text())["folds"]
    return (
        f"{name}: AUC {auc['value']:.3f} ({auc['low']:.2f} to {auc['high']:.2f}), "
        f"{', '.join(fold['pooling']['bag']['kind'] for fold in folds)}; "
        f"{process.seconds:.0f} s, {process.cpu_seconds:.0f} s of CPU, "
        f"peak {process.megabytes / 1000:.2f} GB"
    )


if __name__ == "__main__":
    for scenario_name in sys.argv[1:] or SMALL_SCENARIOS:
        print(measure_scenario(scenario_name), flush=True)
