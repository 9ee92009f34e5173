"""The discrete curvelet transform via wrapping (Candès, Demanet, Donoho and Ying 2006).

The windows form a tight frame. They are simpler than CurveLab's, so the coefficients differ from
CurveLab's. Opposite wedges of a real image are complex conjugates, so only one wedge of each pair
is computed.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jbc_kernels._arrays import (
    Axes,
    check_image_shape,
    resolve_image_axes,
    to_array,
    to_compute_dtype,
    to_images_axes_last,
)
from jbc_kernels._batching import map_batch
from jbc_kernels._curvelet_windows import (
    MIN_IMAGE_SIZE,
    Wedge,
    build_curvelet_windows,
    count_wedges,
)
from jbc_kernels._moments import compute_magnitude_statistics, compute_moments
from jbc_kernels._spectral import compute_centred_spectrum

Shape = tuple[int, int]


def _group_by_shape(wedges: Sequence[Wedge]) -> list[list[int]]:
    """Group the indices of `wedges` by window shape, so that each group needs one batched FFT."""
    groups = defaultdict(list)
    for index, wedge in enumerate(wedges):
        groups[wedge.window.shape].append(index)
    return list(groups.values())


def _compute_half_spectrum_bins(rows: np.ndarray, columns: np.ndarray, shape: Shape) -> np.ndarray:
    """Return the flat index of each frequency (`rows`, `columns`) in a real FFT for image `shape`.

    A real FFT omits negative column frequencies, so each such frequency maps to the index of the
    conjugate frequency.
    """
    bins = np.where(columns < 0, -rows, rows) % shape[0] * (shape[1] // 2 + 1) + np.abs(columns)
    return bins.astype(np.int32)


def _iter_band_groups(
    spectrum: Array, wedges: Sequence[Wedge], shape: Shape
) -> Iterator[tuple[list[int], Array]]:
    """Yield the wedge indices and bands [batch, wedge, rows, columns] of each group of `wedges`."""
    real_dtype = spectrum.real.dtype
    for indices in _group_by_shape(wedges):
        rows = np.stack([wedges[index].rows for index in indices])
        columns = np.stack([wedges[index].columns for index in indices])
        window = np.stack([wedges[index].window for index in indices])
        bins = _compute_half_spectrum_bins(rows, columns, shape)
        values = lax.collapse(spectrum, 1).at[:, bins].get(mode="promise_in_bounds")
        # The weights include the scale factor that makes both FFTs orthonormal.
        weights = (window * np.sqrt(window[0].size / np.prod(shape))).astype(real_dtype)[None]
        signed = np.where(columns < 0, -weights, weights)
        yield indices, jnp.fft.ifft2(lax.complex(values.real * weights, values.imag * signed))


def _compute_finest_band(spectrum: Array, window: np.ndarray, shape: Shape) -> Array:
    """Return the finest band, which is isotropic and has the image's `shape`."""
    return jnp.fft.irfft2(spectrum * window.astype(spectrum.real.dtype)[None], shape)


def _transform_batch(images: Array) -> list[list[Array]]:
    """Compute the curvelet coefficients of `images` [batch, rows, columns]."""
    shape = check_image_shape(images.shape)
    scales, finest = build_curvelet_windows(shape)
    spectrum = jnp.fft.rfft2(to_compute_dtype(images))
    coeffs = []
    for wedges in scales:
        bands_by_index: dict[int, Array] = {}
        for indices, bands in _iter_band_groups(spectrum, wedges, shape):
            bands_by_index.update(zip(indices, jnp.unstack(bands, axis=1), strict=True))
        half = [bands_by_index[index] for index in range(len(wedges))]
        coeffs.append(half + [band.conj() for band in half] if len(half) > 1 else half)
    return [*coeffs, [_compute_finest_band(spectrum, finest, shape).astype(spectrum.dtype)]]


def _compute_batch_statistics(images: Array) -> Array:
    """Compute the statistics [batch, bands, 4] of the distinct curvelet bands of `images`."""
    shape = check_image_shape(images.shape)
    scales, finest = build_curvelet_windows(shape)
    spectrum = compute_centred_spectrum(to_compute_dtype(images))
    statistics = []
    for wedges in scales:
        max_size = max(wedge.window.size for wedge in wedges)
        order, magnitudes = [], []
        for indices, bands in _iter_band_groups(spectrum, wedges, shape):
            order += indices
            flat = lax.collapse(jnp.abs(bands), 2)
            magnitudes.append(jnp.pad(flat, ((0, 0), (0, 0), (0, max_size - flat.shape[2]))))
        sizes = np.array([wedges[index].window.size for index in order])
        statistics.append(
            compute_moments(jnp.concatenate(magnitudes, 1), sizes)[:, np.argsort(order)]
        )
    statistics.append(
        compute_magnitude_statistics(_compute_finest_band(spectrum, finest, shape)[:, None])
    )
    return jnp.concatenate(statistics, axis=1)


def _invert_batch(coeffs: list[list[Array]]) -> Array:
    """Return the images [batch, rows, columns] for `coeffs`, by applying the adjoint transform."""
    *coarser, (fine,) = to_compute_dtype(coeffs)
    shape = check_image_shape(fine.shape)
    scales, finest = build_curvelet_windows(shape)
    wedge_spectra, ordered_wedges = [], []
    for wedges, bands in zip(scales, coarser, strict=True):
        for indices in _group_by_shape(wedges):
            group = jnp.stack([bands[index] for index in indices], axis=1)
            if len(bands) > 1:
                group += jnp.stack([bands[index + len(wedges)] for index in indices], axis=1).conj()
            wedge_spectra.append(lax.collapse(jnp.fft.fft2(group), 1))
            ordered_wedges += [wedges[index] for index in indices]
    values = jnp.concatenate(wedge_spectra, axis=1)
    real_dtype = fine.real.dtype
    rows, columns = (
        np.concatenate([wedge[axis].ravel() for wedge in ordered_wedges]) for axis in (0, 1)
    )
    weights = np.concatenate(
        [wedge.window.ravel() / np.sqrt(wedge.window.size) for wedge in ordered_wedges]
    )
    # Taking the real part averages each frequency with its conjugate, hence the factor 1/2.
    weights = (weights * np.sqrt(np.prod(shape)) / 2).astype(real_dtype)[None]
    values = lax.complex(
        values.real * weights, values.imag * np.where(columns < 0, -weights, weights)
    )
    spectrum = jnp.fft.rfft2(fine.real) * finest.astype(real_dtype)[None]
    rings = jnp.zeros_like(lax.collapse(spectrum, 1))
    rings = rings.at[:, _compute_half_spectrum_bins(rows, columns, shape)].add(
        values, mode="promise_in_bounds"
    )
    rings = rings.reshape(spectrum.shape)
    # Column 0 is the only column of the half spectrum that contains both a frequency and its
    # conjugate.
    mirrored = jnp.roll(rings[:, ::-1, :1], 1, axis=1).conj()
    mirrored = jnp.pad(mirrored, ((0, 0), (0, 0), (0, rings.shape[2] - 1)))
    return jnp.fft.irfft2(spectrum + rings + mirrored, shape)


def curvelet(images: ArrayLike, *, axes: Axes = None) -> list[list[Array]]:
    """Compute the discrete curvelet transform via wrapping (Candès et al. 2006), a tight frame.

    There are ⌈log2 min(rows, columns)⌉ − 3 scales. The first and the last have one band each, and
    those between have 16, 32, 32, 64, 64, ... wedges, each on a separate grid.

    Args:
        images: Real images [..., rows, columns]. Both lengths must be at least 33.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        Complex coefficients `coeffs[scale][wedge]` [..., wedge rows, wedge columns], coarsest scale
        first.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> [len(scale) for scale in kernels.curvelet(np.eye(40))]
        [1, 16, 1]
    """
    return map_batch(
        _transform_batch,
        to_images_axes_last(images, resolve_image_axes(images, axes), MIN_IMAGE_SIZE),
    )


def inverse_curvelet(coeffs: Sequence[Sequence[ArrayLike]]) -> Array:
    """Invert `curvelet` by applying its adjoint.

    Args:
        coeffs: Coefficients in the layout of `curvelet`.

    Returns:
        Real images [..., rows, columns]; for modified `coeffs`, the least-squares solution.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> restored = kernels.inverse_curvelet(kernels.curvelet(np.eye(40)))
        >>> np.allclose(restored, np.eye(40), atol=1e-5)
        True
    """
    bands = [[to_array(band) for band in scale] for scale in coeffs]
    if not bands or len(bands[-1]) != 1:
        raise ValueError(
            "The last scale of coeffs must be a list of exactly one band, with the image's shape, "
            f"but the band counts by scale are {[len(scale) for scale in bands]}."
        )
    image_shape = bands[-1][0].shape
    expected_counts = count_wedges(image_shape)
    actual_counts = [len(scale) for scale in bands]
    if actual_counts != expected_counts:
        raise ValueError(
            f"Images of shape {image_shape} have {expected_counts} bands by scale, but "
            f"coeffs has {actual_counts}."
        )
    for scale, wedges in enumerate(build_curvelet_windows(check_image_shape(image_shape))[0]):
        for index, band in enumerate(bands[scale]):
            expected = image_shape[:-2] + wedges[index % len(wedges)].window.shape
            if band.shape != expected:
                raise ValueError(
                    f"Wedge {index} of scale {scale} has shape {band.shape}, but must have shape "
                    f"{expected}."
                )
    return map_batch(_invert_batch, bands)


def curvelet_statistics(images: ArrayLike, *, axes: Axes = None) -> Array:
    """Compute `band_statistics` of each distinct curvelet band, one scale at a time.

    Opposite wedges have equal magnitudes, so only the first half of each scale's wedges is
    included.

    Args:
        images: Real images [..., rows, columns]. Both lengths must be at least 33.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array [..., bands, 4], with the bands in the order of `curvelet_band_names`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.curvelet_statistics(np.eye(40)).shape
        (10, 4)
    """
    return map_batch(
        _compute_batch_statistics,
        to_images_axes_last(images, resolve_image_axes(images, axes), MIN_IMAGE_SIZE),
    )


def curvelet_band_names(shape: Sequence[int]) -> list[str]:
    """Return the names of the bands of `curvelet_statistics`.

    Args:
        shape: The shape [..., rows, columns] of the images.

    Returns:
        "low", then "s{scale}_w{wedge}" for each distinct wedge, then "high".

    Example:
        >>> import jbc_kernels as kernels
        >>> kernels.curvelet_band_names((40, 40))[:3]
        ['low', 's1_w00', 's1_w01']
    """
    rings = enumerate(count_wedges(tuple(shape))[1:-1], start=1)
    wedges = [f"s{scale}_w{wedge:02}" for scale, count in rings for wedge in range(count // 2)]
    return ["low", *wedges, "high"]
