"""Synthetic H&E images, with benign or malignant cell nests, for `jbc train` without data."""

import atexit
import shutil
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from jbc.data.dataset import DataOptions, Dataset
from jbc.data.read import read_dataset

DEMO_SIZE_PX = 168
_PATIENT_COUNT, _MPP = 200, 0.84
_SUPERSAMPLING_FACTOR = 2
# The optical densities of haematoxylin and of eosin, in red, green and blue.
_STAIN_MATRIX = np.array([[0.62, 0.72, 0.3], [0.05, 0.62, 0.24]])
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(16) / 16)


def read_demo(options: DataOptions) -> Dataset:
    """Return the synthetic data set, whose images are generated once per process."""
    dataset = read_dataset(_write_demo_directory(), options).assign(mpp=options.mpp or _MPP)
    note = "These images are synthetic. The scores say nothing about real tissue."
    return replace(dataset, description_template="synthetic images", notes=(note,))


def is_demo_file(file: object) -> bool:
    """Return whether `file` is the path of an image that this process generated."""
    has_images = _write_demo_directory.cache_info().currsize > 0
    return has_images and isinstance(file, Path) and file.is_relative_to(_write_demo_directory())


@cache
def _write_demo_directory() -> Path:
    """Write the demo images as CLASS/PATIENT/0.png, and return the temporary root directory.

    The directory is deleted when the process exits.
    """
    root = Path(tempfile.mkdtemp(prefix="jbc-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for patient in range(_PATIENT_COUNT):
        image, _ = draw_slide(np.random.default_rng(patient), malignant=bool(patient % 2))
        directory = root / ("benign", "malignant")[patient % 2] / f"synthetic-{patient:03}"
        directory.mkdir(parents=True)
        image.save(directory / "0.png", compress_level=1)
    return root


def draw_slide(rng: np.random.Generator, malignant: bool) -> tuple[Image.Image, np.ndarray]:
    """Return an image of stroma, fat, ducts and one cell nest, and the nest's x, y and radius.

    Malignant nests tend to have larger nuclei. Nest size and staining do not depend on the class.
    """
    grade = np.clip(rng.normal(malignant, 0.33), -0.2, 1.5)
    radius = rng.uniform(22, 38)
    nest = np.array([*rng.uniform(radius, DEMO_SIZE_PX - radius, 2), radius])
    canvas = _StainCanvas(rng)
    for centre in rng.uniform(0, DEMO_SIZE_PX, (45, 2)):  # Fibroblast nuclei.
        canvas.draw_ellipse(centre, 1.8, (150, 70), aspect_ratio=2.4, angle=canvas.fibre_angle)
    for centre in rng.uniform(0, DEMO_SIZE_PX, (rng.integers(5), 2)):  # Adipocytes.
        canvas.draw_ellipse(centre, rng.uniform(7, 13), (2, 6), aspect_ratio=1.15)
    circles = [nest]
    for duct in rng.uniform((0, 0, 9), (DEMO_SIZE_PX, DEMO_SIZE_PX, 17), (12, 3)):
        is_separate = all(
            np.hypot(*(duct - other)[:2]) > duct[2] + other[2] + 6 for other in circles
        )
        if is_separate and len(circles) < 5:
            circles.append(duct)
            canvas.draw_duct(duct[:2], duct[2])
    canvas.draw_nest(nest[:2], radius, nucleus_radius=2.2 * 1.7**grade)
    return canvas.render_image(), nest


class _StainCanvas:
    """A supersampled map of the haematoxylin and eosin concentrations, from 0 to 255."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self.fibre_angle = rng, rng.uniform(0, np.pi)
        # Noise that is stretched along one axis resembles collagen fibres.
        noise = rng.normal(70, 24, (2 * DEMO_SIZE_PX // 3, DEMO_SIZE_PX // 10))
        fibres = Image.fromarray(np.uint8(noise.clip(0, 255)))
        fibres = fibres.resize((3 * DEMO_SIZE_PX // 2,) * 2, Image.Resampling.BICUBIC)
        fibres = ImageOps.crop(fibres.rotate(-np.degrees(self.fibre_angle)), DEMO_SIZE_PX // 4)
        eosin = fibres.resize(
            (_SUPERSAMPLING_FACTOR * DEMO_SIZE_PX,) * 2, Image.Resampling.BILINEAR
        )
        self._concentrations = Image.merge("LA", (eosin.point(lambda value: value // 6), eosin))
        self._drawing = ImageDraw.Draw(self._concentrations)

    def draw_ellipse(
        self,
        centre: np.ndarray,
        radius: float,
        concentrations: tuple[int, int],
        aspect_ratio: float = 1.0,
        angle: float | None = None,
    ) -> None:
        """Fill an ellipse with the area of a circle of `radius`. The default `angle` is random."""
        rotation = np.exp(1j * (self._rng.uniform(0, np.pi) if angle is None else angle))
        contour = _UNIT_CIRCLE.real * aspect_ratio**0.5 + 1j * _UNIT_CIRCLE.imag / aspect_ratio**0.5
        points = _SUPERSAMPLING_FACTOR * (radius * rotation * contour + complex(*centre))
        self._drawing.polygon(points.view(float).tolist(), concentrations)

    def draw_nucleus(self, centre: np.ndarray, mean_radius: float) -> None:
        """Draw a nucleus of random size, orientation and haematoxylin concentration."""
        radius = mean_radius * self._rng.uniform(0.8, 1.2)
        self.draw_ellipse(centre, radius, (int(self._rng.integers(130, 210)), 60), aspect_ratio=1.4)

    def draw_duct(self, centre: np.ndarray, radius: float) -> None:
        """Draw a lumen inside a ring of epithelial nuclei."""
        self.draw_ellipse(centre, radius + 3, (45, 75))
        self.draw_ellipse(centre, radius - 5, (2, 6), aspect_ratio=1.3)
        for angle in np.linspace(0, 2 * np.pi, int(1.1 * radius), endpoint=False):
            direction = np.array([np.cos(angle), np.sin(angle)])
            self.draw_nucleus(centre + radius * direction + self._rng.normal(0, 0.7, 2), 2.2)

    def draw_nest(self, centre: np.ndarray, radius: float, nucleus_radius: float) -> None:
        """Draw cells on a jittered grid, within `radius` of `centre`."""
        steps = np.arange(-radius, radius, 2.5 * nucleus_radius)
        offsets = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
        offsets += self._rng.normal(0, 0.5 * nucleus_radius, offsets.shape)
        is_inside = np.hypot(*offsets.T) < radius * self._rng.uniform(0.8, 1, len(offsets))
        positions = centre + offsets[is_inside]
        for position in positions:
            self.draw_ellipse(position, 2.2 * nucleus_radius, (50, 75))
        for position in positions:
            self.draw_nucleus(position, nucleus_radius)

    def render_image(self) -> Image.Image:
        """Return an RGB image computed by the Beer–Lambert law, with random stain intensities."""
        bands = [band.reduce(_SUPERSAMPLING_FACTOR) for band in self._concentrations.split()]
        densities = np.dstack([np.array(band) for band in bands]) / 110
        densities *= self._rng.lognormal(0, 0.15, 2) * self._rng.normal(1, 0.08, densities.shape)
        return Image.fromarray(np.uint8(250 * np.exp(-densities.clip(0) @ _STAIN_MATRIX)))
