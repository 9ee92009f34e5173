"""Every 2-D kernel warns about channels-last input, and accepts `axes`."""

import contextlib
from functools import partial

import jax
import numpy as np
import pytest

import jbc_kernels as kernels

AXIS_PRESERVING_KERNELS = {
    "median_filter": {},
    "wiener_filter": {"noise": np.array([0.01, 0.02, 0.03])},
    "wienmed": {},
    **{
        name: {"footprint": 1}
        for name in ("erosion", "dilation", "opening", "closing", "white_tophat", "black_tophat")
    },
    "hat_contrast": {"footprint": 1},
    "dwt2": {"wavelet": "haar"},
    "wavedec2": {"wavelet": "haar", "level": 1},
    "modwt2": {"wavelet": "haar", "level": 1},
}
AXIS_MOVING_KERNELS = [
    "band_statistics",
    "box_hessian",
    "hessian_response",
    "integral_image",
    "glcm",
]
SPECTRAL_KERNELS = ["curvelet", "curvelet_statistics", "shearlet", "shearlet_statistics"]


@pytest.mark.parametrize(
    "name", [*AXIS_PRESERVING_KERNELS, *AXIS_MOVING_KERNELS, *SPECTRAL_KERNELS]
)
def test_kernel_warns_once_at_call_site_for_channels_last_input(name):
    kernel = partial(getattr(kernels, name), **AXIS_PRESERVING_KERNELS.get(name, {}))
    nhwc = jax.ShapeDtypeStruct((3, 33, 34, 3), np.int32 if name == "glcm" else np.float32)
    warns = pytest.warns(UserWarning, match=r"Axis -1 .* colour .* axes=\(-3, -2\)")
    # After the warning, some kernels reject the three columns or the three noise variances.
    with warns as warning_records, contextlib.suppress(ValueError):
        jax.eval_shape(lambda x: kernel(x), nhwc)
    assert [warning.filename for warning in warning_records] == [__file__]


@pytest.mark.parametrize("name", ["idwt2", "waverec2", "imodwt2"])
def test_inverse_transform_warns_for_channels_last_coefficients(name):
    band = jax.ShapeDtypeStruct((6, 6, 3), np.float32)
    with pytest.warns(UserWarning, match="colour"):
        jax.eval_shape(partial(getattr(kernels, name), wavelet="haar"), [band, (band,) * 3])


@pytest.mark.filterwarnings("error")
def test_axes_argument_processes_each_channel_independently(rng, assert_close):
    planes = rng.random((3, 8, 9), np.float32)
    image, axes = np.moveaxis(planes, 0, -1), (0, 1)
    for name in ("wiener_filter", "white_tophat"):
        kernel = partial(getattr(kernels, name), **AXIS_PRESERVING_KERNELS[name])
        assert_close(np.moveaxis(kernel(image, axes=axes), -1, 0), kernel(planes), 1e-6)
    assert_close(kernels.integral_image(image, axes=axes), kernels.integral_image(planes), 1e-6)
    count = partial(kernels.glcm, levels=2, offsets=[(1, 2)])
    expected = count(planes > 0.5, mask=planes[0] > 0.2)
    for mask in image[..., 0] > 0.2, image[..., :1] > 0.2:
        np.testing.assert_array_equal(count(image > 0.5, mask=mask, axes=axes), expected)
