"""Detection of confounders, on synthetic image files and on synthetic traits."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import jbc
from jbc.commands.audit import format_audit
from jbc.config.schema import Config
from jbc.data.dataset import Dataset
from jbc.evaluation.shortcuts import ShortcutStrength, score_shortcuts
from jbc.splitting.splits import split_patients

CLASSES = ("benign", "malignant")


def create_image(rng, size_px=64):
    coarse = Image.fromarray(rng.integers(60, 170, (5, 5), np.uint8))
    smooth = np.asarray(coarse.resize((size_px, size_px), Image.Resampling.BICUBIC))
    return rng.normal(smooth, 6).clip(0, 255).astype(np.uint8)


def encode_image(pixels, file_format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format, **options)
    return file.getvalue()


def add_jpeg_artefacts(pixels):
    return np.asarray(Image.open(io.BytesIO(encode_image(pixels, "JPEG", quality=30))))


def add_caliper(pixels, rng):
    row, column = rng.integers(15, 45, 2)
    pixels[row, column - 3 : column + 4] = pixels[row - 3 : row + 4, column] = 255
    return pixels


# Each factory maps a generator, a label of 0 or 1, and the image's index to the bytes of a file.
# Its key is the expected shortcut's name; trailing spaces distinguish several factories of one
# shortcut.
IMAGE_FACTORIES = {
    "size": lambda rng, label, index: encode_image(
        create_image(rng, 64 if label else (48, 80)[index % 4 // 2])
    ),
    "format": lambda rng, label, index: encode_image(create_image(rng), "BMP" if label else "PNG"),
    "compression": lambda rng, label, index: encode_image(
        create_image(rng), "JPEG", quality=75 if label else 90
    ),
    "compression ": lambda rng, label, index: encode_image(
        (add_jpeg_artefacts if label else np.copy)(create_image(rng))
    ),
    "colour": lambda rng, label, index: encode_image(create_image(rng) + np.uint8(40 * label)),
    "marks": lambda rng, label, index: encode_image(
        add_caliper(create_image(rng), rng) if label else create_image(rng)
    ),
    "marks ": lambda rng, label, index: encode_image(
        np.pad(create_image(rng, 64 - 2 * label), label, constant_values=99)
    ),
    "": lambda rng, label, index: encode_image(
        create_image(rng, rng.integers(48, 80)), ("PNG", "JPEG")[index % 4 // 2]
    ),
}


def audit_generated_images(directory, create_file):
    rng = np.random.default_rng(0)
    for number in range(32):
        path = directory / CLASSES[number % 2] / f"P{number}/a.png"
        path.parent.mkdir(parents=True)
        path.write_bytes(create_file(rng, number % 2, number))
    return jbc.audit(directory)


def list_warned_shortcuts(shortcuts):
    return [name for name, entry in shortcuts.items() if entry["warning"]]


@pytest.mark.parametrize("shortcut_name", IMAGE_FACTORIES)
def test_audit_warns_only_of_injected_shortcut(tmp_path, shortcut_name):
    findings = audit_generated_images(tmp_path / "data", IMAGE_FACTORIES[shortcut_name])
    assert list_warned_shortcuts(findings["shortcuts"]) == shortcut_name.split()
    assert format_audit(findings).count(ShortcutStrength.STRONG.description) == len(
        shortcut_name.split()
    )


def build_dataset(labels, images_per_patient=1, **traits):
    patients = np.arange(len(labels)) // images_per_patient
    cases = pd.DataFrame({"label": np.array(CLASSES)[labels], "patient": patients.astype(str)})
    return Dataset("images", cases, classes=CLASSES, traits=traits)


def test_shortcut_auc_matches_ridge_regression_on_run_folds():
    rng, labels = np.random.default_rng(0), np.repeat([0, 0, 1] * 20, 2)
    sites = rng.integers(3, size=120) + labels * rng.integers(2, size=120)
    dataset, config = (
        build_dataset(labels, 2).assign(site=sites),
        Config().with_values({"split.folds": 3}),
    )
    splits = split_patients(labels, dataset.groups, CLASSES, config.split, 0)
    scores, design = np.zeros(120), np.eye(4)[sites]
    for split in splits:
        training_labels = labels[split.development]
        weights = len(training_labels) / 4 / np.bincount(training_labels)[training_labels]
        ridge = Ridge().fit(design[split.development], training_labels, weights)
        scores[split.test] = ridge.predict(design[split.test])
    auc = score_shortcuts(dataset, config, None, splits)["site"]["auc"]
    assert auc["low"] < auc["value"] == pytest.approx(roc_auc_score(labels, scores))


@pytest.mark.parametrize(("patients", "expected"), [(8, []), (16, ["size"])])
def test_perfect_shortcut_is_detected_with_eight_patients_per_class(patients, expected):
    labels = np.repeat(np.arange(patients) % 2, 3)
    dataset = build_dataset(labels, 3, size=labels[:, None] + 4.0)
    assert list_warned_shortcuts(score_shortcuts(dataset, Config())) == expected


def test_moderate_shortcut_warns_only_near_model_auc():
    labels = np.arange(400) % 2
    dataset = build_dataset(labels, colour=np.random.default_rng(0).normal(0.8 * labels)[:, None])
    for model_auc, expected in ((0.75, ["colour"]), (0.95, [])):
        assert (
            list_warned_shortcuts(score_shortcuts(dataset, Config(), {"value": model_auc}))
            == expected
        )


def test_patient_specific_traits_have_low_false_positive_rate():
    rng, labels, warning_count = np.random.default_rng(0), np.repeat(np.arange(24) % 2, 4), 0
    for _ in range(30):
        traits = {"colour": rng.normal(size=(24, 6)), "scanner": rng.integers(8, size=(24, 1))}
        dataset = build_dataset(
            labels, 4, **{name: values.repeat(4, 0) for name, values in traits.items()}
        )
        warning_count += len(
            list_warned_shortcuts(score_shortcuts(dataset, Config(), {"value": 0.5}))
        )
    assert warning_count <= 2
