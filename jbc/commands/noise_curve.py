"""Measure how a model's metrics degrade as Gaussian noise is added to the inputs."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbc.data.dataset import Dataset
from jbc.encoders.feature_set import FEATURES, FeatureSet
from jbc.encoders.robust import SCALE
from jbc.imaging.content import extract_content
from jbc.io.frames import Frame
from jbc.io.images import ImageRef, open_image
from jbc.io.images.colour import compute_chroma
from jbc.model.clinical_regression import CLINICAL, add_clinical_features
from jbc.model.model import Model
from jbc.runs.result_tables import collect_outcomes, compute_summary_metrics
from jbc.runtime.threads import map_in_threads

log = logging.getLogger(__name__)
_MAX_IMAGE_COUNT = 64
_MAX_HISTOLOGY_SIZE = (2048, 2048)


def measure_noise_curve(
    dataset: Dataset, model: Model, features: FeatureSet, levels: Sequence[float]
) -> dict[str, Any] | None:
    """Return the metrics of `model` on `dataset` without noise, and at each of the noise `levels`.

    `features` are those of the original cases. The result is None without `levels`, and for a
    model of bags.
    """
    if not levels:
        return None
    if model.input_spec.group_bags:
        log.info("Skipped the noise curve: each level would encode every bag or tile again.")
        return None
    noise_type = _ImageNoise if dataset.has_images else _ColumnNoise
    noise = noise_type(dataset, model, features, np.random.default_rng(model.config.seed))
    covariates = features[CLINICAL][noise.rows] if model.clinical else np.zeros(0)
    curve = []
    for level in sorted({0.0, *levels}):
        noisy_features = noise.encode(level) if level else features.take(noise.rows)
        scores = model.score(add_clinical_features(noisy_features, covariates))
        metrics = compute_summary_metrics(collect_outcomes(dataset, [(noise.rows, scores)]))
        curve.append({"noise": level, **metrics})
    return {"cases": len(noise.rows), "unit": noise.unit, "levels": curve}


class _ColumnNoise:
    """Adds noise to every row of a feature table."""

    unit = "each column's standard deviation"

    def __init__(
        self, dataset: Dataset, model: Model, features: FeatureSet, rng: np.random.Generator
    ) -> None:
        self.rows = np.arange(len(features))
        self._table, self._rng = features[FEATURES], rng

    def encode(self, level: float) -> FeatureSet:
        """Return the table plus Gaussian noise of `level` × each column's standard deviation."""
        return FeatureSet.from_table(self._rng.normal(self._table, level * self._table.std(0)))


class _ImageNoise:
    """Adds noise to the pixels of a class-balanced sample of the images."""

    unit = "the intensity range"

    def __init__(
        self, dataset: Dataset, model: Model, features: FeatureSet, rng: np.random.Generator
    ) -> None:
        # A round-robin over the patients maximises the number of patients in the sample.
        shuffled = dataset.cases.sample(frac=1, random_state=rng)
        interleaved = shuffled.iloc[shuffled.groupby("patient").cumcount().argsort(kind="stable")]
        count_per_class = max(1, _MAX_IMAGE_COUNT // len(model.classes))
        self.rows = interleaved.groupby("label").head(count_per_class).index.to_numpy()

        sources = dataset.image_refs
        mpps = features[SCALE][:, 0] if SCALE in features else np.zeros(len(features))
        images = map_in_threads(lambda row: _read_input(model, sources[row], mpps[row]), self.rows)
        self._images, self._model, self._rng = list(images), model, rng

    def encode(self, level: float) -> FeatureSet:
        """Return the features of the sampled images with Gaussian noise added.

        `level` is the standard deviation of the noise, as a fraction of the intensity range.
        """
        log.info("Adding noise with a standard deviation of %g.", level)
        frames = [
            Frame(_add_gaussian_noise(pixels, level, self._rng), mpp=mpp)
            for pixels, mpp in self._images
        ]
        return self._model.encode(frames)


def _read_input(model: Model, source: ImageRef, mpp: float) -> tuple[np.ndarray, float]:
    """Return the noise-free pixels of `source`, and the microns per pixel of the result.

    If `mpp` is 0, the image is resized to the input size of `model`. A non-zero `mpp` indicates
    histology, which is read at the resolution that the tiles require.
    """
    # Remove borders first, because the extractor cannot detect them in a noisy image.
    image = extract_content(open_image(source), model.config.preprocess.remove_borders).image
    if not mpp:
        # Padding is omitted, because a mask head would detect the lesion's reflection in it.
        return model.extractor.framing.read_unpadded(np.asarray(image)), 0
    original_width = image.width
    image.thumbnail(_MAX_HISTOLOGY_SIZE)
    return np.asarray(image), mpp * original_width / image.width


def _add_gaussian_noise(
    pixels: np.ndarray, noise_std: float, rng: np.random.Generator
) -> np.ndarray:
    """Add noise of standard deviation `noise_std` (a fraction of 255) to uint8 `pixels` [H, W, 3].

    A greyscale image gets the same noise in every channel.
    """
    channel_count = 3 if compute_chroma(pixels[::8, ::8]).any() else 1
    noise = rng.standard_normal((*pixels.shape[:2], channel_count), np.float32)
    return np.rint(pixels + 255 * noise_std * noise).clip(0, 255).astype(np.uint8)
