"""The command `jbc search`."""

from typing import Any

import click

import jbc
from jbc.cli.cluster import join_cluster
from jbc.cli.config_flags import build_config
from jbc.cli.options import config_options, run_options


@click.command()
@click.argument("data", required=False)
@click.option(
    "--optimizer",
    default="agwoa",
    metavar="NAME",
    help="agwoa (the default), gwo, woa, pso, ga, krill, abo, hkh-abo, random or grid.",
)
@click.option(
    "--target",
    type=click.Choice(["views", "features", "hyperparameters"], case_sensitive=False),
    help="The search space. Default: views for images, features for a table or a trained trunk, "
    "and hyperparameters for tiled images or grid search.",
)
@config_options
@run_options
def search(
    data: str | None, optimizer: str, target: Any, out: str | None, resume: bool, **options: Any
) -> None:
    """Optimise the encoders (views), features or hyperparameters.

    DATA has the same forms as for train, and defaults to the Wisconsin table. The test patients
    are held out from the search. Pass the resulting config.toml to train --config.
    """
    is_leader = join_cluster()
    config = build_config(**options)
    results = jbc.search(data, config, optimizer=optimizer, target=target, out=out, resume=resume)
    if is_leader:
        click.echo(results.summary())
