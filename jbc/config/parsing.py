"""Read config values from TOML files and `--set` strings, and coerce each to the field's type."""

import re
import reprlib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from jbc.config.robust import RobustTrunkOptions
from jbc.config.trunk import TrunkOptions
from jbc.errors import InputError
from jbc.io.text_files import read_text

# The maximum size of a config file. A search on one million cases writes a [seen] table of about
# this size.
_MAX_FILE_MIB = 64
_WINDOWS_PATH_HINT = "Put a Windows path in single quotes, or use forward slashes."
# TOML reads "C:\temp\folds" as a string that contains a tab and a form feed.
_ACCIDENTAL_ESCAPE = re.compile(r"[\b\t\f]|^[A-Za-z]:[\n\r]")


def read_config_values(path: Path) -> dict[str, Any]:
    """Return the values of the TOML file at `path`, by dotted key."""
    text = read_text(path, _MAX_FILE_MIB, "a TOML config")
    try:
        values = dict(flatten_tables(tomllib.loads(text)))
    except (ValueError, RecursionError) as error:
        hint = f" {_WINDOWS_PATH_HINT}" if "\\" in text else ""
        raise InputError(
            f"{path} is not a TOML file: {error}.{hint}", code="invalid_toml"
        ) from None
    for key, value in values.items():
        if _has_accidental_escape(value):
            raise InputError(
                f"The value {reprlib.repr(value)} of '{key}' in {path} contains a control "
                f"character. {_WINDOWS_PATH_HINT}",
                code="control_character_in_config",
            )
    return values


def flatten_tables(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the lower-case dotted key and the value of each leaf of the nested `tables`."""
    for key, value in tables.items():
        if isinstance(value, Mapping):
            yield from flatten_tables(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".casefold(), value


def coerce_to_field(annotation: Any, value: Any) -> Any:
    """Convert `value` to a form that pydantic accepts for a field of type `annotation`.

    A tuple field also accepts the strings "a,b" and "[a, b]", and a single item.
    """
    if get_origin(annotation) is not tuple:
        return _coerce_item(annotation, value)
    if not isinstance(value, list | tuple):
        items = str(value).strip().removeprefix("[").removesuffix("]").split(",")
        value = [strip_quotes(item) for item in items if item.strip()]
    item_annotation = get_args(annotation)[0]
    return [_coerce_item(item_annotation, item) for item in value]


def strip_quotes(text: str) -> str:
    """Remove surrounding whitespace and one pair of matching quotes from `text`."""
    text = text.strip()
    is_quoted = text[:1] in ("'", '"') and text[-1] == text[0]
    return text[1:-1] if is_quoted else text


def _coerce_item(annotation: Any, value: Any) -> Any:
    """Convert one `value` to a form that pydantic accepts for the type `annotation`.

    A trunk name becomes a trunk table, an integer becomes a string if `annotation` is `str`, and
    a literal is matched case-insensitively.
    """
    if annotation in (TrunkOptions, RobustTrunkOptions) and isinstance(value, str | Mapping):
        table = {"trunk": value} if isinstance(value, str) else value
        annotations = {name: field.annotation for name, field in annotation.model_fields.items()}
        return {
            name: coerce_to_field(annotations.get(name), item)
            for name, item in flatten_tables(table)
        }
    if annotation is str:
        return str(value) if type(value) is int else value
    if isinstance(value, str) and get_origin(annotation) is Literal:
        choices = {str(choice).casefold(): choice for choice in get_args(annotation)}
        return choices.get(value.strip().casefold(), value)
    return value


def _has_accidental_escape(value: Any) -> bool:
    """Return whether a string in `value` appears to be a Windows path with parsed TOML escapes."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(_has_accidental_escape(item) for item in value)
    return isinstance(value, str) and bool(_ACCIDENTAL_ESCAPE.search(value))
