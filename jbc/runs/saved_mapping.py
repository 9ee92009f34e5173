"""A dictionary read from a run's file, in which a missing key means that the file is damaged."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jbc.errors import InputError


def build_damage_error(path: Path, reason: str) -> InputError:
    """Return the error for the damaged file `path` of a run."""
    return InputError(f"{path} is damaged: {reason}. Copy the run again.", code="damaged_run")


class SavedMapping(dict[str, Any]):
    """A dictionary of the contents of `path`, in which a missing key raises a `damaged_run` error.

    Nested dictionaries are converted to `SavedMapping` too. Only a failed lookup in this mapping is
    reported as damage. Any other `KeyError` is a bug in the program, and propagates.
    """

    def __init__(self, contents: Mapping[str, Any], path: Path) -> None:
        super().__init__({key: _convert(value, path) for key, value in contents.items()})
        self._path = path

    def __missing__(self, key: str) -> Any:
        raise build_damage_error(self._path, f"the key {key!r} is missing")

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        """Copy and pickle as a built-in dictionary."""
        return dict, (dict(self),)


def _convert(value: Any, path: Path) -> Any:
    if isinstance(value, Mapping):
        return SavedMapping(value, path)
    if isinstance(value, list):
        return [_convert(item, path) for item in value]
    return value
