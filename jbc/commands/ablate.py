"""`jbc ablate`: compare variants of FS-ResNet, and the paper's baselines, on the same splits."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jbc.commands.compare import compare
from jbc.commands.evaluate import evaluate
from jbc.commands.experiment import Experiment
from jbc.commands.external_data import build_reader_config
from jbc.commands.train import complete_run
from jbc.config.resolution import load_and_summarise
from jbc.config.schema import Config, load_config
from jbc.data.csv.parsing import write_csv
from jbc.data.dataset import Dataset
from jbc.errors import InputError, format_suggestion, format_truncated_list
from jbc.nn.trunks import TRUNKS, ResidualTrunk
from jbc.runs.directory import IDENTITY_FILE, UNFINISHED_DIRECTORY
from jbc.runs.distributed import (
    choose_shared_run_directory,
    open_distributed_run,
    synchronize_errors,
)
from jbc.splitting.training_record import MatchingIds

log = logging.getLogger(__name__)
_EXTERNAL_DIRECTORY = "outside"
_MISSING_CLASS_CODES = ("unknown_class", "missing_normal_class")
_BASELINE = {
    "network.fuzzy": False,
    "features.families": (),
    "selection.optimizer": "none",
    "tuning.optimizer": "none",
}
_NO_ROBUST_BRANCH = {"robust.trunk": "none"}
_ROBUST_BRANCH_ONLY = _BASELINE | {"robust.alone": True, "masks.learn": False}
_AGWOA_SEARCH = {"selection.optimizer": "agwoa", "tuning.optimizer": "agwoa"}
_GA_SEARCH = {"selection.optimizer": "ga", "tuning.optimizer": "ga"}

VARIANTS: dict[str, dict[str, Any]] = {
    "resnet": _BASELINE | _NO_ROBUST_BRANCH,
    "whole": _ROBUST_BRANCH_ONLY | {"robust.view": "whole", "robust.directions": 0},
    "nuclei": _ROBUST_BRANCH_ONLY | {"robust.directions": 0},
    "blind": _ROBUST_BRANCH_ONLY,
    "masks": _ROBUST_BRANCH_ONLY | {"masks.learn": True},
    "blend": _BASELINE | {"tiles.stain_blind": False},
    "fuzzy": _BASELINE | _NO_ROBUST_BRANCH | {"network.fuzzy": True},
    "agwoa": _AGWOA_SEARCH | _NO_ROBUST_BRANCH | {"network.fuzzy": False},
    "fs-resnet": _AGWOA_SEARCH | {"network.fuzzy": True},
    "cnn-pso": {},
    "resnet-ga": _GA_SEARCH | _NO_ROBUST_BRANCH | {"network.fuzzy": False},
}
"""The config values that each variant overrides. `cnn-pso` uses the preset of that name instead."""


def ablate(
    data: str | Path | None = None,
    config: Config | str | Path = "fs-resnet",
    *,
    variants: Sequence[str] = tuple(VARIANTS),
    outside: str | Path | None = None,
    out: str | Path | None = None,
    resume: bool = False,
) -> pd.DataFrame:
    """Train variants of FS-ResNet on the same splits, and compare each with the first.

    The variants that search use the population sizes and step counts of `config`, except for
    `cnn-pso`, which trains a whole network for each candidate.

    Args:
        data: A directory or a table file, or None for the built-in data.
        config: A preset's name, the path of a TOML file, or a `Config`. It must have a residual
            trunk and `classifier.kind=network`.
        variants: The names of the variants. Those that do not apply to the data are skipped.
        outside: A second data set, on which each variant is externally validated.
        out: The output directory, which receives one run per variant and `ablation.csv`.
        resume: Whether to continue an interrupted ablation in `out`.

    Returns:
        The table of `compare`. With `outside`, its column `tested` is "home" for internal
        validation and "outside" for external validation.

    Example:
        >>> import jbc
        >>> table = jbc.ablate("slides/", variants=["resnet", "fuzzy"])  # doctest: +SKIP
        >>> table["metric"].tolist()  # doctest: +SKIP
        ['auc', 'balanced_accuracy', 'accuracy', 'f1']
    """
    config = load_config(config)
    _validate_request(config, variants)
    directory = choose_shared_run_directory(out, "ablate", resume)
    base = Experiment.prepare(data, config)
    with synchronize_errors():
        settings = {} if outside is None else _validate_external_data(outside, base)
    variants = _select_applicable_variants(variants, base)
    identity = base.get_identity(f"ablation of {', '.join(variants)}")
    if outside is not None:
        identity["outside set"] = str(Path(outside).resolve())

    with open_distributed_run(directory, identity, resume) as ablation:
        for name in variants:
            log.info("Training the variant %s.", name)
            _train_variant(data, build_variant_config(name, config), directory / name, resume)
        table = _compare_variants(directory, variants)
        if outside is not None and ablation.is_writer:
            for name in variants:
                _evaluate_variant(directory, name, outside, settings, config.seen.matching_ids)
            external_table = _compare_variants(directory / _EXTERNAL_DIRECTORY, variants)
            table = pd.concat({"home": table, "outside": external_table}, names=["tested"])
            table = table.reset_index("tested").reset_index(drop=True)
        if ablation.is_writer and not ablation.is_finished:
            write_csv(table, directory / "ablation.csv")
        return table


def build_variant_config(name: str, base: Config) -> Config:
    """Return the config of the variant `name`, with the data options and splits of `base`."""
    if name != "cnn-pso":
        return base.with_values({"selection.keep": (), **VARIANTS[name]})
    shared = base.model_dump(include={"seed", "data", "split", "decision", "seen"})
    return load_config(name).with_values({**shared, "network.two_labels": base.network.two_labels})


def _validate_request(config: Config, variants: Sequence[str]) -> None:
    """Raise `InputError` if any of `variants` is unknown, or `config` is not an FS-ResNet."""
    for name in variants:
        if name not in VARIANTS:
            raise InputError(
                f"--variants has the unknown variant '{name}'. {format_suggestion(name, VARIANTS)}",
                code="unknown_variant",
            )
    has_residual_trunk = isinstance(TRUNKS.get(config.network.trunk), ResidualTrunk)
    if config.classifier.kind != "network" or not has_residual_trunk:
        raise InputError(
            "An ablation of FS-ResNet requires a residual trunk and classifier.kind=network, but "
            f"the config has network.trunk={config.network.trunk} and "
            f"classifier.kind={config.classifier.kind}. Use --config fs-resnet.",
            code="ablation_requires_fs_resnet",
        )


def _select_applicable_variants(requested: Sequence[str], base: Experiment) -> list[str]:
    """Return the distinct `requested` variants that apply to the data and config of `base`.

    Raise `InputError` if fewer than two variants apply.
    """
    config, dataset = base.config, base.dataset
    is_tiled, has_robust_branch = config.tiles.on, config.robust.on
    is_histology = config.robust.view == "tissue"
    is_applicable = dict.fromkeys(VARIANTS, True) | {
        "whole": has_robust_branch and not (is_tiled and is_histology),
        "nuclei": has_robust_branch and is_histology,
        "blind": has_robust_branch and is_histology,
        "masks": dataset.has_masks and not is_histology,
        "blend": has_robust_branch,
        # cnn-pso trains its trunk, and trunk training supports neither tiles nor bags.
        "cnn-pso": base.has_single_images,
    }
    names = list(dict.fromkeys(requested))
    selected = [name for name in names if is_applicable[name]]
    skipped = [name for name in names if not is_applicable[name]]
    if skipped:
        log.info(
            "Skipped variants that do not apply to this data or config: %s.", ", ".join(skipped)
        )
    if len(selected) < 2:
        raise InputError(
            "An ablation requires at least two variants that apply to the data, but has "
            f"{format_truncated_list(selected) or 'none'}. Add variants to --variants.",
            code="too_few_variants",
        )
    return selected


def _validate_external_data(data: str | Path, base: Experiment) -> dict[str, Any]:
    """Return the settings with which to evaluate on `data`.

    Unreadable files and ambiguous patient ids raise `InputError` here, before any training,
    because the options that resolve them change the config, and so prevent `--resume`.
    """
    config = base.config
    dataset, settings = _load_external_dataset(data, config)
    record = config.seen.add_cases(base.dataset, base.training_rows)
    record.model_copy(update={"matching_ids": config.seen.matching_ids}).find_overlap(dataset)
    return settings


def _load_external_dataset(data: str | Path, config: Config) -> tuple[Dataset, dict[str, Any]]:
    """Return the `Dataset` loaded from `data`, and the settings used for loading.

    `data.classes` of `config` applies only if the external data has all of those classes.
    """

    def load_with_settings(settings: dict[str, Any]) -> tuple[Dataset, dict[str, Any]]:
        reader_config = build_reader_config(config, data, settings)
        dataset, _ = load_and_summarise(data, reader_config, require_positive=False)
        return dataset, settings

    settings = {"data.skip_unreadable": config.data.skip_unreadable}
    if config.data.classes:
        try:
            return load_with_settings({**settings, "data.classes": config.data.classes})
        except InputError as error:
            # A missing class is detected from the file listing, before any image is decoded.
            if error.code not in _MISSING_CLASS_CODES:
                raise
    return load_with_settings(settings)


def _train_variant(data: str | Path | None, config: Config, directory: Path, resume: bool) -> None:
    """Train `config` on `data` in `directory`, unless that run is already finished."""
    experiment = Experiment.prepare(data, config)
    with open_distributed_run(directory, experiment.get_identity("train"), resume) as run:
        if not run.is_finished:
            complete_run(run, experiment.encode())


def _evaluate_variant(
    directory: Path,
    name: str,
    data: str | Path,
    settings: dict[str, Any],
    matching_ids: MatchingIds,
) -> None:
    """Evaluate the variant `name` of the ablation in `directory` on `data`, unless already done."""
    output = directory / _EXTERNAL_DIRECTORY / name
    if (output / UNFINISHED_DIRECTORY).exists() and not (output / IDENTITY_FILE).exists():
        shutil.rmtree(output)  # An interrupted evaluation cannot be resumed.
    if not output.exists():
        evaluate(
            directory / name,
            data,
            out=output,
            settings=settings,
            noise=(),
            other_patients=matching_ids == "other",
            same_patients=matching_ids == "same",
        )


def _compare_variants(directory: Path, variants: Sequence[str]) -> pd.DataFrame:
    """Return the `compare` table of the runs of `variants` in `directory`, labelled by variant."""
    table = compare([directory / name for name in variants])
    for column in ("run", "against"):
        table[column] = [Path(run).name for run in table[column]]
    return table
