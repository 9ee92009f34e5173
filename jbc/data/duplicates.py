"""Group duplicate images and the cases of each patient into indivisible split units."""

from dataclasses import replace

import numpy as np
import pandas as pd

from jbc.data.dataset import Dataset, SplitUnit
from jbc.data.instance_handlers import get_instance_handler
from jbc.data.links import find_components, link_equal_values
from jbc.data.patient_ids import normalize_patient_id


def group_duplicates(dataset: Dataset) -> Dataset:
    """Return `dataset` with split units in `patient` and the source's ids in `own_patient`.

    A split unit is a connected component of the graph whose edges join cases with the same patient
    id, split group or content.
    """
    cases, handler = dataset.cases, get_instance_handler(dataset)
    source_ids = cases.get("own_patient", cases["patient"])
    split_groups = cases.get("split_group", pd.Series("", cases.index))
    is_unknown = source_ids == ""
    ids = source_ids.map({name: normalize_patient_id(name) for name in source_ids.unique()})
    edges = [link_equal_values(ids), link_equal_values(split_groups)]
    components = find_components([*edges, *handler.link_content(dataset, is_unknown)], len(cases))
    unit_names = _build_unit_names(components, source_ids, split_groups)

    respelled_count = source_ids.nunique() - ids.nunique()
    if respelled_count:
        dataset = dataset.add_note(
            f"{respelled_count} patient ids differ from another id only in separators or zero "
            "padding, and are held out with it."
        )
    merged_count = ids[~is_unknown].nunique() - unit_names[~is_unknown].nunique()
    if merged_count:
        dataset = handler.add_merge_note(dataset, merged_count)
    units = SplitUnit(0) if is_unknown.all() else SplitUnit.PATIENT
    if is_unknown.any():
        units |= SplitUnit.SPLIT_GROUP if (split_groups[is_unknown] != "").any() else SplitUnit.CASE
    return replace(dataset.assign(patient=unit_names, own_patient=source_ids), split_units=units)


def _build_unit_names(
    components: np.ndarray, source_ids: pd.Series, split_groups: pd.Series
) -> pd.Series:
    """Return each case's split unit name, which is unique to the case's index in `components`."""
    # Split group names are preserved, so that exported features get the same split as the source
    # images.
    names = split_groups.mask(split_groups == "", source_ids.mask(source_ids == ""))
    numbers = pd.Series(components + 1).astype(str)
    names = names.groupby(components).transform("first").fillna("unknown-" + numbers)
    # One component's patient id may equal another's split group.
    is_colliding = pd.Series(components).groupby(names).transform("nunique") > 1
    return names.mask(is_colliding, names + "-" + numbers)
