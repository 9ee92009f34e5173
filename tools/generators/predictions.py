"""Record the predictions of small runs, or compare them with an earlier recording.

There is one run for each preset, and one each for bags, tiles, masks and clinical columns. Record
before a refactoring and compare afterwards, to show that no score changes beyond rounding:

    python -m tools.generators.predictions record DIRECTORY [NAME ...]
    python -m tools.generators.predictions compare DIRECTORY [NAME ...]

Only the documented API is used, so the script also runs against an earlier checkout.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import gaussian_filter

import jbc

TOLERANCE = 1e-3
PATIENT_COUNT, IMAGES_PER_PATIENT, SIZE_PX = 20, 3, 64
SMALL_RUN = {
    "preprocess.size": SIZE_PX,
    "network.weights": "random",
    "network.dtype": "float32",
    "selection.steps": 3,
    "training.epochs": 2,
    "tuning.optimizer": "none",
}
ROBUST_BRANCH = {"robust": {"trunk": "dinov2-small", "weights": "random", "dtype": "float32"}}
GLCM_ONLY = {"features.families": "glcm"}


class Scenario(NamedTuple):
    """A preset, the config values set on top of it, and the manifest to train on."""

    preset: str
    values: dict[str, Any]
    manifest: str = "color.csv"


SCENARIOS = {
    "fs-resnet": Scenario("fs-resnet", ROBUST_BRANCH | {"split.folds": 2}),
    "fs-resnet-large": Scenario("fs-resnet-large", GLCM_ONLY, "gray.csv"),
    "fs-resnet-paper": Scenario("fs-resnet-paper", GLCM_ONLY | {"preprocess.size": 32}),
    "psownn": Scenario("psownn", {"classifier.steps": 20, "reduction.eigen_images": 0.1}),
    "psownn-cnn": Scenario("psownn-cnn", {}),
    "bpbrw": Scenario("bpbrw", {"classifier.trees": 10}),
    "cnn-pso": Scenario("cnn-pso", {}),
    "ga-cnn": Scenario("ga-cnn", GLCM_ONLY),
    "resnet-ga": Scenario("resnet-ga", {}),
    "bags": Scenario("fs-resnet", GLCM_ONLY | {"data.bag_column": "patient"}),
    "tiles": Scenario(
        "fs-resnet", ROBUST_BRANCH | {"tiles": {"kind": "tissue", "side": 56}, "data.mpp": 1.0}
    ),
    "masks": Scenario("fs-resnet", ROBUST_BRANCH | GLCM_ONLY | {"masks.steps": 5}, "masks.csv"),
    "clinical": Scenario(
        "fs-resnet", ROBUST_BRANCH | GLCM_ONLY | {"data.with_columns": "age,density"}
    ),
}


def write_data(directory: Path) -> None:
    """Write textures whose grain depends on the class, their masks, and three manifests."""
    rng = np.random.default_rng(0)
    rows = []
    for patient in range(PATIENT_COUNT):
        is_malignant = patient % 2
        for index in range(IMAGES_PER_PATIENT):
            noise = rng.normal(size=(SIZE_PX, SIZE_PX))
            texture = gaussian_filter(noise, rng.uniform(1.0, 2.0) + 0.7 * is_malignant)
            texture = (texture / texture.std())[..., None]
            pixels = np.clip([190, 130, 180] + texture * [30, 40, 20], 0, 255).astype(np.uint8)
            name = f"{patient:02}-{index}"
            Image.fromarray(pixels).save(directory / f"color-{name}.png")
            Image.fromarray(pixels).convert("L").save(directory / f"gray-{name}.png")
            Image.fromarray(texture[..., 0] < -0.5).save(directory / f"region-{name}.png")
            rows.append(
                {
                    "name": name,
                    "label": ["benign", "malignant"][is_malignant],
                    "patient": f"P{patient:02}",
                    "age": 45 + 6 * is_malignant + patient % 11,
                    "density": "abc"[patient % 3],
                }
            )
    table = pd.DataFrame(rows)
    file_names = table.pop("name") + ".png"
    table.assign(path="color-" + file_names).to_csv(directory / "color.csv", index=False)
    gray_table = table.assign(path="gray-" + file_names)
    gray_table.to_csv(directory / "gray.csv", index=False)
    gray_table.assign(mask="region-" + file_names).to_csv(directory / "masks.csv", index=False)


def compute_predictions(scenario: Scenario, data_directory: Path, run: Path) -> pd.DataFrame:
    """Train `scenario`, and return its test predictions followed by those of `Model.predict`."""
    manifest = data_directory / scenario.manifest
    config = jbc.load_config(scenario.preset).with_values(SMALL_RUN | scenario.values)
    jbc.train(manifest, config, out=run)
    tables = [pd.read_csv(run / "predictions.csv"), jbc.load(run).predict(manifest)]
    return pd.concat(tables, ignore_index=True).drop(columns="path")


def find_differing_columns(actual_file: Path, expected_file: Path) -> list[str]:
    """Return the columns that only one CSV file has, or that differ by more than `TOLERANCE`."""
    actual, expected = pd.read_csv(actual_file), pd.read_csv(expected_file)
    differing_columns = list(actual.columns.symmetric_difference(expected.columns))
    for column in actual.columns.intersection(expected.columns):
        try:
            pd.testing.assert_series_equal(actual[column], expected[column], atol=TOLERANCE)
        except AssertionError:
            differing_columns.append(column)
    return differing_columns


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("directory", type=Path, help="The directory of the recording.")
    parser.add_argument("names", nargs="*", help=f"By default all of {', '.join(SCENARIOS)}.")
    arguments = parser.parse_args()
    jbc.tune_process()
    data_directory = arguments.directory / "data"
    if not data_directory.exists():
        data_directory.mkdir(parents=True)
        write_data(data_directory)
    failure_count = 0
    for name in arguments.names or SCENARIOS:
        recorded_file = arguments.directory / f"{name}.csv"
        with tempfile.TemporaryDirectory() as scratch:
            predictions = compute_predictions(SCENARIOS[name], data_directory, Path(scratch, "run"))
            if arguments.action == "record":
                predictions.to_csv(recorded_file, index=False)
                print(f"{name}: recorded {len(predictions)} rows", flush=True)
                continue
            actual_file = Path(scratch, "actual.csv")
            predictions.to_csv(actual_file, index=False)
            differing_columns = find_differing_columns(actual_file, recorded_file)
        failure_count += bool(differing_columns)
        outcome = f"differs in {differing_columns}" if differing_columns else "equal"
        print(f"{name}: {outcome}", flush=True)
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
