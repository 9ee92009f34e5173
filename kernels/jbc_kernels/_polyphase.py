"""One level of the decimated wavelet transform, on a batch of signals, images or volumes.

Every pass is a sum of shifted slices with a contiguous last axis, which XLA vectorises well. The
band order is (low, high) in 1-D and (cA, cH, cV, cD) in 2-D: bit k of a band's index is set if the
band is high-pass along the k-th transformed axis.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jbc_kernels._batching import materialise
from jbc_kernels._boundary import compute_extension_segments, extend, slice_windows
from jbc_kernels._filter_bank import FilterBank, compute_interleaved_sums, compute_weighted_sum

# Rows are padded to a multiple of the SIMD width, so that loops have no scalar remainder.
SIMD_WIDTH = 8


class AxisPlan(NamedTuple):
    """The filter bank and the boundary extension mode for one axis."""

    bank: FilterBank
    mode: str

    def compute_band_length(self, length: int) -> int:
        """Return the length of each band for a signal of `length` samples."""
        overlap = 1 if self.mode == "periodization" else self.bank.length - 1
        return (length + overlap) // 2

    def compute_signal_length(self, band_length: int) -> int:
        """Return the longer of the two signal lengths whose bands have `band_length` samples."""
        return 2 * band_length - (0 if self.mode == "periodization" else self.bank.length - 2)

    def compute_margins(self, length: int) -> tuple[int, int]:
        """Return the leading and trailing extension that analysis needs for `length` samples."""
        overlap = self.bank.length - 2
        before = overlap // 2 if self.mode == "periodization" else overlap
        return before, 2 * self.compute_band_length(length) + overlap - before - length


def _filter_columns(x: Array, plan: AxisPlan, axis: int = -2) -> list[Array]:
    """Apply both analysis filters along `axis` of the extended `x`, and downsample by 2."""
    span = x.shape[axis] - plan.bank.length + 1
    views = [lax.slice_in_dim(x, j, j + span, 2, x.ndim + axis) for j in range(plan.bank.length)]
    return [materialise(compute_weighted_sum(views, taps[::-1])) for taps in plan.bank.analysis]


def _filter_rows(phases: Sequence[Array], plan: AxisPlan, count: int) -> list[Array]:
    """Return `count` columns of both analysis filters applied to the even and odd `phases`."""
    views = [
        lax.slice_in_dim(phase, shift, shift + count, axis=phase.ndim - 1)
        for shift in range(plan.bank.length // 2)
        for phase in phases
    ]
    return [compute_weighted_sum(views, taps[::-1]) for taps in plan.bank.analysis]


def analyse(x: Array, plans: Sequence[AxisPlan]) -> list[Array]:
    """Decompose the last `len(plans)` axes of `x` into 2 ** len(plans) bands."""
    if len(plans) > 2:
        plan = plans[0]
        axis = -len(plans)
        x = materialise(extend(x, axis, *plan.compute_margins(x.shape[axis]), plan.mode))
        low, high = (analyse(half, plans[1:]) for half in _filter_columns(x, plan, axis))
        return [band for pair in zip(low, high, strict=True) for band in pair]
    last_plan, width = plans[-1], x.shape[-1]
    before, after = last_plan.compute_margins(width)
    after += -(before + width + after) % (2 * SIMD_WIDTH)
    x = materialise(extend(x, -1, before, after, last_plan.mode))
    segments = [x]
    if len(plans) == 2:
        segments = compute_extension_segments(
            x, -2, *plans[0].compute_margins(x.shape[-2]), plans[0].mode
        )
    # One pass both separates the even and odd columns and extends the rows.
    phases = [
        materialise(lax.concatenate([segment[..., start::2] for segment in segments], x.ndim - 2))
        for start in (0, 1)
    ]
    count = last_plan.compute_band_length(width)
    if len(plans) == 1:
        return _filter_rows(phases, last_plan, count)
    halves = zip(*(_filter_columns(phase, plans[0]) for phase in phases), strict=True)
    (ca, cv), (ch, cd) = (_filter_rows(half, last_plan, count) for half in halves)
    return [ca, ch, cv, cd]


def _merge(bands: Sequence[Array], plan: AxisPlan, axis: int) -> Array:
    """Upsample the (low, high) `bands` along `axis`, apply the synthesis filters, and sum."""
    axis %= bands[0].ndim
    xp: Any = jnp if isinstance(plan.bank.synthesis[0], Array) else np
    filters = xp.array(plan.bank.synthesis)
    if plan.mode == "periodization":
        # Padding gives each phase an odd number of taps, which centres it on a coefficient.
        filters = xp.pad(filters, ((0, 0), (1, 1))) if plan.bank.length % 4 == 0 else filters
        radius = filters.shape[1] // 4
        bands = [materialise(extend(band, axis, radius, radius, "periodic")) for band in bands]
    views = [
        view for band in bands for view in slice_windows(band, axis, filters.shape[1] // 2)[::-1]
    ]
    merged = materialise(compute_interleaved_sums(views, filters.reshape(-1, 2), axis))
    return lax.collapse(merged, axis, axis + 2)


def synthesise(bands: Sequence[Array], plans: Sequence[AxisPlan]) -> Array:
    """Reconstruct a signal from `bands`. Every transformed axis of the result has even length."""
    if len(plans) > 1:
        bands = [synthesise(bands[high::2], plans[1:]) for high in (0, 1)]
    return _merge(bands, plans[0], -len(plans))
