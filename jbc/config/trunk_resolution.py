"""Load the trunks that a config names, and derive the options that depend on the loaded weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import jax

from jbc.config.schema import Config
from jbc.config.trunk import TrunkOptions
from jbc.config.trunk_defaults import (
    choose_dtype,
    choose_pooling,
    choose_trunk_input_size,
    get_patch_size,
)
from jbc.config.trunk_set import TrunkSet
from jbc.errors import InputError
from jbc.imaging.preprocess import PreprocessOptions
from jbc.nn.trunks import TRUNKS, LoadedTrunk, ResidualTrunk, Trunk, open_trunk

TrunkLoader = Callable[[TrunkOptions], LoadedTrunk]


def load_classifier_trunks(config: Config, in_colour: bool) -> tuple[dict[str, Any], TrunkSet]:
    """Load every trunk of `config`, whose `preprocess.size` must be resolved.

    Return the complete `network`, `views` and `robust` tables, and the trunks. `in_colour` is
    False if the training images are greyscale.
    """
    config = config.disable_unsupported_robust_branch()
    # A slide that is mostly background can be classed as greyscale although its tiles are not.
    in_colour = in_colour or config.tiles.kind == "tissue"
    load_trunk = _create_trunk_loader(config.seed)
    network, views = config.network, list(config.all_views)
    is_residual = isinstance(TRUNKS.get(network.trunk), ResidualTrunk)
    if is_residual and not in_colour and network.grey_trunk != "same":
        views[0] = network.model_copy(update={"trunk": network.grey_trunk})

    view_trunks = tuple(load_trunk(view) for view in views)
    view_tables = []
    for index, (view, loaded) in enumerate(zip(views, view_trunks, strict=True)):
        table = view.model_dump() | _pin_weights(view, loaded)
        is_fine_tuned = index == 0 and network.fine_tunes
        if not is_fine_tuned:
            table |= _derive_frozen_values(view, loaded, config.preprocess, in_colour)
        view_tables.append(table)

    robust_views = config.robust.all_views
    robust_trunks = tuple(load_trunk(view.trunk_options) for view in robust_views)
    robust_tables = [
        view.model_dump() | _derive_robust_trunk_values(view.trunk_options, loaded)
        for view, loaded in zip(robust_views, robust_trunks, strict=True)
    ]

    tables: dict[str, Any] = {"views": view_tables, "robust": config.robust.model_dump()}
    if network.trunk != "none":
        tables |= {"network": view_tables[0], "views": view_tables[1:]}
    if robust_tables:
        tables["robust"] = robust_tables[0] | {"views": robust_tables[1:]}
    return tables, TrunkSet(view_trunks, robust_trunks)


def load_segmentation_trunk(config: Config) -> tuple[dict[str, Any], TrunkSet]:
    """Load the trunk of a segmentation-only `config`, whose `[masks]` table must be resolved.

    Return the `[robust]` values that identify the trunk, and a `TrunkSet` with that trunk. Both
    results are empty if `masks.network` is "pixels".
    """
    if config.masks.network == "pixels":
        return {}, TrunkSet()
    if not config.robust.on:
        raise InputError(
            "masks.network=tokens requires a trunk, but robust.trunk is none. Name the trunk in "
            "robust.trunk instead of network.trunk, or set masks.network=pixels.",
            code="masks_require_robust_trunk",
        )
    options = config.robust.trunk_options
    loaded = _create_trunk_loader(config.seed)(options)
    return {"robust": _derive_robust_trunk_values(options, loaded)}, TrunkSet(robust=(loaded,))


def select_trunk_blocks(loaded: LoadedTrunk, options: TrunkOptions) -> LoadedTrunk:
    """Return `loaded` configured to output the transformer blocks in `options.blocks`."""
    if not options.blocks:
        return loaded
    trunk: Any = loaded.trunk
    if not get_patch_size(trunk):
        raise InputError(
            f"blocks={list(options.blocks)} requires a transformer, but the trunk is "
            f"'{options.trunk}'. Remove blocks, or set stages instead.",
            code="blocks_require_transformer",
        )
    return replace(loaded, trunk=replace(trunk, blocks=tuple(sorted(set(options.blocks)))))


def _create_trunk_loader(seed: int) -> TrunkLoader:
    """Return a function that loads a trunk, and reads each distinct set of weights only once."""

    @cache
    def load_weights(name: str, weights: str) -> LoadedTrunk:
        return open_trunk(name, weights, jax.random.key(seed))

    return lambda options: select_trunk_blocks(
        load_weights(options.trunk, options.weights), options
    )


def _derive_frozen_values(
    options: TrunkOptions, loaded: LoadedTrunk, preprocess: PreprocessOptions, in_colour: bool
) -> dict[str, Any]:
    """Return the input size, pooling, flip count and dtype of a frozen trunk."""
    trunk = loaded.trunk
    _require_class_token(options, trunk)
    is_transformer = get_patch_size(trunk) > 0
    return {
        "size": (
            choose_trunk_input_size(options, trunk, preprocess) if is_transformer else options.size
        ),
        "pooling": choose_pooling(options, loaded, in_colour),
        # A greyscale scan has too little texture to average out a trunk's sensitivity to flips.
        "flips": options.flips or (1 if in_colour else 2),
        "dtype": choose_dtype(options.dtype, trunk),
    }


def _derive_robust_trunk_values(options: TrunkOptions, loaded: LoadedTrunk) -> dict[str, Any]:
    """Return the pinned weights and the dtype of a robust trunk."""
    _require_class_token(options, loaded.trunk)
    return _pin_weights(options, loaded) | {"dtype": choose_dtype(options.dtype, loaded.trunk)}


def _require_class_token(options: TrunkOptions, trunk: Trunk) -> None:
    if "token" in options.pooling and not get_patch_size(trunk):
        raise InputError(
            f"pooling=token requires a transformer, but the trunk '{options.trunk}' has no class "
            "token. Use another pooling, such as mean.",
            code="pooling_requires_class_token",
        )


def _pin_weights(options: TrunkOptions, loaded: LoadedTrunk) -> dict[str, Any]:
    """Return the `trunk` and `weights` to record: a hub revision, or a relative path."""
    is_from_hub = loaded.source.startswith("hf:")
    weights = loaded.source if is_from_hub else _strip_absolute_prefix(options.weights)
    return {"trunk": _strip_absolute_prefix(options.trunk), "weights": weights}


def _strip_absolute_prefix(name: str) -> str:
    """Return an absolute path `name` as a relative path, and any other `name` unchanged.

    Runs are shared, and an absolute path would disclose the user's account name and directories.
    """
    path = Path(name).expanduser()
    if not path.is_absolute():
        return name
    if path.is_relative_to(Path.cwd()):
        return f"./{path.relative_to(Path.cwd()).as_posix()}"
    return f"./{path.name}"
