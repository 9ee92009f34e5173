"""Write a command's table to standard output or to a new CSV file."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jbc.runtime.locations import write_atomically

if TYPE_CHECKING:
    import pandas as pd


def validate_output_file(_: click.Context, __: click.Parameter, value: str | None) -> Path | None:
    """Return `value` as a `Path`, after checking that the file is new and the directory exists."""
    if value is None:
        return None
    path = Path(value)
    if path.exists():
        raise click.BadParameter(
            f"{value} already exists. Choose another name, or delete the file."
        )
    if not path.parent.is_dir():
        raise click.BadParameter(f"the directory {path.parent} does not exist.")
    return path


output_table_option = click.option(
    "--out",
    metavar="FILE.csv",
    callback=validate_output_file,
    help="A new file for the table. Default: standard output.",
)


def write_table(table: "pd.DataFrame", output_path: Path | None = None) -> None:
    """Write `table` as CSV to `output_path`, or to standard output if `output_path` is None."""
    from jbc.data.csv.parsing import write_csv

    buffer = io.StringIO()
    write_csv(table, buffer)
    content = buffer.getvalue().encode(errors="backslashreplace")
    if output_path is None:
        click.echo(content, nl=False)
    else:
        write_atomically(output_path, content)
