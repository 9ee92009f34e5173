"""The contract of every kernel: batch axes, `vmap`, derivatives and sharding."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jbc_kernels as kernels
from jbc_kernels._batching import map_batch

IMAGE_SHAPE = (33, 34)
ROUND_TRIPS = {
    "dwt": (
        partial(kernels.wavedec2, wavelet="db2", level=1),
        partial(kernels.waverec2, wavelet="db2"),
    ),
    "modwt": (
        partial(kernels.modwt2, wavelet="haar", level=1),
        partial(kernels.imodwt2, wavelet="haar"),
    ),
    "curvelet": (kernels.curvelet, kernels.inverse_curvelet),
    "shearlet": (kernels.shearlet, kernels.inverse_shearlet),
}
KERNELS = {
    **{name: lambda x, pair=pair: pair[1](pair[0](x)) for name, pair in ROUND_TRIPS.items()},
    "curvelet_statistics": kernels.curvelet_statistics,
    "shearlet_statistics": kernels.shearlet_statistics,
    "glcm": lambda x: kernels.glcm_features(kernels.glcm(kernels.quantise(x))),
    "glcm_64": lambda x: kernels.glcm(kernels.quantise(x, 64), 64, mask=x > 0.1),
    "wienmed": partial(kernels.wienmed, noise=0.1),
    "median_9": partial(kernels.median_filter, size=9),
    "hats": partial(kernels.hat_contrast, footprint=1),
    "hessian": partial(kernels.hessian_response, sizes=[9]),
    "haar": lambda x: kernels.haar_responses(kernels.integral_image(x), np.arange(9), 5, 4),
}


def sum_rows(x):
    return {"sums": x.sum(-1), "pairs": x[:, :2]}


@pytest.mark.parametrize("batch", [(), (0,), (3, 4), (13,)])
def test_map_batch_chunked_result_matches_unchunked(batch, rng, assert_close):
    x = rng.random((*batch, 3, 5), np.float32)
    actual = map_batch(sum_rows, x, chunk=4 * 15)
    assert_close(actual, {"sums": x.sum(-1), "pairs": x[..., :2, :]}, 1e-6)


def test_map_batch_loops_only_on_cpu():
    images = jax.ShapeDtypeStruct((64, 460, 700), np.float32)
    traced = jax.jit(ROUND_TRIPS["dwt"][0]).trace(images)
    assert "while" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "while" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", KERNELS)
def test_vmap_shape_matches_batched_call(name):
    x = jax.ShapeDtypeStruct((2, *IMAGE_SHAPE), np.float32)
    assert jax.eval_shape(jax.vmap(KERNELS[name]), x) == jax.eval_shape(KERNELS[name], x)


@pytest.mark.parametrize("name", KERNELS)
def test_sweep_vmap_values_match_batched_call(name, full_sweep, rng, assert_close):
    x = rng.random((2, *IMAGE_SHAPE), np.float32)
    assert_close(jax.jit(jax.vmap(KERNELS[name]))(x), np.asarray(KERNELS[name](x)), 1e-4)


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_round_trip_jacobian_is_identity(name, rng, assert_close):
    @jax.jit
    @jax.vmap
    def apply_jacobians(x, v):
        _, forward = jax.linearize(KERNELS[name], x)
        return jax.linear_transpose(forward, x)(forward(v))

    x, v = rng.normal(size=(2, 2, *IMAGE_SHAPE)).astype(np.float32)
    assert_close(apply_jacobians(x, v), v, 1e-5)


def test_box_hessian_gradient_equals_filter():
    gradient = jax.jit(jax.grad(lambda x: kernels.box_hessian(x, [3])[0, 1, 2, 2]))(
        jnp.ones((5, 5))
    )
    np.testing.assert_allclose(gradient, np.outer([0, 1, -2, 1, 0], [0, 0, 1, 0, 0]) / 9, atol=1e-7)


def test_import_does_not_load_jax():
    check = "import sys, jbc_kernels; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def assert_sharding_preserved(kernel, count):
    x = np.random.default_rng(0).random((count, *IMAGE_SHAPE), np.float32)
    expected = jax.jit(kernel)(x[-2:])
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("batch",), axis_types=(axis_type,), devices=jax.devices("cpu"))
        batch_sharded = jax.device_put(x, NamedSharding(mesh, P("batch")))
        compiled = jax.jit(kernel).lower(batch_sharded).compile()
        result = compiled(batch_sharded)
        assert "all-gather" not in compiled.as_text()
        assert len(result.addressable_shards[0].data) == count // 2
        np.testing.assert_allclose(np.asarray(result)[-2:], expected, rtol=1e-3, atol=1e-4)
    column_sharded = jax.device_put(x[:2], NamedSharding(mesh, P(None, None, "batch")))
    manually_sharded = jax.shard_map(kernel, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    for run, images in (
        (kernel, column_sharded),
        (jax.vmap(kernel), batch_sharded),
        (manually_sharded, batch_sharded),
    ):
        assert jax.eval_shape(run, images).shape[1:] == expected.shape[1:]


def test_sharded_batch_is_not_gathered():
    # 3,000 images per device exceed the threshold for chunking.
    assert_sharding_preserved(lambda x: kernels.dwt2(x, "haar")[0], 6000)


@pytest.mark.parametrize("name", KERNELS)
def test_sweep_sharded_batch_is_not_gathered(name, full_sweep):
    assert_sharding_preserved(KERNELS[name], 4)
