"""Saliency maps of a greyscale image, in NumPy so that a new image size needs no compilation."""

from typing import Literal

import numpy as np
import scipy

from jbc.imaging.planes import resize

SaliencyMethod = Literal["frequency_tuned", "spectral_residual"]

_BINOMIAL_TAPS = np.array([1, 4, 6, 4, 1]) / 16
_SPECTRUM_WIDTH_PX = 64
_RESIDUAL_BLUR_SIGMA_PX = 2.5


def compute_frequency_tuned_saliency(grey: np.ndarray) -> np.ndarray:
    """Return the frequency-tuned saliency of `grey` [H, W] (Achanta et al. 2009).

    The saliency is the absolute difference between the blurred image and the mean of `grey`.
    """
    blurred = scipy.ndimage.correlate1d(grey, _BINOMIAL_TAPS, axis=0)
    blurred = scipy.ndimage.correlate1d(blurred, _BINOMIAL_TAPS, axis=1)
    return np.abs(blurred - grey.mean())


def compute_spectral_residual_saliency(grey: np.ndarray) -> np.ndarray:
    """Return the spectral residual saliency of `grey` [H, W] (Hou and Zhang 2007).

    The residual is the log amplitude spectrum minus its local mean.
    """
    height, width = grey.shape
    row_count = int(np.clip(round(_SPECTRUM_WIDTH_PX * height / width), 1, height))
    spectrum = np.fft.fft2(resize(grey, (row_count, _SPECTRUM_WIDTH_PX)).astype(float))
    # Synthetic shapes have exact zeros in their spectra, which would dominate the mean logarithm.
    amplitude = np.maximum(np.abs(spectrum), np.sqrt(spectrum.size) / 255)
    local_mean = np.exp(scipy.ndimage.uniform_filter(np.log(amplitude), 3, mode="wrap"))
    energy = np.abs(np.fft.ifft2(spectrum / local_mean)) ** 2
    return resize(scipy.ndimage.gaussian_filter(energy, _RESIDUAL_BLUR_SIGMA_PX), (height, width))


def compute_saliency_map(grey: np.ndarray, method: SaliencyMethod) -> np.ndarray:
    """Return the non-negative saliency [H, W] of `grey` [H, W] in [0, 1], computed by `method`."""
    if method == "frequency_tuned":
        return compute_frequency_tuned_saliency(grey)
    return compute_spectral_residual_saliency(grey)
