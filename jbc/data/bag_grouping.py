"""Group the instances of a data set into bags, each of which becomes one case."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from jbc.data.bags import (
    BAG,
    BY_DIRECTORY,
    BY_PATIENT,
    CASE_INDEX,
    SLIDE,
    index_bags,
    list_bag_rows,
)
from jbc.data.clinical.values import COVARIATE_PREFIX, normalize_covariate_value
from jbc.data.dataset import FINDINGS, MASKS, CaseType, DataOptions, Dataset, InstanceType
from jbc.data.labels import normalize_spelling, standardize_spelling
from jbc.data.links import find_linked_groups
from jbc.errors import InputError, format_truncated_list
from jbc.runtime.fingerprints import compute_fingerprint
from jbc.runtime.ragged import RaggedArray

# Maps each column that must be constant within a bag to the column's name in messages.
_CONSTANT_COLUMNS = {"label": "label", "own_patient": "patient", "part": "part of the split"}


def group_into_bags(dataset: Dataset, options: DataOptions) -> Dataset:
    """Return the scanned `dataset` with one case per bag. Call `group_duplicates` first.

    The split units of a bag's instances are merged. If `options` and the source define no bag of
    several instances, the cases are returned ungrouped.
    """
    names = _resolve_bag_names(dataset, options)
    dataset = replace(dataset, cases=dataset.cases.drop(columns=BAG, errors="ignore"))
    is_unnamed = names == ""
    ids = names.mask(is_unnamed, dataset.cases["id"])
    if is_unnamed.all() or (ids.is_unique and not dataset.has_volumes):
        return dataset
    cases = dataset.cases
    require_consistent_bags(ids, cases.filter(_CONSTANT_COLUMNS).rename(columns=_CONSTANT_COLUMNS))
    require_consistent_bags(ids, cases.filter(regex=f"^{COVARIATE_PREFIX}"))
    if dataset.has_masks:
        dataset = replace(dataset, cases=cases.drop(columns=MASKS))
        dataset = dataset.add_note(
            "The masks are not used, since bags do not support segmentation."
        )
    # A table's row ids may repeat, and unnamed instances with equal ids must remain separate bags.
    ids = ids.mask(is_unnamed & ids.duplicated(), ids + "#" + ids.index.astype(str))
    patients = (
        cases["patient"].groupby(find_linked_groups(cases["patient"], ids)).transform("first")
    )
    dataset = dataset.assign(**{BAG: ids, "patient": patients})
    bags = build_bags(dataset, _infer_bag_type(dataset, options))
    sizes = np.bincount(bags.case_indices)
    if bags.instance_features is not None:
        sizes = bags.instance_features.sizes
    return bags.add_bag_sizes(sizes).add_note(_describe_bag_sizes(bags, sizes))


def build_bags(dataset: Dataset, bag_type: CaseType = CaseType.BAG) -> Dataset:
    """Return a data set with one case for each bag in the column `BAG` of `dataset`."""
    case_indices = index_bags(dataset.cases[BAG])
    bag_rows = list_bag_rows(case_indices)
    bags = dataset.take(np.array([rows[0] for rows in bag_rows]))
    bags = replace(
        bags,
        cases=_aggregate_columns(bags.cases, dataset.cases, case_indices),
        members=dataset.assign(**{CASE_INDEX: case_indices}),
        bag_type=bag_type,
        traits={name: _aggregate_rows(values, bag_rows) for name, values in dataset.traits.items()},
        image_sizes=None,
    )
    if dataset.half_descriptors is not None:
        bags = replace(bags, half_descriptors=_aggregate_rows(dataset.half_descriptors, bag_rows))
    if isinstance(dataset.table, np.ndarray):
        features = merge_into_bags(dataset.features, bag_rows)
        bags = replace(bags, table=features.means, instance_features=features)
    return bags


def merge_into_bags(
    features: RaggedArray | np.ndarray, bag_rows: Sequence[np.ndarray]
) -> RaggedArray:
    """Return a `RaggedArray` with one bag of feature vectors per index array in `bag_rows`.

    The indices select rows of `features`, or, if `features` is ragged, bags to concatenate.
    """
    if isinstance(features, np.ndarray):
        sizes = np.array([len(rows) for rows in bag_rows])
        means = np.stack([features[rows].mean(0) for rows in bag_rows])
        return RaggedArray(sizes, means, lambda bag: features[bag_rows[bag]])
    sizes = np.array([features.sizes[rows].sum() for rows in bag_rows])
    means = np.stack(
        [np.average(features.means[rows], 0, features.sizes[rows]) for rows in bag_rows]
    )
    return RaggedArray(
        sizes, means.astype(np.float32), lambda bag: np.concatenate(list(features[bag_rows[bag]]))
    )


def describe_bag_conflict(bag_names: pd.Series, columns: pd.DataFrame) -> str:
    """Return a description of the first of `columns` that varies within a bag, or else ""."""
    for column_name, column in columns.items():
        values = column[(column != "") & (bag_names != "")].astype(str)
        keys = values.map({value: normalize_spelling(value) for value in values.unique()})
        conflicts = values[keys.groupby(bag_names).transform("nunique") > 1]
        if len(conflicts):
            examples = (
                f"{bag} ({format_truncated_list(bag_values.unique(), 3)})"
                for bag, bag_values in conflicts.groupby(bag_names)
            )
            return f"more than one {column_name}: {format_truncated_list(examples, 3)}"
    return ""


def require_consistent_bags(bag_names: pd.Series, columns: pd.DataFrame) -> None:
    """Raise `InputError` if any of `columns` has several non-empty values within one bag."""
    conflict = describe_bag_conflict(bag_names, columns)
    if conflict:
        raise InputError(
            f"A bag receives one score, but some bags have {conflict}. Correct those values, or "
            "define smaller bags: --bag accepts several columns, as in --bag patient,side, and "
            "--bag folder forms one bag per directory. --bag none scores each instance separately.",
            code="inconsistent_bag",
        )


def join_bag_columns(columns: Sequence[pd.Series]) -> pd.Series:
    """Return bag names: the values of `columns` joined by "/", or "" if any value is missing."""
    cleaned_columns = []
    for column in columns:
        valid_values = [value for value in column.unique() if normalize_covariate_value(value)]
        cleaned_columns.append(standardize_spelling(column.where(column.isin(valid_values), "")))
    first, *others = cleaned_columns
    names = first.str.cat(others, sep="/") if others else first
    return names.where(pd.concat(cleaned_columns, axis=1).ne("").all(axis=1), "")


def get_parent_directories(paths: pd.Series) -> pd.Series:
    """Return the parent of each of `paths` with forward slashes. An empty path stays empty."""
    return paths.map(lambda path: path and str(PurePosixPath(path.replace("\\", "/")).parent))


def _resolve_bag_names(dataset: Dataset, options: DataOptions) -> pd.Series:
    """Return each instance's bag name from `options.bag_column`, or "" for no bag."""
    cases, keyword = dataset.cases, options.bag_column.casefold()
    empty_names = pd.Series("", cases.index)
    if options.bags_disabled:
        return empty_names
    if keyword == BY_DIRECTORY:
        return get_parent_directories(cases["path"])
    if keyword != BY_PATIENT:
        return cases.get(BAG, empty_names)
    unassigned_ids = cases["id"][cases["own_patient"] == ""]
    if len(unassigned_ids):
        raise InputError(
            "--bag patient requires a patient id for every instance, but the id is missing for "
            f"{len(unassigned_ids)} of {len(cases)} instances: "
            f"{format_truncated_list(unassigned_ids, 3)}. Pass --patient COLUMN, or use "
            "{patient} in --pattern.",
            code="missing_patient_ids",
        )
    return cases["own_patient"]


def _infer_bag_type(dataset: Dataset, options: DataOptions) -> CaseType:
    """Return the `CaseType` of the bags that `options` define: `VOLUME`, `SLIDE` or `BAG`."""
    if dataset.has_volumes:
        are_volumes = dataset.cases["in_volume"].all() and not options.bag_column
        return CaseType.VOLUME if are_volumes else CaseType.BAG
    are_slides = options.bag_column.casefold() in ("", SLIDE) and not options.pattern
    return CaseType.SLIDE if are_slides else CaseType.BAG


def _describe_bag_sizes(bags: Dataset, sizes: np.ndarray) -> str:
    """Return a note with the number of `bags` and the range of the instance counts `sizes`."""
    if bags.bag_type is CaseType.VOLUME:
        instances, bag = "slices", "volume"
    else:
        nouns = {InstanceType.IMAGE: "images", InstanceType.SLIDE: "slides"}
        instances, bag = nouns.get(bags.instance_type, "vectors"), "bag"
    size_range = f"{sizes.min()} to {sizes.max()}" if np.ptp(sizes) else str(sizes.min())
    return (
        f"{sizes.sum()} {instances} form {len(sizes)} {bag}s of {size_range}, and each {bag} gets "
        "one score. --bag none scores each instance separately."
    )


def _aggregate_columns(
    first_instances: pd.DataFrame, instances: pd.DataFrame, case_indices: np.ndarray
) -> pd.DataFrame:
    """Return a table with one row per bag: `first_instances`, updated from all `instances`.

    Each finding is the maximum over the bag's instances. The patient, site and covariates are the
    first non-empty values. The column `magnification` is dropped if it varies within any bag.
    """
    columns, varying_columns = {}, []
    for name, values in instances.items():
        if name in ("own_patient", "site") or name.startswith(COVARIATE_PREFIX):
            columns[name] = values.mask(values == "").groupby(case_indices).first().fillna("")
        elif name in FINDINGS:
            columns[name] = values.groupby(case_indices).max()
        elif name == "fingerprint":
            columns[name] = values.groupby(case_indices).agg(_combine_fingerprints)
        elif name == "magnification" and values.groupby(case_indices).nunique().max() > 1:
            varying_columns.append(name)
    ids = first_instances[BAG].mask(first_instances[BAG] == "", first_instances["id"])
    return first_instances.assign(id=ids, **columns).drop(columns=[BAG, *varying_columns])


def _combine_fingerprints(fingerprints: pd.Series) -> str:
    return compute_fingerprint(" ".join(fingerprints).encode())


def _aggregate_rows(values: np.ndarray, bag_rows: Sequence[np.ndarray]) -> np.ndarray:
    """Reduce `values` to one row per bag, where `bag_rows` lists the row indices of each bag.

    Floating-point values are averaged. For categorical values, the bag's first row is used.
    """
    if values.dtype.kind == "f":
        return np.stack([values[rows].mean(0) for rows in bag_rows])
    return np.stack([values[rows[0]] for rows in bag_rows])
