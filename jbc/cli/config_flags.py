"""Convert the values of command-line flags to config values."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jbc.config.schema import Config

CONFIG_KEY_BY_FLAG = {
    "pattern": "data.pattern",
    "path": "data.path",
    "label": "data.label_column",
    "patient": "data.patient_column",
    "bag": "data.bag_column",
    "laterality": "data.laterality_column",
    "site": "data.site_column",
    "with_columns": "data.with_columns",
    "by_columns": "data.by_columns",
    "mpp": "data.mpp",
    "mask": "data.mask",
    "mask_values": "data.mask_values",
    "classes": "data.classes",
    "magnification": "data.magnifications",
    "positive": "data.positive",
    "skip_unreadable": "data.skip_unreadable",
    "prevalence": "decision.prevalence",
    "seed": "seed",
    "folds": "split.folds",
    "repeats": "split.repeats",
}
_EXTERNAL_DATA_KEYWORDS = ("out", "other_patients", "same_patients", "prevalence")


def build_config(
    config: str, same_patients: bool = False, other_patients: bool = False, **flags: Any
) -> "Config":
    """Return the preset or file `config` as a `Config`, overridden by the command-line values."""
    from jbc.config.schema import load_config
    from jbc.splitting.training_record import resolve_matching_ids

    overrides = _collect_overrides(**flags)
    if same_patients or other_patients:
        overrides["seen.matching_ids"] = resolve_matching_ids(same_patients, other_patients)
    return load_config(config).with_values(overrides, "the command line")


def build_external_data_keywords(**flags: Any) -> dict[str, Any]:
    """Convert the `flags` of `external_data_options` to keywords of `evaluate` and `calibrate`."""
    keywords = {name: flags.pop(name) for name in _EXTERNAL_DATA_KEYWORDS}
    return keywords | {"settings": _collect_overrides(**flags)}


def _collect_overrides(settings: tuple[str, ...], subtypes: bool, **flags: Any) -> dict[str, Any]:
    """Return the config overrides by dotted key. `flags` take precedence over `settings`."""
    from jbc.config.schema import parse_settings

    overrides = parse_settings(settings)
    for flag, value in flags.items():
        if value is not None:
            overrides[CONFIG_KEY_BY_FLAG[flag]] = value
    if subtypes:
        overrides["data.task"] = "subtype"
    return overrides
