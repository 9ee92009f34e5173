import jax
import numpy as np
import pytest
from scipy import stats

from jbc_kernels import curvelet, curvelet_band_names, curvelet_statistics, inverse_curvelet

SHAPE = (2, 35, 48)


def compute_meyer_taper(x):
    x = np.clip(x, 0, 1)
    return np.where(x < 1, np.cos(np.pi / 2 * x**4 * (35 - 84 * x + 70 * x**2 - 20 * x**3)), 0)


def compute_reference_bands(image):
    """Compute every band of `image` from a full-size window, without using conjugate symmetry."""
    k1, k2 = np.meshgrid(*(np.fft.fftfreq(n, 1 / n).round() for n in image.shape), indexing="ij")
    f1, f2 = k1 / image.shape[0], k2 / image.shape[1]
    scales = int(np.ceil(np.log2(min(image.shape)) - 3))
    cutoffs = [2.0 ** (j - scales + 2) / 6 for j in range(scales - 1)]
    low = [
        compute_meyer_taper(abs(f1) / m - 1) * compute_meyer_taper(abs(f2) / m - 1) for m in cutoffs
    ]
    with np.errstate(all="ignore"):
        cones = f1 / f2 + np.where(f2 > 0, 1, 5), -f2 / f1 + np.where(f1 > 0, 3, 7)
    angle = np.nan_to_num(np.where(abs(f2) >= abs(f1), *cones))
    spectrum = np.fft.fft2(image, norm="ortho")

    def compute_band(window, radial_axis):
        support = window > 0
        k = k1[support].astype(int), k2[support].astype(int)
        along, across = k[radial_axis], k[1 - radial_axis]
        lengths = np.ptp(along) + 1, max(np.ptp(across[along == line]) for line in set(along)) + 1
        grid = np.zeros(lengths[::-1] if radial_axis else lengths, complex)
        np.add.at(grid, (k[0] % len(grid), k[1] % grid.shape[1]), (window * spectrum)[support])
        return np.fft.ifft2(grid, norm="ortho")

    bands = [compute_band(low[0], 0)]
    for j in range(1, scales - 1):
        ring, n = np.sqrt((low[j] ** 2 - low[j - 1] ** 2).clip(0)), 16 * 2 ** (j // 2)
        for wedge in range(n):
            distance = abs((angle * n / 8 - wedge - 0.5 + n / 2) % n - n / 2)
            bands.append(compute_band(ring * compute_meyer_taper(distance), 1 - 4 * wedge // n % 2))
    return [*bands, np.fft.ifft2(np.sqrt(1 - low[-1] ** 2) * spectrum, norm="ortho")]


def assert_tight_frame(x, assert_close):
    coeffs = curvelet(x)
    bands = [np.asarray(band) for band in jax.tree.leaves(coeffs)]
    assert sum(np.vdot(band, band).real for band in bands) == pytest.approx(np.vdot(x, x), 1e-12)
    assert_close(inverse_curvelet(coeffs), x, 1e-12)
    assert_close([band[0] for band in bands], compute_reference_bands(x[0]), 1e-7)


def test_curvelet_matches_definition_and_is_tight_frame(rng, x64, assert_close):
    assert_tight_frame(rng.normal(size=SHAPE), assert_close)


@pytest.mark.parametrize(
    "shape", [(33, 33), (64, 64), (96, 67), (129, 255), (224, 224), (460, 700)]
)
def test_sweep_curvelet_is_tight_frame_for_each_shape(shape, full_sweep, rng, x64, assert_close):
    assert_tight_frame(rng.normal(size=(1, *shape)), assert_close)


def test_inverse_curvelet_is_adjoint(rng, x64):
    x = rng.normal(size=SHAPE)
    coeffs = curvelet(x)
    edited = jax.tree.map(lambda b: rng.normal(size=(*b.shape, 2)) @ [1, 1j], coeffs)
    product = sum(jax.tree.leaves(jax.tree.map(np.vdot, coeffs, edited))).real
    assert np.vdot(x, inverse_curvelet(edited)) == pytest.approx(product, 1e-12)


def test_curvelet_statistics_match_reference_and_locate_grating(rng):
    rows, columns = np.indices((66, 70))
    # Slope 1/4 in the first cone is the middle of wedge 2 of 16, and 1/12 is the ring's peak.
    grating = np.cos(2 * np.pi * (rows * 2 / 66 + columns * 7 / 70))
    x = np.stack([rng.random(rows.shape), grating, np.full(rows.shape, 0.7)]).astype(np.float32)
    actual, names = np.asarray(curvelet_statistics(x)), curvelet_band_names(x.shape)
    bands = compute_reference_bands(x[0].astype(float))
    distinct = [np.abs(band).ravel() for band in bands[:9] + bands[17:33] + bands[-1:]]
    expected = [(m.mean(), m.var(), stats.skew(m), stats.kurtosis(m) + 3) for m in distinct]
    np.testing.assert_allclose(actual[0], expected, rtol=1e-3, atol=1e-4)
    assert names[actual[1, :, 0].argmax()] == "s1_w02"
    assert actual[2, 0, 0] > 0
    assert not actual[2].ravel()[1:].any()


def test_curvelet_band_names_has_one_name_per_distinct_band():
    assert len(set(curvelet_band_names((224, 224)))) == 1 + (16 + 32 + 32) // 2 + 1


def test_curvelet_transforms_reject_invalid_input():
    with pytest.raises(ValueError, match="Axis -2 has length 32, but needs at least 33"):
        curvelet(np.ones((32, 64)))
    with pytest.raises(ValueError, match="must be real"):
        curvelet(np.ones((40, 40), np.complex64))
    low, wedges, high = np.ones((3, 3)), [np.ones((3, 3))] * 16, np.ones((40, 40))
    with pytest.raises(ValueError, match=r"\[1, 16, 1\] bands by scale"):
        inverse_curvelet([[low], [high]])
    with pytest.raises(ValueError, match="Wedge 0 of scale 0 has shape"):
        inverse_curvelet([[low], wedges, [high]])
