"""Apply the run-format migrations in order. A new format needs a module listed in `_MIGRATIONS`."""

from typing import Any, Protocol

from jbc.runs.migrations import to_format_3, to_format_4, to_format_5


class Migration(Protocol):
    """A module that converts a run from the preceding format."""

    def migrate_description(self, description: dict[str, Any]) -> None:
        """Update the contents of `model.json` in place."""

    def migrate_fold(self, arrays: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
        """Return a fold's converted `arrays`. `description` is already in the current format."""


# Each migration, by the format that it produces. Formats 1 and 2 are read in the same way.
_MIGRATIONS: dict[int, Migration] = {3: to_format_3, 4: to_format_4, 5: to_format_5}
FORMAT = max(_MIGRATIONS)
"""The run format number that this version of jbc writes."""


def migrate_description(description: dict[str, Any]) -> None:
    """Migrate `description`, the contents of `model.json`, to the current format in place.

    The key `format` is unchanged, and still identifies the format of the saved files.
    """
    for migration in _list_migrations(description["format"]):
        migration.migrate_description(description)


def migrate_fold(arrays: dict[str, Any], description: dict[str, Any]) -> dict[str, Any]:
    """Return a classifier fold's `arrays` in the current format, given the run's `description`."""
    for migration in _list_migrations(description["format"]):
        arrays = migration.migrate_fold(arrays, description)
    return arrays


def _list_migrations(saved_format: int) -> list[Migration]:
    return [migration for target, migration in _MIGRATIONS.items() if target > saved_format]
