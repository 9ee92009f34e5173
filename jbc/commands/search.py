"""`jbc search`: select encoders, features or hyperparameters, then train and test the result."""

import logging
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import numpy as np

from jbc.classifiers.head import build_cross_validation_mask
from jbc.commands.encoder_search import restrict_encoders, search_encoders
from jbc.commands.experiment import EncodedExperiment, Experiment
from jbc.commands.train import complete_run
from jbc.config.schema import Config, load_config
from jbc.data.load import DataSource
from jbc.encoders.feature_set import FEATURES
from jbc.errors import InputError, format_suggestion
from jbc.evaluation.intervals import estimate_metrics
from jbc.model.context import DevelopmentSet
from jbc.model.fold import plan_inner_folds
from jbc.model.heads import build_head
from jbc.model.stages.feature_selection import select_features_on_rows
from jbc.model.tuning import tune_head
from jbc.runs.directory import OpenRun
from jbc.runs.distributed import choose_shared_run_directory, open_distributed_run
from jbc.runs.results import Results
from jbc.runtime.parallel import map_in_parallel
from jbc.runtime.progress import track_progress
from jbc.selection.pca import ReductionOptions
from jbc.swarm.registry import validate_optimizer_name

log = logging.getLogger(__name__)
Target = Literal["views", "features", "hyperparameters"]
_CANDIDATE_DIRECTORY = "recipes"
_STABILITY_FOLD_COUNT = 5
_RANDOM_SUBSET_COUNT = 5


def search(
    data: DataSource | None = None,
    config: Config | str | Path = "fs-resnet",
    *,
    optimizer: str = "agwoa",
    target: Target | None = None,
    out: str | Path | None = None,
    resume: bool = False,
) -> Results:
    """Search for the best config without the test patients, and train it, as `jbc search` does.

    Args:
        data: A directory, manifest, table or data frame. The default is the Wisconsin table.
        config: The config to start from: a `Config`, a preset's name or a TOML file.
        optimizer: The name of an optimiser in `jbc.swarm`, or "grid" for hyperparameters.
        target: What to search. The default is "views" for images with frozen trunks,
            "hyperparameters" for tiled images and for the grid, and otherwise "features".
        out: The run directory. The default is a new directory under `runs/`.
        resume: Whether to continue an interrupted search in `out`.

    Returns:
        The run's results. `config` holds the selected values, and `details["search"]` the search's
        history and candidates.

    Raises:
        InputError: If the data or the config is invalid, or `target` does not apply to them.

    Example:
        >>> import jbc
        >>> results = jbc.search("table.csv", optimizer="pso", out="runs/search")  # doctest: +SKIP
        >>> selected_features = results.config.selection.keep  # doctest: +SKIP
    """
    optimizer = validate_optimizer_name(optimizer.casefold(), "grid")
    target = _validate_target(target, optimizer)
    directory = choose_shared_run_directory(out, "search", resume)
    experiment = _prepare_experiment(data, load_config(config), optimizer, target)
    experiment, target = _resolve_target(experiment, optimizer, target)
    identity = experiment.get_identity(f"search of {target}") | {"optimizer": optimizer}
    with open_distributed_run(directory, identity, resume) as run:
        results = None if run.is_finished else _complete_search(run, experiment, optimizer, target)
    return results or Results.read(directory)


def _validate_target(target: Target | None, optimizer: str) -> Target | None:
    """Return the search target: "hyperparameters" if `optimizer` is "grid", or else `target`.

    Raise `InputError` if `target` is unknown, or conflicts with the grid search.
    """
    if target is not None and target not in get_args(Target):
        raise InputError(
            f"Unknown --target '{target}'. {format_suggestion(target, get_args(Target))}",
            code="unknown_search_target",
        )
    if optimizer != "grid":
        return target
    if target not in (None, "hyperparameters"):
        raise InputError(
            f"--optimizer grid searches only hyperparameters. Remove --target {target}.",
            code="grid_requires_hyperparameters",
        )
    return "hyperparameters"


def _prepare_experiment(
    data: DataSource | None, config: Config, optimizer: str, target: Target | None
) -> Experiment:
    """Return an experiment on `data` with a single hold-out split.

    Raise `InputError` if `config` has no options to search.
    """
    values: dict[str, Any] = {"split": {"folds": 1, "repeats": 1, "official": ""}}
    if data is None and config.data.builtin == "auto":
        values["data.builtin"] = "wisconsin"
    if target == "hyperparameters":
        values["tuning.optimizer"] = optimizer
    else:
        values["selection.keep"] = ()
    experiment = Experiment.prepare(data, config.with_values(values))
    robust = experiment.config.robust
    if experiment.is_tiled and robust.on and robust.alone:
        raise InputError(
            "With robust.alone=true, tissue tiles are scored only by the robust branch, which has "
            "no options to search; jbc train selects the tile pooling. To search the residual "
            "branch, pass --set tiles.stain_blind=false.",
            code="stain_invariant_tiles_not_searchable",
        )
    return experiment


def _resolve_target(
    experiment: Experiment, optimizer: str, target: Target | None
) -> tuple[Experiment, Target]:
    """Return `experiment` with `optimizer` set for the search, and `target` or the default."""
    obstacle = _find_encoder_search_obstacle(experiment)
    if target is None and experiment.is_tiled and not experiment.columns:
        return experiment.replace_config_values({"tuning.optimizer": optimizer}), "hyperparameters"
    if target is None:
        target = "features" if obstacle else "views"
    if target == "views" and obstacle:
        raise InputError(
            f"--target views requires single images and a frozen trunk, but {obstacle}. "
            "Remove --target views.",
            code="no_views_to_search",
        )
    if target == "features":
        if not experiment.columns:
            raise InputError(
                "Cannot search features, because features.families is empty. Set "
                "features.families, or pass another --target.",
                code="no_features_to_search",
            )
        experiment = experiment.replace_config_values({"selection.optimizer": optimizer})
    return experiment, target


def _find_encoder_search_obstacle(experiment: Experiment) -> str | None:
    """Return the reason why the encoders of `experiment` cannot be searched, or None."""
    config = experiment.config
    if not experiment.has_single_images:
        return "the data consists of table rows, bags or tiled images"
    if config.network.fine_tunes or not config.all_views:
        return "network.trunk is fine-tuned or is none"
    return None


def _complete_search(
    run: OpenRun, experiment: Experiment, optimizer: str, target: Target
) -> Results | None:
    """Search `target`, train and test the selected config in `run`, and return the results.

    The result is None in every process of a distributed run except the writer.
    """
    # Recording the searched patients prevents a later run from testing on them.
    record = experiment.config.seen.add_cases(experiment.dataset, experiment.splits[0].development)
    record_values = {"seen": record.model_dump()}
    values: dict[str, Any] = {}
    if target == "views":
        experiment, details = _search_views(run, experiment, optimizer, record_values)
        encoded = experiment.encode()
    else:
        encoded = experiment.encode()
        search_target = _search_features if target == "features" else _search_hyperparameters
        values, details = search_target(run, encoded)
    selected = encoded.replace_config_values(values | record_values)
    return complete_run(run, selected, search={"optimizer": optimizer, "target": target, **details})


def _search_views(
    run: OpenRun, experiment: Experiment, optimizer: str, record_values: dict[str, Any]
) -> tuple[Experiment, dict[str, Any]]:
    """Write a config for each Pareto-optimal subset, and return the selected experiment."""
    details = run.step_store.get_or_compute(
        "encoders", partial(search_encoders, experiment, optimizer)
    )
    candidates = [restrict_encoders(experiment, entry["encoders"]) for entry in details["recipes"]]
    if run.is_writer:
        directory = run.path / _CANDIDATE_DIRECTORY
        directory.mkdir(exist_ok=True)
        for number, candidate in enumerate(candidates, 1):
            text = candidate.config.with_values(record_values).to_toml()
            (directory / f"{number}.toml").write_text(text, encoding="utf-8")
    return candidates[details["recipe"] - 1], details


def _search_hyperparameters(
    run: OpenRun, experiment: EncodedExperiment
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tune the head, and return the selected config values and the search's details."""
    config, step_store = experiment.config, run.step_store
    head = build_head(config, experiment.trunks)
    development_set = experiment.get_development_set(experiment.splits[0])
    inner_folds, _ = plan_inner_folds(
        development_set, head, config, experiment.get_fold_key(1), step_store
    )
    log.info("Searching hyperparameters with %s.", config.tuning.optimizer)
    key = experiment.get_fold_key(0)
    tuned = tune_head(head, inner_folds, config.tuning, key, step_store.create_scope("search"))
    values = {head.table: tuned.values, "tuning.optimizer": "none"}
    return values, {**tuned._asdict(), "table": head.table}


def _search_features(
    run: OpenRun, experiment: EncodedExperiment
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Select features, and return the selected config values and the search's details."""
    development_set = experiment.get_development_set(experiment.splits[0])
    columns = np.array(development_set.columns)
    log.info("Searching %d features with %s.", len(columns), experiment.config.selection.optimizer)
    rng = np.random.default_rng(experiment.config.seed)
    # The last training mask includes every development patient, and determines the selected
    # features. The other masks measure the stability of the selection.
    training_masks = build_cross_validation_mask(development_set.cases, _STABILITY_FOLD_COUNT, rng)

    def select_with_checkpoint(index: int) -> dict[str, list]:
        select = partial(
            _select_features, experiment, development_set, training_masks[index], index
        )
        return run.step_store.get_or_compute(f"features-{index}", select)

    selections = map_in_parallel(select_with_checkpoint, range(len(training_masks)))
    *repeats, final = track_progress(selections, "Searching", len(training_masks))
    repeat_masks = np.array([repeat["mask"] for repeat in repeats])
    selected_indices = np.flatnonzero(final["mask"])
    selected_columns = columns[selected_indices].tolist()
    frequencies = repeat_masks[:, selected_indices].mean(0).tolist()
    jaccard_indices = [
        (first & second).sum() / (first | second).sum()
        for first, second in combinations(repeat_masks, 2)
    ]
    return {"selection.keep": selected_columns}, {
        "history": final["history"],
        "front": final["front"],
        "uncorrelated": sum(final["uncorrelated"]),
        "chosen": dict(zip(selected_columns, frequencies, strict=True)),
        "repeats": len(repeats),
        "overlap": float(np.mean(jaccard_indices)),
        "test_auc": _compare_feature_subsets(experiment, columns[selected_indices], columns, rng),
    }


def _select_features(
    experiment: EncodedExperiment,
    development_set: DevelopmentSet,
    training_mask: np.ndarray,
    index: int,
) -> dict[str, list]:
    """Select features on the rows in `training_mask`, with a PRNG key derived from `index`.

    Return the selection's masks, cost history and Pareto front as JSON-serialisable lists.
    """
    key = jax.random.fold_in(experiment.get_fold_key(0), index)
    selection = select_features_on_rows(
        development_set.cases, training_mask, key, experiment.config
    )
    fields = "mask", "uncorrelated", "history", "front"
    return {name: getattr(selection, name).tolist() for name in fields}


def _compare_feature_subsets(
    experiment: EncodedExperiment,
    selected_columns: np.ndarray,
    all_columns: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, dict[str, float]]:
    """Return the test AUC of the selected columns, all columns, and random subsets of that size."""
    random_subsets = [
        rng.choice(all_columns, len(selected_columns), replace=False)
        for _ in range(_RANDOM_SUBSET_COUNT)
    ]
    selected_auc, all_auc, *random_aucs = map_in_parallel(
        partial(_estimate_test_auc, experiment), [selected_columns, all_columns, *random_subsets]
    )
    random_auc = {key: float(np.mean([auc[key] for auc in random_aucs])) for key in selected_auc}
    return {"chosen": selected_auc, "all": all_auc, "random": random_auc}


def _estimate_test_auc(experiment: EncodedExperiment, columns: np.ndarray) -> dict[str, float]:
    """Return the test AUC of a linear model of `columns` alone. No selection uses this value."""
    values = {
        "selection.keep": columns.tolist(),
        "training.epochs": 0,
        "tuning.optimizer": "none",
        "classifier.kind": "network",
        "reduction": ReductionOptions().model_dump(),
    }
    cases = replace(experiment.cases, features=experiment.cases.features.select([FEATURES]))
    baseline = replace(
        experiment.replace_config_values(values), trunks=(), cases=cases, clinical=()
    )
    (split,) = experiment.splits
    outcomes = baseline.fit_and_test(split, experiment.get_fold_key(1))
    return estimate_metrics(outcomes, np.random.default_rng(experiment.config.seed))["auc"]
