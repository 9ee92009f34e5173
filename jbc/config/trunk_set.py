"""The loaded trunks of a model, by role."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from jbc.nn.trunks import LoadedTrunk


@dataclass(frozen=True)
class TrunkSet:
    """A model's loaded trunks, grouped by role. `stored_order` defines the order in a saved run."""

    views: tuple[LoadedTrunk, ...] = ()
    """One trunk for each entry of `Config.all_views`."""
    robust: tuple[LoadedTrunk, ...] = ()
    """One trunk for each entry of `RobustOptions.all_views`."""

    @classmethod
    def from_stored_order(cls, trunks: Sequence[LoadedTrunk], robust_count: int) -> Self:
        """Build a `TrunkSet` from `trunks` in `stored_order`, with `robust_count` robust trunks."""
        view_count = len(trunks) - robust_count
        return cls(tuple(trunks[:view_count]), tuple(reversed(trunks[view_count:])))

    @property
    def stored_order(self) -> tuple[LoadedTrunk, ...]:
        """All trunks in the order of `model.json` and `Model.trunks`.

        `views` come first, followed by the `robust` trunks in reverse order.
        """
        return (*self.views, *reversed(self.robust))
