"""`jbc audit`: summarise a data set and detect data defects before any training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jbc.config.schema import Config, load_config
from jbc.data.dataset import Dataset
from jbc.data.ground_truth_masks import check_mask_values
from jbc.data.instance_handlers import get_instance_handler
from jbc.data.load import DataSource, group_cases, read_cases, scan_cases
from jbc.errors import format_truncated_list
from jbc.evaluation.formatting import format_estimate
from jbc.evaluation.shortcuts import ShortcutStrength, score_shortcuts
from jbc.splitting.partition import add_surrogate_patients
from jbc.splitting.splits import find_cross_split_patients

_MAX_LISTED_ITEMS = 10


def audit(data: DataSource, config: Config | str | Path = "fs-resnet") -> dict[str, Any]:
    """Find the unreadable files, duplicates, data leakage and confounders in a data set.

    It runs the steps of `load_dataset`, but reports these defects instead of raising an error.

    Args:
        data: A directory, a table file or a data frame.
        config: A preset's name, the path of a TOML file, or a `Config`.

    Returns:
        The dictionary that `jbc audit --json` prints. It has the counts `cases`, `patients` and
        `classes`, and the findings `unreadable`, `blank`, `duplicates`, `conflicts`, `leaks` and
        `shortcuts`, among others.

    Example:
        >>> rows = pd.DataFrame({"size": [1.5, 2.5, 1.5], "label": ["benign", *["malignant"] * 2]})
        >>> [group["ids"] for group in audit(rows)["conflicts"]]
        [['1', '3']]
    """
    config = load_config(config)
    dataset = read_cases(data, config.data, require_labels=True)
    check_mask_values(dataset)
    dataset, errors, blank_ids = scan_cases(dataset, config.data, config.tiles.requirements)
    grouped, duplicates, shortcuts = dataset, [], {}
    if len(dataset.cases):
        grouped = group_cases(dataset, config.data)
        duplicates = _find_duplicates(dataset)
        shortcuts = score_shortcuts(
            add_surrogate_patients(grouped, config.data, config.split.fold_count), config
        )
    return {
        "kind": dataset.description,
        **_count_cases(dataset),
        "duplicates": duplicates,
        "conflicts": [group for group in duplicates if len(set(group["labels"])) > 1],
        "unreadable": [{"path": path, "reason": str(error)} for path, error in errors.items()],
        "blank": blank_ids,
        "leaks": [
            {"patient": patient, "parts": list(rows["part"]), "ids": list(rows["id"])}
            for patient, rows in find_cross_split_patients(grouped.instances).groupby("patient")
        ],
        "has_own_split": dataset.has_predefined_split,
        "shortcuts": shortcuts,
        "notes": list(grouped.notes),
    }


def format_audit(findings: Mapping[str, Any]) -> str:
    """Return the `findings` of `audit` as terminal text, with long lists truncated."""
    lines = [*_format_counts(findings), *findings["notes"]]
    for title, items in _list_sections(findings).items():
        lines.append(f"{title}: {len(items)}")
        lines += [f"  {item}" for item in items[:_MAX_LISTED_ITEMS]]
        if len(items) > _MAX_LISTED_ITEMS:
            lines.append(f"  and {len(items) - _MAX_LISTED_ITEMS} more, which --json lists")
    if findings["shortcuts"]:
        lines.append("Shortcuts, by the AUC of each alone on held-out patients:")
    for shortcut in findings["shortcuts"].values():
        auc = f": {format_estimate(shortcut['auc'])}" if shortcut["auc"] else ""
        strength = ShortcutStrength(shortcut["verdict"])
        lines.append(f"  {shortcut['title']} {strength.description}{auc}")
    return "\n".join(lines)


def _count_cases(dataset: Dataset) -> dict[str, Any]:
    """Return the case and patient counts of the ungrouped `dataset`, in total and per class."""
    cases = dataset.cases
    identified = cases[cases["patient"] != ""]
    class_counts = identified.groupby("patient")["label"].nunique()
    return {
        "cases": len(cases),
        "patients": identified["patient"].nunique(),
        "cases_without_patient": len(cases) - len(identified),
        "classes": {
            name: {
                "cases": int((cases["label"] == name).sum()),
                "patients": identified["patient"][identified["label"] == name].nunique(),
            }
            for name in dataset.classes
        },
        "patients_in_several_classes": list(class_counts.index[class_counts > 1]),
    }


def _find_duplicates(dataset: Dataset) -> list[dict[str, Any]]:
    """Return the ids, labels and patients of each group of duplicate files or rows."""
    rows, groups = get_instance_handler(dataset).find_duplicates(dataset.cases)
    is_duplicate = pd.Series(groups).duplicated(keep=False).to_numpy()
    return [
        {
            "ids": list(copies["id"]),
            "labels": list(copies["label"]),
            "patients": sorted(set(copies["patient"]) - {""}),
            "identical": copies["fingerprint"].nunique() == 1,
        }
        for _, copies in rows[is_duplicate].groupby(groups[is_duplicate])
    ]


def _format_counts(findings: Mapping[str, Any]) -> list[str]:
    """Return the lines with the numbers of cases and patients."""

    def format_patients(count: int) -> str:
        return f" from {count} patients" if findings["patients"] else ""

    lines = [f"{findings['cases']} {findings['kind']}{format_patients(findings['patients'])}."]
    for name, counts in findings["classes"].items():
        lines.append(
            f"  {name or 'no class'}: {counts['cases']}{format_patients(counts['patients'])}"
        )
    if findings["cases_without_patient"]:
        lines.append(f"Patients are unknown for {findings['cases_without_patient']} of them.")
    return lines


def _list_sections(findings: Mapping[str, Any]) -> dict[str, list[str]]:
    """Map the title of each defect section to the text lines that list the section's findings."""
    sections = {
        "Unreadable files": [file["reason"] for file in findings["unreadable"]],
        "Groups of duplicates": [
            format_truncated_list(group["ids"], 4) for group in findings["duplicates"]
        ],
        "Duplicates with conflicting labels": [
            _format_annotated_ids(group["ids"], group["labels"], 4)
            for group in findings["conflicts"]
        ],
        "Patients in several classes": findings["patients_in_several_classes"],
    }
    if findings["has_own_split"]:
        sections["Patients or duplicates in more than one predefined split"] = [
            f"{leak['patient']}: {_format_annotated_ids(leak['ids'], leak['parts'], 3)}"
            for leak in findings["leaks"]
        ]
    return sections


def _format_annotated_ids(ids: list[str], annotations: list[str], max_count: int) -> str:
    pairs = zip(ids, annotations, strict=True)
    return format_truncated_list((f"{case_id} ({text})" for case_id, text in pairs), max_count)
