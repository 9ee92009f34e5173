"""The command `jbc compare`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import jbc
from jbc.cli.table_output import validate_output_file, write_table

if TYPE_CHECKING:
    import pandas as pd

_COMPARISON_LEGEND = (
    "low and high bound a 95% confidence interval from a patient-level bootstrap.\n"
    "Report p_corrected, or p_holm when comparing several runs. p_paper ignores the\n"
    "overlap between folds. All three p-values require --folds."
)


def print_comparison(table: "pd.DataFrame") -> None:
    """Print the rows of `table` for each pair of runs, followed by a legend of the columns."""
    for (run, reference), rows in table.groupby(["run", "against"], sort=False):
        text = rows.drop(columns=["run", "against"]).to_string(
            index=False, na_rep="-", float_format="{:.3f}".format
        )
        click.echo(f"{run} against {reference}\n{text}\n")
    click.echo(_COMPARISON_LEGEND)


@click.command()
@click.argument("runs", metavar="RUN RUN...", nargs=-1, required=True)
@click.option(
    "--out",
    metavar="FILE.csv",
    callback=validate_output_file,
    help="Also save the table in this new file.",
)
def compare(runs: tuple[str, ...], out: Path | None) -> None:
    """Test whether runs differ from a reference run.

    The first RUN is the reference. The tests are paired, so all runs must have the same split: the
    same DATA, --folds and --seed.
    """
    table = jbc.compare(runs)
    if out:
        write_table(table, out)
    print_comparison(table)
