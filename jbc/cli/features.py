"""The command `jbc features`."""

from pathlib import Path
from typing import Any

import click

import jbc
from jbc.cli.config_flags import build_config
from jbc.cli.options import config_options
from jbc.cli.table_output import output_table_option, write_table


@click.command()
@click.argument("data")
@output_table_option
@config_options
def features(data: str, out: Path | None, **options: Any) -> None:
    """Write a table of the named features of images.

    DATA is a directory of images, with or without class directories, or a manifest. The features
    are radiomics-style measurements, such as texture contrast.
    """
    write_table(jbc.extract_features(data, build_config(**options)), out)
