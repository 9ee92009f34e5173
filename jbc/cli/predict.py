"""The command `jbc predict`."""

import re
from pathlib import Path
from typing import Any

import click

import jbc
from jbc.cli.deferred_errors import defer_input_errors
from jbc.cli.options import layout_options, mpp_option, prevalence_option
from jbc.cli.table_output import output_table_option, write_table

# A comma is a separator only before the next NAME=, so that size=2,5 keeps its decimal comma.
_ASSIGNMENT_SEPARATOR = re.compile(r",(?=[^,=]+=)")
_LAYOUT_KEYWORDS = ("pattern", "path", "patient", "bag")


def _parse_lesion(
    _: click.Context, __: click.Parameter, value: str | None
) -> tuple[float, ...] | None:
    """Parse `value` as the x, y and radius of a lesion."""
    if value is None:
        return None
    try:
        x, y, radius = map(float, value.split(","))
    except ValueError:
        raise click.BadParameter(
            f"expected three numbers, such as 535,425,60, not '{value}'."
        ) from None
    return x, y, radius


def _parse_covariates(
    _: click.Context, __: click.Parameter, arguments: tuple[str, ...]
) -> dict[str, str]:
    """Parse `arguments`, each of which has one or more NAME=VALUE pairs, into a dictionary."""
    covariates = {}
    for argument in arguments:
        for assignment in _ASSIGNMENT_SEPARATOR.split(argument):
            name, separator, value = assignment.partition("=")
            if not separator:
                raise click.BadParameter(
                    f"expected NAME=VALUE, as in age=54,density=c, not '{assignment}'. "
                    "A manifest's covariates are read without this option."
                )
            covariates[name] = value
    return covariates


@click.command()
@click.argument("run")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@output_table_option
@click.option(
    "--heatmaps", metavar="DIR", help="Save each image's heatmap in this directory, as NAME.png."
)
@click.option(
    "--fold",
    type=int,
    metavar="K",
    help="Use only the model of fold K. Default: the ensemble of all folds.",
)
@click.option(
    "--lesion",
    metavar="X,Y,RADIUS",
    callback=_parse_lesion,
    help="The centre and radius in pixels of the lesion to score in a single image.",
)
@click.option(
    "--origin",
    type=click.Choice(["top-left", "bottom-left"]),
    help="The origin of the coordinates X,Y. Default: the training data's origin.",
)
@click.option(
    "--by",
    type=click.Choice(["case", "patient", "instance"]),
    default="case",
    help="Write one row per case (the default), patient, or instance of a bag.",
)
@click.option(
    "--with",
    "columns",
    multiple=True,
    metavar="NAME=VALUE,...",
    callback=_parse_covariates,
    help="Clinical covariates that apply to all inputs, for use without a manifest.",
)
@layout_options
@mpp_option
@prevalence_option
def predict(
    run: str,
    paths: tuple[str, ...],
    out: Path | None,
    heatmaps: str | None,
    prevalence: float | None,
    mpp: float | None,
    laterality: str | None,
    **options: Any,
) -> None:
    """Score new images or rows with a run's model.

    Each PATH is an image, a directory of images or a manifest. For a model trained on a table, PATH
    is a CSV file with the same feature columns. Unreadable images are reported, and the remaining
    images are scored. A model trained on lesions accepts lesion crops, a whole image with --lesion,
    or a manifest with the columns x,y,radius.
    """
    # `Model.predict` represents an unset layout option as "", and click as None.
    options |= {name: options[name] or "" for name in _LAYOUT_KEYWORDS}
    with defer_input_errors() as record_error:
        model = jbc.load(run, prevalence=prevalence, mpp=mpp)
        if laterality:
            from jbc.data.csv.laterality import require_laterality_column

            require_laterality_column(map(Path, paths), laterality)
            model = model.use_laterality_column(laterality)
        options["on_unreadable"] = record_error
        if heatmaps:
            from jbc.commands.heatmaps import predict_with_heatmaps

            table, _ = predict_with_heatmaps(model, paths, heatmaps, **options)
        else:
            table = model.predict(paths, **options)
        write_table(table, out)
