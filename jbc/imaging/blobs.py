"""Scale-space blob detection by the determinant of the Hessian."""

import numpy as np

from jbc.imaging.planes import apply_separable_filter, resize

# The levels are half an octave apart, and span blob standard deviations of 1.5 to 16 pixels.
_LEVEL_COUNT = 9
_BLUR_SIGMA_PX = 1.4
_MIN_BLOB_STRENGTH = 0.002


def detect_blobs(density: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale in octaves and the strength of each bright blob in `density` [H, W]."""
    # Bilinear resizing blurs the coarser levels, so the full-size level uses a larger sigma.
    responses = [
        _compute_hessian_determinant(density, 1.03) * 0.55**2,
        _compute_hessian_determinant(density, 1.46),
    ]
    for level in range(1, _LEVEL_COUNT):
        size = tuple(max(1, round(length * 2 ** (-level / 2))) for length in density.shape)
        responses.append(_compute_hessian_determinant(resize(density, size), _BLUR_SIGMA_PX))

    octaves, strengths = [], []
    for level in range(len(responses) - 2):
        finer, current, coarser = _sample_scale_maxima(responses[level : level + 3])
        # Refine the scale to the vertex of the parabola through the three levels.
        level_offsets = (coarser - finer) / (4 * current - 2 * finer - 2 * coarser)
        octaves.append((level + level_offsets) / 2)
        strengths.append(current)
    return np.concatenate(octaves), np.concatenate(strengths)


def _sample_scale_maxima(responses: list[np.ndarray]) -> np.ndarray:
    """Return the square roots [3, k] of the Hessian responses at k scale-space maxima.

    `responses` contains the maps of three adjacent scales. A scale-space maximum is a local maximum
    of the middle map that exceeds the finer and the coarser map at the same relative position.
    """
    relative_positions = (_find_local_maxima(responses[1]) + 0.5) / responses[1].shape
    samples = []
    for response in responses:
        rows, columns = (relative_positions * response.shape).astype(int).T
        samples.append(response[rows, columns])
    finer, current, coarser = samples
    is_maximum = (current > finer) & (current > coarser)
    return np.sqrt(np.array(samples)[:, is_maximum].clip(0))


def _find_local_maxima(response: np.ndarray) -> np.ndarray:
    """Return the row and column [k, 2] of each 3×3 local maximum of `response` above the noise."""
    # SciPy's `maximum_filter` takes five times as long as these two separable passes.
    maxima = np.pad(response, 1, constant_values=0)
    for _ in range(2):
        maxima = np.maximum(np.maximum(maxima[:-2], maxima[2:]), maxima[1:-1]).T
    indices = np.flatnonzero((response == maxima) & (response > _MIN_BLOB_STRENGTH**2))
    return np.column_stack(np.divmod(indices, response.shape[1]))


def _compute_hessian_determinant(density: np.ndarray, sigma_px: float) -> np.ndarray:
    """Return the Hessian determinant of `density` after a Gaussian blur of `sigma_px`.

    The determinant is large on round peaks, and small on fibres and the edges of glands.
    """
    offsets = np.arange(-round(3 * sigma_px), round(3 * sigma_px) + 1)
    blurred = apply_separable_filter(density, np.exp(-((offsets / sigma_px) ** 2) / 2))
    padded = np.pad(blurred, 1, "edge")
    doubled_centre = 2 * padded[1:-1, 1:-1]
    # Clamping dxx at 0 prevents local minima from having a positive determinant.
    dxx = np.minimum(padded[1:-1, 2:] + padded[1:-1, :-2] - doubled_centre, 0)
    dyy = padded[2:, 1:-1] + padded[:-2, 1:-1] - doubled_centre
    row_differences = padded[2:] - padded[:-2]
    dxy = (row_differences[:, 2:] - row_differences[:, :-2]) / 4
    return dxx * dyy - dxy**2
