"""Process a large image in strips of rows that fit the CPU cache.

Without strips, every intermediate array of a kernel is as large as the image, and the page faults
of those arrays cost more than the arithmetic.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jbc_kernels._batching import materialise

# The target number of elements in one strip.
STRIP_ELEMENTS = 400_000
# The gradient of each strip traverses the whole image, so the number of strips is limited.
_MAX_STRIPS = 32


def apply_in_strips(
    kernel: Callable[[Array], Any], x: Array, halo: int, *, stride: int = 1, wrap: bool = False
) -> Any:
    """Compute `kernel(x)`, one strip of rows at a time if `x` is large and on a CPU.

    Args:
        kernel: A function whose input and outputs have shape [batch, rows, ...].
        x: The input array.
        halo: The number of output rows at each end of a strip that depend on boundary handling.
        stride: The number of input rows for each output row.
        wrap: Whether `kernel` treats the rows as periodic.
    """
    rows = x.shape[1]
    height = max(STRIP_ELEMENTS * rows // max(x.size, 1), rows // _MAX_STRIPS, 8 * halo * stride, 1)
    if rows < 4 * height:
        return kernel(x)
    # All strips have one height, which includes both halos and is congruent to `rows` modulo
    # `stride`.
    height = -(-rows // (rows // height)) + 2 * halo * stride
    height += (rows - height) % stride

    def process_strips(x: Array) -> Any:
        shapes = jax.eval_shape(kernel, x[:, :height])
        strip_rows = jax.tree.leaves(shapes)[0].shape[1]
        total_rows = strip_rows + (rows - height) // stride
        valid_rows = strip_rows - 2 * halo

        def add_strip(strip_index: Array, results: Any) -> Any:
            top = jnp.minimum(strip_index * valid_rows, total_rows - valid_rows)
            if wrap:
                margin: Any = halo
                strip = x.at[:, (top - halo + jnp.arange(height)) % rows].get(
                    mode="promise_in_bounds"
                )
            else:
                start = jnp.clip(top - halo, 0, total_rows - strip_rows)
                margin = top - start
                strip = lax.dynamic_slice_in_dim(x, stride * start, height, 1)

            def write_strip(result: Array, output: Array) -> Array:
                # XLA does not vectorise arithmetic that is fused with a dynamic slice.
                output = output if wrap else materialise(output)
                output = lax.dynamic_slice_in_dim(output, margin, valid_rows, 1)
                return lax.dynamic_update_slice_in_dim(result, output, top, 1)

            return jax.tree.map(write_strip, results, kernel(materialise(strip)))

        def allocate_output(output: Any) -> Array:
            return jnp.zeros_like(x, output.dtype, shape=(len(x), total_rows, *output.shape[2:]))

        return lax.fori_loop(
            0, -(-total_rows // valid_rows), add_strip, jax.tree.map(allocate_output, shapes)
        )

    return lax.platform_dependent(x, cpu=process_strips, default=kernel)
