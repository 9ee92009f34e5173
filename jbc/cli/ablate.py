"""The command `jbc ablate`."""

from typing import Any

import click

import jbc
from jbc.cli.cluster import join_cluster
from jbc.cli.compare import print_comparison
from jbc.cli.config_flags import build_config
from jbc.cli.options import config_options, run_options

_DEFAULT_FOLD_COUNT = 5


@click.command()
@click.argument("data", required=False)
@click.option(
    "--variants",
    default="resnet,whole,nuclei,blind,masks,blend,fuzzy,agwoa,fs-resnet,cnn-pso,resnet-ga",
    show_default=True,
    metavar="A,B",
    help="The variants to train. The first is the reference.",
)
@click.option("--outside", metavar="DATA", help="Also validate each variant on this external data.")
@config_options
@click.option(
    "--folds",
    metavar="K|site",
    help="K-fold or leave-one-site-out cross-validation. "
    f"Default: split.folds, or else {_DEFAULT_FOLD_COUNT} folds.",
)
@run_options
def ablate(
    data: str | None,
    variants: str,
    outside: str | None,
    out: str | None,
    resume: bool,
    **options: Any,
) -> None:
    """Run an ablation study of FS-ResNet's components.

    DATA has the same forms as for train. All variants use the same splits, and each variant is
    saved in a separate directory.
    """
    is_leader = join_cluster()
    config = build_config(**options)
    if options["folds"] is None and config.split.folds == 1:
        config = config.with_values({"split.folds": _DEFAULT_FOLD_COUNT})
    names = [name.strip().casefold() for name in variants.split(",")]
    table = jbc.ablate(data, config, variants=names, outside=outside, out=out, resume=resume)
    if is_leader:
        print_comparison(table)
