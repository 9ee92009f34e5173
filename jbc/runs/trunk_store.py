"""Save and load a run's trunks: a copy of small, openly licensed weights, or else a reference.

A reference is a revision and a hash, so that sharing a run does not redistribute gated weights.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from jbc.errors import InputError
from jbc.nn.hub import HUB_PREFIX
from jbc.nn.trunks import TRUNKS, LoadedTrunk, Trunk, deserialize_trunk, serialize_trunk
from jbc.runs.checkpoints import load_arrays, save_arrays
from jbc.runs.weight_locations import (
    get_backup_path,
    list_recorded_locations,
    record_location,
    save_backup,
    shorten_hash,
)

log = logging.getLogger(__name__)
Record = dict[str, Any]


def save_trunks(model_directory: Path, trunks: Sequence[LoadedTrunk]) -> list[Record]:
    """Copy weights into `model_directory`, and return each trunk's entry for `model.json`."""
    records, weight_records = [], {}
    for loaded in trunks:
        record: Record = {"architecture": serialize_trunk(loaded.trunk)}
        if loaded.variables:
            if loaded.hash not in weight_records:
                weight_records[loaded.hash] = _save_weights(model_directory, loaded)
            record |= weight_records[loaded.hash]
        elif loaded.base:
            record["base"] = _save_weights(model_directory, loaded.base)
            if not loaded.base.source.startswith(HUB_PREFIX):
                save_backup(loaded.base)
        records.append(record)
    return records


def load_trunks(model_directory: Path, description: Mapping[str, Any]) -> tuple[LoadedTrunk, ...]:
    """Load the trunks that `description`, the contents of `model.json`, lists."""
    if "trunks" not in description:
        return _load_before_format_3(model_directory, description)
    trunks: list[LoadedTrunk] = []
    weights_by_hash: dict[str, LoadedTrunk] = {}
    for record in description["trunks"]:
        trunk, digest = deserialize_trunk(record["architecture"]), record.get("hash")
        if not digest:
            base = _load_referenced_weights(trunk, record["base"]) if "base" in record else None
            trunks.append(LoadedTrunk(trunk, {}, base=base))
            continue
        if digest not in weights_by_hash:
            weights_by_hash[digest] = (
                LoadedTrunk(
                    trunk, load_arrays(_get_copy_path(model_directory, digest)), record["source"]
                )
                if record["copied"]
                else _load_referenced_weights(trunk, record)
            )
        trunks.append(replace(weights_by_hash[digest], trunk=trunk))
    return tuple(trunks)


def _load_before_format_3(
    model_directory: Path, description: Mapping[str, Any]
) -> tuple[LoadedTrunk, ...]:
    """Load the single trunk of format 1 or 2, which has ImageNet normalisation.

    The run contains a copy of the weights only if the trunk was frozen.
    """
    name = description["config"]["network"]["trunk"]
    if name == "none" or not description["takes_images"]:
        return ()
    return (
        LoadedTrunk(
            TRUNKS[name], load_arrays(model_directory / "trunk") if description["has_trunk"] else {}
        ),
    )


def _save_weights(model_directory: Path, weights: LoadedTrunk) -> Record:
    """Save a copy of `weights` or a reference, and return the entry for `model.json`."""
    is_local = not weights.source.startswith(HUB_PREFIX)
    name = _get_checkpoint_name(Path(weights.source)) if is_local else weights.source
    if not weights.is_stored_by_reference:
        save_arrays(_get_copy_path(model_directory, weights.hash), weights.variables)
    elif is_local:
        log.info(
            "The run stores only a reference to the weights %s. Do not delete the weights.", name
        )
        if Path(weights.source).is_absolute():
            record_location(weights)
    return {"source": name, "hash": weights.hash, "copied": not weights.is_stored_by_reference}


def _load_referenced_weights(trunk: Trunk, record: Record) -> LoadedTrunk:
    """Return `trunk` loaded with the weights that `record` references, after verifying the hash.

    The result is marked as gated, so that a derived run also stores only a reference.
    """
    errors, backup_path = [], get_backup_path(record["hash"])
    # Keep only the file name, so that `_save_weights` never records an untrusted path as a
    # location.
    source = record["source"]
    source = source if source.startswith(HUB_PREFIX) else Path(source).name
    for location in _list_locations(record):
        try:
            is_backup = location == backup_path
            variables = (
                load_arrays(backup_path)
                if is_backup
                else trunk.load_variables(location, jax.random.key(0))
            )
        except InputError as error:
            errors.append(str(error))
            continue
        loaded = LoadedTrunk(trunk, variables, source, gated=True)
        if loaded.hash == record["hash"]:
            return loaded
        errors.append(
            f"{location} contains different weights from the training run: the hash is "
            f"{shorten_hash(loaded.hash)}, but {shorten_hash(record['hash'])} is expected."
        )
    hint = (
        f"This run stores only a reference to the weights {record['source']}, which are large or "
        "not known to be openly licensed. Set JBC_WEIGHTS to a directory that contains the "
        "weights."
    )
    raise InputError("\n".join([hint, *errors]), code="referenced_weights_not_found")


def _list_locations(record: Record) -> Iterator[str | Path]:
    """Yield candidate locations of the weights, but never a path from the untrusted `record`."""
    name = Path(record["source"]).name
    for directory in filter(None, os.environ.get("JBC_WEIGHTS", "").split(os.pathsep)):
        if name != ".." and os.path.exists(Path(directory, name)):  # noqa: PTH110
            yield Path(directory, name)
        yield Path(directory)
    if record["source"].startswith(HUB_PREFIX):
        yield record["source"]
    yield from dict.fromkeys(list_recorded_locations(record["hash"]))
    backup_path = get_backup_path(record["hash"])
    if os.path.exists(backup_path):  # noqa: PTH110
        yield backup_path


def _get_checkpoint_name(file: Path) -> str:
    """Return `file.name`, or the parent directory's name for a generic model.safetensors file."""
    return file.parent.name if file.name.startswith("model.safetensors") else file.name


def _get_copy_path(model_directory: Path, digest: str) -> Path:
    return model_directory / f"trunk-{shorten_hash(digest)}"
