"""`ResolvedConfig`: a config in which the data-dependent placeholders have been replaced."""

from collections.abc import Iterator
from typing import Self

from pydantic import ValidationInfo, model_validator

from jbc.config.schema import Config
from jbc.config.summary import DatasetSummary
from jbc.options import Options

_PLACEHOLDERS = ("auto", 0, ())


class ResolvedConfig(Config):
    """The result of `resolve_config`. The keys and serialisation are the same as for `Config`.

    Every applicable data-dependent option has a concrete value. A placeholder
    can remain in three cases:

    - The option does not apply, as `tiles.mpp` without tiling or `[network]` for tabular data.
    - Each fold selects a value from its training rows, as for `bags.pooling` and `masks.steps`.
    - The placeholder carries information. `tiles.kind="auto"` records that the images were too
      small to tile, and `robust.usual_mpp=0` that the images declared no resolution.
    """

    @classmethod
    def from_config(cls, config: Config, summary: DatasetSummary) -> Self:
        """Return `config` as a `ResolvedConfig` for the dataset that `summary` describes.

        Raise `ValueError` if an applicable option still has a placeholder value.
        """
        return cls.model_validate(dict(config), context=summary)

    @model_validator(mode="after")
    def _reject_placeholders(self, info: ValidationInfo) -> Self:
        summary = info.context or DatasetSummary()
        unresolved_keys = [
            f"{table_name}.{name}"
            for table_name, table, names in self._iter_applicable_options(summary)
            for name in names
            if getattr(table, name) in _PLACEHOLDERS
        ]
        if unresolved_keys:
            raise ValueError(f"These options are unresolved: {', '.join(unresolved_keys)}.")
        return self

    def _iter_applicable_options(
        self, summary: DatasetSummary
    ) -> Iterator[tuple[str, Options, tuple[str, ...]]]:
        """Yield (table name, table, names of the fields that must be resolved) for `summary`."""
        if summary.images is None:
            return
        yield "preprocess", self.preprocess, ("size",)
        tile_fields = {"tissue": ("mpp",), "scan": ("long_side",)}
        yield "tiles", self.tiles, tile_fields.get(self.tiles.kind, ("max_training_pixels",))
        if self.robust.all_views:
            yield "robust", self.robust, ("view", "tile")
        if summary.masks is not None:
            yield "masks", self.masks, ("network", "size", "colour")
            if self.data.task == "masks":
                return
        for view in self.all_views:
            if view is not self.network:
                yield "views", view, ("pooling", "flips", "dtype")
            elif not self.network.fine_tunes:
                yield "network", view, ("pooling", "flips", "dtype")
        for robust_view in self.robust.all_views:
            yield "robust", robust_view, ("dtype",)

    def __eq__(self, other: object) -> bool:
        """Return whether `other` is a `Config`, resolved or not, with the same option values."""
        return isinstance(other, Config) and dict(self) == dict(other)

    def __hash__(self) -> int:
        return Config.__hash__(self)
