"""Compilation dominates a small run, so the program count must not grow with the workload."""

import shutil
from collections import Counter

import jax
import numpy as np
from PIL import Image

import jbc
from tests.compilations import count_compilations

SMALL_MODEL_VALUES = {
    "network.trunk": "cascaded",
    "features.families": "glcm",
    "training.epochs": 1,
}


def test_folds_seeds_and_image_sizes_cause_no_recompilation(
    images, small_config, tmp_path, monkeypatch
):
    monkeypatch.setenv("JBC_CACHE", str(tmp_path / "cache"))
    config = small_config.with_values(
        {**SMALL_MODEL_VALUES, "split.folds": 4, "preprocess.size": 64}
    )
    jax.clear_caches()
    with count_compilations() as first_run_counts:
        run = jbc.train(images, config, out=tmp_path / "first")
        model = jbc.load(run.folder)
        model.predict(min(images.rglob("*.png")))
        jbc.write_heat_maps(model, min(images.rglob("*.png")), tmp_path / "maps")
    expected = {
        "_run_early_stages": 1,
        "_run_late_stages": 1,
        "_search": 1,
        "solve_linear": 1,
        "train_step": 1,
    }
    assert {name: first_run_counts[f"jit({name})"] for name in expected} == expected, (
        first_run_counts
    )
    assert first_run_counts.total() <= 40, first_run_counts

    mixed_size_images = shutil.copytree(images, tmp_path / "mixed")
    for number, path in enumerate(sorted(mixed_size_images.rglob("*.png"))):
        Image.open(path).resize((64 + number, 90 - number // 2)).save(path)
    with count_compilations() as additional_counts:
        model.predict(mixed_size_images)
        model.predict(np.zeros((3, 500, 333), np.uint8))
        jbc.train(mixed_size_images, config.with_values({"seed": 1}), out=tmp_path / "second")
    # The second run may be the first in which a fold retains the cascaded block.
    assert additional_counts <= Counter({"jit(_score_batch)": 1}), additional_counts
