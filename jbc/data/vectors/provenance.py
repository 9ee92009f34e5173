"""Parse and compare the encoder and tile scale that a feature file's attributes record."""

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from jbc.errors import InputError

FeatureProvenance: TypeAlias = Mapping[str, str | float]
"""The encoder and tile scale of a set of features, keyed by attribute name.

An attribute that no file records is absent from the mapping, and matches any value.
"""
UNKNOWN_PROVENANCE: FeatureProvenance = MappingProxyType({})

JBC_ENCODER_PREFIX = "jbc-"
ENCODER = "encoder"
# Each scale attribute, with the names under which TRIDENT, CLAM and STAMP write it.
_SCALE_ATTRIBUTES = {
    "patch_size": ("patch_size", "tile_size_px"),
    "target_magnification": ("target_magnification",),
    "tile_size_um": ("tile_size_um",),
    "patch_level": ("patch_level",),
}
_LEVEL0_SIZE = "patch_size_level0"
_RELATIVE_TOLERANCE = 0.05


def parse_provenance(attributes: Mapping[str, Any]) -> FeatureProvenance:
    """Return the encoder and tile scale in TRIDENT, STAMP, CLAM or `jbc embed` `attributes`."""
    provenance: dict[str, str | float] = {}
    # A slide encoder's file may also name the tile encoder that produced the input features.
    names = [_parse_text(attributes.get(name)) for name in ("extractor", ENCODER)]
    encoder = "+".join(dict.fromkeys(filter(None, names)))
    if encoder:
        provenance[ENCODER] = encoder
    numbers = {name: _parse_number(value) for name, value in attributes.items()}
    if _parse_text(attributes.get("unit")) == "um":  # STAMP before version 2.1.
        numbers.setdefault("tile_size_um", numbers.get("tile_size"))
    for key, aliases in _SCALE_ATTRIBUTES.items():
        for alias in aliases:
            if (number := numbers.get(alias)) is not None:
                provenance.setdefault(key, number)

    # The level-0 tile size depends on the scanner, so that size is used only if no other attribute
    # specifies the scale.
    level0_size, level0_magnification = map(numbers.get, (_LEVEL0_SIZE, "level0_magnification"))
    has_scale = provenance.keys() & {"target_magnification", "tile_size_um"}
    if level0_size and not has_scale and not encoder.startswith(JBC_ENCODER_PREFIX):
        if level0_magnification:
            # TRIDENT's convention: 10 microns per pixel at a magnification of 1.
            provenance["tile_size_um"] = level0_size * 10 / level0_magnification
        else:
            provenance[_LEVEL0_SIZE] = level0_size
    return provenance


def merge_provenances(files: Iterable[tuple[str, FeatureProvenance]]) -> FeatureProvenance:
    """Return the union of the provenances in `files`, which are (file name, provenance) pairs.

    Raise `InputError` if two files have conflicting values for an attribute.
    """
    merged: dict[str, str | float] = {}
    first_files: dict[str, str] = {}
    for file_name, provenance in files:
        if conflicts := _find_conflicts(merged, provenance):
            key = conflicts[0]
            cause = "encoders" if key == ENCODER else "tile scales"
            raise InputError(
                f"These files' vectors come from different {cause}: {first_files[key]} has "
                f"{_format_values(merged, [key])}, and {file_name} has "
                f"{_format_values(provenance, [key])}. Use files that were extracted with the same "
                "encoder, tile size and magnification.",
                code="mixed_feature_provenance",
            )
        for key, value in provenance.items():
            merged.setdefault(key, value)
            first_files.setdefault(key, file_name)
    return merged


def require_provenance(
    expected: FeatureProvenance, actual: FeatureProvenance, source: object
) -> None:
    """Raise `InputError` if the `actual` provenance of `source` conflicts with `expected`."""
    if keys := _find_conflicts(expected, actual):
        raise InputError(
            f"The model was trained on features with {_format_values(expected, keys)}, but "
            f"{source} has {_format_values(actual, keys)}. Extract the features with the model's "
            "encoder, tile size and magnification, or train a new model on these features.",
            code="feature_provenance_mismatch",
        )


def _find_conflicts(expected: FeatureProvenance, actual: FeatureProvenance) -> list[str]:
    return [key for key in actual if key in expected and not _is_equal(expected[key], actual[key])]


def _is_equal(first: str | float, second: str | float) -> bool:
    """Return whether `first` equals `second`, ignoring case or within `_RELATIVE_TOLERANCE`."""
    if isinstance(first, str) or isinstance(second, str):
        return str(first).casefold() == str(second).casefold()
    return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)


def _format_values(provenance: FeatureProvenance, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={provenance[key]!r}".removesuffix(".0") for key in keys)


def _parse_text(value: object) -> str:
    """Return the scalar HDF5 attribute `value` as text, or "" if `value` is None or not a scalar.

    h5py returns a scalar as str, bytes or a one-element array.
    """
    if value is None or np.size(value) != 1:  # type: ignore[arg-type]
        return ""
    scalar = np.asarray(value).item()
    return (scalar.decode(errors="replace") if isinstance(scalar, bytes) else str(scalar)).strip()


def _parse_number(value: object) -> float | None:
    """Return a scalar attribute such as 256 or "20x" as a finite float, or else None."""
    try:
        number = float(_parse_text(value).casefold().removesuffix("x"))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
