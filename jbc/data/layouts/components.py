"""Split a set of paths into aligned components: directory levels, file names and name tokens.

A level is a directory name or the file name. Separators divide a name into slots: `P7_CC` has the
slots `P7` and `CC`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from jbc.data.layouts.patterns import ANY_SEPARATOR, NUMBERED_WORD, SEPARATORS, strip_extension

FILE_LEVEL = -1
"""The value of `PathComponent.level` that denotes the file name."""
PARENT_LEVEL = -2
"""The value of `PathComponent.level` that denotes the file's parent directory.

This level exists only if the paths differ in depth.
"""

_MAX_SEPARATORS = 12
# The separators inside a UUID or a DICOM UID delimit nothing, so they are masked before splitting.
_OPAQUE_ID = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[012](\.\d+){5,}", re.IGNORECASE
)
_MASK_SEPARATORS = str.maketrans("-.", "\0\1")
_UNMASK_SEPARATORS = str.maketrans("\0\1", "-.")
_NUMBERED_PREFIX = re.compile(r"([^\W\d_]*\d+)([^\W\d_]+\d*)?")


@dataclass(frozen=True, eq=False)
class PathComponent:
    """The substring at the same structural position in every path."""

    level: int
    """The component's path level: a zero-based directory depth, `FILE_LEVEL` or `PARENT_LEVEL`."""
    values: pd.Series
    """The substring of each path, or "" for a path that lacks this level."""
    separators: tuple[str, ...] = ()
    """The separators that divide the name into slots. If empty, the name is a single slot."""
    slots: range = range(1)
    """The indices of the slots that the component covers."""
    slot_template: str = "{FIELD}"
    """The `--pattern` text for each slot, in which `FIELD` is a placeholder for the field name."""
    members: tuple["PathComponent", ...] = ()
    """The single-slot components that form this component, or () if it covers only one slot."""
    is_full_name: bool = False
    """Whether the component is an entire directory name or file name."""

    @cached_property
    def unique_values(self) -> list[str]:
        """The component's distinct non-empty values, compared case-insensitively."""
        return list({name.casefold(): name for name in self.values.unique() if name}.values())

    @cached_property
    def subcomponents(self) -> list["PathComponent"]:
        """The components nested in this component.

        If `is_full_name` is true, the result is every component obtained by splitting the name.
        Otherwise the result is `members`.
        """
        return list(_NameSplitter(self).iter_components() if self.is_full_name else self.members)

    @property
    def is_directory(self) -> bool:
        return self.is_full_name and self.level != FILE_LEVEL

    @property
    def description(self) -> str:
        """The component's position in the path as display text, such as "part of the file name"."""
        names = {FILE_LEVEL: "the file name", PARENT_LEVEL: "the parent directory"}
        name = names.get(self.level, f"directory level {self.level + 1}")
        return name if self.is_full_name else f"part of {name}"


class PathLayout:
    """The aligned components of `paths`, which are relative and use forward slashes.

    Attributes:
        levels: The full-name components, from the top directory to the file name.
        min_depth: The number of directories in the shallowest path.
        has_mixed_depths: Whether the paths differ in their number of directories.
    """

    def __init__(self, paths: pd.Series) -> None:
        codes, unique_paths = pd.factorize(paths)
        split_paths = [strip_extension(path).split("/") for path in unique_paths]
        depths = {len(names) - 1 for names in split_paths}
        self.min_depth = min(depths)
        self.has_mixed_depths = len(depths) > 1

        names_by_level = {
            level: [names[level] if level < len(names) - 1 else "" for names in split_paths]
            for level in range(max(depths))
        }
        if self.has_mixed_depths:
            names_by_level[PARENT_LEVEL] = [names[-2] if names[1:] else "" for names in split_paths]
        names_by_level[FILE_LEVEL] = [names[-1] for names in split_paths]
        self.levels = [
            PathComponent(level, _expand_unique(names, codes, paths.index), is_full_name=True)
            for level, names in names_by_level.items()
        ]

    @cached_property
    def components(self) -> list[PathComponent]:
        """All components from left to right, with each name's subcomponents before the name."""
        return [component for level in self.levels for component in (*level.subcomponents, level)]

    def build_pattern(self, fields: Mapping[str, PathComponent | None]) -> str:
        """Return the `--pattern` value that extracts each component in `fields` as that field."""
        components = {field: component for field, component in fields.items() if component}
        used_levels = {component.level for component in components.values()}

        def build_level_pattern(level: int) -> str:
            return _build_name_pattern({f: c for f, c in components.items() if c.level == level})

        depth = max((level + 1 for level in used_levels if level >= 0), default=0)
        if PARENT_LEVEL not in used_levels:
            depth = max(depth, self.min_depth)
        level_patterns = [build_level_pattern(level) for level in range(depth)]
        if self.has_mixed_depths:
            level_patterns.append("**")
        if PARENT_LEVEL in used_levels:
            level_patterns.append(build_level_pattern(PARENT_LEVEL))
        return "/".join([*level_patterns, build_level_pattern(FILE_LEVEL)])


def _build_name_pattern(fields: Mapping[str, PathComponent]) -> str:
    """Return the `--pattern` text for one path level, given the component of each field."""
    if not fields:
        return "*"
    separators = max((component.separators for component in fields.values()), key=len)
    slots = ["*"] * (len(separators) + 1)
    # The reverse order gives the first field priority where components overlap.
    for field, component in reversed(list(fields.items())):
        for slot in range(len(slots)) if component.is_full_name else component.slots:
            slots[slot] = component.slot_template.replace("FIELD", field)
    while slots[-2:] == ["*", "*"]:
        slots.pop()
    return "".join(prefix + slot for prefix, slot in zip(("", *separators), slots, strict=False))


class _NameSplitter:
    """A splitter of the directory or file names at one path `level` into `PathComponent`s."""

    def __init__(self, level: PathComponent) -> None:
        self._level = level
        self._codes, unique_names = pd.factorize(level.values)
        self._names = [
            _OPAQUE_ID.sub(lambda match: match[0].translate(_MASK_SEPARATORS), name)
            for name in unique_names
        ]
        self._has_masked_names = self._names != list(unique_names)

    def iter_components(self) -> Iterator[PathComponent]:
        """Yield the components that result from splitting the names at all separators.

        Names that differ in structure are also split at "_", "-" and " " separately.
        """
        for delimiter in (SEPARATORS, "_", "-", " "):
            # Each list of tokens alternates between slots and separators.
            token_lists = [re.split(f"({delimiter})", name) for name in self._names]
            separator_lists = [tuple(tokens[1::2]) for tokens in token_lists if tokens != [""]]
            common = _find_common_separators(separator_lists)
            next_characters = {
                separators[len(common)][0]
                for separators in separator_lists
                if len(separators) > len(common)
            }
            has_mixed_separators = len(next_characters) > 1
            trailing = [ANY_SEPARATOR] if has_mixed_separators else next_characters
            yield from self._iter_slots(token_lists, (*common, *trailing), len(common) + 1)
            if not next_characters:
                return  # All names have the same structure, so one split is sufficient.

            if delimiter == SEPARATORS and (ids := _strip_optional_prefixes(self._names)):
                yield self._make_component(ids, slot_template="*{FIELD#}*")
            if has_mixed_separators and all(separator_lists):
                prefixes = ["".join(tokens[:-2]) for tokens in token_lists]
                yield self._make_component(prefixes, (ANY_SEPARATOR,), slot_template="{FIELD+}")
            if delimiter != SEPARATORS and common:
                prefixes = [name.rpartition(delimiter)[0] for name in self._names]
                yield self._make_component(prefixes, (delimiter,), slot_template="{FIELD+}")

    def _iter_slots(
        self, token_lists: list[list[str]], separators: tuple[str, ...], slot_count: int
    ) -> Iterator[PathComponent]:
        """Yield the components for each of the `slot_count` slots in `token_lists`.

        Each slot yields a numbered prefix and suffix (`P7` and `T12` in `P7T12`), the whole slot,
        and the span from the first slot to the current slot.
        """
        members: list[PathComponent] = []
        for slot in range(slot_count):
            slots = range(slot, slot + 1)
            values = ["".join(tokens[2 * slot : 2 * slot + 1]) for tokens in token_lists]
            members.append(self._make_component(values, separators, slots))
            if prefixes := _extract_numbered_prefixes(values):
                yield self._make_component(prefixes, separators, slots, "{FIELD#}*")
                suffixes = [v.removeprefix(p) for v, p in zip(values, prefixes, strict=True)]
                if all(suffix[-1:].isdigit() for suffix in suffixes):
                    yield self._make_component(suffixes, separators, slots, "*{FIELD#}")
            if separators:
                yield members[-1]
            if slot > 0:
                spans = ["".join(tokens[: 2 * slot + 1]) for tokens in token_lists]
                yield self._make_component(
                    spans, separators, range(slot + 1), members=tuple(members)
                )

    def _make_component(
        self,
        unique_values: list[str],
        separators: tuple[str, ...] = (),
        slots: range = range(1),
        slot_template: str = "{FIELD}",
        members: tuple[PathComponent, ...] = (),
    ) -> PathComponent:
        """Return a component from `unique_values`, which has one value per unique name."""
        if self._has_masked_names:
            unique_values = [value.translate(_UNMASK_SEPARATORS) for value in unique_values]
        values = _expand_unique(unique_values, self._codes, self._level.values.index)
        return PathComponent(self._level.level, values, separators, slots, slot_template, members)


def _expand_unique(unique_values: list[str], codes: np.ndarray, index: pd.Index) -> pd.Series:
    """Invert `pd.factorize`: return `unique_values[codes]` as a series with `index`."""
    return pd.Series(np.array(unique_values, object)[codes], index, object)


def _find_common_separators(separator_lists: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the longest common prefix of `separator_lists`, up to `_MAX_SEPARATORS` items."""
    common = []
    for separators in zip(*set(separator_lists), strict=False):
        if len(set(separators)) > 1:
            break
        common.append(separators[0])
    return tuple(common[:_MAX_SEPARATORS])


def _strip_optional_prefixes(names: list[str]) -> list[str]:
    """Return the first numbered word of each name, such as `S7` for `S7_1` and `flip_S7_1`.

    The result is [] unless every name has a numbered word, and some but not all names have a
    prefix before the word.
    """
    matches = [match for name in names if (match := re.search(NUMBERED_WORD, name))]
    if len(matches) < len(names) or len({match.start() > 0 for match in matches}) < 2:
        return []
    return [match[0] for match in matches]


def _extract_numbered_prefixes(values: list[str]) -> list[str]:
    """Return each of `values` truncated after the first number, such as `P7` for `P7T12`.

    The result is [] if any value has another format, such as a hash, or if no value has a suffix.
    """
    prefixes = []
    for value in values:
        match = _NUMBERED_PREFIX.fullmatch(value)
        if value and not match:
            return []
        prefixes.append(match[1] if match else "")
    return prefixes if prefixes != values else []
