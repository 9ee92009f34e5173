"""The `Config` class with every option of a run, and loaders for presets and TOML files."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import Field, ValidationError, field_validator
from pydantic.fields import FieldInfo

from jbc.config.bags import BagOptions
from jbc.config.classifier import ClassifierOptions
from jbc.config.decision import DecisionOptions
from jbc.config.encoding import EncoderOptions
from jbc.config.masks import MaskOptions
from jbc.config.network import NetworkOptions
from jbc.config.parsing import coerce_to_field, flatten_tables, read_config_values, strip_quotes
from jbc.config.robust import RobustOptions
from jbc.config.tiles import TileOptions
from jbc.config.training import TrainingOptions
from jbc.config.trunk import TrunkOptions
from jbc.config.tuning import TuningOptions
from jbc.data.dataset import DataOptions
from jbc.errors import InputError, format_suggestion
from jbc.features import FeatureOptions
from jbc.imaging.preprocess import PreprocessOptions
from jbc.nn.trunks import is_always_trained
from jbc.options import Options
from jbc.selection import SelectionOptions
from jbc.selection.pca import ReductionOptions
from jbc.splitting.splits import SplitOptions
from jbc.splitting.training_record import TrainingSetRecord

# `resolve_config` appends a commit hash to weights that come from the Hugging Face hub.
_PINNED_REVISION = re.compile(r"@[0-9a-f]{40}$")
_TRUNK_SPECIFIC_KEYS = (
    "network.weights",
    "network.size",
    "network.blocks",
    "network.pooling",
    "network.dtype",
)
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# A wheel contains a copy of the repository's configs/ directory.
_PRESET_DIRECTORY = (
    _PACKAGE_DIRECTORY / "_presets"
    if (_PACKAGE_DIRECTORY / "_presets").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)


class Config(Options):
    """Every option of a run, as specified by the user. `docs/config.md` lists the keys.

    Placeholders such as "auto" denote values that `resolve_config` derives from the data.

    Args:
        seed: The seed of the data split and of every other random draw.
        **tables: The option tables, such as `training`, as dictionaries or `Options` instances.

    Example:
        >>> Config(training={"epochs": 5}).training.epochs
        5
    """

    seed: int = Field(
        0, ge=0, lt=2**32, description="The seed of the data split and of every other random draw."
    )
    data: DataOptions = DataOptions()
    split: SplitOptions = SplitOptions()
    preprocess: PreprocessOptions = PreprocessOptions()
    tiles: TileOptions = TileOptions()
    features: FeatureOptions = FeatureOptions()
    selection: SelectionOptions = SelectionOptions()
    reduction: ReductionOptions = ReductionOptions()
    bags: BagOptions = BagOptions()
    classifier: ClassifierOptions = ClassifierOptions()
    network: NetworkOptions = NetworkOptions()
    views: tuple[TrunkOptions, ...] = Field(
        (),
        max_length=64,
        description="Additional frozen trunks: trunk names, or tables with the keys from "
        "network.trunk to network.dtype. Setting network.trunk without views resets views to [].",
    )
    robust: RobustOptions = RobustOptions()
    masks: MaskOptions = MaskOptions()
    training: TrainingOptions = TrainingOptions()
    tuning: TuningOptions = TuningOptions()
    decision: DecisionOptions = DecisionOptions()
    seen: TrainingSetRecord = TrainingSetRecord()

    @field_validator("views")
    @classmethod
    def _validate_views(cls, views: tuple[TrunkOptions, ...]) -> tuple[TrunkOptions, ...]:
        for view in views:
            if view.trunk == "none" or is_always_trained(view.trunk):
                raise ValueError(
                    f"each entry of views requires a trunk that can be frozen, not {view.trunk}"
                )
        return views

    @property
    def all_views(self) -> tuple[TrunkOptions, ...]:
        """The options of each trunk: `[network]`, then each `[[views]]` table.

        `[network]` is omitted if `network.trunk` is "none", and is included whether the trunk is
        frozen or fine-tuned.
        """
        return self.views if self.network.trunk == "none" else (self.network, *self.views)

    @property
    def encoder_options(self) -> EncoderOptions:
        """The config sections that determine feature extraction, as `EncoderOptions`."""
        return EncoderOptions(
            preprocess=self.preprocess,
            tiles=self.tiles,
            features=self.features,
            reduction=self.reduction,
            network=self.network,
            views=self.all_views,
            robust=self.robust,
            masks=self.masks,
            default_mpp=self.data.mpp,
            glcm_before_resizing=self.data.glcm_before_resizing,
        )

    def disable_unsupported_robust_branch(self) -> "Config":
        """Return this config, with the robust branch disabled if `[network]` is incompatible.

        The gate between the branches requires a frozen `network.trunk`, and `robust.trunk` becomes
        "none" otherwise. `network.weights="random"` also disables a pretrained robust trunk,
        because that setting requests a run without downloads.
        """
        network = self.network
        has_frozen_trunk = network.trunk != "none" and not network.fine_tunes
        avoids_download = network.weights == "random" and self.robust.weights == "imagenet"
        if has_frozen_trunk and not avoids_download:
            return self
        return self.with_values({"robust.trunk": "none"})

    def with_values(self, values: Mapping[str, Any], source: str = "the settings") -> "Config":
        """Return a copy of this config with some values replaced.

        Setting a trunk also resets the options that were specific to the previous trunk.

        Args:
            values: The new values, by dotted key or as nested tables. Strings are parsed.
            source: The origin of `values`, which error messages name.

        Returns:
            A validated `Config`, never a `ResolvedConfig`, because `values` may contain
            placeholders.

        Raises:
            InputError: If a key is unknown or a value is invalid.

        Example:
            >>> Config().with_values({"training.epochs": 5}).training.epochs
            5
        """
        tables = self.model_dump()
        overrides = dict(flatten_tables(values))
        for key, value in (self._get_implied_values(overrides) | overrides).items():
            if key not in CONFIG_FIELDS:
                raise InputError(
                    f"Unknown key '{key}' in {source}. {_format_key_suggestion(key)}",
                    code="unknown_config_key",
                )
            table_name, _, name = key.rpartition(".")
            table = tables[table_name] if table_name else tables
            table[name] = coerce_to_field(CONFIG_FIELDS[key].annotation, value)
        try:
            return Config.model_validate(tables)
        except ValidationError as error:
            raise _convert_validation_error(error, source) from None

    def to_toml(self, exclude: set[str] | None = None) -> str:
        """Serialise this config in the format that `load_config` reads.

        Args:
            exclude: The names of tables to omit.

        Returns:
            A TOML document with every key of the other tables.

        Example:
            >>> Config(seed=7).to_toml().splitlines()[0]
            'seed = 7'
        """
        return tomli_w.dumps(self.model_dump(exclude=exclude))

    def _get_implied_values(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the option values, by dotted key, to reset because `overrides` sets a trunk.

        Setting a trunk removes a preset's additional trunks, and the values that an earlier run
        resolved for a different trunk.
        """
        implied: dict[str, Any] = {}
        sets_trunk = "network.trunk" in overrides
        if sets_trunk or overrides.get("network.weights", "imagenet") != "imagenet":
            implied["robust.trunk"] = "none"
        if "robust.trunk" in overrides or "robust.trunk" in implied:
            implied["robust.views"] = ()
        if overrides.get("robust.trunk", self.robust.trunk) != self.robust.trunk:
            implied["robust.blocks"] = ()
            if _PINNED_REVISION.search(self.robust.weights):
                implied |= {"robust.weights": "imagenet", "robust.dtype": "auto"}
        if sets_trunk:
            implied |= {"network.grey_trunk": "same", "views": ()}
            changes_trunk = overrides["network.trunk"] != self.network.trunk
            if changes_trunk and _PINNED_REVISION.search(self.network.weights):
                implied |= {key: CONFIG_FIELDS[key].default for key in _TRUNK_SPECIFIC_KEYS}
        return implied


def _collect_config_fields() -> dict[str, FieldInfo]:
    """Return the pydantic field of every config key, by dotted key."""
    fields = {}
    for outer_name, outer_field in Config.model_fields.items():
        if isinstance(outer_field.default, Options):
            for name, field in type(outer_field.default).model_fields.items():
                fields[f"{outer_name}.{name}"] = field
        else:
            fields[outer_name] = outer_field
    return fields


CONFIG_FIELDS = _collect_config_fields()


def list_presets() -> list[str]:
    """Return the sorted names of the packaged presets."""
    return sorted(path.stem for path in _PRESET_DIRECTORY.glob("*.toml"))


def load_config(source: Config | str | Path = "fs-resnet") -> Config:
    """Load a preset or a TOML file. Omitted keys have the values of `fs-resnet`.

    Args:
        source: The name of a preset, the path of a TOML file, or a `Config`, which is returned
            unchanged.

    Returns:
        The validated config.

    Raises:
        InputError: If `source` does not exist, or contains an unknown key or an invalid value.

    Example:
        >>> load_config("psownn").classifier.kind
        'wavelet'
    """
    if isinstance(source, Config):
        return source
    path = _PRESET_DIRECTORY / f"{source}.toml" if source in list_presets() else Path(source)
    if not path.is_file():
        raise InputError(
            f"The config '{source}' is neither a file nor a preset. "
            + format_suggestion(str(source), list_presets()),
            code="config_not_found",
        )
    return Config().with_values(read_config_values(path), str(path))


def parse_settings(settings: Iterable[str]) -> dict[str, str]:
    """Parse the `KEY=VALUE` arguments of `--set` into a dictionary for `Config.with_values`."""
    values = {}
    for setting in settings:
        key, separator, value = setting.partition("=")
        if not separator:
            raise InputError(
                f"--set requires KEY=VALUE, such as training.epochs=5, but got '{setting}'.",
                code="malformed_setting",
            )
        values[key.strip()] = strip_quotes(value)
    return values


def _convert_validation_error(error: ValidationError, source: str) -> InputError:
    """Return an `InputError` that names the key and the value of the first failure in `error`."""
    failure = error.errors()[0]
    # A key has at most two components. Any later one names a member of a union type.
    components = [component for component in failure["loc"] if isinstance(component, str)]
    key = ".".join(components[:2])
    reason = str(failure.get("ctx", {}).get("error", failure["msg"])).rstrip(".")
    return InputError(
        f"Invalid value {reprlib.repr(failure['input'])} for '{key}' in {source}: {reason}.",
        code="invalid_config_value",
    )


def _format_key_suggestion(key: str) -> str:
    """Return a sentence that proposes valid keys similar to the unknown `key`."""
    table_name, _, name = key.rpartition(".")
    for array_name in ("views", "robust.views"):
        if table_name.startswith(array_name):
            return (
                f"Set {array_name}=TRUNK,TRUNK, or write one [[{array_name}]] table per trunk in a "
                "config file."
            )
    same_name_keys = [valid_key for valid_key in CONFIG_FIELDS if valid_key.endswith(f".{name}")]
    if same_name_keys:
        return "Did you mean " + " or ".join(f"'{match}'" for match in same_name_keys) + "?"
    table_keys = [
        valid_key for valid_key in CONFIG_FIELDS if valid_key.startswith(f"{table_name}.")
    ]
    if table_keys:
        return format_suggestion(key, table_keys)
    table_names = [table for table in Config.model_fields if table != "seed"]
    return f"Keys have the form TABLE.NAME, and the tables are {', '.join(table_names)}."
