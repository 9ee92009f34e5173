"""The result type for companion files: masks, crops and other images that are not cases."""

from pathlib import Path
from typing import NamedTuple

MASKS_CATEGORY = "masks"


class Companions(NamedTuple):
    """The companion files that one detector has found."""

    masks: set[Path]
    categories: dict[Path, str]
    """The display category of each companion file, such as "masks", by path. Masks are included."""
    mask_pairs: dict[Path, list[Path]]
    """The mask paths by image path, for pairs that a directory layout or a header determines."""

    def add_masks(self, categories: dict[Path, str]) -> None:
        """Record each path in `categories` as a mask, with the corresponding display category."""
        self.masks.update(categories)
        self.categories.update(categories)
