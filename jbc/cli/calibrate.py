"""The command `jbc calibrate`."""

from typing import Any

import click

import jbc
from jbc.cli.config_flags import build_external_data_keywords
from jbc.cli.options import external_data_options


@click.command()
@external_data_options
def calibrate(run: str, data: str, **flags: Any) -> None:
    """Recalibrate a run's model for a new site.

    DATA is a small labelled sample of images or rows from that site, in the same forms as for
    train. The new run has the same model, with the calibration, threshold and out-of-distribution
    detection adapted to the sample.
    """
    results = jbc.calibrate(run, data, **build_external_data_keywords(**flags))
    click.echo(results.summary())
