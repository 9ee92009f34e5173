"""Wavelet filter banks, and the weighted sums that apply their filters."""

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

if TYPE_CHECKING:
    import pywt

Taps = tuple[float, ...] | Array  # A tuple is a compile-time constant; an array is trainable.
WaveletLike: TypeAlias = Union[str, "pywt.Wavelet", Sequence[Sequence[float] | Array], Array]


class FilterBank(NamedTuple):
    """The (low-pass, high-pass) analysis and synthesis filters, all of one even length."""

    analysis: tuple[Taps, Taps]
    synthesis: tuple[Taps, Taps]

    @property
    def length(self) -> int:
        return len(self.analysis[0])

    def compute_max_level(self, sample_count: int) -> int:
        """Return the deepest useful level for `sample_count` samples, as `pywt.dwt_max_level`."""
        return max(0, (sample_count // (self.length - 1)).bit_length() - 1)


@cache
def _load_filter_bank(name: str) -> FilterBank:
    """Return the filter bank of the discrete PyWavelets wavelet `name`."""
    # Imported lazily, so that all other kernels work without PyWavelets.
    import pywt

    if name not in pywt.wavelist(kind="discrete"):
        raise ValueError(f'Unknown wavelet {name!r}; choose from pywt.wavelist(kind="discrete").')
    return to_filter_bank(pywt.Wavelet(name))


def to_filter_bank(wavelet: WaveletLike) -> FilterBank:
    """Convert a name, a `pywt.Wavelet` or (dec_lo, dec_hi, rec_lo, rec_hi) to a `FilterBank`."""
    if isinstance(wavelet, str):
        return _load_filter_bank(wavelet)
    raw_filters = getattr(wavelet, "filter_bank", wavelet)
    is_trainable = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(raw_filters))
    xp: Any = jnp if is_trainable else np
    filters = [xp.asarray(taps, float) for taps in raw_filters]
    shapes = [taps.shape for taps in filters]
    if len(filters) != 4 or len(set(shapes)) != 1 or len(shapes[0]) != 1 or shapes[0] == (0,):
        raise ValueError(
            f"wavelet must consist of 4 filters of equal, non-zero length, but got shapes {shapes}."
        )
    # As in PyWavelets, a filter of odd length is padded with a trailing zero.
    padded = [xp.pad(taps, (0, 1)) if len(taps) % 2 else taps for taps in filters]
    padded = padded if is_trainable else [tuple(taps.tolist()) for taps in padded]
    return FilterBank((padded[0], padded[1]), (padded[2], padded[3]))


def compute_weighted_sum(views: Sequence[Array], taps: Iterable[Any]) -> Array:
    """Return Σ taps[j] · views[j], skipping constant zero taps.

    If `views` are shifted slices of one array, XLA fuses the sum into one vectorised loop.
    """
    products = [
        lax.mul(view, tap.astype(view.dtype) if isinstance(tap, Array) else view.dtype.type(tap))
        for view, tap in zip(views, taps, strict=True)
        if isinstance(tap, Array) or tap
    ]
    return reduce(lax.add, products) if products else 0 * views[0]


def compute_interleaved_sums(views: Sequence[Array], taps: np.ndarray | Array, axis: int) -> Array:
    """Return two weighted sums of `views`, one for each column of `taps` [len(views), 2].

    The sums are stacked along a new axis that follows `axis`.
    """
    axis %= views[0].ndim
    shape = (*views[0].shape[: axis + 1], 2, *views[0].shape[axis + 1 :])
    view_axes = [dimension for dimension in range(len(shape)) if dimension != axis + 1]
    products = (
        lax.mul(
            lax.broadcast_in_dim(view, shape, view_axes),
            lax.broadcast_in_dim(pair.astype(view.dtype), shape, (axis + 1,)),
        )
        for view, pair in zip(views, taps, strict=True)
    )
    return reduce(lax.add, products)
