"""Cache traced functions on disk. JAX's compilation cache avoids compilation, but not tracing."""

import hashlib
import pickle
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jbc.runtime.cache import Arrays, StageCache
from jbc.runtime.cache_keys import build_cache_key
from jbc.runtime.devices import is_caching_cpu_programs

F = TypeVar("F", bound=Callable[..., Any])


def cache_trace(function: F) -> F:
    """Return a wrapper of `function` that stores traces with `jax.export` and reuses the traces.

    Apply this decorator below `jax.jit`, and only if callers never vectorise or differentiate
    `function`. The cache is active after `tune_process`, on a single CPU device.
    """

    @wraps(function)
    def call_cached_trace(*args: Any, **kwargs: Any) -> Any:
        if not is_caching_cpu_programs():
            return function(*args, **kwargs)
        leaves, treedef = jax.tree.flatten((args, kwargs))
        key = _compute_trace_key(function, treedef, leaves)
        if key is None:
            return function(*args, **kwargs)

        def call_with_arrays(*arrays: Any) -> Any:
            remaining = iter(arrays)
            new_leaves = [next(remaining) if _is_tracer(leaf) else leaf for leaf in leaves]
            new_args, new_kwargs = jax.tree.unflatten(treedef, new_leaves)
            return function(*new_args, **new_kwargs)

        tracers = [leaf for leaf in leaves if _is_tracer(leaf)]
        cache = StageCache("trace")
        entry = cache.get(key)
        if entry is None:
            entry = _export_trace(call_with_arrays, tracers)
            cache.put(key, entry)
        # A new trace is deserialised too, so that later processes hit the compilation cache.
        outputs = jax.export.deserialize(bytearray(entry["module"])).call(*tracers)
        return pickle.loads(entry["tree"].data).unflatten(outputs)

    return cast(F, call_cached_trace)


def _is_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _compute_trace_key(function: Callable[..., Any], treedef: Any, leaves: list[Any]) -> str | None:
    """Return a hash of `function`, the arguments and JAX's config, or None if uncacheable.

    `treedef` and `leaves` are the flattened arguments.
    """
    arguments = [repr(jax.typeof(leaf)) if _is_tracer(leaf) else leaf for leaf in leaves]
    key = build_cache_key((function, arguments), __name__)
    if key is None:
        return None
    return hashlib.sha256(repr((key, treedef, jax.config.values)).encode()).hexdigest()[:32]


def _export_trace(function: Callable[..., Any], tracers: list[Any]) -> Arrays:
    """Return the serialised StableHLO and output treedef of `function` traced on `tracers`."""
    output_treedefs = []

    def call_and_flatten(*arrays: Any) -> list[Any]:
        outputs, treedef = jax.tree.flatten(function(*arrays))
        output_treedefs.append(treedef)
        return outputs

    input_types = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        for aval in map(jax.typeof, tracers)
    ]
    module = jax.export.export(jax.jit(call_and_flatten))(*input_types).serialize()
    return {
        "module": np.frombuffer(bytes(module), np.uint8),
        "tree": np.frombuffer(pickle.dumps(output_treedefs[0]), np.uint8),
    }
