import jax
import numpy as np
import pytest

from jbc_kernels import (
    band_statistics,
    inverse_shearlet,
    shearlet,
    shearlet_band_names,
    shearlet_statistics,
)


def compute_ramp(x):
    x = np.clip(x, 0, 1)
    return np.clip(x**4 * (35 - 84 * x + 70 * x**2 - 20 * x**3), 0, 1)


def compute_bump(x):
    x = abs(x)
    return np.where(
        x < 2, np.sin(np.pi / 2 * compute_ramp(x - 1)), np.cos(np.pi / 2 * compute_ramp(x / 2 - 1))
    )


def compute_reference_bands(image):
    """Compute every band of `image` from the paper's cones and shears, ordered by direction."""
    scales = int(np.log2(max(image.shape)) / 2)
    axes = (
        np.fft.fftfreq(n, 1 / n).round() * 2 ** (2 * scales - 1) / (n // 2) for n in image.shape
    )
    w1, w2 = np.meshgrid(*axes, indexing="ij")
    is_horizontal = abs(w2) >= abs(w1)

    def compute_cone_window(radial_frequency, tangential_frequency, j, shear):
        slope = np.divide(
            tangential_frequency,
            radial_frequency,
            out=np.zeros_like(radial_frequency),
            where=radial_frequency != 0,
        )
        radial = (
            compute_bump(2 * radial_frequency / 4**j) ** 2
            + compute_bump(radial_frequency / 4**j) ** 2
        )
        return radial * compute_ramp(1 - abs(2**j * slope + shear))

    squares = [np.cos(np.pi / 2 * compute_ramp(2 * np.maximum(abs(w1), abs(w2)) - 1)) ** 2]
    for j in range(scales):
        for s in range(2**j, -(2**j) - 1, -1):
            seam = compute_cone_window(w1, w2, j, s) if abs(s) == 2**j else 0
            squares.append(np.where(is_horizontal, compute_cone_window(w2, w1, j, s), seam))
        squares += [
            np.where(is_horizontal, 0, compute_cone_window(w1, w2, j, s))
            for s in range(1 - 2**j, 2**j)
        ]
    opposite = np.roll(np.flip(squares, (1, 2)), 1, (1, 2))
    return np.fft.ifft2(np.sqrt((squares + opposite) / 2) * np.fft.fft2(image))


def assert_tight_frame(x, assert_close):
    coeffs = shearlet(x)
    assert_close(coeffs, compute_reference_bands(x), 1e-7)
    assert np.vdot(coeffs, coeffs) == pytest.approx(np.vdot(x, x), 1e-12)
    assert_close(inverse_shearlet(coeffs), x, 1e-12)


@pytest.mark.parametrize("shape", [(16, 20), (17, 12)])
def test_shearlet_matches_definition_and_is_tight_frame(shape, rng, x64, assert_close):
    assert_tight_frame(rng.normal(size=shape), assert_close)


@pytest.mark.parametrize("shape", [(4, 4), (5, 300), (65, 63), (224, 224), (256, 256)])
def test_sweep_shearlet_is_tight_frame_for_each_shape(shape, full_sweep, rng, x64, assert_close):
    assert_tight_frame(rng.normal(size=shape), assert_close)


def test_shearlet_statistics_match_band_statistics(rng):
    x = np.stack([rng.random((16, 21)), np.full((16, 21), 0.7)]).astype(np.float32)
    actual = np.asarray(shearlet_statistics(x))
    np.testing.assert_allclose(
        actual[0], band_statistics(compute_reference_bands(x[0])), 1e-3, 1e-4
    )
    np.testing.assert_allclose(actual[1].ravel(), [0.7] + [0] * 51, rtol=1e-6)


def test_shearlet_statistics_use_less_memory_than_all_bands():
    image = jax.ShapeDtypeStruct((1024, 1024), np.float32)
    memory = jax.jit(shearlet_statistics).lower(image).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 12 * 4 * image.size  # The transform has 125 bands.


def test_shearlet_band_count_depends_on_image_shape():
    assert [len(set(shearlet_band_names((n, n)))) for n in (224, 256)] == [29, 61]
    with pytest.raises(ValueError, match=r"Axis -3 has 5 bands, .* have 13"):
        inverse_shearlet(np.ones((5, 16, 16)))
