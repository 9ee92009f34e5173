"""Locate a prepared TFDS dataset by name and read the records, without downloading anything."""

import os
import shutil
import struct
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.core import naming, read_only_builder, registered
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

from jbc.errors import InputError, format_truncated_list

# The builder in `jbc.data.tfds.builders` for each accepted dataset name.
_BUILDER_NAMES = {
    "breakhis": "breakhis",
    **dict.fromkeys(["mias", "mini_mias", "mini-mias"], "mini_mias"),
}
# A TFRecord consists of a length, a checksum of the length, the data and a checksum of the data.
_TFRECORD_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


def find_prepared(name: str) -> tfds.core.DatasetBuilder:
    """Return the builder of the dataset `name`, given as NAME[/CONFIG][:VERSION].

    The dataset must be in `TFDS_DATA_DIR`. BreaKHis and mini-MIAS are prepared on first use.
    """
    configured_directory = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    data_directory = Path(configured_directory).expanduser().absolute()
    stem, colon, version = name.partition(":")
    builder_name = _BUILDER_NAMES.get(stem.casefold())
    name = (builder_name or stem) + colon + version
    if not naming.is_valid_dataset_name(name) or "=" in name:
        raise InputError(
            f"'tfds:{name}' is not of the form tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.0.0.",
            code="invalid_tfds_name",
        )
    builder = _load_builder(name, data_directory)
    if builder is None and builder_name:
        _prepare_dataset(builder_name, data_directory)
        builder = _load_builder(name, data_directory)
    if builder is None:
        available = format_truncated_list(_list_prepared(data_directory), 20) or "no dataset"
        raise InputError(
            f"tfds:{name} is not prepared in {data_directory} (TFDS_DATA_DIR), which contains "
            f"{available}. jbc does not download datasets. For a dataset in the TFDS catalogue, "
            f"run tfds.builder({name!r}).download_and_prepare() in an environment with TensorFlow. "
            "Reading the result does not require TensorFlow.",
            code="tfds_not_prepared",
        )
    return builder


def read_examples(info: tfds.core.DatasetInfo, split: str) -> Iterator[dict[str, Any]]:
    """Yield each example in `split` as a dict of value lists by feature key, as in {"label": [1]}.

    Images remain encoded.
    """
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in _READERS:
        raise InputError(
            f"tfds:{info.full_name} has the unsupported file format {file_format}. Prepare the "
            f"dataset with one of {format_truncated_list(_READERS)}.",
            code="unsupported_tfds_format",
        )
    split_info = info.splits[split]
    for file, expected_count in zip(split_info.filepaths, split_info.shard_lengths, strict=True):
        count, reason = 0, ""
        try:
            for record in _READERS[file_format](Path(file)):
                count += 1
                yield {
                    name: getattr(feature, feature.WhichOneof("kind") or "bytes_list").value
                    for name, feature in Example.FromString(record).features.feature.items()
                }
        except Exception as error:  # Each record format and protobuf has its own exception types.
            reason = f" ({error})"
        if reason or count != expected_count:
            raise InputError(
                f"Read {count} of the {expected_count} examples in {file}{reason}. Delete "
                f"{info.data_dir} and prepare the dataset again.",
                code="corrupt_tfds_shard",
            )


def _load_builder(name: str, data_directory: Path) -> tfds.core.DatasetBuilder | None:
    """Return a read-only builder for the dataset `name`, or None if it is not prepared."""
    try:
        return read_only_builder.builder_from_files(name, data_dir=str(data_directory))
    except registered.DatasetNotFoundError:
        return None
    except Exception as error:  # The parser of each metadata file has its own exception types.
        raise InputError(
            f"Cannot read the metadata of tfds:{name} in {data_directory}: {error} Prepare the "
            "dataset again.",
            code="corrupt_tfds_metadata",
        ) from None


def _list_prepared(data_directory: Path) -> list[str]:
    """Return NAME[/CONFIG]:VERSION for each dataset in `data_directory`."""
    info_files = [
        *data_directory.glob("*/*/dataset_info.json"),
        *data_directory.glob("*/*/*/dataset_info.json"),
    ]
    directories = (file.parent.relative_to(data_directory) for file in sorted(info_files))
    return [
        f"{path.parent.as_posix()}:{path.name}" for path in directories if path.name[0].isdigit()
    ]


def _prepare_dataset(name: str, data_directory: Path) -> None:
    """Run the jbc builder `name`, after removing the output of any interrupted earlier run."""
    from jbc.data.tfds.builders import BUILDERS

    (data_directory / "downloads/manual").mkdir(parents=True, exist_ok=True)
    # TFDS prints progress to standard output, which jbc reserves for results.
    with FileLock(data_directory / f".{name}.lock"), redirect_stdout(sys.stderr):
        for incomplete_directory in (data_directory / name).glob("incomplete.*"):
            shutil.rmtree(incomplete_directory)
        BUILDERS[name](data_dir=data_directory).download_and_prepare()


def _read_tfrecord(path: Path) -> Iterator[bytes]:
    """Yield the records of a TFRecord file, without verifying their checksums."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(_TFRECORD_HEADER.size):
            length, _ = _TFRECORD_HEADER.unpack(header)
            if file.tell() + length + _CHECKSUM_BYTES > file_size:
                raise EOFError(
                    f"the file is truncated at byte {file_size:,}, in a record of {length:,} bytes"
                )
            yield file.read(length)
            file.read(_CHECKSUM_BYTES)


def _read_array_record(path: Path) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path))
    for _ in range(reader.num_records()):
        yield reader.read()
    reader.close()


def _read_parquet(path: Path) -> Iterator[bytes]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        for batch in file.iter_batches(batch_size=64):
            yield from batch.column(0).to_pylist()


_READERS = {
    "array_record": _read_array_record,
    "parquet": _read_parquet,
    "tfrecord": _read_tfrecord,
}
