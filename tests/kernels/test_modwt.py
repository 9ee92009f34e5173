import jax
import numpy as np
import pytest
import pywt

from jbc_kernels import imodwt, imodwt2, modwt, modwt2


def test_modwt2_matches_pywavelets_swt2(rng, x64, assert_close):
    x = rng.normal(size=(2, 8, 12))
    coeffs = modwt2(x, "db2", 2)
    assert_close(coeffs, pywt.swt2(x, "db2", 2, norm=True, trim_approx=True))
    assert_close(imodwt2(coeffs, "db2"), x)


def test_modwt_accepts_length_not_divisible_by_power_of_two(rng, x64, assert_close):
    x = rng.normal(size=(5, 3))
    coeffs = modwt(x, "db3", 3, axis=0)
    # Eight repetitions of the periodic signal have a length that PyWavelets accepts.
    repeated = pywt.swt(np.tile(x, (8, 1)), "db3", 3, axis=0, norm=True, trim_approx=True)
    assert_close(coeffs, [band[:5] for band in repeated])
    assert sum(np.sum(np.square(band)) for band in coeffs) == pytest.approx(np.sum(x**2))
    assert_close(imodwt(coeffs, "db3", axis=0), x)


def test_modwt2_bands_have_input_shape():
    coeffs = jax.eval_shape(lambda: modwt2(np.zeros((460, 700), np.uint8), "db4", 3))
    assert [(b.shape, b.dtype) for b in jax.tree.leaves(coeffs)] == [((460, 700), np.float32)] * 10


@pytest.mark.parametrize("wavelet", ["haar", "sym5", "coif2", "bior2.4", "rbio3.3", "db10"])
def test_sweep_imodwt2_reconstructs_odd_shapes(wavelet, full_sweep, rng, x64, assert_close):
    x = rng.normal(size=(11, 2, 1 + len(wavelet)))
    assert_close(imodwt2(modwt2(x, wavelet, 3, (2, 0)), wavelet, (2, 0)), x, 1e-9)


def test_imodwt_rejects_bands_of_different_shapes():
    with pytest.raises(ValueError, match="axis 0 has lengths 6 and 7"):
        imodwt([np.ones(6), np.ones(7)], "haar")
