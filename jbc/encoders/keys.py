"""Derive an encoder's cache key by introspection, so that no field can be omitted."""

import platform

import jax

from jbc.encoders.batch import ImageBatch
from jbc.runtime.cache_keys import build_cache_key
from jbc.runtime.devices import get_current_device


def compute_cache_key(encoder: object) -> tuple[object, ...] | None:
    """Return a key that covers the fields and code of `encoder`, the hardware and the precision.

    Return None, which disables caching, if `encoder` holds an opaque value such as a closure, or
    if its class has no source file.
    """
    content_key = build_cache_key(encoder, ImageBatch.__module__)
    if not content_key:
        return None
    hardware = (platform.machine(), get_current_device().device_kind)
    precision = (jax.default_matmul_precision.value, jax.enable_x64.value)
    return *content_key, hardware, precision
