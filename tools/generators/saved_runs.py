"""Save a small run of each preset, which every later version must load and score unchanged.

Run this once when the format changes, with a new name, and leave the earlier directories unchanged:

    python -m tools.generators.saved_runs format-5

A residual trunk takes at least 45 MB, so large kernels are replaced by repetitions of their first
values, which a ZIP file compresses to almost nothing. The scores still depend on these kernels,
but the models are of no use for prediction.
"""

import argparse
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from jbc.runtime.locations import enable_compilation_cache

enable_compilation_cache()

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from PIL import Image  # noqa: E402

import jbc  # noqa: E402
from jbc.config.schema import list_presets  # noqa: E402
from jbc.data.builtin import write_synthetic_images  # noqa: E402
from jbc.model.stages.lesion_pooling import LesionPoolingStage  # noqa: E402
from jbc.nn.trunks import open_trunk  # noqa: E402
from jbc.runs.model_store import save_fold  # noqa: E402

SAVED_RUNS = Path(__file__).parents[2] / "tests" / "runs" / "saved"
SMALL_RUN = {
    "preprocess.size": 64,
    "network.weights": "random",
    # The scores must be the same on a processor without bfloat16.
    "network.dtype": "float32",
    "selection.steps": 3,
    "training.epochs": 2,
    "tuning.optimizer": "none",
}
ROBUST = {"robust": {"trunk": "dinov2-small", "weights": "random", "dtype": "float32"}}
PRESET_VALUES = {
    "fs-resnet": ROBUST,
    "fs-resnet-large": {"features.families": "glcm"},
    "fs-resnet-paper": {"preprocess.size": 32, "features.families": "glcm"},
    "psownn": {"classifier.steps": 20, "reduction.eigen_images": 0.1},
    "bpbrw": {"classifier.trees": 10},
    "ga-cnn": {"features.families": "glcm"},
}
# This preset uses its deeper trunk only for greyscale images.
GREYSCALE_PRESETS = {"fs-resnet-large"}
MASKS = ROBUST | {"features.families": "glcm", "masks.steps": 5}
SMALL_TRUNK = {"network.trunk": "cascaded", "features.families": "glcm"}
BAGS = SMALL_TRUNK | {"data.bag_column": "patient", "bags.pooling": "attention"}
BAGS |= {"data.with_columns": "age,density"}
TILES = ROBUST | {"tiles": {"kind": "tissue", "side": 56}, "bags.pooling": "top-k", "data.mpp": 1.0}
# The period is prime, so that adjacent filters of a layer differ.
_PERIOD = 127
_MAX_UNCHANGED_SIZE = 4096


def make_compressible(variables):
    """Replace each large array in the pytree `variables` with repetitions of its first values."""

    def repeat_values(leaf):
        if leaf.size <= _MAX_UNCHANGED_SIZE:
            return np.asarray(leaf)
        values = np.ravel(leaf)[:_PERIOD]
        # All filters share this mean. If it were negative, ReLU would zero the whole layer.
        return np.resize(values - values.mean(), leaf.shape)

    return jax.tree.map(repeat_values, variables)


def open_compressible_trunk(*arguments):
    """Call `open_trunk`, and make the weights of the result compressible."""

    def replace_zero_scale(path, leaf):
        # A residual block is initialised with a scale of 0, which would cancel its kernels.
        return np.where(leaf, leaf, np.float32(0.2)) if path[-1].key == "scale" else leaf

    trunk = open_trunk(*arguments)
    variables = jax.tree.map_with_path(replace_zero_scale, make_compressible(trunk.variables))
    return replace(trunk, variables=variables)


def write_manifest(image_directory: Path) -> Path:
    """Write a manifest with the clinical columns age, which depends on the class, and density."""
    files = pd.Series(sorted(image_directory.rglob("*.png")))
    labels = files.map(lambda file: file.parts[-3])
    patients = files.map(lambda file: file.parts[-2])
    patient_indices = pd.factorize(patients)[0]
    table = {
        "path": files,
        "label": labels,
        "patient": patients,
        "age": 45 + 8 * (labels == "malignant") + patient_indices % 11,
        "density": np.array(["a", "b", "c"])[patient_indices % 3],
    }
    manifest = image_directory.with_suffix(".csv")
    pd.DataFrame(table).to_csv(manifest, index=False)
    return manifest


def save_run(preset: str, values: dict, data: Path, run: Path, probe: Path) -> None:
    """Train `preset` with the config `values` on `data`, and archive the run without its report."""
    config = jbc.load_config(preset).with_values(SMALL_RUN | values)
    with mock.patch("jbc.config.trunk_resolution.open_trunk", open_compressible_trunk):
        jbc.train(data, config, out=run)
    shutil.rmtree(run / "figures")
    (run / "report.html").unlink()
    compress_and_score(run, probe)


def compress_and_score(run: Path, probe: Path) -> None:
    """Make the folds compressible, record the log-odds of `probe`, and replace `run` by a ZIP."""
    model = jbc.load(run)
    for number, fold in enumerate(model.folds, 1):
        variables = make_compressible(fold.head.get("variables", {}))
        if model.config.network.fine_tunes and "estimator" not in fold.head:
            # After two epochs the weights on the trunk's output are near 0, so noise is added.
            dense = variables["params"]["scoring"]["dense"]
            noise = np.random.default_rng(0).standard_normal(dense["kernel"].shape, np.float32)
            dense["kernel"] = dense["kernel"] + noise
        compressible_fold = fold.replace_head(fold.head | {"variables": variables}).update_stage(
            LesionPoolingStage, lambda stage: LesionPoolingStage(make_compressible(stage.mask_head))
        )
        save_fold(run, number, compressible_fold)
    np.savetxt(run.with_suffix(".txt"), jbc.load(run).predict(probe)["log_odds"])
    shutil.make_archive(str(run), "zip", run)
    shutil.rmtree(run)


def save_runs(output_directory: Path, scratch_directory: Path) -> None:
    """Save a run of each classification preset, and one each with bags, tiles and masks."""
    colour, grey = scratch_directory / "colour", scratch_directory / "grey"
    write_synthetic_images(colour, patient_count=16, images_per_patient=3, size_px=64)
    for file in shutil.copytree(colour, grey).rglob("*.png"):
        Image.open(file).convert("L").save(file)
    shutil.copy(min(colour.rglob("*.png")), output_directory / "probe.png")
    probe = output_directory / "probe.csv"
    probe.write_text("path,patient,age,density\nprobe.png,P1,61,b\n")
    for preset in list_presets():
        if preset != "segment":
            images = grey if preset in GREYSCALE_PRESETS else colour
            save_run(
                preset, PRESET_VALUES.get(preset, {}), images, output_directory / preset, probe
            )
    manifest = write_manifest(colour)
    save_run("fs-resnet", BAGS, manifest, output_directory / "fs-resnet-bags", probe)
    save_run("fs-resnet", TILES, colour, output_directory / "fs-resnet-tiles", probe)
    for file in list(grey.rglob("*.png")):
        mask = Image.open(file).point(lambda value: 255 if value < 128 else 0)
        mask.save(file.with_stem(f"{file.stem}_mask"))
    save_run("fs-resnet", MASKS, grey, output_directory / "fs-resnet-masks", probe)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("name", help="The name of a new directory in tests/runs/saved.")
    output_directory = SAVED_RUNS / parser.parse_args().name
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as scratch_directory:
        save_runs(output_directory, Path(scratch_directory))


if __name__ == "__main__":
    main()
