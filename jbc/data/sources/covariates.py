"""Determine the clinical covariates of each instance from arguments or a source's tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jbc.data.clinical.inputs import normalize_covariate_input
from jbc.data.clinical.values import COVARIATE_PREFIX, build_missing_columns_error
from jbc.data.csv.parsing import normalize_column_name
from jbc.data.csv.unlabelled import read_covariate_columns
from jbc.data.dataset import DataOptions, Dataset, InstanceType
from jbc.data.sources.spec import InputSpec, list_source_tables


def resolve_covariates(
    source: Any, dataset: Dataset, options: DataOptions, spec: InputSpec
) -> pd.DataFrame:
    """Return the normalised `spec.clinical_columns` of each case of `dataset`, indexed by id.

    Columns that `spec.clinical_values` lacks are read from the tables in `source`.
    """
    cases, names = dataset.cases, spec.clinical_columns
    covariates = normalize_covariate_input(names, spec.clinical_values, list(cases["id"]))
    missing_names = [name for name in names if name not in covariates]
    if not missing_names:
        return covariates
    tables = list_source_tables(source)
    if not tables:
        raise build_missing_columns_error(missing_names)
    path_template = None if dataset.instance_type is InstanceType.ROW else options.path
    values = pd.concat(
        read_covariate_columns(table, missing_names, path_template, options.laterality_column)
        for table in tables
    )
    if path_template is not None:
        rows = _match_manifest_rows(cases, values.index)
    elif len(values) == len(cases):
        rows = np.arange(len(cases))
    else:
        raise build_missing_columns_error(missing_names)
    if (rows < 0).any():
        raise build_missing_columns_error(missing_names)
    return covariates.assign(**{name: values[name].to_numpy()[rows] for name in missing_names})


def add_covariates(dataset: Dataset, covariates: pd.DataFrame) -> Dataset:
    """Return `dataset` with `covariates` (one row per case) as columns with `COVARIATE_PREFIX`."""
    columns = {
        COVARIATE_PREFIX + normalize_column_name(name): values.to_numpy()
        for name, values in covariates.items()
    }
    return dataset.assign(**columns)


def _match_manifest_rows(cases: pd.DataFrame, manifest_ids: Sequence[str]) -> np.ndarray:
    """Return each case's index in `manifest_ids`, or -1. The frames of a file share one row."""
    row_by_id = {name: row for row, name in enumerate(manifest_ids)}
    ids_without_frames = cases["id"].str.replace(r"#\d+(?=@|$)", "", regex=True)
    rows = [
        row_by_id.get(case_id, row_by_id.get(str(Path(path)), -1))
        for case_id, path in zip(ids_without_frames, cases["path"], strict=True)
    ]
    return np.array(rows)
