"""Bags, which are cases of several instances: a slide's tiles, or a volume's slices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jbc.io.lesions import ImageRef

BAG = "bag"
"""The name of the column that contains each instance's bag name.

An instance with an empty bag name forms a single-instance bag.
"""
CASE_INDEX = "case_index"
"""The name of the `Dataset.instances` column of row indices into `Dataset.cases`."""
SLIDE = "slide"
"""The column of a user's table that defines the bags if `--bag` is not set."""
BY_DIRECTORY, BY_PATIENT = "folder", "patient"
BAG_KEYWORDS = (BY_DIRECTORY, BY_PATIENT, "none")
"""The values of `--bag` that are not column names."""


@dataclass(frozen=True, eq=False)
class Bag:
    """The images of one case."""

    images: Sequence[ImageRef]
    fingerprints: Sequence[str] = ()
    """The cache key of each image. An empty sequence disables caching of the encoders' outputs."""


CaseRef = ImageRef | Bag


def list_case_images(case: CaseRef) -> Sequence[ImageRef]:
    """Return the images of the bag `case`, or `[case]` if `case` is a single image."""
    return case.images if isinstance(case, Bag) else [case]


def list_bag_rows(bag_indices: np.ndarray) -> list[np.ndarray]:
    """Return the row indices of each bag's instances, with the bags in ascending index order.

    `bag_indices` [instances] contains the bag index of each instance.
    """
    order = np.argsort(bag_indices, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(bag_indices[order])) + 1)


def index_bags(bag_names: pd.Series) -> np.ndarray:
    """Return each instance's bag index, numbering the `bag_names` in order of first appearance.

    Each instance with an empty name gets a separate index.
    """
    name_codes = pd.factorize(bag_names)[0]
    singleton_codes = -1 - np.arange(len(bag_names))
    return pd.factorize(np.where(bag_names == "", singleton_codes, name_codes))[0]
