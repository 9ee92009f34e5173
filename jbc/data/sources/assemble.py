"""Assemble a `Dataset` for an existing model, without decoding any image."""

from typing import Any

import pandas as pd

from jbc.data.bag_grouping import build_bags, require_consistent_bags
from jbc.data.bags import BAG
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.sources.bags import find_bag_names
from jbc.data.sources.covariates import add_covariates, resolve_covariates
from jbc.data.sources.features import read_feature_source
from jbc.data.sources.images import read_image_source
from jbc.data.sources.patients import find_patients
from jbc.data.sources.spec import InputSpec
from jbc.errors import InputError


def assemble_dataset(source: Any, options: DataOptions, spec: InputSpec) -> Dataset:
    """Return an unlabelled data set of `source`, with patients, covariates and bags per `spec`."""
    if spec.feature_columns is None:
        dataset = read_image_source(source, options, spec)
    else:
        dataset = read_feature_source(source, spec.feature_columns, options, spec)
    dataset = dataset.assign(label="", patient="")
    if spec.require_patients:
        dataset = dataset.assign(patient=find_patients(source, dataset, options, "--by patient"))
    if spec.group_bags:
        return _assemble_bags(source, dataset, options, spec)
    return add_covariates(dataset, resolve_covariates(source, dataset, options, spec))


def _assemble_bags(
    source: Any, instances: Dataset, options: DataOptions, spec: InputSpec
) -> Dataset:
    """Return `instances` grouped into bags, each with one patient and one value per covariate."""
    instances = instances.assign(**{BAG: _resolve_bag_names(source, instances, options, spec)})
    cases = instances.cases
    require_consistent_bags(cases[BAG], cases[["patient"]])
    covariates = resolve_covariates(source, instances, options, spec)
    require_consistent_bags(cases[BAG], covariates.set_axis(cases.index))
    return build_bags(add_covariates(instances, covariates))


def _resolve_bag_names(
    source: Any, dataset: Dataset, options: DataOptions, spec: InputSpec
) -> pd.Series:
    """Return each instance's bag name, from `spec.bag_names` if set, or else from `source`."""
    if spec.bag_names is None:
        return find_bag_names(source, dataset, options, spec.default_bag_column)
    if len(spec.bag_names) != len(dataset.cases):
        raise InputError(
            f"bag has {len(spec.bag_names)} names, but the source has {len(dataset.cases)} "
            "instances. Pass one name for each image or row.",
            code="bag_count_mismatch",
        )
    return pd.Series([str(name) for name in spec.bag_names], dataset.cases.index)
