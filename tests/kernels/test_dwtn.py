import jax
import numpy as np
import pytest
import pywt

import jbc_kernels as kernels


@pytest.mark.parametrize(
    ("shape", "wavelet", "mode", "level", "axes"),
    [
        ((5, 8, 7), "haar", "symmetric", 2, None),
        ((7, 2, 5, 6), ["db2", "haar", "haar"], ["periodization", "zero", "smooth"], 1, (0, 3, 2)),
        ((9,), "db2", "reflect", 1, None),
    ],
)
def test_wavedecn_matches_pywavelets_and_round_trips(
    shape, wavelet, mode, level, axes, rng, assert_close
):
    x = rng.normal(size=shape).astype(np.float32)
    coeffs = kernels.wavedecn(x, wavelet, mode, level, axes)
    expected = pywt.wavedecn(x, wavelet, mode, level, axes)
    assert coeffs[1].keys() == expected[1].keys()
    assert_close(coeffs, expected, 1e-5)
    assert_close(kernels.waverecn(coeffs, wavelet, mode, axes), x, 1e-5)


def test_idwtn_treats_missing_bands_as_zeros(rng, assert_close):
    x = rng.normal(size=(4, 4, 4)).astype(np.float32)
    bands = kernels.dwtn(x, "haar")
    assert_close(bands, pywt.dwtn(x, "haar"), 1e-5)
    partial_bands = {key: np.asarray(bands[key]) for key in ("aad", "dda")}
    assert_close(kernels.idwtn(partial_bands, "haar"), pywt.idwtn(partial_bands, "haar"), 1e-5)
    with pytest.raises(ValueError, match="must map some of"):
        kernels.idwtn({"ad": x}, "haar")


@pytest.mark.parametrize(
    ("transform", "reference_transform"),
    [
        (
            lambda x, w: kernels.waverec2(
                kernels.wavedec2(x, w, "periodization", 1), w, "periodization"
            ),
            lambda x, w: pywt.waverec2(pywt.wavedec2(x, w, "periodization", 1), w, "periodization"),
        ),
        (
            lambda x, w: kernels.imodwt(kernels.modwt(x, w, 1), w),
            lambda x, w: np.array([pywt.iswt(pywt.swt(row, w, 1), w) for row in x]),
        ),
    ],
    ids=["dwt", "modwt"],
)
def test_filter_gradients_match_finite_differences_in_pywavelets(
    transform, reference_transform, rng
):
    x, (filters, direction) = rng.normal(size=(6, 8)), rng.normal(size=(2, 4, 4))
    value, gradient = jax.jit(jax.value_and_grad(lambda w: (transform(x, w) * x).sum()))(filters)
    lower_value, centre_value, upper_value = (
        (reference_transform(x, pywt.Wavelet(filter_bank=filters + step * direction)) * x).sum()
        for step in (-1e-5, 0, 1e-5)
    )
    assert value == pytest.approx(centre_value, rel=1e-4)
    assert np.vdot(gradient, direction) == pytest.approx(
        (upper_value - lower_value) / 2e-5, rel=1e-3
    )
