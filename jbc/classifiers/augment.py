"""Data augmentation by random flips, 90° rotations and translations."""

import numpy as np


def augment(images: np.ndarray, rng: np.random.Generator, upright: bool = False) -> np.ndarray:
    """Return `images` [B, H, W, C], each with a random shape-preserving flip or rotation.

    A square image has 8 such symmetries, and a non-square image has 4. `upright` allows only the
    horizontal flip.
    """
    is_square = images.shape[1] == images.shape[2]
    draws = rng.integers(2, size=(len(images), 3))
    augmented = []
    for image, (flips_rows, flips_columns, transposes) in zip(images, draws, strict=True):
        if flips_rows and not upright:
            image = image[::-1]
        if flips_columns:
            image = image[:, ::-1]
        if transposes and is_square and not upright:
            image = image.swapaxes(0, 1)
        augmented.append(image)
    return np.stack(augmented)


def shift(images: np.ndarray, rng: np.random.Generator, max_fraction: float) -> np.ndarray:
    """Return `images` [B, H, W, C], each randomly translated by up to `max_fraction` of H and W.

    The uncovered region is filled by reflection.
    """
    height, width = images.shape[1:3]
    max_dy, max_dx = int(max_fraction * height), int(max_fraction * width)
    padded = np.pad(images, ((0, 0), (max_dy, max_dy), (max_dx, max_dx), (0, 0)), "symmetric")
    corners = rng.integers([2 * max_dy + 1, 2 * max_dx + 1], size=(len(images), 2))
    return np.stack(
        [
            image[top : top + height, left : left + width]
            for image, (top, left) in zip(padded, corners, strict=True)
        ]
    )
