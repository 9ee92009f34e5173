"""Save and load a run's `model/` directory as JSON and arrays, so that loading executes no code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from jbc.classifiers.calibration import Population
from jbc.classifiers.patients import PatientPooling
from jbc.config.schema import Config
from jbc.data.clinical.column import ClinicalColumn
from jbc.errors import InputError
from jbc.io.lesions import Origin
from jbc.model.fold import FoldModel
from jbc.model.model import Model
from jbc.model.stages.lesion_pooling import LesionPoolingStage
from jbc.nn.trunks import LoadedTrunk
from jbc.runs.checkpoints import load_arrays, save_arrays
from jbc.runs.directory import read_json, require_finished, write_json
from jbc.runs.migrations.chain import FORMAT, migrate_description, migrate_fold
from jbc.runs.saved_mapping import SavedMapping, build_damage_error
from jbc.runs.serialization import deserialize_fold, serialize_fold
from jbc.runs.trunk_store import load_trunks, save_trunks
from jbc.runs.weight_deltas import decode_deltas, encode_deltas
from jbc.splitting.training_record import TrainingSetRecord

DESCRIPTION_FILE = "model/model.json"
_PACKAGES = ("jbc", "jax", "flax", "optax", "orbax-checkpoint", "numpy", "pillow", "pywavelets")


class _FormatEntry(BaseModel, strict=True):
    """The `format` entry of `model.json`, which determines how the other entries are read."""

    format: PositiveInt


class _ConfigTables(BaseModel):
    """The config tables in `model.json` that are accessed before `Config` validation."""

    data: dict[str, Any]
    preprocess: dict[str, Any]
    network: dict[str, Any]
    decision: dict[str, Any]


class _RunEntries(BaseModel):
    """The types of the entries of `model.json` that classifiers and segmenters share."""

    folds: PositiveInt = Field(strict=True)
    config: _ConfigTables
    trunks: list[dict[str, Any]] = []


class _ColumnEntry(BaseModel):
    """The schema of one serialised `ClinicalColumn` in `model.json`."""

    name: str
    categories: tuple[str, ...]
    unit: str
    codes: tuple[int, ...] = ()


class _ClassifierEntries(BaseModel):
    """The schema of a classifier's `model.json`. Earlier runs may lack the optional entries."""

    classes: tuple[str, ...]
    malignant: tuple[str, ...]
    prevalence: list[list[float]]
    patient_pooling: PatientPooling
    lesion_origin: Origin | None
    largest_crop: int = 0
    heat_scale: float | None = None
    takes_images: bool
    columns: tuple[str, ...]
    feature_provenance: dict[str, Any] = {}
    clinical: list[_ColumnEntry] = []


def get_fold_checkpoint_path(run: Path, number: int) -> Path:
    """Return the path, without a suffix, of the checkpoint of fold `number`, counted from 1."""
    return run / "model" / f"fold-{number}"


def save_fold(run: Path, number: int, fold: FoldModel, trunks: Sequence[LoadedTrunk] = ()) -> None:
    """Write the checkpoint of fold `number` to `run`.

    `trunks` is `Model.trunks`. Weights fine-tuned from a trunk's `base` are stored as deltas.
    """
    save_arrays(get_fold_checkpoint_path(run, number), encode_deltas(serialize_fold(fold), trunks))


def load_fold(
    run: Path,
    number: int,
    trunks: Sequence[LoadedTrunk] = (),
    description: dict[str, Any] | None = None,
) -> FoldModel:
    """Read the checkpoint of fold `number` of `run`.

    `description` is the content of `model.json`, and selects the format migrations to apply. If
    `description` is None, the checkpoint must have the current format.
    """
    path = get_fold_checkpoint_path(run, number)
    arrays: dict[str, Any] = SavedMapping(decode_deltas(load_arrays(path), trunks), path)
    if description is not None:
        arrays = SavedMapping(migrate_fold(arrays, description), path)
    return deserialize_fold(arrays)


def load_segmenter_checkpoints(run: Path, description: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one dictionary per fold of `run`, with any mask network under the key `outline`."""
    numbers = range(1, description["folds"] + 1)
    if _is_segmentation_task(description):
        return [load_arrays(get_fold_checkpoint_path(run, number)) for number in numbers]
    folds = [load_fold(run, number, description=description) for number in numbers]
    stages = [fold.find_stage(LesionPoolingStage) for fold in folds]
    return [{"outline": stage.mask_head} if stage else {} for stage in stages]


def save_model(run: Path, model: Model, data_hash: str, record: TrainingSetRecord) -> None:
    """Write `model.json` and the trunks. `save_fold` writes each fold separately."""
    description = describe_run(run, model.config, model.trunks, len(model.folds), data_hash, record)
    description |= {
        "classes": model.classes,
        "malignant": model.malignant_classes,
        "prevalence": model.population.prevalence.tolist(),
        "patient_pooling": model.population.pooling,
        "lesion_origin": model.lesion_origin,
        "largest_crop": model.largest_crop,
        "heat_scale": model.heatmap_scale,
        "takes_images": model.takes_images,
        "columns": model.columns,
        "feature_provenance": dict(model.feature_provenance),
        "clinical": [column._asdict() for column in model.clinical],
    }
    write_json(run / DESCRIPTION_FILE, description)


def describe_run(
    run: Path,
    config: Config,
    trunks: Sequence[LoadedTrunk],
    fold_count: int,
    data_hash: str,
    record: TrainingSetRecord,
) -> dict[str, Any]:
    """Write the `trunks` into `run`, and return the entries that every `model.json` has."""
    return {
        "format": FORMAT,
        "packages": {package: version(package) for package in _PACKAGES},
        "data_hash": data_hash,
        "trunks": save_trunks(run / "model", trunks),
        "folds": fold_count,
        # model.json has a separate copy of the config, so editing config.toml cannot change the
        # model.
        "config": config.model_dump(exclude={"seen"}),
        "seen": record.model_dump(),
    }


def read_description(run: str | Path) -> tuple[Path, dict[str, Any]]:
    """Return the directory of a finished `run`, and the contents of `model.json`, migrated.

    The contents have the current format. Looking up a key that the file lacks raises `InputError`.
    """
    directory = require_finished(run, DESCRIPTION_FILE)
    path = directory / DESCRIPTION_FILE
    try:
        contents = read_json(path)
    except ValueError as error:
        raise build_damage_error(path, f"the file is not valid JSON ({error})") from error
    with _report_invalid_entries(path):
        saved_format = _FormatEntry.model_validate(contents).format
    if saved_format > FORMAT:
        raise InputError(
            f"{directory} has format {saved_format}, but this version of jbc reads formats up to "
            f"{FORMAT}. Upgrade jbc.",
            code="unsupported_run_format",
        )
    with _report_invalid_entries(path):
        _RunEntries.model_validate(contents)
    description = SavedMapping(contents, path)
    migrate_description(description)
    return directory, description


def is_segmentation_run(run: str | Path) -> bool:
    """Return whether `run` has `data.task=masks`: a segmentation network and no classifier."""
    _, description = read_description(run)
    return _is_segmentation_task(description)


def load_training_record(run: str | Path) -> TrainingSetRecord:
    """Return the record of the patients used to fit the model of `run`, including any search."""
    directory, description = read_description(run)
    with _report_invalid_entries(directory / DESCRIPTION_FILE):
        return TrainingSetRecord.model_validate(description["seen"])


def load(run: str | Path, *, prevalence: float | None = None, mpp: float | None = None) -> Model:
    """Load the fitted model of a run. The training data is not needed.

    Args:
        run: The run directory, as written by this or any earlier version of jbc.
        prevalence: The fraction of positive cases in the data to be scored. The default is the
            prevalence that the model was calibrated for.
        mpp: The microns per pixel of images whose files state no scale. By default, the scale is
            estimated from each image.

    Returns:
        The model, whose `predict` method scores new cases.

    Raises:
        InputError: If the run is unfinished or damaged, has a later format, or has no classifier.

    Example:
        >>> model = jbc.load("runs/first", prevalence=0.03)  # doctest: +SKIP
        >>> model.predict("new/")["score"]  # doctest: +SKIP
    """
    directory, description = read_description(run)
    if _is_segmentation_task(description):
        raise InputError(
            f"{run} is a segmentation run (data.task=masks), and has no classifier. Apply the "
            "run with jbc segment --run.",
            code="segmentation_run",
        )
    model = _load_model(directory, description).replace_mpp(mpp)
    return model if prevalence is None else model.replace_prevalence(prevalence)


def _load_model(directory: Path, description: dict[str, Any]) -> Model:
    """Build the classifier of the run `directory` from the migrated `description`."""
    path = directory / DESCRIPTION_FILE
    with _report_invalid_entries(path):
        entries = _ClassifierEntries.model_validate(dict(description))
    trunks = load_trunks(directory / "model", description)
    numbers = range(1, description["folds"] + 1)
    malignant = np.isin(entries.classes, entries.malignant)
    return Model(
        config=Config().with_values(description["config"], str(path)),
        classes=entries.classes,
        columns=entries.columns,
        takes_images=entries.takes_images,
        trunks=trunks,
        folds=tuple(load_fold(directory, number, trunks, description) for number in numbers),
        population=Population(np.array(entries.prevalence), entries.patient_pooling, malignant),
        lesion_origin=entries.lesion_origin,
        clinical=tuple(ClinicalColumn(**dict(column)) for column in entries.clinical),
        largest_crop=entries.largest_crop,
        heatmap_scale=entries.heat_scale,
        feature_provenance=entries.feature_provenance,
    )


def _is_segmentation_task(description: dict[str, Any]) -> bool:
    return bool(description["config"]["data"].get("task") == "masks")


@contextmanager
def _report_invalid_entries(path: Path) -> Iterator[None]:
    """Convert a `ValidationError` in the `with` block to a `damaged_run` error for `path`."""
    try:
        yield
    except ValidationError as error:
        failure = error.errors()[0]
        location = ".".join(str(part) for part in failure["loc"])
        reason = f"the entry {location!r} is missing or invalid ({failure['msg']})"
        raise build_damage_error(
            path, reason if location else "the top-level JSON value is not an object"
        ) from error
