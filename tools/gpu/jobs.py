"""The kernels and small runs that the GPU tools compile, compare and time, without downloads.

python -m tools.gpu.jobs RUN DIRECTORY
"""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import jbc
import jbc_kernels as kernels

os.environ["JBC_SECRET"] = "the secret of runs that are thrown away"

# The db4 filter coefficients, since a GPU machine may lack PyWavelets.
_LOW = np.array(
    [0.2303778, 0.7148466, 0.6308808, -0.0279838, -0.1870348, 0.0308414, 0.032883, -0.0105974]
)
_HIGH = _LOW[::-1] * [1, -1, 1, -1, 1, -1, 1, -1]
DB4 = [taps.tolist() for taps in (_LOW[::-1], _HIGH[::-1], _LOW, _HIGH)]

KERNELS: dict[str, Callable[[Any], Any]] = {
    "dwt": partial(kernels.wavedec2, wavelet=DB4, level=3),
    "dwt and inverse": lambda x: kernels.waverec2(KERNELS["dwt"](x), DB4),
    "modwt": partial(kernels.modwt2, wavelet=DB4, level=3),
    "glcm": lambda x: kernels.glcm_features(kernels.glcm(kernels.quantise(x))),
    "median": kernels.median_filter,
    "wiener": kernels.wiener_filter,
    "hats": kernels.hat_contrast,
    "hessian": kernels.hessian_response,
    "shearlet statistics": kernels.shearlet_statistics,
    "curvelet statistics": kernels.curvelet_statistics,
}

SMALL = {
    "preprocess.size": 64,
    "network.weights": "random",
    "selection.steps": 3,
    "training.epochs": 2,
    "tuning.steps": 1,
    "tuning.epochs": 1,
}
_GLCM_ONLY = {"features.families": "glcm"}
# With random network weights, the robust branch is disabled unless its trunk is set explicitly.
_ROBUST = {"robust.trunk": "dinov2-small", "robust.weights": "random", "robust.tiles": 1}
_LESIONS = {"masks": {"network": "tokens", "size": 56, "steps": 2}}


def write_images(directory: Path, has_masks: bool) -> None:
    """Write synthetic color images, or grayscale images and masks if `has_masks`."""
    from jbc.data.builtin import write_synthetic_images

    write_synthetic_images(directory, patient_count=16, images_per_patient=3, size_px=64)
    if not has_masks:
        return
    for file in list(directory.rglob("*.png")):
        grey = Image.open(file).convert("L")
        grey.save(file)
        grey.point(lambda value: 255 * (value < 128)).save(file.with_stem(f"{file.stem}_mask"))


def train_and_predict(preset: str, values: dict, directory: Path, has_masks: bool = False) -> None:
    write_images(directory / "images", has_masks)
    config = jbc.load_config(preset).with_values(SMALL | values)
    results = jbc.train(directory / "images", config, out=directory / "run")
    if has_masks and "dice" not in results.metrics["test"]:
        sys.exit("The run has masks, but metrics.json has no Dice score.")
    probe = shutil.copy(min(directory.glob("images/*/*/*.png")), directory)
    if config.data.task == "masks":
        jbc.segment(probe, directory / "masks", run=directory / "run")
    elif values.get("network.cascade_width"):
        jbc.write_heat_maps(jbc.load(directory / "run"), probe, directory / "maps")
    else:
        jbc.load(directory / "run").predict(directory / "images")


def search_table(directory: Path) -> None:
    values = {"selection": {"classifier": "knn", "steps": 3}, "tuning": {"steps": 1, "epochs": 1}}
    config = jbc.load_config().with_values(values)
    for target in ("features", "hyperparameters"):
        jbc.search(None, config, target=target, out=directory / target)


def search_views(directory: Path) -> None:
    write_images(directory / "images", has_masks=False)
    config = jbc.load_config().with_values(SMALL | _GLCM_ONLY)
    jbc.search(directory / "images", config, target="views", out=directory / "run")


def _make_job(
    preset: str, values: dict | None = None, has_masks: bool = False
) -> Callable[[Path], None]:
    return partial(train_and_predict, preset, values or {}, has_masks=has_masks)


RUNS = {
    "default": _make_job(
        "fs-resnet", _ROBUST | {"robust.dtype": "bfloat16", "network.cascade_width": 32}
    ),
    "float32": _make_job(
        "fs-resnet", _ROBUST | {"robust.dtype": "float32", "network.dtype": "float32"}
    ),
    "masks": _make_job("fs-resnet", _GLCM_ONLY | _ROBUST | _LESIONS, has_masks=True),
    "segment": _make_job("segment", {"masks": {"network": "pixels", "steps": 2}}, has_masks=True),
    "search": search_table,
    "views": search_views,
    "bags": _make_job(
        "fs-resnet",
        _GLCM_ONLY | {"data.bag_column": "patient", "bags": {"pooling": "attention", "steps": 2}},
    ),
    "fine-tuning": _make_job("fs-resnet", _GLCM_ONLY | {"network.frozen": False}),
    "vit-fine-tuning": _make_job(
        "fs-resnet", _GLCM_ONLY | {"network": {"trunk": "dinov2-small", "frozen": False}}
    ),
    "fs-resnet-paper": _make_job("fs-resnet-paper", {"features.families": "glcm"}),
    "psownn": _make_job("psownn", {"classifier.steps": 5}),
    "bpbrw": _make_job("bpbrw", {"classifier.trees": 10}),
    **{name: _make_job(name) for name in ("psownn-cnn", "cnn-pso", "ga-cnn", "resnet-ga")},
}

if __name__ == "__main__":
    RUNS[sys.argv[1]](Path(sys.argv[2]))
