import jax
import jax.numpy as jnp
import numpy as np
import pytest
import pywt

from jbc_kernels import MODES, dwt, dwt2, idwt, idwt2, wavedec, wavedec2, waverec, waverec2

pytestmark = pytest.mark.filterwarnings("ignore:Level value of")

WAVELETS = pywt.wavelist(kind="discrete")
# One wavelet per mode, covering filter lengths that are and are not multiples of four.
SAMPLE_WAVELETS = ["haar", "db2", "sym4", "bior2.2", "coif1", "rbio3.1", "db3", "bior1.3", "db2"]


def assert_2d_matches_pywavelets(x, wavelet, mode, level, assert_close):
    actual, expected = wavedec2(x, wavelet, mode, level), pywt.wavedec2(x, wavelet, mode, level)
    assert_close(actual, expected)
    restored = pywt.waverec2(expected, wavelet, mode)[..., : x.shape[-2], : x.shape[-1]]
    assert_close(waverec2(actual, wavelet, mode), restored)


@pytest.mark.parametrize(("mode", "wavelet"), list(zip(MODES, SAMPLE_WAVELETS, strict=True)))
def test_wavedec2_matches_pywavelets_in_each_mode(mode, wavelet, rng, x64, assert_close):
    assert_2d_matches_pywavelets(rng.normal(size=(2, 7, 10)), wavelet, mode, 1, assert_close)


@pytest.mark.parametrize(
    ("wavelet", "mode", "length"),
    [("dmey", "reflect", 3), ("db3", "periodization", 1), ("db2", "smooth", 1)],
)
def test_dwt_matches_pywavelets_for_signal_shorter_than_filter(
    wavelet, mode, length, rng, x64, assert_close
):
    x = rng.normal(size=length)
    bands = dwt(x, wavelet, mode)
    assert_close(bands, pywt.dwt(x, wavelet, mode))
    assert_close(idwt(*bands, wavelet, mode), pywt.idwt(*map(np.array, bands), wavelet, mode))


@pytest.mark.parametrize("wavelet", WAVELETS)
def test_sweep_wavedec2_matches_pywavelets_for_every_wavelet(
    wavelet, full_sweep, x64, assert_close
):
    rng = np.random.default_rng(WAVELETS.index(wavelet))
    mode, shape = str(rng.choice(MODES)), rng.integers(2, 40, size=2)
    assert_2d_matches_pywavelets(rng.normal(size=shape), wavelet, mode, 1, assert_close)


@pytest.mark.parametrize("length", [2, 3, 4, 7, 8, 9, 33])
@pytest.mark.parametrize("mode", MODES)
def test_sweep_wavedec_matches_pywavelets_for_every_mode_and_length(
    mode, length, full_sweep, rng, x64, assert_close
):
    x = rng.normal(size=length)
    for wavelet in ("db3", "sym4"):
        coeffs = wavedec(x, wavelet, mode, 2)
        assert_close(coeffs, pywt.wavedec(x, wavelet, mode, 2))
        assert_close(waverec(coeffs, wavelet, mode), x, 1e-9)


def test_waverec2_restores_odd_image_shape(rng, assert_close):
    x = rng.random((129, 255), np.float32)
    coeffs = wavedec2(x, "db4", level=3)
    assert_close(coeffs, pywt.wavedec2(x.astype(float), "db4", level=3), 2e-6)
    assert_close(waverec2(coeffs, "db4"), x, 2e-6)
    assert_close(waverec2(jax.tree.map(lambda band: 2 * band, coeffs), "db4"), 2 * x, 2e-6)
    assert_close(waverec2(list(coeffs), "db4", shape=x.shape), x, 2e-6)
    assert jax.eval_shape(lambda: waverec2(list(coeffs), "db4")).shape == (130, 256)
    with pytest.raises(ValueError, match=r"\(130, 256\) or one less"):
        waverec2(coeffs, "db4", shape=(128, 255))


def test_idwt2_trims_approximation_from_coarser_level(rng, assert_close):
    x = rng.random((10, 14), np.float32)
    fine, fine_details = dwt2(x, "haar")
    padded = idwt2(dwt2(fine, "haar"), "haar")
    assert (padded.shape, fine.shape) == ((6, 8), (5, 7))
    assert_close(idwt2((padded, fine_details), "haar"), x, 1e-6)


def test_wavedec2_accepts_wavelet_and_mode_per_axis(rng, x64, assert_close):
    x, arguments = rng.normal(size=(6, 2, 9, 3)), (("haar", "db2"), ("periodization", "zero"))
    coeffs = wavedec2(x, *arguments, level=1, axes=(2, 0))
    assert_close(coeffs, pywt.wavedec2(x, *arguments, level=1, axes=(2, 0)))
    assert_close(waverec2(coeffs, *arguments, axes=(2, 0)), x)


def test_wavedec_transforms_complex_data_at_default_level(rng, x64, assert_close):
    x = rng.normal(size=(13, 2)) + 1j * rng.normal(size=(13, 2))
    coeffs = wavedec(x, "db2", axis=0)
    assert_close(coeffs, pywt.wavedec(x, "db2", axis=0))
    assert_close(waverec(coeffs, "db2", axis=0), x)


def test_dwt_accepts_odd_length_filters_and_missing_band(rng, x64, assert_close):
    filters, x = rng.normal(size=(4, 3)), rng.normal(size=9)
    custom = pywt.Wavelet("custom", filter_bank=filters.tolist())
    low, high = pywt.dwt(x, custom)
    for wavelet in (filters, custom):
        assert_close(dwt(x, wavelet), (low, high))
        assert_close(idwt(None, high, wavelet), pywt.idwt(None, high, custom))


@pytest.mark.parametrize(
    ("input_dtype", "output_dtype", "tolerance"),
    [("uint8", "float32", 1e-6), ("float32", "float32", 1e-6), ("bfloat16", "bfloat16", 4e-3)],
)
def test_dwt_output_dtype_follows_input_dtype(
    input_dtype, output_dtype, tolerance, rng, x64, assert_close
):
    x = rng.integers(256, size=12)
    bands = dwt(jnp.asarray(x, input_dtype), "db2")
    assert {band.dtype.name for band in bands} == {output_dtype}
    assert_close([band.astype(float) for band in bands], pywt.dwt(x, "db2"), tolerance)


@pytest.mark.parametrize("batch", [(), (0,), (2, 1, 3)])
def test_wavedec2_default_level_ignores_batch_axes(batch):
    coeffs = jax.eval_shape(lambda: wavedec2(jnp.zeros((*batch, 16, 16)), "haar"))
    assert len(coeffs) == 5
    assert coeffs[0].shape == (*batch, 1, 1)


def test_wavedec_periodization_preserves_energy(rng, x64):
    x = rng.normal(size=16)
    energy = sum(np.sum(np.square(band)) for band in wavedec(x, "db2", "periodization", 2))
    assert energy == pytest.approx(np.sum(x**2), rel=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dwt(np.ones(1), "db2", "reflect"), "Axis -1 has length 1 .* at least 2"),
        (lambda: dwt2(np.ones((1, 8)), "db2", "antireflect"), "Axis -2 has length 1"),
        (lambda: wavedec(np.ones(4), "haar", "reflect", 3), "length 1 at level 3"),
        (lambda: dwt2(np.ones((3, 0)), "haar"), "Axis -1 has length 0"),
        (lambda: dwt2(np.ones(8), "haar"), "Axis -2 needs at least 2 axes"),
        (lambda: dwt2(np.ones((4, 4)), "haar", axes=(1, -1)), "same axis twice"),
        (lambda: dwt(np.ones(8), "morl"), "Unknown wavelet 'morl'"),
        (lambda: dwt(np.ones(8), [[1, 1], [1, -1]]), "4 filters"),
        (lambda: dwt(np.ones(8), "haar", "wrap"), "Unknown mode 'wrap'"),
        (lambda: wavedec(np.ones(8), "haar", level=-1), "level must be"),
        (lambda: idwt(np.ones(4), np.ones(6), "haar"), "axis 0 has lengths 6 and 4"),
        (lambda: idwt(np.ones(2), np.ones(2), "db4"), "needs at least 4"),
        (lambda: idwt(None, None, "haar"), "is None"),
        (lambda: waverec2([np.ones((4, 4))] * 2, "haar"), r"\(cH, cV, cD\)"),
    ],
)
def test_wavelet_transforms_reject_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
