"""Convert format 4 to format 5, which saves a fold as feature stages, branches and score stages.

This module also restores the arrays of size 0 that format 4 omitted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

ArrayTree = dict[str, Any]


def migrate_description(description: dict[str, Any]) -> None:
    """Leave `description` unchanged: format 5 changed only the fold checkpoints."""


def migrate_fold(arrays: ArrayTree, description: dict[str, Any]) -> ArrayTree:
    """Return a fold's `arrays` in the layout of format 5, omitting stages used only in fitting."""
    branches = {
        "residual": {"head": arrays["head"], "malignancy_head": arrays.get("malignancy", {})}
    }
    if "blend" in arrays:
        branches["robust"] = _convert_robust_branch(arrays["blend"]["models"])
    feature_stages = _convert_stages(
        arrays,
        ("outline", "lesion_pooling", lambda mask_head: {"mask_head": mask_head}),
        ("pooling", "mil_pooling", _convert_mil_pooling),
    )
    score_stages = _convert_stages(
        # Every fold needs the calibration and out-of-distribution stages. The latter may have no
        # saved arrays.
        {"novelty": {}, **arrays, "calibration": arrays["calibration"]},
        ("blend", "gate", _convert_gate),
        ("clinical", "clinical_fusion", _convert_clinical_fusion),
        ("calibration", "calibration", lambda calibration: {"calibration": calibration}),
        ("novelty", "out_of_distribution", _convert_out_of_distribution),
    )
    return {"feature_stages": feature_stages, "branches": branches, "score_stages": score_stages}


def _convert_stages(
    arrays: ArrayTree, *conversions: tuple[str, str, Callable[[ArrayTree], ArrayTree]]
) -> ArrayTree:
    """Return the position and converted state of each stage in `arrays`, by stage name.

    Each of `conversions` is (format 4 key, stage name, function that converts the state).
    """
    return {
        name: {"position": position, "state": convert(arrays[old_key])}
        for position, (old_key, name, convert) in enumerate(conversions)
        if old_key in arrays
    }


def _convert_robust_branch(models: ArrayTree) -> ArrayTree:
    return {
        "head": {name: terms["classes"] for name, terms in models.items()},
        "malignancy_head": {
            name: terms["sides"] for name, terms in models.items() if "sides" in terms
        },
    }


def _convert_mil_pooling(poolings: ArrayTree) -> ArrayTree:
    converted = {}
    for name, pooling in poolings.items():
        converted[name] = {"layout": pooling["reads"]}
        if "top-k" in pooling:
            top_k = pooling["top-k"]
            converted[name]["top_k"] = {**top_k, "fraction": top_k["share"]}
        if "attention" in pooling:
            attention = pooling["attention"]
            converted[name]["attention"] = {**attention, "attention_weights": attention["focus"]}
    return {"poolings": converted}


def _convert_gate(blend: ArrayTree) -> ArrayTree:
    site = blend["site"]
    return {"site": {"axes": np.zeros((len(site["mean"]), 0)), **site}}


def _convert_clinical_fusion(clinical: ArrayTree) -> ArrayTree:
    branch_regressions = {"residual": clinical["head"]}
    if "robust" in clinical:
        branch_regressions["robust"] = clinical["robust"]
    return {
        "encoder": clinical["coding"],
        "column_regression": {"slopes": np.zeros(0), **clinical["alone"]},
        "branch_regressions": branch_regressions,
        "source_calibrations": {"images": clinical["images"], "columns": clinical["columns"]},
    }


def _convert_out_of_distribution(novelty: ArrayTree) -> ArrayTree:
    checks = {}
    if "limit" in novelty:
        checks["distance"] = {"scaling": novelty["scaling"], "limit": novelty["limit"]}
    if "robust" in novelty:
        checks["robust_distance"] = novelty["robust"]
    if "low" in novelty:
        checks["appearance"] = {"low": novelty["low"], "high": novelty["high"]}
    if "encoder_shift" in novelty:
        gaussian = novelty["encoder_shift"]
        checks["encoder_shift"] = {"gaussian": gaussian, "limit": gaussian["limit"]}
    return checks
