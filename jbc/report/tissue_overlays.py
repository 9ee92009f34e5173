"""Save the tissue mask of each tiled image of a run, for visual inspection."""

from contextlib import suppress
from pathlib import Path

from jbc.config.schema import Config
from jbc.data.dataset import Dataset
from jbc.encoders.registry import build_tiler
from jbc.errors import InputError
from jbc.io.lesions import get_frame
from jbc.report.coarse_maps import draw_coarse_tissue
from jbc.report.output_images import build_output_names
from jbc.report.tile_images import draw_tissue_mask
from jbc.report.withholding import should_withhold_image
from jbc.runtime.progress import track_progress
from jbc.runtime.threads import map_in_threads

TISSUE_DIRECTORY = "tissue"


def save_tissue_overlays(run_directory: Path, dataset: Dataset, config: Config) -> None:
    """Save the tissue mask of each image of `dataset` in `run_directory`, if `config` tiles.

    A withheld image gets only a coarse map.
    """
    if not config.tiles.on:
        return
    instances, directory = dataset.unbagged, run_directory / TISSUE_DIRECTORY
    tiler, sources = build_tiler(config.encoder_options), instances.image_refs
    names = build_output_names(
        [Path(path) for path in instances.cases["path"]],
        [get_frame(source).number for source in sources],
    )

    def save_overlay(row: int) -> None:
        is_withheld = should_withhold_image(sources[row], config.data)
        # An image that has changed since it was scored must not abort the run.
        with suppress(InputError), tiler.open(sources[row]) as tiling:
            directory.mkdir(exist_ok=True)
            image = draw_coarse_tissue(tiling) if is_withheld else draw_tissue_mask(tiling)
            image.save((directory / names[row]).with_suffix(".jpg"))

    tasks = map_in_threads(save_overlay, range(len(sources)))
    for _ in track_progress(tasks, "Drawing tissue masks", len(sources)):
        pass
