"""The command `jbc embed`."""

from typing import Any

import click

import jbc
from jbc.cli.config_flags import build_config
from jbc.cli.options import config_options


@click.command()
@click.argument("data")
@click.option(
    "--out",
    required=True,
    metavar="FILE|DIR",
    help="A new .npz, .h5 or .csv file, or a directory for one .h5 file per slide.",
)
@config_options
def embed(data: str, out: str, **options: Any) -> None:
    """Write the embeddings of images from frozen trunks.

    DATA is a directory of images, with or without class directories, a manifest or one slide. The
    output is a valid input for train, evaluate and predict.
    """
    jbc.embed(data, build_config(**options), out=out)
