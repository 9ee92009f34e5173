"""Compile and match `--pattern` values, such as `{label}/*/{patient}_*`, against relative paths."""

import re

import pandas as pd

from jbc.errors import InputError, format_suggestion

FIELDS = ("label", "patient", "site", "part", "bag")
SEPARATORS = r"(?:[^\w/*{}\0\1]|_)+"
"""The regular expression for a run of separator characters within a file or directory name."""
ANY_SEPARATOR = "?"
"""The pattern character that matches `SEPARATORS`."""
NUMBERED_WORD = r"[^\W\d_]*+\d++"
"""The regular expression for optional letters followed by digits, such as `S7`."""

_EXTENSION = re.compile(r"(?i:\.nii\.gz)$|\.[A-Za-z][A-Za-z0-9]{1,4}$")
_PLACEHOLDER = re.compile(r"(\{[^{}]*\}|\*+)")
_OPTIONAL_SUFFIX = re.compile(rf"(?<=[}}*])(?<!\+}})({SEPARATORS})\*$")
# `{field}` is lazy, `{field#}` ends with the first number, and `{field+}` is greedy.
_REGEX_BY_MODIFIER = {"": "[^/]+?", "#": r"[^/\d]*+\d++", "+": "[^/]+"}

_FieldGroups = dict[str, list[list[int]]]
"""A mapping from field name to capture group numbers, with one list per path level of the field."""


def strip_extension(path: str) -> str:
    """Return `path` without the file extension, treating `.nii.gz` as one extension."""
    return _EXTENSION.sub("", path)


def match_pattern(pattern: str, paths: pd.Series) -> pd.DataFrame:
    """Return a frame with a column per field of `pattern`, and a row per match among `paths`.

    The match is case-insensitive, and the file extension is optional in `pattern`.
    """
    regex, field_groups = _compile_pattern(pattern)
    rows = {}
    for index, path in paths.items():
        if match := regex.fullmatch(strip_extension(path)) or regex.fullmatch(path):
            rows[index] = [_extract_field(match, groups) for groups in field_groups.values()]
    return pd.DataFrame(list(rows.values()), list(rows), list(field_groups), dtype=str)


def _extract_field(match: re.Match[str], groups_by_level: list[list[int]]) -> str:
    """Return a field's value in `match`, joining distinct values from different levels with "/".

    `groups_by_level` lists the field's capture groups in each path level. If a level has several
    groups, the value spans from the start of the first group to the end of the last group.
    """
    values = (
        match.string[match.start(groups[0]) : match.end(groups[-1])] for groups in groups_by_level
    )
    return "/".join(dict.fromkeys(values))


def _compile_pattern(pattern: str) -> tuple[re.Pattern[str], _FieldGroups]:
    """Return the regular expression for `pattern`, and the capture groups of each field."""
    levels = pattern.strip().replace("\\", "/").removeprefix("./").split("/")
    if levels[-1] == "**":
        levels.append("*")
    regex, group_count = "", 0
    field_groups: _FieldGroups = {}
    for level in levels:
        if level == "**":
            regex += "(?:[^/]+/)*"
            continue
        level_regex, fields = _compile_level(level, pattern)
        for field in dict.fromkeys(fields):
            groups = [
                number for number, name in enumerate(fields, group_count + 1) if name == field
            ]
            field_groups.setdefault(field, []).append(groups)
        regex += f"{level_regex}/"
        group_count += len(fields)
    return re.compile(regex.removesuffix("/"), re.IGNORECASE), field_groups


def _compile_level(level: str, pattern: str) -> tuple[str, list[str]]:
    """Return the regular expression for one `level` of `pattern`, and the field of each group."""
    # A trailing separator and `*` are optional, so that `{patient}_*` matches both P1 and P1_2.
    optional_suffix = _OPTIONAL_SUFFIX.search(level)
    if optional_suffix:
        level = level[: optional_suffix.start()]
    tokens = _PLACEHOLDER.split(level)
    literals, placeholders = tokens[::2], tokens[1::2]
    if any("{" in literal or "}" in literal for literal in literals):
        raise InputError(
            f"The pattern {pattern} has an unmatched brace. Write fields as {{name}}.",
            code="unmatched_brace",
        )

    regex, fields = _compile_literal(literals[0]), []
    for index, placeholder in enumerate(placeholders):
        literal = literals[index + 1]
        is_last = index == len(placeholders) - 1
        modifier, segment = "", "[^/]*?"
        if placeholder.startswith("{"):
            field, modifier = _parse_field(placeholder, pattern)
            if not (is_last or literal or modifier == "#"):
                raise InputError(
                    f"The pattern {pattern} does not define where {placeholder} ends. Add the "
                    f"following separator, or write {{{field}#}} to end the field after the first "
                    "number.",
                    code="unterminated_pattern_field",
                )
            fields.append(field)
            follows_wildcard = index > 0 and placeholders[index - 1] == "*" and not literals[index]
            if modifier == "#" and follows_wildcard:
                segment = f"({NUMBERED_WORD})"
            else:
                segment = f"({_REGEX_BY_MODIFIER[modifier]})"
        segment += _compile_literal(literal)
        # An atomic group prevents backtracking, so matching is linear in the length of the name.
        is_atomic = literal and not (is_last or modifier)
        regex += f"(?>{segment})" if is_atomic else segment
    if optional_suffix:
        regex += f"(?:{_compile_literal(optional_suffix[1])}[^/]*)?"
    return regex, fields


def _parse_field(placeholder: str, pattern: str) -> tuple[str, str]:
    """Return the field name and the modifier of a `placeholder` such as `{patient#}`."""
    field, modifier = placeholder[1:-1].strip().casefold(), ""
    if field.endswith(("#", "+")):
        field, modifier = field[:-1], field[-1]
    if field not in FIELDS:
        raise InputError(
            f"The pattern {pattern} has the unknown field {placeholder}. "
            f"{format_suggestion(field, FIELDS)} Use * to ignore part of a path.",
            code="unknown_pattern_field",
        )
    return field, modifier


def _compile_literal(text: str) -> str:
    """Return `text` as an escaped regular expression, with `SEPARATORS` for `ANY_SEPARATOR`."""
    return f"(?>{SEPARATORS})".join(map(re.escape, text.split(ANY_SEPARATOR)))
