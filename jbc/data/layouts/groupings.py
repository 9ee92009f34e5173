"""A partition of the cases into groups, with statistics for recognizing patient ids."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
import pandas as pd

from jbc.data.class_semantics import infer_diagnoses
from jbc.data.layouts.components import PathComponent

FEW_GROUPS = 4
"""The maximum group count at which a grouping with mixed-class groups is unlikely to be patients.
"""
MANY_GROUPS = 8
"""The minimum group count at which a grouping is unlikely to be views, stains or magnifications."""

_PERSON_ID = re.compile(
    r"(patient|pat|pt|p|pid|subject|subj|sub|participant|case)[\s_.-]?(id[\s_.-]?)?\d+"
    r"|tcga-\w\w-\w{4}",
    re.IGNORECASE,
)
_ACQUISITION_NAME = re.compile(
    r"\d+x|[xy]\d+|(l|r|left|right)?[\s_-]?(cc|mlo|ml|lm|xccl)|l|r|left|right|fold[\s_-]?\d+",
    re.IGNORECASE,
)
_NUMBERED_NAME = re.compile(r"(\D*)(\d{1,9})(\D.*|)")
# A date with an optional prefix, as in a camera's file names, and an optional time.
_DATE = re.compile(
    r"\D*((19|20)\d\d\D?(0[1-9]|1[0-2])\D?[0-3]\d|[0-3]?\d[./-][0-3]?\d[./-](19|20)\d\d)"
    r"([ T]\d\d?:\S*)?"
)
_SAMPLE_SIZE = 200


class IdType(IntEnum):
    """The type of entity that a column header, or a prefix such as `patient`, denotes.

    A higher value is stronger evidence that a grouping identifies patients.
    """

    NONE = 0
    SPECIMEN = 1
    PERSON = 2


@dataclass(frozen=True, eq=False)
class Grouping:
    """A partition of the cases by the case-insensitive values of a column or path component."""

    values: pd.Series
    """The group name of each case, or "" for a case that is in no group."""
    labels: np.ndarray
    """The class index of each case."""
    component: PathComponent | None = None
    """The `PathComponent` that defines the groups, or None if a whole column defines the groups."""
    column: str = ""
    """The name of the source table column, or "" if the values come from a directory tree."""
    header_type: IdType = IdType.NONE
    """The type of id (person, specimen or none) that the column's header denotes."""

    @cached_property
    def _factorization(self) -> tuple[np.ndarray, list[str]]:
        codes, unique_values = pd.factorize(self.values)
        keys = np.array([value.casefold() or None for value in unique_values], object)
        key_codes, names = pd.factorize(keys)
        codes = key_codes[codes]
        is_ungrouped = codes < 0
        codes[is_ungrouped] = len(names) + np.arange(is_ungrouped.sum())
        return codes, list(names)

    @property
    def codes(self) -> np.ndarray:
        """The group index of each case. Each case without a value has a unique index."""
        return self._factorization[0]

    @property
    def names(self) -> list[str]:
        """The case-folded name of each group, by group index."""
        return self._factorization[1]

    @property
    def count(self) -> int:
        """The number of named groups."""
        return len(self.names)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of cases in each group, by group index."""
        return np.bincount(self.codes)

    @property
    def is_directory(self) -> bool:
        """Whether each group is a directory, which by convention contains one patient."""
        return bool(self.component and self.component.is_directory and not self.column)

    @cached_property
    def id_type(self) -> IdType:
        """The id type: `PERSON` if all group names resemble `patient7`, else `header_type`."""
        return IdType.PERSON if self._matches_all_names(_PERSON_ID) else self.header_type

    @property
    def is_person(self) -> bool:
        return self.id_type == IdType.PERSON

    @cached_property
    def has_digits(self) -> bool:
        """Whether the majority of a sample of the group names contain a digit."""
        sample = self.names[:_SAMPLE_SIZE]
        return 2 * sum(any(map(str.isdigit, name)) for name in sample) > len(sample)

    @cached_property
    def is_counter(self) -> bool:
        """Whether the group names are a numbering from 0 or 1, such as tile or frame numbers."""
        if not self._matches_all_names(_NUMBERED_NAME):
            return False
        parsed_names = [_NUMBERED_NAME.findall(name)[0] for name in self.names]
        affixes = {(prefix, suffix) for prefix, _, suffix in parsed_names}
        numbers = [int(digits) for _, digits, _ in parsed_names]
        return len(affixes) == 1 and min(numbers) <= 1 and max(numbers) <= 2 * len(numbers)

    @property
    def is_contiguous(self) -> bool:
        """Whether the cases of each group are adjacent."""
        return bool(np.count_nonzero(np.diff(self.codes)) <= self.codes.max())

    @property
    def is_date(self) -> bool:
        return self._matches_all_names(_DATE)

    @cached_property
    def describes_images(self) -> bool:
        """Whether the names are views, lateralities, magnifications, positions or diagnoses."""
        if self.component:
            is_acquisition = any(
                _are_acquisition_names(component.unique_values, component.slots[0])
                for component in (self.component, *self.component.subcomponents)
            )
        else:
            is_acquisition = _are_acquisition_names(self.names, slot=0)
        if is_acquisition:
            return True
        if self.has_digits:
            return False
        return 2 * len(infer_diagnoses(self.names[:_SAMPLE_SIZE])) >= self.count

    @cached_property
    def purity(self) -> float:
        """The chance-corrected probability (a kappa) that two cases in a group have the same class.

        The purity is near 1 for the patients of most datasets, and near 0 for a grouping that is
        independent of the class. With a single class, the purity is 0 or 1, depending on `count`.
        """
        total_pairs = max(_count_pairs(np.zeros_like(self.labels)), 1)
        chance = _count_pairs(self.labels) / total_pairs
        if chance == 1:
            if self.is_directory:
                return float(self.count > FEW_GROUPS)
            return float(self.count >= MANY_GROUPS and not self.is_counter)
        group_pairs = _count_pairs(self.codes)
        agreeing_pairs = _count_pairs(combine_codes(self.codes, self.labels))
        agreement = agreeing_pairs / group_pairs if group_pairs else 1
        return (agreement - chance) / (1 - chance)

    @property
    def is_pure(self) -> bool:
        return self.purity > 0.5

    @cached_property
    def spans_all_classes(self) -> bool:
        """Whether every group contains every class."""
        combination_count = len(pd.unique(combine_codes(self.codes, self.labels)))
        return combination_count == self.count * len(pd.unique(self.labels))

    def compute_repeat_fraction(self, strata: np.ndarray | None = None) -> float:
        """Return the fraction of cases whose group contains at least one other case.

        If `strata`, a stratum index per case, is passed, the other case must be in the same
        stratum.
        """
        codes = self.codes if strata is None else combine_codes(self.codes, strata)
        return float(np.mean(np.bincount(codes)[codes] > 1))

    def deduplicate_by(self, other: "Grouping") -> "Grouping":
        """Return a copy with only the first case of each (`other` group, class) pair.

        Repeated cases within a group of `other` would inflate `purity`.
        """
        is_first = ~pd.Series(combine_codes(other.codes, self.labels)).duplicated().to_numpy()
        return replace(self, values=self.values[is_first], labels=self.labels[is_first])

    def is_counter_within(self, other: "Grouping") -> bool:
        """Return whether the last number in `values` restarts at 0 or 1 per group of `other`."""
        numbers = self.values.astype(str).str.extract(r"(\d{1,9})\D*$")[0].astype(float)
        return bool((numbers.groupby(other.codes).min() <= 1).all())

    def contains(self, other: "Grouping") -> bool:
        """Return whether each group of `other` is a subset of one group of this grouping."""
        return bool(combine_codes(self.codes, other.codes).max() == other.codes.max())

    def _matches_all_names(self, pattern: re.Pattern[str]) -> bool:
        return bool(self.names) and all(map(pattern.fullmatch, self.names))


def combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a zero-based index per case that identifies the case's (`first`, `second`) pair."""
    return pd.factorize(first.astype(np.int64) * (second.max() + 1) + second)[0]


def _are_acquisition_names(names: list[str], slot: int) -> bool:
    """Return whether `names`, from the given `slot` of a file name, are acquisition settings."""
    # x512 is a position and X40 a magnification, but many such names in the first slot are ids.
    are_ids = slot == 0 and len(names) >= MANY_GROUPS and names[0].startswith(("X", "Y"))
    return len(names) > 1 and not are_ids and all(map(_ACQUISITION_NAME.fullmatch, names))


def _count_pairs(codes: np.ndarray) -> int:
    """Return the number of ordered pairs of different cases with equal `codes`."""
    sizes = np.bincount(codes)
    return int((sizes * (sizes - 1)).sum())
