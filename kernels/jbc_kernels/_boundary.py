"""Boundary extension of a signal by any number of samples, in each of PyWavelets' modes."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbc_kernels._batching import materialise

MODES = (
    "zero",
    "constant",
    "symmetric",
    "reflect",
    "periodic",
    "smooth",
    "antisymmetric",
    "antireflect",
    "periodization",
)

# One term of a boundary extension: sample indices and their weights. A weight of None skips the
# multiplication, which preserves integer dtypes.
Term = tuple[np.ndarray, np.ndarray | None]


def _compute_extension_terms(positions: np.ndarray, length: int, mode: str) -> list[Term]:
    """Return the (indices, weights) terms whose sum is the signal at out-of-range `positions`."""
    last = length - 1
    edge = np.clip(positions, 0, last)
    if mode == "constant":
        return [(edge, None)]
    if mode == "periodic":
        return [(positions % length, None)]
    if mode == "periodization":
        return [(np.minimum(positions % (length + length % 2), last), None)]
    if mode == "smooth":
        distance = np.abs(positions - edge)
        inner = np.clip(edge - np.sign(positions - edge), 0, last)
        return [(edge, 1 + distance), (inner, -distance)]
    repeats_edge = mode in ("symmetric", "antisymmetric")
    periods, phase = np.divmod(positions, 2 * length if repeats_edge else 2 * last)
    mirrored = phase > last
    source = np.where(mirrored, 2 * last + repeats_edge - phase, phase)
    if mode in ("symmetric", "reflect"):
        return [(source, None)]
    terms: list[Term] = [(source, np.where(mirrored, -1, 1))]
    if mode == "antireflect":
        # Each period adds twice the difference between the last and the first sample.
        terms += [(np.full_like(edge, last), 2 * (periods + mirrored)), (0 * edge, -2 * periods)]
    return terms


def _take(x: Array, indices: np.ndarray, axis: int) -> Array:
    """Gather `indices` along `axis` of `x`, using a slice if the indices are consecutive."""
    steps = set(np.diff(indices).tolist())
    if steps <= {1} or steps == {-1}:
        sliced = lax.slice_in_dim(x, int(indices.min()), int(indices.max()) + 1, axis=axis)
        return lax.rev(sliced, (axis,)) if steps == {-1} else sliced
    return x.at[(slice(None),) * axis + (indices,)].get(mode="promise_in_bounds")


def _compute_margin(x: Array, axis: int, positions: np.ndarray, mode: str) -> Array:
    """Return the extension of `x` at the out-of-range `positions` along `axis`."""
    if mode == "zero":
        return jnp.zeros_like(x, shape=(*x.shape[:axis], len(positions), *x.shape[axis + 1 :]))
    terms = []
    for indices, weights in _compute_extension_terms(positions, x.shape[axis], mode):
        term = _take(x, indices, axis)
        if weights is not None:
            term *= lax.broadcast_in_dim(weights.astype(x.dtype), term.shape, (axis,))
        terms.append(term)
    return sum(terms[1:], terms[0])


def compute_extension_segments(
    x: Array, axis: int, before: int, after: int, mode: str
) -> list[Array]:
    """Return the leading margin, `x` and the trailing margin, omitting empty margins."""
    axis %= x.ndim
    head = [_compute_margin(x, axis, np.arange(-before, 0), mode)] if before else []
    tail = [_compute_margin(x, axis, x.shape[axis] + np.arange(after), mode)] if after else []
    return [*head, x, *tail]


def extend(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    """Extend `axis` of `x` by `before` leading and `after` trailing samples in `mode`."""
    return lax.concatenate(compute_extension_segments(x, axis, before, after, mode), axis % x.ndim)


def pad_symmetric(images: Array, rows: int, columns: int) -> Array:
    """Pad `images` by `rows` and `columns` on each side, in the "symmetric" mode."""
    wide = materialise(extend(images, -1, columns, columns, "symmetric"))
    return materialise(extend(wide, -2, rows, rows, "symmetric"))


def slice_windows(x: Array, axis: int, size: int) -> list[Array]:
    """Return `size` shifted slices of `x`; slice j is element j of each window along `axis`."""
    count = x.shape[axis] - size + 1
    return [lax.slice_in_dim(x, shift, shift + count, axis=axis % x.ndim) for shift in range(size)]
