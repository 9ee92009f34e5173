"""The command `jbc segment`."""

from typing import Any

import click

from jbc.cli.deferred_errors import defer_input_errors
from jbc.cli.options import mask_options, mpp_option
from jbc.cli.table_output import write_table


@click.command()
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option(
    "--out", metavar="DIR", required=True, help="The directory for predicted masks and overlays."
)
@click.option(
    "--method",
    metavar="NAME",
    help="For nuclei: nuclei (the default for colour images), saliency or spectral. "
    "For tumours: bright. With --run: learnt, or window (the default for a run that has no "
    "segmentation model).",
)
@click.option(
    "--run",
    metavar="RUN",
    help="Apply this run's segmentation model, or its classifier in a sliding window.",
)
@click.option(
    "--truth",
    metavar="DIR",
    help="A directory of ground-truth masks with the images' names, for computing Dice.",
)
@mask_options
@click.option(
    "--path", metavar="COLUMN|TEMPLATE", help="A table's column of image paths, or a template."
)
@mpp_option
@click.option(
    "--window", default=64, metavar="PIXELS", help="The size of the sliding window. Default: 64."
)
@click.option(
    "--stride", default=16, metavar="PIXELS", help="The stride of the sliding window. Default: 16."
)
def segment(paths: tuple[str, ...], out: str, **options: Any) -> None:
    """Segment nuclei or tumours in images.

    Each PATH is an image, a directory of images or a manifest. Ground-truth masks are read from a
    manifest's mask column, or from NAME_mask files in the images' directory. Unreadable images are
    reported, and the remaining images are segmented.
    """
    from jbc.commands.segment import segment as segment_images

    with defer_input_errors() as record_error:
        write_table(segment_images(paths, out, on_unreadable=record_error, **options))
