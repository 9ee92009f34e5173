"""Write the output of `jbc embed`: one table of embeddings, or one HDF5 file per bag."""

import io
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from jbc.config.resolved import ResolvedConfig
from jbc.config.schema import Config
from jbc.data.clinical.training import get_covariates
from jbc.data.csv.parsing import write_csv
from jbc.data.dataset import FINDINGS, Dataset
from jbc.data.vectors import ARCHIVE_SUFFIXES, pack_vectors
from jbc.data.vectors.provenance import ENCODER, JBC_ENCODER_PREFIX, FeatureProvenance
from jbc.data.vectors.slides import SlideVectors, pack_slide_vectors
from jbc.errors import InputError
from jbc.report.output_images import build_output_names
from jbc.runtime.locations import write_atomically

log = logging.getLogger(__name__)
_MANIFEST_FILE = "bags.csv"
_ENCODER_TABLES = {"preprocess", "network", "views", "robust"}
"""The config tables that define the encoders, and are stored in an .npz or .h5 table file."""


def validate_output_path(out: str | Path) -> Path:
    """Return `out` as a path. Raise `InputError` if `out` exists, or has an unsupported suffix.

    A missing parent directory also raises `InputError`.
    """
    path = Path(out).expanduser()
    if path.suffix.lower() not in (*ARCHIVE_SUFFIXES, ".csv", ""):
        raise InputError(
            f"--out {path} has the unsupported suffix {path.suffix}. Use .npz, .h5 or .csv, or a "
            "directory name without a suffix.",
            code="unsupported_output_format",
        )
    if path.exists():
        raise InputError(
            f"--out {path} already exists. Choose another name, or delete the existing output.",
            code="output_exists",
        )
    if not path.parent.is_dir():
        raise InputError(
            f"The directory {path.parent} does not exist. Create the directory, or choose another "
            "--out.",
            code="output_directory_not_found",
        )
    return path


def build_provenance(column_prefixes: Iterable[str], config: ResolvedConfig) -> FeatureProvenance:
    """Return the attributes that identify the encoder and the tile scale in a bag's file."""
    return {ENCODER: JBC_ENCODER_PREFIX + "-".join(column_prefixes), **_get_tile_scale(config)}


def write_embedding_table(
    path: Path, cases: pd.DataFrame, embeddings: pd.DataFrame, config: ResolvedConfig
) -> None:
    """Write `cases` and their `embeddings` to `path`, whose suffix selects the format."""
    if path.suffix.lower() == ".csv":
        # In a CSV file, any other numeric column would be read as a feature.
        cases = cases.drop(columns="magnification", errors="ignore")
        # A finding of -1 means unknown, and is written as an empty value.
        findings = cases.filter(FINDINGS).astype(str).replace("-1", "")
        content = _encode_csv(cases.assign(**findings).join(embeddings))
    else:
        # The column names identify the encoder, so the attributes need only the tile scale.
        config_text = config.to_toml(exclude=set(Config.model_fields) - _ENCODER_TABLES)
        content = pack_vectors(cases, embeddings, config_text, path.suffix, _get_tile_scale(config))
    write_atomically(path, content)
    log.info("Wrote %d embeddings of %d columns to %s.", *embeddings.shape, path)


def write_bag_files(
    path: Path,
    bags: pd.DataFrame,
    slides: Iterator[SlideVectors],
    dataset: Dataset,
    config: ResolvedConfig,
) -> pd.DataFrame:
    """Write each of `slides` to the new directory `path`, and return the manifest written there.

    `bags` describes the cases of `dataset`. If `path` has a suffix, the only slide is written to
    the file `path`, and `bags` is returned.
    """
    # A bag's id is not a file name, so the text after its last dot must be kept.
    suffix = ".h5" if dataset.is_grouped else ""
    sources = [Path(bag_id + suffix) for bag_id in bags["id"]]
    stems = [Path(name).stem for name in build_output_names(sources, [0] * len(sources))]
    if path.suffix:
        write_atomically(path, pack_slide_vectors(next(slides), stems[0]))
        return bags
    manifest = bags.drop(columns="id").assign(path=[f"{stem}.h5" for stem in stems])
    covariates = get_covariates(dataset, config.data.clinical_columns).set_axis(manifest.index)
    manifest = manifest.join(covariates.drop(columns=manifest.columns, errors="ignore"))
    path.mkdir()
    for stem, slide in zip(stems, slides, strict=True):
        write_atomically(path / f"{stem}.h5", pack_slide_vectors(slide, stem))
    write_atomically(path / _MANIFEST_FILE, _encode_csv(manifest))
    log.info("Wrote %d embedding files and their manifest, %s.", len(stems), path / _MANIFEST_FILE)
    return manifest


def _get_tile_scale(config: ResolvedConfig) -> FeatureProvenance:
    """Return the tile size attributes of the output files, or {} if the images are not tiled.

    The size is in pixels, and also in microns if `tiles.kind` is "tissue".
    """
    tiles = config.tiles
    scale_by_kind: dict[str, FeatureProvenance] = {
        "tissue": {"tile_size_px": tiles.side, "tile_size_um": tiles.side * tiles.mpp},
        "scan": {"tile_size_px": tiles.side},
    }
    return scale_by_kind.get(tiles.kind, {})


def _encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as UTF-8 CSV, with undecodable bytes in file names escaped."""
    buffer = io.StringIO()
    write_csv(table, buffer)
    return buffer.getvalue().encode(errors="backslashreplace")
