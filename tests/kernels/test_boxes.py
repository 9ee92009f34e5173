import jax
import numpy as np
import pytest
from scipy import ndimage

from jbc_kernels import box_hessian, box_sums, haar_responses, hessian_response, integral_image


def build_hessian_filters(size):
    lobe, middle = size // 3, size // 2
    dyy = np.outer(np.repeat([1, -2, 1], lobe), abs(np.arange(size) - middle) < lobe)
    signs = np.sign(np.arange(size) - middle) * (abs(np.arange(size) - middle) <= lobe)
    return np.array([dyy.T, dyy, np.outer(signs, signs)]) / size**2


def test_box_sums_are_exact_for_integers_and_clipped_to_image(rng):
    x = rng.integers(256, size=(2, 9, 11), dtype=np.uint8)
    table = integral_image(x)
    np.testing.assert_array_equal(table[:, 1:, 1:], x.cumsum(1).cumsum(2))
    expected = [x[:, 2:6, 3:8].sum((1, 2)), x[:, :2, 8:].sum((1, 2)), [0, 0]]
    sums = box_sums(table, np.array([2, -2, 20]), np.array([3, 8, 0]), 4, 5)
    np.testing.assert_array_equal(sums.T, expected)
    with pytest.raises(ValueError, match="must be integers"):
        box_sums(table, 0.5, 0, 1, 1)


def test_integral_image_beyond_32_bits_is_exact_or_raises(rng):
    x = rng.integers(2**15, 2**16, size=(300, 300), dtype=np.uint16)
    table = integral_image(x)
    np.testing.assert_array_equal(table[1:, 1:], x.cumsum(0, int).cumsum(1))
    assert box_sums(table, 1, 0, 299, 300) == x[1:].sum()
    uint8_box, expected_sum = np.uint8([200, 250, 90, 9]), x[200:290, 250:259].sum()
    assert jax.jit(lambda box: box_sums(table, *box))(uint8_box) == expected_sum
    assert box_sums(integral_image(x, wrap=True), *uint8_box) == expected_sum
    compiled = jax.jit(jax.vmap(integral_image))
    assert compiled(x[None] // 16)[0, -1, -1] == (x // 16).sum()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="overflow int32"):
        compiled(x[None]).block_until_ready()


def test_haar_responses_measure_gradient_and_are_zero_outside_image():
    rows, columns = np.indices((8, 10), np.float32)
    points = np.array([2, 6, 1, 7]), np.array([2, 8, 5, 5])
    responses = haar_responses(integral_image(3 * columns - rows), *points, 4)
    np.testing.assert_array_equal(responses, [[48, -16], [48, -16], [0, 0], [0, 0]])


def test_box_hessian_matches_explicit_filters_on_large_float32_image(rng):
    x = (rng.random((301, 400)) / 10 + np.linspace(0, 0.9, 400)).astype(np.float32)
    expected = [
        [
            ndimage.correlate(x.astype(float), kernel)[::2, ::2]
            for kernel in build_hessian_filters(size)
        ]
        for size in (9, 15)
    ]
    np.testing.assert_allclose(box_hessian(x, (9, 15), stride=2), expected, atol=1e-7)


def test_hessian_response_peaks_at_blob_centre():
    rows, columns = np.indices((30, 40))
    blob = np.exp(-((rows - 12) ** 2 + (columns - 25) ** 2) / 8)
    (response,) = np.asarray(hessian_response(blob, [9]))
    dxx, dyy, dxy = (ndimage.correlate(blob, kernel) for kernel in build_hessian_filters(9))
    np.testing.assert_allclose(response, dxx * dyy - 0.81 * dxy**2, atol=1e-7)
    assert np.unravel_index(response.argmax(), response.shape) == (12, 25)


def test_box_hessian_rejects_even_multiple_of_three():
    with pytest.raises(ValueError, match="odd multiples of 3"):
        box_hessian(np.ones((20, 20)), [12])
