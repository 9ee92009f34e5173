"""Click options that several commands share, as decorators."""

from collections.abc import Callable
from typing import TypeAlias

import click

CommandFunction: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[CommandFunction], CommandFunction]


def _combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that applies `decorators` as if stacked from top to bottom."""

    def apply_decorators(command: CommandFunction) -> CommandFunction:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


layout_options = _combine_decorators(
    click.option(
        "--pattern",
        metavar="PATTERN",
        help="The fields of each image's path, such as '{label}/*/{patient}/*'.",
    ),
    click.option(
        "--path",
        metavar="COLUMN|TEMPLATE",
        help="A table's column of image paths, or a template such as 'images/{id}.png'.",
    ),
    click.option(
        "--patient",
        metavar="COLUMN|none",
        help="A table's column of patient ids. none treats each row as a separate patient.",
    ),
    click.option(
        "--bag",
        metavar="COLUMN|folder|patient|none",
        help="The key that groups images into a bag, which receives one score. "
        "Default: a column named slide.",
    ),
    click.option(
        "--laterality",
        metavar="COLUMN|none",
        help="A table's column of each label's laterality (L, R or B). Default: detected.",
    ),
)
mpp_option = click.option(
    "--mpp",
    type=float,
    metavar="X",
    help="Microns per pixel of slides that declare no scale. Default: estimated from the nuclei.",
)
mask_options = _combine_decorators(
    click.option(
        "--mask",
        metavar="COLUMN|TEMPLATE",
        help="The location of the ground-truth masks: a table's column, a template such as "
        "'masks/{stem}.png', a directory, or none.",
    ),
    click.option(
        "--mask-value",
        "mask_values",
        metavar="N[,N]",
        help="The foreground values of a mask, or colours such as '#ff0000'.",
    ),
)
data_options = _combine_decorators(
    click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="KEY=VALUE",
        help="Override one config value, such as training.epochs=5. May be repeated.",
    ),
    layout_options,
    mpp_option,
    mask_options,
    click.option("--label", metavar="COLUMN", help="A table's column of labels."),
    click.option("--site", metavar="COLUMN", help="A table's column of hospitals or scanners."),
    click.option(
        "--with",
        "with_columns",
        metavar="A,B",
        help="A table's clinical covariates to use as additional predictors.",
    ),
    click.option(
        "--by", "by_columns", metavar="A,B", help="Also stratify the results by these columns."
    ),
    click.option("--classes", metavar="A,B", help="Include only these classes."),
    click.option(
        "--magnification", metavar="40,100", help="Include only these BreaKHis magnifications."
    ),
    click.option("--subtypes", is_flag=True, help="Use BreaKHis's eight subtypes as the classes."),
    click.option(
        "--skip-unreadable",
        is_flag=True,
        default=None,
        help="Exclude unreadable images, and list the excluded files in the run's notes.",
    ),
)
config_options = _combine_decorators(
    click.option(
        "--config",
        default="fs-resnet",
        metavar="PRESET|FILE",
        help="fs-resnet (the default), fs-resnet-large, fs-resnet-paper, psownn, psownn-cnn, "
        "bpbrw, ga-cnn, cnn-pso, resnet-ga, segment (segmentation only), or a TOML file.",
    ),
    data_options,
)
prevalence_option = click.option(
    "--prevalence",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="FRACTION",
    help="The prevalence of the positive class in the target population, such as 0.03. "
    "Default: the prevalence in the training data.",
)
matching_id_options = _combine_decorators(
    click.option(
        "--other-patients",
        is_flag=True,
        help="Treat ids that also occur in earlier training data as different patients.",
    ),
    click.option(
        "--same-patients",
        is_flag=True,
        help="Treat ids that also occur in earlier training data as the same patients.",
    ),
)
run_options = _combine_decorators(
    matching_id_options,
    prevalence_option,
    click.option(
        "--positive",
        metavar="NAME",
        help="The positive class. Default: inferred from the class names.",
    ),
    click.option(
        "--seed", type=int, metavar="N", help="The seed of the split and of all random sampling."
    ),
    click.option(
        "--out",
        metavar="RUN",
        help="A new directory for the run. Default: a generated name under runs/.",
    ),
    click.option("--resume", is_flag=True, help="Resume the interrupted run in --out."),
)
external_data_options = _combine_decorators(
    click.argument("run"),
    click.argument("data"),
    click.option(
        "--out",
        metavar="RUN2",
        help="A new directory for the results. Default: a generated name under runs/.",
    ),
    data_options,
    click.option(
        "--positive",
        metavar="NAME",
        help="The class of DATA that corresponds to the model's positive class.",
    ),
    matching_id_options,
    prevalence_option,
)
