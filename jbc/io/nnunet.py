"""Parse the `dataset.json` file of an nnU-Net dataset, in version 1 or 2 of its schema.

The file is optional metadata, so the functions return an empty result if the file or section is
missing or malformed.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any


def read_channel_names(dataset_directory: Path) -> dict[str, str]:
    """Return the channel names by index, such as {"0": "T1"}, for `dataset_directory`."""
    metadata = _read_dataset_json(dataset_directory)
    with suppress(ValueError, TypeError):
        return dict(metadata.get("channel_names") or metadata.get("modality") or {})
    return {}


def read_label_names(dataset_directory: Path) -> dict[int, str]:
    """Return the class name of each label-map value, for `dataset_directory`.

    Regions, which are names for several values, are omitted.
    """
    labels = _read_dataset_json(dataset_directory).get("labels")
    if not isinstance(labels, dict):
        return {}
    # Version 1 maps values to names. Version 2 maps names to values, or to lists of values.
    pairs = [(key, item) if key.isdecimal() else (item, key) for key, item in labels.items()]
    with suppress(ValueError, TypeError, OverflowError):
        return {int(value): name for value, name in pairs if not isinstance(value, list)}
    return {}


def _read_dataset_json(dataset_directory: Path) -> dict[str, Any]:
    """Return the top-level JSON object, or {} if the file is missing or malformed."""
    path = dataset_directory / "dataset.json"
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file():
            metadata = json.loads(path.read_bytes())
            if isinstance(metadata, dict):
                return metadata
    return {}
