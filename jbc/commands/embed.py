"""`jbc embed`: compute the embeddings of a data set's images with a config's frozen trunks."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.commands.embedding_files import (
    build_provenance,
    validate_output_path,
    write_bag_files,
    write_embedding_table,
)
from jbc.commands.features import describe_cases
from jbc.config.resolution import load_and_summarise, resolve_config
from jbc.config.schema import Config, load_config
from jbc.data.bags import SLIDE
from jbc.data.csv.parsing import is_table_file
from jbc.data.dataset import FINDINGS
from jbc.data.load import DataSource
from jbc.data.vectors import is_archive
from jbc.data.vectors.limits import MAX_GIB
from jbc.data.vectors.slides import SlideVectors, is_hdf5
from jbc.encoders import Extractor
from jbc.encoders.feature_keys import FeatureKey
from jbc.encoders.feature_set import BOXES, MEMBERS, FeatureSet
from jbc.encoders.registry import build_extractor
from jbc.encoders.robust import POOLED, RobustEncoder, format_numbered_name, list_pooling_specs
from jbc.encoders.trunk_encoder import TrunkEncoder
from jbc.errors import InputError
from jbc.model.mil.sample import iterate_bags


def embed(
    data: str | Path, config: Config | str | Path = "fs-resnet", *, out: str | Path | None = None
) -> pd.DataFrame:
    """Compute the embedding of each image or tile, and optionally write it to a file.

    Training on the output gives the same splits as training on the images.

    Args:
        data: A directory, a manifest or a single image. Labels are optional.
        config: A preset's name, the path of a TOML file, or a `Config` with a frozen trunk.
        out: A new `.npz`, `.h5` or `.csv` file. A path without a suffix is a new directory, which
            receives one `.h5` file per slide or bag in Trident's layout, and `bags.csv`.

    Returns:
        One row per image or tile: its identifiers and label, and then its embedding. If `out` is a
        directory, or the `.h5` file of a single slide, there is instead one row per slide or bag,
        without the embeddings; for a directory this is the manifest `bags.csv`.

    Example:
        >>> import jbc
        >>> table = jbc.embed("slides/", out="slides.npz")  # doctest: +SKIP
        >>> results = jbc.train("slides.npz")  # doctest: +SKIP
    """
    config = load_config(config)
    path = None if out is None else validate_output_path(out)
    _require_frozen_trunk(config)
    dataset, summary = load_and_summarise(_wrap_single_image(data), config, labelled=False)
    if not dataset.has_images:
        raise InputError(
            f"{data} is already a table of features. Pass a directory or a manifest of images.",
            code="images_required",
        )
    config, trunks = resolve_config(config, summary)
    extractor = build_extractor(config.encoder_options, trunks)
    prefixes = _build_column_prefixes(extractor)
    extractor, names = extractor.select_encoders(prefixes), list(prefixes)
    is_tiled = extractor.tiler is not None

    is_single_slide = is_tiled and len(dataset.cases) == 1
    if path and (not path.suffix or (is_single_slide and is_hdf5(path))):
        features = FeatureSet.from_arrays(extractor(dataset.case_refs, dataset.fingerprints))
        provenance = build_provenance(prefixes.values(), config)
        slides = (
            SlideVectors(vectors, _get_boxes(features, row, len(vectors), is_tiled), provenance)
            for row, vectors in enumerate(iterate_bags(features, names))
        )
        bags = describe_cases(replace(dataset, members=None), config)
        return write_bag_files(path, bags, slides, dataset, config)

    instances = dataset.unbagged
    features = FeatureSet.from_arrays(extractor(instances.image_refs, instances.fingerprints))
    cases = describe_cases(dataset, config, "subtype", "magnification", *FINDINGS)
    if is_tiled:
        cases, features = _expand_to_tiles(cases, features, names)
    tables = [pd.DataFrame(features[name]).add_prefix(f"{prefixes[name]}_") for name in names]
    embeddings = pd.concat(tables, axis=1)
    if path:
        write_embedding_table(path, cases, embeddings, config)
    return cases.join(embeddings)


def _require_frozen_trunk(config: Config) -> None:
    """Raise `InputError` if `config` has no trunk, or only one that is fine-tuned."""
    fine_tuned_count = 1 if config.network.fine_tunes else 0
    if len(config.all_views) <= fine_tuned_count:
        raise InputError(
            "Embeddings require a frozen trunk, but the config has network.trunk="
            f"{config.network.trunk} and no other frozen encoder. Select a trunk with "
            "--set network.trunk=NAME --set network.frozen=true.",
            code="no_frozen_trunk",
        )


def _wrap_single_image(data: DataSource) -> DataSource:
    """Return a one-row manifest if `data` is an image or a slide, and otherwise `data`."""
    if isinstance(data, pd.DataFrame):
        return data
    path = Path(data)
    if path.is_file() and not is_table_file(path) and not is_archive(path):
        return pd.DataFrame({"path": [str(path)], "label": "unlabelled"})
    return data


def _build_column_prefixes(extractor: Extractor) -> dict[str, str]:
    """Return the column prefix of each embedding that `extractor` outputs, by feature name.

    A prefix is NAME_HASH, where NAME is view1, robust or, for the third embedding of the second
    robust encoder, robust2-3.
    """
    prefixes = {
        name: f"{name}_{_hash_encoder(encoder)}"
        for name, encoder in extractor.encoders
        if isinstance(encoder, TrunkEncoder)
    }
    pooled_output = FeatureKey.from_name(POOLED).output
    for name, encoder in extractor.encoders:
        if not isinstance(encoder, RobustEncoder):
            continue
        for index in range(len(list_pooling_specs(encoder.trunk_encoder))):
            key = FeatureKey(name, format_numbered_name(pooled_output, index))
            stem = f"{name}-{index + 1}" if index else name
            prefixes[key.name] = f"{stem}_{_hash_encoder(encoder.trunk_encoder)}"
    return prefixes


def _hash_encoder(encoder: TrunkEncoder) -> str:
    """Return a short hash of `encoder`, by which a model rejects another encoder's embeddings.

    The input size and the dtype are excluded, because they depend on the data and the machine.
    """
    preprocessing = encoder.prepare.model_dump(exclude={"size"})
    blocks = getattr(encoder.trunk.trunk, "grid_blocks", ())
    identity = encoder.trunk.hash, blocks, encoder.stages, encoder.pooling, encoder.flips
    return hashlib.sha256(repr((*identity, preprocessing)).encode()).hexdigest()[:6]


def _get_boxes(features: FeatureSet, row: int, instance_count: int, is_tiled: bool) -> np.ndarray:
    """Return the tile boxes [instances, 4] of the bag `row`.

    The boxes are NaN unless the bag consists of the tiles of a single image.
    """
    # The tiles of several images have no common coordinate system.
    if is_tiled and not features[MEMBERS][row]:
        return features.get_instances(BOXES).read(row)
    return np.full((instance_count, 4), np.nan)


def _expand_to_tiles(
    cases: pd.DataFrame, features: FeatureSet, names: list[str]
) -> tuple[pd.DataFrame, FeatureSet]:
    """Return `cases` and the features `names` with one row per tile. Each id ends in @X,Y."""
    tile_counts = features.sizes
    column_count = sum(features[name].shape[1] for name in names)
    if np.dtype(np.float32).itemsize * column_count * tile_counts.sum() > MAX_GIB * 2**30:
        raise InputError(
            f"The embeddings of {tile_counts.sum()} tiles exceed the limit of {MAX_GIB} GiB for "
            f"one file, at {column_count} float32 columns per tile. Set --out to a directory name, "
            "without a suffix.",
            code="embeddings_too_large",
        )
    cases = cases.assign(**{SLIDE: cases.get(SLIDE, cases["id"])})
    tiles = cases.loc[cases.index.repeat(tile_counts)].reset_index(drop=True)
    corners = np.concatenate([boxes[:, :2] for boxes in features.get_instances(BOXES)])
    tiles["id"] += [f"@{x:.0f},{y:.0f}" for x, y in corners]
    arrays = {name: np.concatenate(list(features.get_instances(name))) for name in names}
    return tiles, FeatureSet.from_arrays(arrays)
