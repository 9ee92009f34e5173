"""Shape inference, random initialisation and hashing of Flax variables."""

import hashlib
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jbc.nn.blocks import LAST_LAYER
from jbc.runtime.randomness import create_numpy_rng

Variables = dict[str, Any]
VariablePath = tuple[str, ...]
Shapes = dict[VariablePath, tuple[int, ...]]


def hash_weights(variables: Variables | None) -> str:
    """Return the SHA-256 hex digest of the arrays in `variables`, in sorted path order."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(variables):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()


def infer_variable_shapes(module: nn.Module, size_px: int = 32) -> Shapes:
    """Return the shape of each variable of `module`, by tracing a square image of `size_px`."""
    image = jax.ShapeDtypeStruct((1, size_px, size_px, 3), jnp.float32)
    variables = jax.eval_shape(lambda x: module.init(jax.random.key(0), x), image)
    return {path: leaf.shape for path, leaf in flatten_dict(variables).items()}


def draw_random_variables(shapes: Shapes, key: jax.Array) -> Variables:
    """Draw variables of `shapes` from the distributions that the modules' initialisers use.

    Sampling uses NumPy, because compiling a JAX sampler for each layer takes many seconds.
    """
    rng = create_numpy_rng(key)
    arrays = {path: _init_array(path, shape, rng) for path, shape in shapes.items()}
    return jax.device_put(unflatten_dict(arrays))


def _init_array(path: VariablePath, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return the initial float32 value of the variable at `path`."""
    name = path[-1]
    if name == "kernel":
        variance = (2 if "conv" in path else 1) / math.prod(shape[:-1])
        return rng.standard_normal(shape, np.float32) * math.sqrt(variance)
    if name in ("class_token", "registers", "positions"):
        return rng.standard_normal(shape, np.float32) * 0.02
    if name in ("bias", "mean") or (name == "scale" and LAST_LAYER in path):
        return np.zeros(shape, np.float32)
    return np.ones(shape, np.float32)
