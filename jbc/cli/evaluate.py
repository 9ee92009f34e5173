"""The command `jbc evaluate`."""

from typing import Any

import click

import jbc
from jbc.cli.config_flags import build_external_data_keywords
from jbc.cli.options import external_data_options


def _parse_noise_levels(_: click.Context, __: click.Parameter, value: str) -> tuple[float, ...]:
    """Parse `value` as comma-separated numbers, or as "none" for an empty tuple."""
    if value.casefold() == "none":
        return ()
    try:
        return tuple(float(level) for level in value.split(","))
    except ValueError:
        raise click.BadParameter(
            f"expected comma-separated numbers or none, not '{value}'."
        ) from None


@click.command()
@external_data_options
@click.option(
    "--noise",
    default="0.02,0.05,0.1,0.2",
    callback=_parse_noise_levels,
    metavar="A,B|none",
    help="The levels of added noise for the report's robustness curve. Default: 0.02 to 0.2.",
)
def evaluate(run: str, data: str, noise: tuple[float, ...], **flags: Any) -> None:
    """Validate a run's model on external data.

    DATA has the same forms as for train. Patients who were used to develop the model are excluded.
    """
    results = jbc.evaluate(run, data, noise=noise, **build_external_data_keywords(**flags))
    click.echo(results.summary())
