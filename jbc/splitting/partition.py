"""Choose a run's splits: random by patient, by site, predefined, or BreaKHis's official folds."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.dataset import DataOptions, Dataset, SplitUnit
from jbc.data.duplicates import group_duplicates
from jbc.errors import InputError, format_truncated_list
from jbc.splitting.appearance_clusters import assign_appearance_clusters
from jbc.splitting.official_folds import read_official_splits
from jbc.splitting.splits import (
    Split,
    SplitOptions,
    find_cross_split_patients,
    split_patients,
    split_sites,
)
from jbc.splitting.training_record import TrainingSetRecord

log = logging.getLogger(__name__)


def partition_dataset(
    dataset: Dataset,
    options: SplitOptions,
    data_options: DataOptions,
    search_record: TrainingSetRecord,
    seed: int,
) -> tuple[Dataset, list[Split]]:
    """Split `dataset` into training, validation and test sets, once for each fold and repeat.

    Args:
        dataset: The scanned and grouped cases.
        options: The `[split]` table of the config.
        data_options: The `[data]` table, which specifies whether the cases are independent.
        search_record: The cases that a search used to select the config, which are excluded from
            the test sets.
        seed: The seed of the random assignment.

    Returns:
        `dataset` with the final split units and notes on the split, and the list of splits.
    """
    search_record.require_recognisable(dataset)
    seen, overlap_notes = search_record.find_overlap(
        dataset, "The search that produced this config"
    )
    rng = np.random.default_rng(seed)
    if options.folds == "site":
        return _partition_by_site(dataset, options, data_options, seen, rng)

    notes = list(overlap_notes)
    assignments: Sequence[np.ndarray | None] = [None] * options.repeats
    fold_options = options
    if options.official:
        directory = Path(options.official).expanduser()
        assignments = read_official_splits(directory, dataset.cases["path"])
        fold_options = options.model_copy(update={"folds": 1})
    elif _should_follow_predefined_split(dataset, options):
        dataset = _resolve_predefined_units(dataset)
        assignments = [dataset.cases["part"].to_numpy()]
        notes.append("The data set's predefined split is used.")
    else:
        if dataset.has_predefined_split:
            notes.append(
                "The predefined training, validation and test sets are pooled and split again."
            )
        dataset, seen = _cluster_if_testable(dataset, data_options, options.fold_count, seen)
    if seen.any():
        notes.append(
            f"{dataset.cases['patient'][seen].nunique()} of these {dataset.split_unit} were used "
            "by the search that produced this config, and are excluded from the test set."
        )
    if (dataset.cases["own_patient"] == "").any():
        notes.append(_describe_unknown_patients(dataset, data_options, options))

    splits = []
    for assignment in assignments:
        splits += split_patients(
            dataset.labels,
            dataset.groups,
            dataset.classes,
            fold_options,
            rng,
            seen=seen,
            predefined_splits=assignment,
        )
    leaked_patients = _find_leaked_patients(dataset.cases["patient"], splits)
    notes += _describe_split_defects(dataset, splits, leaked_patients)
    return _add_logged_notes(replace(dataset, leaked_patients=leaked_patients), notes), splits


def add_surrogate_patients(dataset: Dataset, data_options: DataOptions, fold_count: int) -> Dataset:
    """Return `dataset` with the cases that lack a patient id grouped into appearance clusters.

    With `--patient none`, `dataset` is returned unchanged.
    """
    if data_options.has_independent_cases:
        return dataset
    return assign_appearance_clusters(dataset, fold_count)


def _should_follow_predefined_split(dataset: Dataset, options: SplitOptions) -> bool:
    """Return whether `dataset` has a usable predefined split that `options` allow.

    `options` must set `follow_data`, and request one fold and one repeat.
    """
    # Copies of BreaKHis are often split by image, although the file names identify the patients.
    is_breakhis = dataset.has_column("subtype")
    is_single_split = options.folds == options.repeats == 1
    is_usable = dataset.has_predefined_split and not is_breakhis
    return is_usable and options.follow_data and is_single_split


def _resolve_predefined_units(dataset: Dataset) -> Dataset:
    """Return `dataset` with split units that each lie in one subset of the predefined split.

    Split groups may be exported appearance clusters, so the column `split_group` is dropped if a
    unit spans subsets. A patient or duplicate that still spans subsets raises `InputError`.
    """
    if dataset.has_split_groups and not find_cross_split_patients(dataset.cases).empty:
        ungrouped = replace(dataset, cases=dataset.cases.drop(columns="split_group"))
        dataset = replace(group_duplicates(ungrouped), notes=dataset.notes)
    conflicts = find_cross_split_patients(dataset.cases)
    if conflicts.empty:
        return dataset
    examples = [f"{row.patient} in {row.part} ({row.id})" for row in conflicts.itertuples()]
    raise InputError(
        f"The predefined split assigns {conflicts['patient'].nunique()} patients or duplicate "
        f"images to more than one subset: {format_truncated_list(examples, 6)}. Correct the "
        "predefined split, or split by patient with --folds K or --set split.follow_data=false.",
        code="predefined_split_leakage",
    )


def _cluster_if_testable(
    dataset: Dataset, data_options: DataOptions, fold_count: int, seen: np.ndarray
) -> tuple[Dataset, np.ndarray]:
    """Return `dataset` with appearance clusters, and the mask `seen` extended to whole clusters.

    `seen` [cases] marks the cases that a search used. If the search split by image, almost every
    cluster contains such a case. The inputs are therefore returned unchanged if clustering would
    exclude more than half of the unused cases from testing.
    """
    clustered = add_surrogate_patients(dataset, data_options, fold_count)
    in_seen_cluster = np.isin(clustered.groups, clustered.groups[seen])
    if 2 * np.sum(~in_seen_cluster) >= np.sum(~seen):
        return clustered, in_seen_cluster
    return dataset, seen


def _partition_by_site(
    dataset: Dataset,
    options: SplitOptions,
    data_options: DataOptions,
    seen: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Dataset, list[Split]]:
    """Return `dataset` with notes, and the splits of leave-one-site-out cross-validation."""
    sites = dataset.cases.get("site", pd.Series([""]))
    _require_site_folds(sites, options, seen)
    clustered = add_surrogate_patients(dataset, data_options, options.fold_count)
    splits = split_sites(
        dataset.labels,
        clustered.groups,
        dataset.classes,
        sites.to_numpy(str),
        dataset.groups,
        options,
        rng,
    )
    notes = [f"Each fold is tested on one held-out site: {', '.join(sorted(set(sites)))}."]
    multi_site_count = np.sum(sites.groupby(dataset.groups).nunique() > 1)
    if multi_site_count:
        notes.append(
            f"{multi_site_count} patients or duplicates occur at several sites, and are excluded "
            "from training in the folds that test them."
        )
    return _add_logged_notes(clustered, notes), splits


def _require_site_folds(sites: pd.Series, options: SplitOptions, seen: np.ndarray) -> None:
    """Raise `InputError` unless each of the `sites` can be held out as a test set."""
    if sites.nunique() < 2 or (sites == "").any():
        raise InputError(
            "--folds site requires at least two sites, and a site for every image or row. The "
            f"number of sites is {sites[sites != ''].nunique()}, and {(sites == '').sum()} of "
            f"{len(sites)} cases have none. Provide the sites in a column named site, with "
            "--site COLUMN, or with {site} in --pattern.",
            code="missing_sites",
        )
    if options.repeats > 1 or options.official:
        raise InputError(
            "--folds site cannot be combined with --repeats or split.official, but got "
            f"split.repeats={options.repeats}, split.official={options.official!r}. Remove both "
            "options.",
            code="conflicting_split_options",
        )
    if seen.any():
        raise InputError(
            f"The search that produced this config used the patients of {seen.sum()} of these "
            f"{len(seen)} cases, so --folds site cannot test every site. Start from the preset, "
            "so that each fold runs a separate search.",
            code="site_used_by_search",
        )


def _describe_unknown_patients(
    dataset: Dataset, data_options: DataOptions, options: SplitOptions
) -> str:
    """Return the note on how the cases without a patient id are split."""
    noun = dataset.nouns.case
    if data_options.has_independent_cases:
        return f"Each {noun} is treated as a separate patient (--patient none)."
    units, is_unknown = dataset.cases["patient"], dataset.cases["own_patient"] == ""
    prefix = f"Patients are unknown for {is_unknown.sum()} {noun}s"
    unit_count = len(set(units[is_unknown]) - set(units[~is_unknown]))
    cluster_unit = dataset.describe_split_unit(SplitUnit.CLUSTER)
    if SplitUnit.CLUSTER in dataset.split_units:
        sentences = [f"{prefix}, so {unit_count} {cluster_unit} are held out instead."]
        attached_count = units[is_unknown].isin(units[~is_unknown]).sum()
        if attached_count:
            sentences.append(
                f"{attached_count} {noun}s are assigned to the most similar known patient."
            )
        sentences.append(
            "A patient may still span two clusters, so the metrics may be slightly optimistic. If "
            f"no patient has more than one {noun}, pass --patient none."
        )
        if options.folds == 1:
            sentences.append("A single split tests few clusters; --folds 5 tests all of them.")
        return " ".join(sentences)
    if dataset.has_split_groups:
        return f"{prefix}, so {unit_count} groups from the column split_group are held out instead."
    note = (
        f"{prefix}, and only duplicates are kept together, in {unit_count} groups. If a patient "
        f"has several {noun}s, the metrics are optimistic."
    )
    if dataset.has_predefined_split:
        note += f" --folds K holds out {cluster_unit} instead."
    return note


def _find_leaked_patients(patients: pd.Series, splits: Sequence[Split]) -> dict[str, list[str]]:
    """Return the patients in both the test and the development set, by fold number."""
    leaked_patients = {}
    for number, split in enumerate(splits, 1):
        overlap = set(patients[split.test]) & set(patients[split.development])
        if overlap:
            leaked_patients[str(number)] = sorted(overlap)
    return leaked_patients


def _describe_split_defects(
    dataset: Dataset, splits: Sequence[Split], leaked_patients: dict[str, list[str]]
) -> list[str]:
    """Return notes on the classes that `splits` never test, and on `leaked_patients`."""
    notes = []
    test_labels = dataset.labels[np.concatenate([split.test for split in splits])]
    untested = [name for label, name in enumerate(dataset.classes) if label not in test_labels]
    if untested:
        notes.append(f"Too few patients to test these classes: {format_truncated_list(untested)}.")
    if leaked_patients:
        details = "; ".join(
            f"fold {number}: {', '.join(names)}" for number, names in leaked_patients.items()
        )
        notes.append(
            "The official folds assign these case numbers to both the training and the test set, "
            f"so the metrics are optimistic ({details})."
        )
    return notes


def _add_logged_notes(dataset: Dataset, notes: Sequence[str]) -> Dataset:
    """Log `notes`, and return a copy of `dataset` with `notes` appended to `dataset.notes`."""
    for note in notes:
        log.info(note)
    return replace(dataset, notes=(*dataset.notes, *notes))
