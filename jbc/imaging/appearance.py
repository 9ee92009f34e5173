"""Global colour and texture statistics that separate imaging modalities, regardless of content."""

import numpy as np

_SAMPLES_PER_AXIS = 64


def compute_appearance_statistics(pixels: np.ndarray) -> np.ndarray:
    """Compute six appearance statistics [B, 6] of uint8 `pixels` [B, H, W, 3].

    The columns are log chroma, green-magenta hue, red-blue hue, brightness, log contrast, and the
    log ratio of adjacent-pixel differences to contrast. Each is scaled so that a difference of 1
    is clearly visible.
    """
    step = max(1, min(pixels.shape[1:3]) // _SAMPLES_PER_AXIS)
    samples = pixels[:, ::step, :-1:step].astype(np.float32)
    red, green, blue = np.moveaxis(samples, -1, 0)
    magenta_green, blue_red = (red + blue) / 2 - green, blue - red
    intensity = red + green + blue
    neighbour_intensity = pixels[:, ::step, 1::step].sum(-1, dtype=np.float32)
    # The median is insensitive to a coloured caption or Doppler overlay on a greyscale scan.
    chroma = np.median(np.hypot(magenta_green, blue_red), axis=(1, 2))
    contrast = intensity.std((1, 2)) / 3 + 1
    local_contrast = np.abs(intensity - neighbour_intensity).mean((1, 2)) / 3 + 0.25
    columns = [
        np.log(chroma + 3),
        magenta_green.mean((1, 2)) / (chroma + 20),
        (blue_red / 2).mean((1, 2)) / (chroma + 20),
        intensity.mean((1, 2)) / 3 / 64,
        np.log(contrast),
        np.log(local_contrast / contrast),
    ]
    return np.column_stack(columns).astype(np.float32)
