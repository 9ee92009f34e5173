"""Describe the branches' contributions and the estimated image scale, for summaries and logs."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from jbc.model.branch_scores import RESIDUAL, ROBUST

BRANCH_NAMES = (RESIDUAL, ROBUST)
# A smaller difference in AUC between the gated model and the robust branch gets no warning.
_MIN_AUC_DIFFERENCE = 0.01
# The range of the estimated scales is reported if the largest exceeds the smallest by this factor.
_MIN_REPORTED_MPP_RATIO = 1.05


def describe_branches(
    predictions: pd.DataFrame, metrics: Mapping[str, Any], positive_class: str
) -> list[str]:
    """Return a paragraph on the robust branch's weight and AUC, or [] without a robust branch."""
    if "rules" not in metrics:
        return []
    residual, robust = metrics["rules"][RESIDUAL], metrics["rules"][ROBUST]
    score_name = "the image score" if "clinical" in metrics else "the score"
    text = (
        f"The robust branch, intended for external sites, contributed {robust['strength']:.0%} of "
        f"{score_name}."
    )
    if "auc" not in robust:
        return [text]
    robust_auc = robust["auc"]["value"]
    gated_auc = metrics["classes"][positive_class]["auc"]["value"]
    if "clinical" in metrics:
        gated_auc = metrics["clinical"]["auc"]["images"]["value"]
    subject = "That stain-invariant branch" if "mpp" in predictions else "That branch"
    text += f" {subject} alone has an AUC of {robust_auc:.3f} for {positive_class}."
    has_one_site = len(metrics.get("site", ())) < 2
    if residual["strength"] > 0.5 and has_one_site and gated_auc - robust_auc > _MIN_AUC_DIFFERENCE:
        text += (
            f" The gain to {gated_auc:.3f} was measured at one site, and may not hold at another."
        )
    return [text]


def describe_scale(predictions: pd.DataFrame) -> list[str]:
    """Return a paragraph on the images whose scale was estimated, or [] if there are none."""
    if "mpp" not in predictions or not predictions["mpp_estimated"].any():
        return []
    mpp = predictions["mpp"][predictions["mpp_estimated"]]
    mpp_range = ""
    if mpp.max() > _MIN_REPORTED_MPP_RATIO * mpp.min():
        mpp_range = f", from {mpp.min():.2g} to {mpp.max():.2g}"
    return [
        f"No scale was declared for {len(mpp)} of {len(predictions)} images, so it was estimated "
        f"from their nuclei: {mpp.median():.2g} microns per pixel{mpp_range}. If the scale is "
        "known, pass --mpp or add an mpp column."
    ]
