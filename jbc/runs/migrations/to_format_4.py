"""Convert format 3 to format 4, which added config keys whose defaults change the scores."""

from typing import Any


def migrate_description(description: dict[str, Any]) -> None:
    """Set the new keys to the values that reproduce the behaviour of formats 1 to 3."""
    config = description["config"]
    config["data"].update(join_phases=False, laterality_column="none")
    config["preprocess"].update(remove_borders=False)


def migrate_fold(arrays: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """Return `arrays`, whose layout did not change."""
    return arrays
