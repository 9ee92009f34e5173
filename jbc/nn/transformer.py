"""The layers of a pre-norm Vision Transformer (Dosovitskiy et al. 2021).

Each matrix product casts its input to the kernel's dtype and returns float32. Casting the kernels
is therefore enough to run in bfloat16, while the residual stream, the layer norms and the softmax
stay in float32.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbc.nn.approximate import approximate_gelu, compute_softmax_weights
from jbc.nn.precision import compute_einsum, round_to_dtype, should_approximate

# Longer sequences are processed in chunks of queries, so that memory is linear in their length.
_MAX_QUERIES_PER_CHUNK = 1024


class Linear(nn.Module):
    """A dense layer with `width` outputs, whose matrix product uses the kernel's dtype."""

    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.width))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        rows = compute_einsum("ni,io->no", x.reshape(-1, x.shape[-1]), kernel) + bias
        return rows.reshape(*x.shape[:-1], self.width)


def build_layer_norm(epsilon: float, name: str | None = None) -> nn.LayerNorm:
    """Return a layer norm that computes the variance in two passes.

    The one-pass formula loses precision on the outlier channels of trained ViTs.
    """
    return nn.LayerNorm(epsilon, use_fast_variance=False, name=name)


def attend(queries: Array, keys: Array, values: Array) -> Array:
    """Compute scaled dot-product attention on [B * heads, tokens, C], in the dtype of `keys`.

    The batch and head axes are merged, because with two batch axes XLA multiplies in float32 on a
    CPU.
    """

    def attend_chunk(queries: Array) -> Array:
        if should_approximate(keys.dtype):
            base_2_scores = compute_einsum("hqc,hkc->hqk", queries / math.log(2), keys)
            weights = compute_softmax_weights(base_2_scores)
        else:
            scores = compute_einsum("hqc,hkc->hqk", queries, keys)
            weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
        weights = round_to_dtype(weights, values.dtype)
        weight_sums = weights.sum(-1, queries.dtype, keepdims=True)
        return compute_einsum("hqk,hkc->hqc", weights, values) / weight_sums

    queries *= queries.shape[-1] ** -0.5
    query_count = queries.shape[1]
    if query_count <= _MAX_QUERIES_PER_CHUNK:
        return attend_chunk(queries)
    chunk_count = math.ceil(query_count / _MAX_QUERIES_PER_CHUNK)
    padded = jnp.pad(queries, [(0, 0), (0, -query_count % chunk_count), (0, 0)])
    chunks = jnp.stack(jnp.split(padded, chunk_count, axis=1))
    outputs = lax.map(jax.checkpoint(attend_chunk), chunks)
    return jnp.concatenate(list(outputs), axis=1)[:, :query_count]


class Block(nn.Module):
    """A transformer block: self-attention with `heads` heads, then an MLP of `hidden` units.

    The activation is GELU or, with `swiglu`, SwiGLU with the gate in the first half of `fc1`.
    `layer_scale` adds a learned per-channel gain to each residual branch.
    """

    heads: int
    hidden: int
    swiglu: bool
    layer_scale: bool
    epsilon: float

    @nn.compact
    def __call__(self, x: Array) -> Array:
        batch_size, token_count, width = x.shape
        head_width = width // self.heads

        def apply_layer_scale(y: Array, name: str) -> Array:
            return y * self.param(name, nn.initializers.ones, (width,)) if self.layer_scale else y

        def split_heads(y: Array) -> Array:
            y = y.reshape(batch_size, token_count, self.heads, -1).swapaxes(1, 2)
            return y.reshape(-1, token_count, head_width)

        qkv_layer = Linear(3 * width, name="qkv")
        qkv = qkv_layer(build_layer_norm(self.epsilon, "norm1")(x))
        dtype = qkv_layer.variables["params"]["kernel"].dtype
        queries, keys, values = map(split_heads, jnp.split(qkv, 3, axis=-1))
        y = attend(queries, round_to_dtype(keys, dtype), round_to_dtype(values, dtype))
        y = y.reshape(batch_size, self.heads, token_count, head_width).swapaxes(1, 2)
        x += apply_layer_scale(Linear(width, name="proj")(y.reshape(x.shape)), "gain1")

        y = build_layer_norm(self.epsilon, "norm2")(x)
        y = Linear(self.hidden * (2 if self.swiglu else 1), name="fc1")(y)
        if self.swiglu:
            y = nn.silu(y[..., : self.hidden]) * y[..., self.hidden :]
        elif should_approximate(dtype):
            y = approximate_gelu(y)
        else:
            # This is the exact GELU. On a CPU, erf is faster than the erfc in `nn.gelu`.
            y = 0.5 * y * (1 + lax.erf(y * 2**-0.5))
        return x + apply_layer_scale(Linear(width, name="fc2")(y), "gain2")


def compute_bicubic_weights(input_length: int, output_length: int, antialias: bool) -> np.ndarray:
    """Return PyTorch's bicubic resizing matrix [output_length, input_length] for one axis.

    The matrix is for align_corners=False. With `antialias`, Keys' parameter is -0.5 and taps beyond
    the edge are dropped. Otherwise the parameter is -0.75 and those taps repeat the edge value.
    """
    if antialias:
        a, filter_scale = -0.5, max(input_length / output_length, 1)
        taps = np.arange(input_length)
    else:
        a, filter_scale = -0.75, 1
        taps = np.arange(-2, input_length + 2)
    centres = (np.arange(output_length) + 0.5) * input_length / output_length - 0.5
    t = np.abs(taps - centres[:, None]) / filter_scale
    inner_lobe = ((a + 2) * t - a - 3) * t**2 + 1
    outer_lobe = a * (((t - 5) * t + 8) * t - 4)
    tap_weights = np.select([t < 1, t < 2], [inner_lobe, outer_lobe], default=0)
    weights = tap_weights @ np.eye(input_length)[taps.clip(0, input_length - 1)]
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)
