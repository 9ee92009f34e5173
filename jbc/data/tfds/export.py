"""Export the images of a prepared TFDS dataset to files in the cache, for the image readers."""

import io
import json
import logging
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from filelock import FileLock
from PIL import Image

from jbc.data.tfds.prepared import read_examples
from jbc.errors import InputError
from jbc.runtime.fingerprints import compute_fingerprint
from jbc.runtime.locations import get_cache_directory, write_atomically
from jbc.runtime.progress import track_progress

log = logging.getLogger(__name__)
_FILES_PER_DIRECTORY = 1000
_IMAGE_DIRECTORY = "images"
_INDEX_FILE = "index.json"
_JPEG_MAGIC = b"\xff\xd8"


def get_original_files(info: tfds.core.DatasetInfo) -> dict[str, str] | None:
    """Return the text files that a jbc builder stored, by name, or None for other builders."""
    return (info.metadata or {}).get("jbc_files")


def export_images(
    info: tfds.core.DatasetInfo, image_key: str, is_float: bool, metadata_keys: Collection[str]
) -> tuple[Path, list[dict[str, Any]]]:
    """Write each example's image to the cache, unless an intact and current export exists.

    The index file is written last, so an interrupted export is repeated.

    Args:
        info: The description of the prepared dataset.
        image_key: The feature that contains the image.
        is_float: Whether the image's dtype is float32.
        metadata_keys: The features whose values are returned.

    Returns:
        The image directory, and for each example its `split`, its relative `path`, its `size` in
        bytes, and its `values` by metadata key.
    """
    source = Path(info.data_dir).resolve()
    directory = (
        get_cache_directory() / "tfds" / f"{info.name}-{compute_fingerprint(bytes(source))[:8]}"
    )
    root = directory / _IMAGE_DIRECTORY
    stamp = _compute_stamp(source, image_key, metadata_keys)
    examples = _read_index(directory, stamp)
    if examples is not None:
        return root, examples

    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_name(f"{directory.name}.lock")):
        # Another process may have completed the export while this process awaited the lock.
        examples = _read_index(directory, stamp)
        if examples is not None:
            return root, examples
        log.info("Copying the images of tfds:%s to %s.", info.full_name, directory)
        shutil.rmtree(directory, ignore_errors=True)
        try:
            examples = _write_images(info, image_key, is_float, metadata_keys, root)
            text_sizes = {
                name: _write_file(root, name, text.encode())
                for name, text in (get_original_files(info) or {}).items()
            }
            index = {"stamp": stamp, "texts": text_sizes, "examples": examples}
            write_atomically(directory / _INDEX_FILE, json.dumps(index).encode())
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    return root, examples


def _compute_stamp(source: Path, image_key: str, metadata_keys: Collection[str]) -> str:
    """Return a cache key from the feature keys and the size and mtime of each file in `source`."""
    stats = [(file.name, file.stat()) for file in sorted(source.iterdir())]
    versions = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    return repr([image_key, sorted(metadata_keys), *versions])


def _read_index(directory: Path, stamp: str) -> list[dict[str, Any]] | None:
    """Return the exported examples, or None if the export is missing, outdated or corrupt."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = json.loads((directory / _INDEX_FILE).read_bytes())
        sizes = {example["path"]: example["size"] for example in index["examples"]} | index["texts"]
        root = directory / _IMAGE_DIRECTORY
        if index["stamp"] == stamp and all(
            (root / path).stat().st_size == size for path, size in sizes.items()
        ):
            return index["examples"]
    return None


def _write_images(
    info: tfds.core.DatasetInfo,
    image_key: str,
    is_float: bool,
    metadata_keys: Collection[str],
    root: Path,
) -> list[dict[str, Any]]:
    """Write every image under `root`, and return the examples as `export_images` does."""
    examples = []
    restores_file_names = get_original_files(info) is not None
    for split, split_info in info.splits.items():
        records = track_progress(
            read_examples(info, split), f"Copying {split}", split_info.num_examples
        )
        for index, record in enumerate(records):
            values = {
                key: [_decode_value(value) for value in record.get(key, ())]
                for key in metadata_keys
            }
            content = b"".join(record.get(image_key, ()))
            extension = "jpg" if content.startswith(_JPEG_MAGIC) else "png"
            if is_float:
                content, extension = _convert_float_png_to_tiff(content), "tif"
            if restores_file_names:
                path = str(values["file_name"][0])
            else:
                path = f"{split}/{index // _FILES_PER_DIRECTORY}/{index}.{extension}"
            size = _write_file(root, path, content)
            examples.append({"split": split, "path": path, "size": size, "values": values})
    return examples


def _write_file(root: Path, name: str, content: bytes) -> int:
    """Write `content` to `root / name`, which must be inside `root`, and return the byte count."""
    file = root / name
    if ".." in Path(name).parts or not file.is_relative_to(root):
        raise InputError(
            f"The dataset has a file name that points outside the export directory {root}: {name}.",
            code="path_outside_dataset",
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    return file.write_bytes(content)


def _decode_value(value: bytes | int | float) -> str | int | float:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def _convert_float_png_to_tiff(content: bytes) -> bytes:
    """Return a float32 TIFF from a TFDS PNG whose four channels are the bytes of a float32.

    For undecodable `content` the result is b"", which a run later reports as an unreadable file.
    """
    with suppress(OSError, ValueError), Image.open(io.BytesIO(content)) as packed:
        pixels = np.asarray(packed).view("<f4")[..., 0]
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "TIFF")
        return buffer.getvalue()
    return b""
