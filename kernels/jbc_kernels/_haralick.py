"""Texture features of co-occurrence matrices (Haralick 1973; Soh 1999; Clausi 2002)."""

import warnings

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import entr
from jax.typing import ArrayLike

from jbc_kernels._arrays import check_axes, is_concrete, to_array, to_compute_dtype
from jbc_kernels._batching import map_batch

GLCM_FEATURE_NAMES = (
    "autocorrelation",
    "contrast",
    "correlation",
    "correlation_raw_moments",
    "cluster_prominence",
    "cluster_shade",
    "dissimilarity",
    "energy",
    "entropy",
    "inverse_difference",
    "homogeneity",
    "maximum_probability",
    "variance",
    "sum_average",
    "sum_variance",
    "sum_entropy",
    "difference_variance",
    "difference_entropy",
    "imc1",
    "imc2",
    "inverse_difference_normalised",
    "homogeneity_normalised",
)


def _sum_antidiagonals(p: Array) -> Array:
    """Sum the G × G matrices `p` over each antidiagonal i + j = 0, ..., 2G − 2.

    Reshaping rows padded to length 2G into rows of length 2G − 1 shifts row i by i.
    """
    levels = p.shape[-1]
    padded = jnp.concatenate([p, jnp.zeros_like(p)], axis=-1).reshape(*p.shape[:-2], -1)
    return padded[..., :-levels].reshape(*p.shape[:-1], 2 * levels - 1).sum(-2)


def _compute_batch_features(counts: Array) -> tuple[Array, Array]:
    """Return the features [batch, 22], and the minimum number of distinct levels over the offsets.

    The notation is that of docs/kernels.md: p is the normalised matrix, s = i + j and d = |i − j|.
    """
    p = to_compute_dtype(counts)
    levels = p.shape[-1]
    p = p + p.mT
    p = p / p.sum((-2, -1), keepdims=True)
    level = np.arange(1, levels + 1, dtype=p.dtype)[None, None]
    s = np.arange(2, 2 * levels + 1, dtype=p.dtype)[None, None]
    d = level - 1
    p_level = p.sum(-1)
    p_s = _sum_antidiagonals(p)
    p_d = _sum_antidiagonals(p[..., ::-1])[..., levels - 1 :] * np.minimum(level, 2)

    def sum_weighted(weights: Array, values: ArrayLike) -> Array:
        return (weights * values).sum(-1, keepdims=True)

    mean = sum_weighted(p_level, level)
    variance = sum_weighted(p_level, (level - mean) ** 2)
    contrast, dissimilarity = sum_weighted(p_d, d**2), sum_weighted(p_d, d)
    covariance = variance - contrast / 2
    distinct_levels = (p_level > 0).sum(-1, keepdims=True)
    is_constant = distinct_levels == 1
    correlation = jnp.where(is_constant, 1, covariance / jnp.where(is_constant, 1, variance))
    entropy = entr(p).sum((-2, -1))[..., None]
    level_entropy = sum_weighted(entr(p_level), 1)
    information = jnp.where(is_constant, 0, jnp.maximum(2 * level_entropy - entropy, 0))
    features = [
        covariance + mean**2,
        contrast,
        correlation,
        correlation,
        sum_weighted(p_s, (s - 2 * mean) ** 4),
        sum_weighted(p_s, (s - 2 * mean) ** 3),
        dissimilarity,
        (p**2).sum((-2, -1))[..., None],
        entropy,
        sum_weighted(p_d, 1 / (1 + d)),
        sum_weighted(p_d, 1 / (1 + d**2)),
        p.max((-2, -1))[..., None],
        variance,
        2 * mean,
        sum_weighted(p_s, (s - 2 * mean) ** 2),
        sum_weighted(entr(p_s), 1),
        sum_weighted(p_d, (d - dissimilarity) ** 2),
        sum_weighted(entr(p_d), 1),
        -information / jnp.where(is_constant, 1, level_entropy),
        jnp.sqrt(-jnp.expm1(-2 * information)),
        sum_weighted(p_d, 1 / (1 + d / levels)),
        sum_weighted(p_d, 1 / (1 + (d / levels) ** 2)),
    ]
    return jnp.concatenate(features, axis=-1).mean(-2), distinct_levels.min((-2, -1))


def glcm_features(counts: ArrayLike) -> Array:
    """Compute 22 Haralick texture features (Haralick 1973; Soh 1999; Clausi 2002).

    Each matrix is symmetrised and normalised, and each feature is averaged over the offsets. Levels
    are numbered from 1, and entropies are in nats. docs/kernels.md gives the formulas.

    Args:
        counts: Co-occurrence counts [..., offsets, levels, levels], from `glcm` or `glcm3`.

    Returns:
        An array [..., 22], in the order of `GLCM_FEATURE_NAMES`.

    Raises:
        ValueError: If an offset has no pairs. Under `jit` or `vmap`, the features are NaN instead.

    Warns:
        UserWarning: If an image has a single grey level, except under `jit` or `vmap`. Its
            correlation is 1, and `imc1` and `imc2` are 0.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> features = kernels.glcm_features(np.array([[[1, 1], [1, 1]]]))
        >>> float(features[kernels.GLCM_FEATURE_NAMES.index("contrast")])
        0.5
    """
    matrices = to_array(counts)
    _, rows, columns = check_axes(matrices.shape, (-3, -2, -1))
    if rows != columns:
        raise ValueError(
            f"Axes -2 and -1 of counts must have equal lengths, but have {rows} and {columns}."
        )
    features, distinct_levels = map_batch(_compute_batch_features, matrices, axes=(-3, -2, -1))
    min_distinct_levels = (
        np.min(np.asarray(distinct_levels), initial=2) if is_concrete(distinct_levels) else 2
    )
    if min_distinct_levels == 0:
        raise ValueError(
            f"counts, of shape {matrices.shape}, contains an all-zero matrix, so an offset has no "
            "pair of pixels. Check that the mask is not empty or narrower than the offset."
        )
    if min_distinct_levels == 1:
        warnings.warn(
            "An image has a single grey level, so the texture features are degenerate. "
            "If the image is not constant, call quantise with a narrower value_range.",
            stacklevel=2,
        )
    return features
