"""Define a model's input requirements, and list the paths and tables in a source."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

import pandas as pd

from jbc.data.clinical.inputs import CovariateInput
from jbc.data.csv.parsing import is_table_file
from jbc.data.vectors.provenance import FeatureProvenance
from jbc.io.lesions import Origin


class VolumeHandling(Enum):
    """The treatment of DICOM series and NIfTI files when a source's images are listed."""

    IGNORE = auto()
    """List every file independently, in source order."""
    SEPARATE_SLICES = auto()
    """Skip localisers, and apply one intensity window to all phases of a DCE study."""
    GROUP_SLICES = auto()
    """Extend `SEPARATE_SLICES` by sorting each volume's slices into a bag with one window."""


@dataclass(frozen=True)
class InputSpec:
    """A model's input requirements. The defaults specify images without further metadata."""

    feature_columns: tuple[str, ...] | None = None
    """The feature names that the model expects, in order. None for a model of images."""
    feature_provenance: FeatureProvenance = field(default_factory=dict)
    """The encoder and tile scale that feature files must match."""
    volumes: VolumeHandling = VolumeHandling.IGNORE
    origin: Origin | None = None
    """The origin of lesion coordinates. If set, a mini-MIAS directory is read as lesion crops."""
    lesion: Sequence[float] | None = None
    """The x, y and radius in pixels of a lesion in the source's only image."""
    group_bags: bool = False
    """Whether every case is a bag, as multiple-instance pooling requires."""
    default_bag_column: str = ""
    """The value of `data.bag_column` in training, used if `DataOptions.bag_column` is empty."""
    bag_names: Sequence[object] | None = None
    """The bag of each instance, which overrides the bags that the source defines."""
    clinical_columns: tuple[str, ...] = ()
    """The names of the covariates that the model requires."""
    clinical_values: CovariateInput | None = None
    """Covariate values that override the values in the source's tables."""
    require_patients: bool = False
    """Whether to determine each instance's patient id, raising `InputError` for an unknown id."""


def list_source_paths(source: Any) -> list[Path]:
    """Return the paths in `source`, which is a single item or a list or tuple of items."""
    items = source if isinstance(source, list | tuple) else [source]
    return [Path(item) for item in items if isinstance(item, str | os.PathLike)]


def list_source_tables(source: Any) -> list[Path | pd.DataFrame]:
    """Return `[source]` for a data frame, or else the paths of the table files in `source`."""
    if isinstance(source, pd.DataFrame):
        return [source]
    return [path for path in list_source_paths(source) if is_table_file(path)]


def get_table_root(table: Path | pd.DataFrame) -> Path:
    """Return the directory to which the paths in `table` are relative."""
    return table.parent if isinstance(table, Path) else Path()
