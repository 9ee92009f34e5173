"""Data sets that require no download: the Wisconsin table, and synthetic textures of any size."""

from pathlib import Path

import numpy as np
import pandas as pd
import scipy
from PIL import Image

from jbc.data.dataset import Dataset

_STROMA, _NUCLEUS, _LUMEN = np.array([[0.88, 0.62, 0.76], [0.36, 0.2, 0.52], [0.96, 0.94, 0.96]])


def read_wisconsin() -> Dataset:
    """Return scikit-learn's copy of the Wisconsin table (Wolberg, Street and Mangasarian)."""
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    ids = np.arange(1, len(data.target) + 1).astype(str)
    labels = data.target_names[data.target]
    return Dataset(
        "rows of the Wisconsin diagnostic table",
        pd.DataFrame({"id": ids, "path": "", "patient": "wisconsin-" + ids, "label": labels}),
        table=data.data.astype(np.float32),
        columns=tuple(map(str, data.feature_names)),
    )


def write_synthetic_images(
    directory: Path,
    *,
    patient_count: int = 40,
    images_per_patient: int = 5,
    size_px: int = 96,
    seed: int = 0,
) -> None:
    """Write tissue-like images under `directory`, as CLASS/PATIENT/NAME.png.

    Malignant tissue has more and larger nuclei. Each patient has a random stain and grade, so the
    classes overlap, and an image-level split produces optimistic metrics, as with real slides.
    """
    rng = np.random.default_rng(seed)
    for patient in range(patient_count):
        malignant = patient % 2
        grade = malignant + rng.normal(0, 0.3)
        stain = rng.normal(1, 0.05, 3)
        patient_directory = (
            directory / ("benign", "malignant")[malignant] / f"synthetic-{patient:03}"
        )
        patient_directory.mkdir(parents=True, exist_ok=True)
        for index in range(images_per_patient):
            tissue = draw_tissue(rng, size_px, grade + rng.normal(0, 0.15)) * stain
            Image.fromarray(np.uint8(255 * tissue.clip(0, 1))).save(
                patient_directory / f"{index}.png"
            )


def draw_tissue(rng: np.random.Generator, size_px: int, grade: float) -> np.ndarray:
    """Return an RGB tissue texture [size_px, size_px, 3] with values in approximately [0, 1].

    The size and density of the nuclei increase with `grade`.
    """

    def draw_blobs(sigma_px: float, threshold: float) -> np.ndarray:
        field = scipy.ndimage.gaussian_filter(
            rng.normal(size=(size_px, size_px)), sigma_px, mode="wrap"
        )
        return np.clip(3 * (field / field.std() - threshold), 0, 1)[..., None]

    tissue = _STROMA + draw_blobs(1.5 * 1.4**grade, 1.1 - 0.4 * grade) * (_NUCLEUS - _STROMA)
    tissue += draw_blobs(7, 1.0) * (_LUMEN - tissue)
    return tissue + rng.normal(0, 0.02, tissue.shape)
