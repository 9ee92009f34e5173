"""The methods of `jbc segment`: classical algorithms, and methods that use a trained run."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from jbc.data.dataset import DataOptions
from jbc.errors import InputError, format_suggestion
from jbc.imaging.content import segment_content
from jbc.imaging.nuclei import segment_nuclei_by_saliency, segment_nuclei_by_stain
from jbc.imaging.planes import resize
from jbc.io.frames import Frame
from jbc.segmentation.baselines.thresholds import segment_by_thresholds
from jbc.segmentation.baselines.windows import compute_window_scores
from jbc.segmentation.dice import threshold_probabilities

log = logging.getLogger(__name__)
# The fraction is small because a stained tile may be almost entirely glass.
_MIN_STAINED_FRACTION = 0.001
# In 8-bit levels. This exceeds the limit of `is_coloured`, so that a tinted scan is not stained.
_MIN_STAIN_CHROMA = 16
_MIN_INTENSITY_RANGE = 8
_MIN_WINDOW_PX = 8


def _to_greyscale(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 `pixels` [H, W, 3] to uint8 luma [H, W]."""
    return np.asarray(Image.fromarray(pixels).convert("L"))


def _to_intensity(pixels: np.ndarray) -> np.ndarray:
    """Convert uint8 `pixels` [H, W, 3] to float32 luma [H, W] in [0, 1]."""
    return _to_greyscale(pixels) / np.float32(255)


METHODS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "nuclei": segment_nuclei_by_stain,
    "saliency": lambda pixels: segment_nuclei_by_saliency(_to_intensity(pixels), "frequency_tuned"),
    "spectral": lambda pixels: segment_nuclei_by_saliency(
        _to_intensity(pixels), "spectral_residual"
    ),
    "bright": lambda pixels: segment_by_thresholds(_to_greyscale(pixels)),
}
"""The classical methods, each a function from uint8 pixels [H, W, 3] to a mask [H, W]."""
_DEFAULT_METHOD = "nuclei"
_RUN_METHODS = {"learnt": "masks", "window": "lesion crops"}
"""Maps each method that requires a run to a description of the required training data."""


class _Algorithm(NamedTuple):
    """A segmentation function, with the requirements on the input images."""

    name: str
    segment: Callable[[np.ndarray, float], np.ndarray]
    """A function from uint8 pixels [H, W, 3] and their microns per pixel to a mask [H, W]."""
    data_options: DataOptions = DataOptions()
    remove_borders: bool = True
    require_scale: Callable[[Frame], None] | None = None


class SegmentationMethod:
    """A validated choice of method, which converts images to masks when called.

    `window` and `stride` are in pixels, and apply to the method "window".
    """

    def __init__(
        self, method: str | None, run: str | Path | None = None, window: int = 64, stride: int = 16
    ) -> None:
        _validate_method(method, has_run=run is not None)
        self._is_default = method is None and run is None
        if run is None:
            name = method or _DEFAULT_METHOD
            self._algorithm = _Algorithm(name, lambda pixels, _mpp: METHODS[name](pixels))
        else:
            self._algorithm = _load_run_algorithm(run, method, window, stride)

    def __call__(self, pixels: np.ndarray, mpp: float = 0) -> tuple[np.ndarray, str]:
        """Return the mask of uint8 `pixels` [H, W, 3], and the name of the method.

        `mpp` is the microns per pixel, or 0 if unknown.
        """
        algorithm = self._algorithm
        if _is_blank(pixels):
            return np.zeros(pixels.shape[:2], bool), algorithm.name
        mask = segment_content(
            lambda content: algorithm.segment(content, mpp), pixels, algorithm.remove_borders
        )
        return mask, algorithm.name

    @property
    def data_options(self) -> DataOptions:
        """The options with which images must be decoded for this method."""
        return self._algorithm.data_options

    def require_scale(self, frame: Frame) -> None:
        """Raise `InputError` if `frame` would be downsampled far below the training scale."""
        if self._algorithm.require_scale:
            self._algorithm.require_scale(frame)

    def supports_image(self, pixels: np.ndarray) -> bool:
        """Return False for greyscale `pixels` under the default method, which requires stain."""
        if not self._is_default:
            return True
        red, green, blue = np.moveaxis(pixels[::2, ::2], -1, 0).astype(np.int16)
        is_stained = np.maximum(abs(red - green), abs(blue - green)) > _MIN_STAIN_CHROMA
        return bool(is_stained.mean() > _MIN_STAINED_FRACTION) or _is_blank(pixels)


def _validate_method(method: str | None, has_run: bool) -> None:
    """Raise `InputError` if `method` is unknown, or is inconsistent with `has_run`."""
    if method is None:
        return
    names = [*METHODS, *_RUN_METHODS]
    if method not in names:
        raise InputError(
            f"--method '{method}' is unknown. {format_suggestion(method, names)}",
            code="unknown_segmentation_method",
        )
    if method in _RUN_METHODS and not has_run:
        raise InputError(
            f"--method {method} requires --run. Pass a run trained on {_RUN_METHODS[method]}.",
            code="method_requires_run",
        )
    if method in METHODS and has_run:
        raise InputError(
            f"--method {method} does not use a run. Remove --run or --method.",
            code="method_takes_no_run",
        )


def _load_run_algorithm(
    run: str | Path, method: str | None, window: int, stride: int
) -> _Algorithm:
    """Return the segmentation network of `run`, or else a sliding-window algorithm.

    The sliding window is used if `run` was not trained on masks, or if `method` is "window".
    """
    if window < _MIN_WINDOW_PX or not 1 <= stride <= window:
        raise InputError(
            f"--window must be at least {_MIN_WINDOW_PX} and --stride between 1 and --window, but "
            f"got --window {window} and --stride {stride}.",
            code="invalid_window",
        )
    algorithm = None if method == "window" else _load_learnt_algorithm(run)
    if algorithm is None and method == "learnt":
        raise InputError(
            f"--method learnt requires a run that was trained on masks, and {run} was not. Train "
            "on data with ground-truth masks.",
            code="run_has_no_segmenter",
        )
    return algorithm or _load_window_algorithm(run, window, stride)


def _load_learnt_algorithm(run: str | Path) -> _Algorithm | None:
    """Return the segmentation network of `run`, or None if `run` was not trained on masks."""
    # These modules are slow to import, and the classical methods do not need them.
    from jbc.model.training_scale import require_training_scale
    from jbc.runs.mask_runs import load_run_segmenter

    loaded = load_run_segmenter(run)
    if loaded is None:
        return None
    segmenter, config = loaded

    def segment_image(pixels: np.ndarray, mpp: float) -> np.ndarray:
        probabilities = segmenter.predict_probabilities(Frame(pixels, mpp=mpp))
        return threshold_probabilities(probabilities, pixels.shape[:2], segmenter.threshold)

    require_scale = partial(require_training_scale, config) if segmenter.tokens else None
    return _Algorithm(
        "learnt", segment_image, config.data, config.preprocess.remove_borders, require_scale
    )


def _load_window_algorithm(run: str | Path, window: int, stride: int) -> _Algorithm:
    """Return the algorithm that selects the windows that `run` scores above 0.5."""
    from jbc.runs.model_store import load

    model = load(run)
    if model.input_spec.feature_columns is not None:
        raise InputError(
            f"--run {run} was trained on a table. Pass a run that was trained on images.",
            code="input_type_mismatch",
        )
    log.info("Segmenting the regions that the run classifies as '%s'.", model.classes[-1])

    def score_windows(windows: np.ndarray) -> np.ndarray:
        scores = model.score(model.encode(list(windows)))
        return scores.to_case_table(model.classes)["score"].to_numpy()

    def segment_image(pixels: np.ndarray, _mpp: float) -> np.ndarray:
        return compute_window_scores(pixels, score_windows, window, stride) > 0.5

    config = model.config
    return _Algorithm("window", segment_image, config.data, config.preprocess.remove_borders)


def _is_blank(pixels: np.ndarray) -> bool:
    """Return whether `pixels` [H, W, 3] are uniform once 4× downsampling has averaged the noise."""
    shape = tuple(math.ceil(length / 4) for length in pixels.shape[:2])
    ranges = (np.ptp(resize(pixels[..., channel], shape)) for channel in range(3))
    return all(value_range < _MIN_INTENSITY_RANGE for value_range in ranges)
