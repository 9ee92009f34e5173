"""`jbc predict --heatmaps`: draw heatmaps of new images in the forward pass that scores them."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jbc.attribution.heatmap_type import HeatmapType, get_heatmap_type
from jbc.attribution.heatmaps import require_heatmap_support, select_class_pairs
from jbc.attribution.instance_model import to_instance_model
from jbc.attribution.top_tiles import rank_tiles
from jbc.data.dataset import Dataset
from jbc.encoders.feature_set import FeatureSet
from jbc.io.images import open_image
from jbc.io.lesions import Origin, get_frame
from jbc.model.model import Model
from jbc.model.scores import Scores
from jbc.report.heatmaps import build_colour_key, draw_heatmap, get_class_colours
from jbc.report.output_images import build_output_names, require_unused_paths, save_png
from jbc.report.overlay import add_legend
from jbc.report.tile_map import build_tile_map
from jbc.runtime.threads import map_in_threads

log = logging.getLogger(__name__)


def write_heat_maps(model: Model, cases: Any, out: str | Path, **options: Any) -> list[Path]:
    """Write a heatmap, NAME.png, for each readable image, as `jbc predict --heatmaps` does.

    A tiled image also gets NAME.top.png (its highest-scoring tiles), NAME.tissue.png and
    NAME.geojson. No file is overwritten.

    Args:
        model: A model of images, from `jbc.load`.
        cases: The images, in any form that `Model.predict` accepts.
        out: The output directory.
        **options: Other arguments of `Model.predict`. By default, unreadable files are skipped.

    Returns:
        The paths of the heatmaps, in input order.

    Example:
        >>> import jbc
        >>> model = jbc.load("runs/example")  # doctest: +SKIP
        >>> jbc.write_heat_maps(model, "new/a.png", "maps")  # doctest: +SKIP
        [PosixPath('maps/a.png')]
    """
    options = {"on_unreadable": lambda _error: None} | options
    _, paths = predict_with_heatmaps(model, cases, out, **options)
    return paths


def predict_with_heatmaps(
    model: Model,
    cases: Any,
    out: str | Path,
    *,
    fold: int | None = None,
    lesion: Sequence[float] | None = None,
    origin: Origin | None = None,
    path: str = "",
    **options: Any,
) -> tuple[pd.DataFrame, list[Path]]:
    """Return the table of `model.predict`, and the paths of the heatmaps written to `out`."""
    selection: dict[str, Any] = {"fold": fold, "lesion": lesion, "origin": origin, "path": path}
    heatmap_type = get_heatmap_type(model)
    if heatmap_type is HeatmapType.NONE:
        require_heatmap_support(model)
    if heatmap_type is HeatmapType.INSTANCE_GRID:
        table = model.predict(cases, **selection, **options)
        # `predict` has reported any unreadable files, so `on_unreadable` is not passed again.
        paths = write_heat_maps(
            to_instance_model(model), cases, out, columns=options.get("columns"), **selection
        )
        return table, paths

    writer_type = _TileHeatmapWriter if heatmap_type is HeatmapType.TILE else _GridHeatmapWriter
    images = model.list_images(cases, lesion, origin, path)
    writer = writer_type(model, fold, images, Path(out).expanduser())
    options["on_scored"] = writer.write_chunk
    table = writer.model.predict(cases, **selection, **options)
    legend = ", ".join(f"{colour} is evidence for {name}" for colour, name in writer.list_colours())
    log.info("In the heatmaps, %s.", legend)
    return table, writer.written_paths


class _HeatmapWriter(ABC):
    """Writes the heatmaps of `images` to `directory`, as each chunk is scored.

    The constructor raises `InputError` if any output file exists.
    """

    def __init__(self, model: Model, fold: int | None, images: Dataset, directory: Path) -> None:
        self.model = self._prepare_model(model)
        self.written_paths: list[Path] = []
        self._fold, self._sources, self._directory = fold, images.image_refs, directory
        # An image in memory has no path. Its id may end in "#" and a frame or lesion number.
        files = [Path(row.path or row.id.partition("#")[0]) for row in images.cases.itertuples()]
        self._names = build_output_names(files, [get_frame(ref).number for ref in self._sources])
        file_names = [file for name in self._names for file in self._list_file_names(name)]
        require_unused_paths(directory, file_names)

    @abstractmethod
    def write_chunk(self, rows: Sequence[int], features: FeatureSet, scores: Scores) -> None:
        """Write the heatmaps of the images `rows`, whose cases have `features` and `scores`."""

    @abstractmethod
    def list_colours(self) -> list[tuple[str, str]]:
        """Return the name of each heatmap colour, and the class that the colour represents."""

    def _prepare_model(self, model: Model) -> Model:
        """Return the variant of `model` that outputs the features that `write_chunk` reads."""
        return model

    def _list_file_names(self, name: str) -> list[str]:
        """Return all output file names for the image whose heatmap file is `name`."""
        return [name]


class _GridHeatmapWriter(_HeatmapWriter):
    """Writes heatmaps of the trunks' feature grids."""

    def write_chunk(self, rows: Sequence[int], features: FeatureSet, scores: Scores) -> None:
        pairs = select_class_pairs(scores)

        def write_heatmap(index: int) -> Path:
            row, image_features = rows[index], features.take(np.array([index]))
            image, path = open_image(self._sources[row]), self._directory / self._names[row]
            save_png(
                draw_heatmap(self.model, image_features, image, pairs[index], self._fold), path
            )
            return path

        self.written_paths.extend(map_in_threads(write_heatmap, range(len(rows))))

    def list_colours(self) -> list[tuple[str, str]]:
        return list(zip(get_class_colours(self.model), self.model.classes, strict=True))

    def _prepare_model(self, model: Model) -> Model:
        return model.grid_model


class _TileHeatmapWriter(_HeatmapWriter):
    """Writes each image's heatmap of tiles, its top tiles, its tissue mask and its GeoJSON."""

    def write_chunk(self, rows: Sequence[int], features: FeatureSet, scores: Scores) -> None:
        tiles_by_image = [
            bag.select_image(image_index)
            for bag in rank_tiles(self.model, features, self._fold)
            for image_index in np.unique(bag.image_indices)
        ]

        def write_files(index: int) -> Path:
            row = rows[index]
            tile_map = build_tile_map(self.model, self._sources[row], tiles_by_image[index])
            heatmap_path, top_tiles_path, mask_path, geojson_path = (
                self._directory / name for name in self._list_file_names(self._names[row])
            )
            save_png(add_legend(tile_map.heatmap, build_colour_key(self.model)), heatmap_path)
            save_png(tile_map.top_tiles, top_tiles_path)
            save_png(tile_map.mask, mask_path)
            with geojson_path.open("x", encoding="utf-8") as file:
                json.dump(tile_map.geojson, file)
            return heatmap_path

        self.written_paths.extend(map_in_threads(write_files, range(len(rows))))

    def list_colours(self) -> list[tuple[str, str]]:
        return list(zip(("blue", "red"), build_colour_key(self.model), strict=True))

    def _list_file_names(self, name: str) -> list[str]:
        # A dot as the separator avoids a clash with the heatmap of an image named NAME-top.
        stem = name.removesuffix(".png")
        return [name, f"{stem}.top.png", f"{stem}.tissue.png", f"{stem}.geojson"]
