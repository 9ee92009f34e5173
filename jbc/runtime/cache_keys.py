"""Derive a cache key from a value's complete contents and the source code of the value's types."""

import hashlib
import sys
from dataclasses import fields, is_dataclass
from pathlib import PurePath
from types import FunctionType

import jax
import numpy as np

from jbc.runtime.cache import compute_code_version


class _UncacheableValueError(Exception):
    """A value has state or code that a cache key cannot capture."""


def build_cache_key(value: object, *modules: str) -> tuple[object, str] | None:
    """Return a canonical form of `value`, and a hash of the code of `modules` and value types.

    The canonical form consists of built-in values whose `repr` is complete. The result is None if
    `value` contains a closure, an unsupported type, or a class that has no source file.
    """
    referenced_modules = set(modules)
    try:
        canonical_value = _to_canonical_form(value, referenced_modules)
    except _UncacheableValueError:
        return None
    return canonical_value, compute_code_version(*sorted(referenced_modules))


def _to_canonical_form(value: object, modules: set[str]) -> object:
    """Return `value` converted recursively to built-in values whose `repr` is complete.

    The names of the modules that define the encountered types are added to `modules`.
    """
    match value:
        case None | str() | bytes() | int() | float() | np.generic() | np.dtype() | PurePath():
            return value
        case np.ndarray() | jax.Array():
            return value.shape, value.dtype.name, hashlib.sha256(value.tobytes()).hexdigest()
        case tuple() | list():
            return [_to_canonical_form(item, modules) for item in value]
        case dict():
            return _to_canonical_form(list(value.items()), modules)
        # Functions of other packages are excluded, since they may read mutable globals.
        case FunctionType() if value.__module__.startswith("jbc") and "<" not in value.__qualname__:
            modules.add(value.__module__)
            return value.__module__, value.__qualname__
    if hasattr(value, "model_dump"):
        # Duck typing avoids importing pydantic, on which the trunks must not depend.
        return _to_canonical_form(value.model_dump(), modules)
    if hasattr(value, "cache_identity"):
        # This attribute identifies contents that are too large to hash on every call.
        return _to_canonical_form(value.cache_identity, modules)
    module = type(value).__module__
    has_source_file = module != "__main__" and hasattr(sys.modules.get(module), "__file__")
    if not (is_dataclass(value) and has_source_file):
        raise _UncacheableValueError
    modules.add(module)
    field_values = {field.name: getattr(value, field.name) for field in fields(value)}
    return module, type(value).__qualname__, _to_canonical_form(field_values, modules)
