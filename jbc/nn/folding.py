"""Batch-norm folding, for inference with a frozen convolutional trunk.

The trunk's Flax module runs with each `ConvNorm` layer replaced by one convolution that includes
the normalisation. On a CPU, 3×3 convolutions of large feature maps use Winograd's algorithm, which
needs a quarter of the multiplications.
"""

import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict

from jbc.nn import winograd
from jbc.nn.blocks import NORM_EPSILON, ConvNorm
from jbc.nn.convolution import convolve_with_im2col, convolve_with_xla
from jbc.nn.weights import Variables
from jbc.runtime.devices import is_on_cpu

# Winograd kernels are four times as large and compile more slowly, so Winograd's algorithm is used
# only with at least these numbers of spatial positions per feature map and per batch.
_WINOGRAD_MIN_MAP_POSITIONS = 9
_WINOGRAD_MIN_BATCH_POSITIONS = 256
# The largest kernel size that is convolved by im2col. Only the stem has a larger kernel, and its
# three-channel patches are too slow to copy.
_MAX_IM2COL_KERNEL_SIZE = 3


def fold_batch_norms(variables: Variables, dtype: str = "float32") -> Variables:
    """Return each layer's kernel and bias with the batch norm folded in, keyed by layer path.

    The result is the `folded_variables` argument of `run_folded`. Kernels up to 3×3 are cast to
    `dtype`. Call this function outside `jit`, because the folding uses NumPy.
    """
    arrays = flatten_dict(jax.device_get(variables), sep="/")
    layers = {}
    for name in arrays:
        match = re.fullmatch("params/(.+)/conv/kernel", name)
        if match:
            layers[match[1]] = _fold_layer(arrays, match[1], dtype)
    return layers


def _fold_layer(arrays: dict[str, np.ndarray], path: str, dtype: str) -> Variables:
    """Return the folded kernel and bias of the `ConvNorm` at `path` in the flattened `arrays`."""
    mean, variance = arrays[f"batch_stats/{path}/norm/mean"], arrays[f"batch_stats/{path}/norm/var"]
    gain = arrays[f"params/{path}/norm/scale"] / np.sqrt(variance + NORM_EPSILON)
    kernel = arrays[f"params/{path}/conv/kernel"] * gain
    bias = arrays[f"params/{path}/norm/bias"] - mean * gain
    kernel_dtype = dtype if len(kernel) <= _MAX_IM2COL_KERNEL_SIZE else kernel.dtype
    folded = {"kernel": kernel.astype(kernel_dtype, copy=False), "bias": bias}
    if len(kernel) == 3 and is_on_cpu():
        folded["winograd"] = winograd.transform_kernel_on_host(kernel, dtype)
    return folded


def _convolve_folded(folded: Variables, x: jax.Array, stride: int) -> jax.Array:
    """Convolve NHWC `x` with the kernel of one `folded` layer, by the fastest method."""
    kernel, position_count = folded["kernel"], x.shape[1] * x.shape[2]
    is_large = (
        position_count >= _WINOGRAD_MIN_MAP_POSITIONS
        and len(x) * position_count >= _WINOGRAD_MIN_BATCH_POSITIONS
    )
    if is_large and stride == 1 and "winograd" in folded:
        return winograd.convolve(x, folded["winograd"])
    if is_on_cpu() and len(kernel) <= _MAX_IM2COL_KERNEL_SIZE:
        return convolve_with_im2col(x, kernel, stride)
    return convolve_with_xla(x.astype(kernel.dtype), kernel, stride).astype(x.dtype)


def run_folded(network: nn.Module, folded_variables: Variables, images: jax.Array) -> Any:
    """Return the output of `network` for `images`, using the result of `fold_batch_norms`.

    Call this function under `jit`, with `folded_variables` as a traced argument.
    """

    def run_intercepted_method(
        method: Callable, args: tuple, kwargs: dict, context: nn.module.InterceptorContext
    ) -> object:
        layer = context.module
        if isinstance(layer, ConvNorm) and context.method_name == "__call__":
            folded = folded_variables["/".join(layer.path)]
            return _convolve_folded(folded, args[0], layer.stride) + folded["bias"]
        return method(*args, **kwargs)

    with nn.intercept_methods(run_intercepted_method):
        return network.apply({}, images)
