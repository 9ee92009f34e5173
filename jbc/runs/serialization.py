"""Convert a `FoldModel` to and from nested dictionaries of arrays.

A stage needs no serialisation code, because each field is converted by type annotation. The
supported types are:

- arrays, `bool`, `int` and `float`;
- dataclasses and named tuples of supported types;
- `Mapping[str, T]`, and `T | None`;
- `dict[str, Any]`, for a pytree of dictionaries and arrays, such as a network's parameters.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from jbc.errors import InputError
from jbc.model.branch import BranchState
from jbc.model.fold import FoldModel
from jbc.model.stages.base import FeatureStage, ScoreStage, Stage
from jbc.model.stages.registry import STAGES

ArrayTree = dict[str, Any]
_SCALAR_TYPES = (bool, int, float)


def serialize_fold(fold: FoldModel) -> ArrayTree:
    """Return the arrays of `fold`, in the layout of the current format."""
    branches = {
        name: {
            "stages": _serialize_stages(branch.stages),
            "head": _copy_pytree(branch.head),
            "malignancy_head": _copy_pytree(branch.malignancy_head),
        }
        for name, branch in fold.branches.items()
    }
    return {
        "feature_stages": _serialize_stages(fold.feature_stages),
        "branches": branches,
        "score_stages": _serialize_stages(fold.score_stages),
    }


def deserialize_fold(arrays: Mapping[str, Any]) -> FoldModel:
    """Rebuild a `FoldModel` from `serialize_fold`'s `arrays`, which may omit empty dictionaries."""
    branches = {
        name: BranchState(
            _deserialize_stages(branch.get("stages", {}), FeatureStage),
            _copy_pytree(branch["head"]),
            _copy_pytree(branch.get("malignancy_head", {})),
        )
        for name, branch in arrays["branches"].items()
    }
    return FoldModel(
        _deserialize_stages(arrays.get("feature_stages", {}), FeatureStage),
        branches,
        _deserialize_stages(arrays["score_stages"], ScoreStage),
    )


def _serialize_stages(stages: Sequence[Stage]) -> ArrayTree:
    return {
        stage.name: {"position": np.asarray(position), "state": _serialize(stage, type(stage))}
        for position, stage in enumerate(stages)
    }


def _deserialize_stages(entries: Mapping[str, Any], base_type: type) -> tuple[Any, ...]:
    """Return the stages in `entries`, in saved order, as registered subclasses of `base_type`."""
    stage_types = {stage.name: stage for stage in STAGES if issubclass(stage, base_type)}
    stages = []
    for name in sorted(entries, key=lambda name: int(entries[name]["position"])):
        if name not in stage_types:
            raise InputError(
                f"The model has the stage {name!r}, which is not registered. Upgrade jbc, or "
                "first import the code that adds the stage to STAGES.",
                code="unregistered_stage",
            )
        stages.append(_deserialize_entry(entries[name], "state", stage_types[name]))
    return tuple(stages)


def _serialize(value: Any, annotation: Any) -> Any:
    """Convert `value`, whose type is `annotation`, to an array or a dictionary."""
    annotation, _ = _unwrap_optional(annotation)
    if value is None:
        return {}
    if annotation is Any or _is_pytree(annotation):
        return _copy_pytree(value)
    if get_origin(annotation) in (Mapping, dict):
        return {key: _serialize(item, get_args(annotation)[1]) for key, item in value.items()}
    if _is_record(annotation):
        return {
            name: _serialize(getattr(value, name), field_type)
            for name, field_type in _get_field_types(annotation).items()
        }
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or isinstance(value, tuple | list):
        raise TypeError(
            f"A stage's field of type {annotation} cannot be saved: expected a numeric array or "
            f"scalar, but got {type(value).__name__} with dtype {array.dtype}. Use an array."
        )
    return array


def _deserialize_entry(parent: Mapping[str, Any], key: str, annotation: Any) -> Any:
    """Rebuild `parent[key]` as a value of the type `annotation`."""
    annotation, is_optional = _unwrap_optional(annotation)
    if is_optional and key not in parent:
        return None
    if annotation is Any or _is_pytree(annotation):
        return _copy_pytree(parent.get(key, {}))
    if get_origin(annotation) in (Mapping, dict):
        items = parent.get(key, {})
        return {name: _deserialize_entry(items, name, get_args(annotation)[1]) for name in items}
    if _is_record(annotation):
        # Files omit a record whose fields are all empty. If a required field is then looked up,
        # `parent` raises the error for the missing `key`.
        entries = parent[key] if key in parent else _AbsentEntry(parent, key)
        values = {
            name: _deserialize_entry(entries, name, field_type)
            for name, field_type in _get_field_types(annotation).items()
        }
        return annotation(**values)
    return annotation(parent[key]) if annotation in _SCALAR_TYPES else parent[key]


class _AbsentEntry(dict[str, Any]):
    """An empty placeholder for the absent `parent[key]`. Indexing raises the error for `key`."""

    def __init__(self, parent: Mapping[str, Any], key: str) -> None:
        super().__init__()
        self._parent, self._key = parent, key

    def __missing__(self, name: str) -> Any:
        return self._parent[self._key]


def _copy_pytree(tree: Any) -> Any:
    """Return `tree` as built-in dictionaries of NumPy arrays, omitting empty entries."""
    if not isinstance(tree, Mapping):
        return np.asarray(tree)
    children = {key: _copy_pytree(child) for key, child in tree.items()}
    return {key: child for key, child in children.items() if not _is_empty(child)}


def _is_empty(tree: dict[str, Any] | np.ndarray) -> bool:
    return not tree if isinstance(tree, dict) else tree.size == 0


def _unwrap_optional(annotation: Any) -> tuple[Any, bool]:
    """Return `T` and true for the annotation `T | None`, and otherwise `annotation` and false."""
    if get_origin(annotation) in (Union, UnionType) and NoneType in get_args(annotation):
        (inner_type,) = set(get_args(annotation)) - {NoneType}
        return inner_type, True
    return annotation, False


def _is_pytree(annotation: Any) -> bool:
    return get_args(annotation) == (str, Any)


def _is_record(annotation: Any) -> bool:
    return is_dataclass(annotation) or hasattr(annotation, "_fields")


def _get_field_types(record_type: Any) -> dict[str, Any]:
    """Return the annotation of each field of a dataclass or a named tuple."""
    annotations = get_type_hints(record_type)
    if is_dataclass(record_type):
        return {field.name: annotations[field.name] for field in fields(record_type)}
    return {name: annotations[name] for name in record_type._fields}
