"""Decide whether a dataset has enough masks to train a segmentation network."""

import numpy as np

from jbc.data.dataset import Dataset
from jbc.data.ground_truth_masks import has_masks, list_case_masks, read_mask

_FEWEST_PATIENTS = 3


def can_learn_masks(dataset: Dataset, rows: np.ndarray) -> bool:
    """Return whether at least 3 patients in the `rows` of `dataset` have a non-empty mask."""
    files, images, groups = list_case_masks(dataset), dataset.image_refs, set()
    for row in rows[has_masks(dataset)[rows]]:
        if dataset.groups[row] in groups:
            continue
        if read_mask(files[row], images[row], dataset.mask_values).any():
            groups.add(dataset.groups[row])
        if len(groups) == _FEWEST_PATIENTS:
            return True
    return False
