"""Segment many small objects, such as nuclei, from image pixels at native resolution."""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import expit

from jbc.runtime.padding import round_up
from jbc.segmentation.network import (
    CELL_SIZE,
    Batch,
    MaskNetwork,
    Params,
    compute_mask_logits,
    init_network_params,
    train_network,
)

MASK_THRESHOLD = 0.5
_NETWORK = MaskNetwork(width=64, dilations=(1, 1, 2, 4, 2, 1))
_DEFAULT_STEP_COUNT = 4500
_LEARNING_RATE = 5e-3
_BATCH_SIZE = 8
_CROP_SIZE_PX = 64
_LOG_ZOOM_STD = 0.15
# The standard deviation of the augmentation's brightness offset and of its log-contrast.
_INTENSITY_STD = 0.2
_CHANNEL_MIXING_STD = 0.06
# The maximum number of training pixels stored in memory. Training samples fewer pixels than this
# limit. For a larger dataset, a random crop of each image is stored.
_MAX_STORED_PIXELS = 2**28
_TILE_SIZE_PX = 256
_TILE_MARGIN_PX = CELL_SIZE * sum(_NETWORK.dilations)
# The minimum standard deviation in gray levels, which prevents standardisation from amplifying the
# noise of a slide's background.
_MIN_INTENSITY_STD = 20


class _ImageStatistics(NamedTuple):
    channel_means: np.ndarray
    std: np.ndarray

    def standardise(self, pixels: np.ndarray) -> np.ndarray:
        return (pixels - self.channel_means) / self.std


def fit(
    pairs: Iterable[tuple[np.ndarray, np.ndarray]], count: int, steps: int, rng: np.random.Generator
) -> Params:
    """Train a pixel network on augmented crops of `pairs`, and return the parameters.

    `pairs` yields `count` pairs of an image (uint8 [H, W, 3]) and a mask (bool [H, W]). `steps` is
    the number of training steps, and 0 selects the default of 4,500.
    """
    images, masks, statistics = [], [], []
    stored_size_px = max(2 * _CROP_SIZE_PX, int(np.sqrt(_MAX_STORED_PIXELS / count)))
    for image, mask in pairs:
        window = _sample_window(mask.shape, stored_size_px, rng)
        images.append(image[window].copy())
        masks.append(mask[window].copy())
        statistics.append(_measure_statistics(image))

    def sample_batch() -> Batch:
        rows = rng.integers(len(images), size=_BATCH_SIZE)
        examples = [_sample_example(images[row], masks[row], statistics[row], rng) for row in rows]
        cell_grid, targets = zip(*examples, strict=True)
        return np.array(cell_grid, np.float32), np.array(targets, np.float32)

    params = init_network_params(_NETWORK, 3 * CELL_SIZE**2, rng)
    step_count = steps or _DEFAULT_STEP_COUNT
    return train_network(_NETWORK, params, sample_batch, step_count, _LEARNING_RATE)


def predict_probabilities(params: Params, image: np.ndarray) -> np.ndarray:
    """Return the foreground probabilities [H, W] of a uint8 `image` [H, W, 3].

    The image is processed in overlapping tiles, so that one compiled program serves every size.
    """
    shape = image.shape[:2]
    statistics = _measure_statistics(image)
    margin = _TILE_MARGIN_PX
    padding = [(margin, margin + round_up(size, _TILE_SIZE_PX) - size) for size in shape]
    padded = np.pad(image, [*padding, (0, 0)], "symmetric")
    input_size_px = _TILE_SIZE_PX + 2 * margin
    probabilities = np.empty(shape, np.float32)
    for top, left in product(*(range(0, size, _TILE_SIZE_PX) for size in shape)):
        tile = padded[top : top + input_size_px, left : left + input_size_px]
        tile_probabilities = _predict_tile(params, statistics.standardise(tile))
        output = probabilities[top : top + _TILE_SIZE_PX, left : left + _TILE_SIZE_PX]
        height, width = output.shape
        output[:] = tile_probabilities[margin : margin + height, margin : margin + width]
    return probabilities


def _predict_tile(params: Params, tile: np.ndarray) -> np.ndarray:
    """Return the foreground probabilities of a standardised `tile`, averaged over 8 symmetries."""
    # The transposed copy is shifted by half a cell, which averages out artefacts at cell borders.
    shift = CELL_SIZE // 2
    transposed = _average_over_flips(params, np.roll(tile.swapaxes(0, 1), shift, (0, 1)))
    return (_average_over_flips(params, tile) + np.roll(transposed, -shift, (0, 1)).T) / 2


def _average_over_flips(params: Params, tile: np.ndarray) -> np.ndarray:
    flip_axes = [(), (0,), (1,), (0, 1)]
    cell_grid = np.stack([_to_cell_grid(np.flip(tile, axes)) for axes in flip_axes])
    maps = expit(np.asarray(compute_mask_logits(_NETWORK, params, cell_grid)))
    unflipped = [np.flip(flipped, axes) for flipped, axes in zip(maps, flip_axes, strict=True)]
    return np.asarray(np.mean(unflipped, axis=0))


def _measure_statistics(image: np.ndarray) -> _ImageStatistics:
    """Estimate the channel means and the pooled standard deviation from a subsample of `image`."""
    stride = 1 + max(image.shape) // 512
    sample = image[::stride, ::stride].reshape(-1, 3)
    std = np.sqrt(sample.var(0).mean() + _MIN_INTENSITY_STD**2)
    return _ImageStatistics(sample.mean(0).astype(np.float32), np.asarray(std, np.float32))


def _sample_example(
    image: np.ndarray, mask: np.ndarray, statistics: _ImageStatistics, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells and the soft mask of a crop with random zoom, colour and orientation."""
    window_size_px = round(_CROP_SIZE_PX * np.exp(rng.normal(0, _LOG_ZOOM_STD)))
    window = _sample_window(mask.shape, window_size_px, rng)
    pixels = _resize_to_crop(image[window])
    target = _resize_to_crop(mask[window].astype(np.float32))

    log_gains = rng.normal(0, _INTENSITY_STD) + rng.normal(0, _CHANNEL_MIXING_STD, 3)
    mixing = np.diag(np.exp(log_gains)) + rng.normal(0, _CHANNEL_MIXING_STD, (3, 3))
    values = statistics.standardise(pixels) @ mixing + rng.normal(0, _INTENSITY_STD, 1)

    quarter_turns = int(rng.integers(4))
    row_step = rng.choice((1, -1))
    cell_grid = _to_cell_grid(np.rot90(values, quarter_turns)[::row_step])
    return cell_grid, np.rot90(target, quarter_turns)[::row_step]


def _resize_to_crop(array: np.ndarray) -> np.ndarray:
    size = _CROP_SIZE_PX, _CROP_SIZE_PX
    return np.asarray(Image.fromarray(array).resize(size, Image.Resampling.BILINEAR))


def _sample_window(
    shape: tuple[int, ...], size_px: int, rng: np.random.Generator
) -> tuple[slice, ...]:
    """Return the slices of a uniformly placed square of `size_px` within an array of `shape`."""
    starts = rng.integers((np.array(shape) - size_px).clip(0) + 1)
    return tuple(slice(start, start + size_px) for start in starts)


def _to_cell_grid(values: np.ndarray) -> np.ndarray:
    """Rearrange `values` [H, W, 3] into cells [H / 4, W / 4, 48] (space-to-depth)."""
    rows, columns = len(values) // CELL_SIZE, values.shape[1] // CELL_SIZE
    return values.reshape(rows, CELL_SIZE, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)
