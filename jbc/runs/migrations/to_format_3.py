"""Convert formats 1 and 2 to format 3, which added calibration and named the feature arrays."""

from typing import Any

import numpy as np

from jbc.runs.migrations.legacy_classes import find_legacy_malignant_classes

_THUMBNAIL_PIXELS = 64 * 64


def migrate_description(description: dict[str, Any]) -> None:
    """Add to `description`, in place, the settings that were implicit in formats 1 and 2."""
    config, class_count = description["config"], len(description["classes"])
    config["decision"].update(prevalence="equal", patients="mean")
    # These runs were fitted on images with tinted glass, and on unprocessed DICOM frames.
    config["preprocess"].update(stain_glass=True, keep_aspect=False)
    config["data"].update(dicom_as_stored=True)
    config["network"].update(dtype="float32")
    config["robust"] = {"trunk": "none"}
    label_count, origin = 1 + config["network"]["two_labels"], config["data"]["origin"]
    description.update(
        prevalence=np.full((label_count, class_count), 1 / class_count).tolist(),
        lesion_origin=None if origin == "auto" else origin,
        patient_pooling="mean",
        malignant=find_legacy_malignant_classes(description["classes"]),
    )


def migrate_fold(arrays: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """Return the flat `arrays` of format 1 or 2, grouped as head, calibration and novelty."""
    novelty = arrays.get("familiar", {})
    if "limit" in novelty:
        column_count = 0 if description["has_trunk"] else len(description["columns"])
        novelty["scaling"] = _build_scaling(novelty["mean"], novelty["scale"], column_count)
    return {
        "head": _build_head(arrays, description),
        "calibration": _build_calibration(arrays, description),
        "novelty": novelty,
    }


def _build_head(arrays: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """Return the head's state from a fold's `arrays`, including the input vector's layout."""
    head = {"classes": len(description["classes"]), "temperature": arrays["temperature"]}
    if "variables" in arrays:
        head["variables"] = arrays["variables"]
        head["cascade"] = "cascade" in arrays["variables"]["params"]
    if "estimator" in arrays:
        (head["estimator"],) = arrays["estimator"].values()
    column_count, projection = len(description["columns"]), arrays.get("projection")
    if projection:
        has_thumbnails = description["config"]["reduction"]["eigen_images"]
        pixel_count = _THUMBNAIL_PIXELS if has_thumbnails else 0
        head["scaling"] = _build_scaling(
            projection["mean"], projection["basis"], column_count, pixel_count
        )
    elif "mean" in arrays:
        head["scaling"] = _build_scaling(arrays["mean"], arrays["scale"], column_count)
    return head


def _build_calibration(arrays: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """Return the identity calibration, with the saved threshold of the positive class."""
    label_count, class_count = np.shape(description["prevalence"])
    uses_threshold = class_count == 2 or description["config"]["decision"]["sensitivity"]
    threshold = float(arrays["thresholds"][-1]) if uses_threshold else np.inf
    return {
        "slope": np.ones(label_count),
        "offsets": np.zeros((label_count, class_count)),
        "threshold": threshold,
        "patient_threshold": threshold,
        "refer_below": arrays["refer_below"],
    }


def _build_scaling(
    mean: np.ndarray, scale: np.ndarray, column_count: int, pixel_count: int = 0
) -> dict[str, Any]:
    """Return the standardisation state of a head's input vector: `mean`, `scale` and layout.

    The vector has the trunk's output, then `column_count` features, then `pixel_count` pixels.
    """
    widths = {
        "view1": len(mean) - column_count - pixel_count,
        "features": column_count,
        "thumbnails.grey": pixel_count,
    }
    layout, start = {}, 0
    for name, width in widths.items():
        if width:
            layout[name] = np.array([start, start + width])
        start += width
    return {"layout": layout, "mean": mean, "scale": scale}
