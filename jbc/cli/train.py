"""The command `jbc train`."""

import shlex
import shutil
import sys
from typing import TYPE_CHECKING, Any

import click

import jbc
from jbc.cli.cluster import join_cluster
from jbc.cli.config_flags import build_config
from jbc.cli.options import config_options, run_options

if TYPE_CHECKING:
    from jbc.runs.results import Results


@click.command()
@click.argument("data", required=False)
@config_options
@click.option(
    "--folds",
    metavar="K|site",
    help="K-fold or leave-one-site-out cross-validation. Default: a 60/20/20 split.",
)
@click.option(
    "--repeats",
    type=int,
    metavar="R",
    help="Repeat the validation with R different splits of the patients.",
)
@run_options
def train(data: str | None, out: str | None, resume: bool, **options: Any) -> None:
    """Train a model and test it on held-out patients.

    DATA is a BreaKHis directory, a directory with one subdirectory per class, a CSV manifest
    (path,label,patient), a CSV table of features, or tfds:NAME. It defaults to synthetic images.
    """
    is_leader = join_cluster()
    results = jbc.train(data, build_config(**options), out=out, resume=resume)
    if is_leader:
        click.echo(results.summary())
        click.echo(_format_demo_hint(results) if data is None else _format_usage_hint(results))


def _format_demo_hint(results: "Results") -> str:
    """Return the instructions that follow a run on built-in data."""
    lines = []
    heatmap_path = results.folder / "figures/success-1-heat.jpg"
    if heatmap_path.exists():
        lines.append(f"Heatmap of a correctly detected tumour: {heatmap_path}")
    lines.append("Next, train on your own images, arranged as DIRECTORY/CLASS/PATIENT/IMAGE:")
    lines.append(f"  {_find_program()} train DIRECTORY --folds 5")
    return "\n".join(lines)


def _format_usage_hint(results: "Results") -> str:
    """Return the command that applies the model of `results` to new data."""
    program, run = _find_program(), shlex.quote(str(results.folder))
    if results.config.data.task == "masks":
        return f"Next, segment new images:\n  {program} segment NEW --run {run}"
    return f"Next, score new {results.noun}s:\n  {program} predict {run} NEW"


def _find_program() -> str:
    """Return the shell command for jbc, which is not on PATH under `make demo`."""
    return "jbc" if shutil.which("jbc") else shlex.join([sys.executable, "-m", "jbc"])
