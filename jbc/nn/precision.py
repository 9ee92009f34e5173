"""Mixed precision: bfloat16 products with float32 accumulation, and detection of device support."""

from functools import cache
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jbc.runtime.devices import is_on_cpu

_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}
_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8


def compute_einsum(subscripts: str, left: Array, right: Array) -> Array:
    """Compute `einsum` with `left` cast to the dtype of `right`, and sums in float32 or wider."""
    result_dtype = jnp.promote_types(right.dtype, jnp.float32)
    left = round_to_dtype(left, right.dtype)
    return jnp.einsum(subscripts, left, right, preferred_element_type=result_dtype)


def round_to_dtype(x: Array, dtype: Any) -> Array:
    """Cast `x` to `dtype`.

    On a CPU, XLA's cast from float32 to bfloat16 is slower than most of the preceding arithmetic.
    The bfloat16 cast therefore uses integer operations, which round ties away from zero and have no
    gradient.
    """
    if x.dtype != jnp.float32 or not should_approximate(dtype):
        return x.astype(dtype)
    high_bits = (lax.bitcast_convert_type(x, jnp.uint32) + 2**15) >> 16
    return lax.bitcast_convert_type(high_bits.astype(jnp.uint16), dtype)


def should_approximate(dtype: Any) -> bool:
    """Return whether to use fast approximations for values that will be rounded to `dtype`."""
    return dtype == jnp.bfloat16 and is_on_cpu()


def has_bfloat16(device: Any) -> bool:
    """Return whether `device` has native bfloat16; emulated bfloat16 is slower than float32."""
    if device.platform == "cpu":
        return not _BFLOAT16_CPU_FLAGS.isdisjoint(_read_cpu_flags())
    if device.platform == "gpu":
        major_version = str(getattr(device, "compute_capability", "")).partition(".")[0]
        return major_version.isdigit() and int(major_version) >= _MIN_BFLOAT16_COMPUTE_CAPABILITY
    return bool(device.platform == "tpu")


@cache
def _read_cpu_flags() -> frozenset[str]:
    """Return the set of tokens in /proc/cpuinfo, which includes the CPU feature flags.

    The set is empty if that file does not exist.
    """
    path = Path("/proc/cpuinfo")
    return frozenset(path.read_text().split() if path.exists() else ())
