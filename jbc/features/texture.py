"""Wavelet band statistics and GLCM features of greyscale images [B, H, W] in [0, 1]."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import jbc_kernels as kernels
from jbc.runtime.traces import cache_trace

if TYPE_CHECKING:
    from jbc.features.options import FeatureOptions

_BASIC_GLCM_FEATURE_NAMES = ("energy", "correlation", "entropy", "contrast", "homogeneity")


def list_band_feature_names(bands: Sequence[str]) -> list[str]:
    """List the column name BAND_STATISTIC for each statistic of each of `bands`."""
    return [f"{band}_{statistic}" for band in bands for statistic in kernels.BAND_STATISTIC_NAMES]


def list_wavelet_feature_names(options: FeatureOptions) -> list[str]:
    """List the DWT or MODWT column names: the approximation, then details from coarse to fine."""
    detail_bands = [
        f"{direction}{level}" for level in range(options.levels, 0, -1) for direction in "hvd"
    ]
    return list_band_feature_names([f"a{options.levels}", *detail_bands])


def _compute_wavelet_statistics(coefficients: Sequence) -> Array:
    """Return the statistics [B, bands, statistics] of `coefficients` in `wavedec2`'s layout."""
    approximation, *details = coefficients
    levels = [approximation[:, None], *(jnp.stack(level, axis=1) for level in details)]
    return jnp.concatenate([kernels.band_statistics(bands) for bands in levels], axis=1)


@partial(jax.jit, static_argnums=1)
@cache_trace
def compute_dwt_statistics(grey: Array, options: FeatureOptions) -> Array:
    """Compute the band statistics of the discrete wavelet transform of `grey`."""
    coefficients = kernels.wavedec2(grey, options.wavelet, level=options.levels)
    return _compute_wavelet_statistics(coefficients)


@partial(jax.jit, static_argnums=1)
@cache_trace
def compute_modwt_statistics(grey: Array, options: FeatureOptions) -> Array:
    """Compute the band statistics of the maximal-overlap discrete wavelet transform of `grey`."""
    coefficients = kernels.modwt2(grey, options.wavelet, level=options.levels)
    return _compute_wavelet_statistics(coefficients)


def list_glcm_feature_names(options: FeatureOptions) -> Sequence[str]:
    """List the GLCM features that `options.glcm` selects."""
    return _BASIC_GLCM_FEATURE_NAMES if options.glcm == "five" else kernels.GLCM_FEATURE_NAMES


def compute_glcm_features(
    grey: Array, options: FeatureOptions, masks: ArrayLike | None = None
) -> Array:
    """Compute the GLCM features [B, columns] of `grey`, within `masks` [B, H, W] if given."""
    counts = _count_cooccurrences(grey, options.grey_levels, masks)
    return _compute_haralick_features(counts, list_glcm_feature_names(options))


@partial(jax.jit, static_argnums=1)
@cache_trace
def _count_cooccurrences(grey: Array, levels: int, masks: Array | None) -> Array:
    """Return the co-occurrence matrices of `grey`, after quantisation to `levels` grey levels."""
    return kernels.glcm(kernels.quantise(grey, levels), levels=levels, mask=masks)


@partial(jax.jit, static_argnames="names")
@cache_trace
def _compute_haralick_features(counts: Array, names: Sequence[str]) -> Array:
    """Return the features `names` of the co-occurrence matrices `counts`."""
    columns = np.array([kernels.GLCM_FEATURE_NAMES.index(name) for name in names])
    return kernels.glcm_features(counts)[:, columns]
