"""`jbc features`: tabulate the named features of a data set's images."""

from pathlib import Path

import pandas as pd

from jbc.config.image_resolution import choose_input_size
from jbc.config.resolution import load_and_summarise
from jbc.config.schema import Config, load_config
from jbc.config.tile_resolution import disable_tiling
from jbc.data.bags import BAG, SLIDE
from jbc.data.dataset import Dataset
from jbc.data.pseudonyms import compute_exported_patients
from jbc.encoders.feature_set import FEATURES
from jbc.encoders.registry import build_extractor, get_feature_columns
from jbc.errors import InputError
from jbc.splitting.partition import add_surrogate_patients


def extract_features(data: str | Path, config: Config | str | Path = "fs-resnet") -> pd.DataFrame:
    """Compute the named, radiomics-style features of each image, without tiling.

    Args:
        data: A directory or a manifest of images. Labels are optional.
        config: A preset's name, the path of a TOML file, or a `Config`. Its `features.families`
            selects the features.

    Returns:
        The table that `jbc features` writes, with one row per image: its identifiers and label,
        and then its features. Training on the table gives the same splits as on the images.

    Example:
        >>> import jbc
        >>> config = jbc.load_config().with_values({"features.families": ["glcm"]})
        >>> table = jbc.extract_features("slides/", config)  # doctest: +SKIP
        >>> table.to_csv("features.csv", index=False)  # doctest: +SKIP
    """
    config = disable_tiling(load_config(config))
    dataset, summary = load_and_summarise(data, config, labelled=False)
    if summary.images is None:
        raise InputError(
            f"{data} is already a table of features. Pass a directory or a manifest of images.",
            code="images_required",
        )
    if not config.features.families:
        raise InputError(
            "features.families is empty, so there are no features to write. Select a family, as "
            "in --set features.families=glcm.",
            code="no_feature_families",
        )
    size = choose_input_size(config, summary.images)
    config = config.with_values({"network.trunk": "none", "preprocess.size": size})
    extractor = build_extractor(config.encoder_options).select_encoders([FEATURES])
    instances = dataset.unbagged
    values = extractor(instances.image_refs, instances.fingerprints)[FEATURES]
    table = pd.DataFrame(values, columns=get_feature_columns(config.encoder_options))
    return describe_cases(dataset, config).join(table)


def describe_cases(dataset: Dataset, config: Config, *extra_columns: str) -> pd.DataFrame:
    """Return the identifier and label columns of an exported table, with one row per instance.

    Training on a table with these columns reproduces the bags and splits of `dataset`. Each of
    `extra_columns` is appended if `dataset` has it.
    """
    instances = add_surrogate_patients(dataset, config.data, config.split.fold_count).unbagged
    columns = ["id", "path", SLIDE, "patient", "split_group", "site", "label"]
    # Only BreaKHis has subtypes, and its predefined split is never used.
    if not instances.has_column("subtype"):
        columns.append("part")
    cases = instances.cases.rename(columns={BAG: SLIDE})
    cases = cases.assign(patient=compute_exported_patients(cases), split_group=cases["patient"])
    return cases.filter([*columns, *extra_columns])
