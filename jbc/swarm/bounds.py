"""Convert user-supplied bounds to two validated pytrees of floating-point arrays."""

from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbc.errors import InputError

PyTree = Any


def is_concrete(tree: PyTree) -> bool:
    """Return whether `tree` has no tracers, so that every leaf can be read on the host."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def to_arrays(tree: PyTree) -> PyTree:
    """Convert each list or tuple of numbers in `tree` to one array, not a pytree of scalars."""

    def is_numeric_sequence(node: Any) -> bool:
        if type(node) not in (list, tuple):
            return False
        return all(isinstance(item, Real) or is_numeric_sequence(item) for item in node)

    return jax.tree.map(
        lambda node: np.asarray(node) if is_numeric_sequence(node) else node,
        tree,
        is_leaf=is_numeric_sequence,
    )


def resolve_bounds(lower: PyTree, upper: PyTree, dtype: Any = jnp.float32) -> tuple[PyTree, PyTree]:
    """Return the validated `lower` and `upper`, with each pair of leaves broadcast to one shape.

    All leaves are cast to one floating-point dtype that is at least as wide as `dtype`.
    """
    lower, upper = to_arrays(lower), to_arrays(upper)
    lows, highs = jax.tree.leaves(lower), jax.tree.leaves(upper)
    structure: Any = jax.tree.structure(lower)
    upper_structure: Any = jax.tree.structure(upper)
    if structure != upper_structure:
        raise InputError(
            "lower and upper must have the same pytree structure, "
            f"but have {structure} and {upper_structure}.",
            code="bounds_structure_mismatch",
        )
    floats = [leaf for leaf in lows + highs if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]
    dtype = jnp.promote_types(jnp.result_type(float, *floats), dtype)
    concrete = is_concrete((lows, highs))
    # Concrete bounds stay in NumPy, where validation requires no compilation.
    xp: Any = np if concrete else jnp
    for index, (low, high) in enumerate(zip(lows, highs, strict=True)):
        low, high = xp.asarray(low, dtype), xp.asarray(high, dtype)
        try:
            lows[index], highs[index] = xp.broadcast_arrays(low, high)
        except ValueError:
            raise InputError(
                f"lower has shape {low.shape}, which does not broadcast with the shape of upper, "
                f"{high.shape}.",
                code="bounds_shape_mismatch",
            ) from None
        if concrete:
            _check_range(lows[index], highs[index])
    if sum(leaf.size for leaf in lows) == 0:
        raise InputError(
            "lower and upper must have at least 1 coordinate, but have the shapes "
            f"{[leaf.shape for leaf in lows]}.",
            code="empty_bounds",
        )
    return structure.unflatten(lows), structure.unflatten(highs)


def _check_range(low: np.ndarray, high: np.ndarray) -> None:
    """Raise InputError unless `high` − `low` is finite and non-negative in every coordinate."""
    with np.errstate(over="ignore", invalid="ignore"):
        width = high - low
    if not np.isfinite(width).all():
        raise InputError(
            f"lower, upper and upper - lower must be finite in {low.dtype}, but "
            f"lower={low} and upper={high}.",
            code="non_finite_bounds",
        )
    if (width < 0).any():
        raise InputError(
            f"lower must not exceed upper in any coordinate, but lower={low} and upper={high}.",
            code="reversed_bounds",
        )
