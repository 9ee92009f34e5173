"""TFDS builders for BreaKHis and mini-MIAS, which read a manually downloaded and unpacked copy.

Importing this module registers the builders with tensorflow-datasets as `breakhis` and `mini_mias`.
"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow_datasets as tfds

from jbc.data import breakhis, mias
from jbc.data.dataset import FINDINGS, DataOptions
from jbc.data.discovery import find_images
from jbc.errors import InputError
from jbc.io.images import open_image
from jbc.io.lesions import POSITION_COLUMNS

# The default format, TFRecord, requires TensorFlow, and ArrayRecord is installed only on Linux.
_FILE_FORMAT = "array_record" if sys.platform == "linux" else "parquet"
_EXAMPLES_PER_SHARD = 256
_DOWNLOAD_INSTRUCTIONS = (
    "Download {} from {}, and unpack or symlink the dataset into the manual download directory."
)
_UNKNOWN_LABEL = -1  # TFDS's value for a missing ClassLabel.
_PNG_AND_JPEG_MAGIC = (b"\x89PNG", b"\xff\xd8")

Example = dict[str, Any]


class _DirectoryBuilder(tfds.core.ShardBasedBuilder):
    """The base class of builders that convert a directory of images into one split, `train`.

    Neither dataset defines a patient-disjoint split. Shards are written directly, because
    `GeneratorBasedBuilder` requires TensorFlow to shuffle more than 1 GB. The original directory
    can be restored from each example's `file_name` and the text files in the metadata `jbc_files`.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, *, file_format: str = _FILE_FORMAT, **options: Any) -> None:
        super().__init__(file_format=file_format, **options)

    def _build_info(self, features: dict[str, Any], **metadata: str) -> tfds.core.DatasetInfo:
        """Return the `DatasetInfo` for `features`, plus `file_name` and `patient`."""
        text_features = {name: tfds.features.Text() for name in ("file_name", "patient")}
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(text_features | features),
            supervised_keys=("image", "label"),
            metadata=tfds.core.MetadataDict(jbc_files={}),
            **metadata,
        )

    def _find_downloaded_images(
        self, manager: tfds.download.DownloadManager, is_member: Callable[[Path], object]
    ) -> tuple[Path, list[Path]]:
        """Return the dataset's root directory and the images that satisfy `is_member`.

        All datasets share the manual download directory. The root is the subdirectory that contains
        all the images, or the manual download directory itself if no subdirectory does.
        """
        try:
            manual_directory = Path(manager.manual_dir)
        except AssertionError as error:
            raise InputError(" ".join(str(error).split()), code="tfds_download_missing") from None
        images = [image for image in find_images(manual_directory) if is_member(image)]
        if not images:
            raise InputError(
                f"{manual_directory} contains no image of {self.name}. "
                f"{self.MANUAL_DOWNLOAD_INSTRUCTIONS}",
                code="tfds_download_missing",
            )
        root, *other_roots = {
            manual_directory / image.relative_to(manual_directory).parts[0] for image in images
        }
        return (manual_directory if other_roots or root.is_file() else root), images


class Breakhis(_DirectoryBuilder):
    """The BreaKHis histology dataset, registered as `breakhis`.

    Args:
        file_format: The TFDS record format: "array_record" on Linux, and otherwise "parquet".
        **options: The arguments of `tfds.core.DatasetBuilder`, such as `data_dir`.

    Example:
        >>> Breakhis.name
        'breakhis'
        >>> Breakhis(data_dir="tensorflow_datasets").download_and_prepare()  # doctest: +SKIP
    """

    HOMEPAGE = "http://web.inf.ufpr.br/vri/breast-cancer-database"
    MANUAL_DOWNLOAD_INSTRUCTIONS = _DOWNLOAD_INSTRUCTIONS.format("BreaKHis", HOMEPAGE)

    def _info(self) -> tfds.core.DatasetInfo:
        return self._build_info(
            {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=FINDINGS),
                "subtype": tfds.features.ClassLabel(names=list(breakhis.SUBTYPES.values())),
                "magnification": np.int64,
            },
            description="Histology of benign and malignant breast tumours, at four magnifications.",
            homepage=self.HOMEPAGE,
            citation="Spanhol, Oliveira, Petitjean and Heutte (2016). A Dataset for Breast Cancer "
            "Histopathological Image Classification. doi:10.1109/TBME.2015.2496264",
            license="Non-commercial research, citing the paper.",
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        root, images = self._find_downloaded_images(
            dl_manager, lambda image: breakhis.BREAKHIS_FILE_NAME.search(image.name)
        )
        cases = breakhis.read_breakhis(root, images, DataOptions()).cases
        columns = ["patient", "label", "subtype", "magnification"]
        examples = cases[columns].assign(file_name=cases["path"]).to_dict("records")
        return _make_shard_iterators(examples, root.joinpath)


class MiniMias(_DirectoryBuilder):
    """The mini-MIAS mammography dataset, registered as `mini_mias`.

    Args:
        file_format: The TFDS record format: "array_record" on Linux, and otherwise "parquet".
        **options: The arguments of `tfds.core.DatasetBuilder`, such as `data_dir`.

    Example:
        >>> MiniMias.name
        'mini_mias'
        >>> MiniMias(data_dir="tensorflow_datasets").download_and_prepare()  # doctest: +SKIP
    """

    HOMEPAGE = "http://peipa.essex.ac.uk/info/mias.html"
    MANUAL_DOWNLOAD_INSTRUCTIONS = _DOWNLOAD_INSTRUCTIONS.format(
        "mini-MIAS, with its Info.txt,", HOMEPAGE
    )

    def _info(self) -> tfds.core.DatasetInfo:
        lesion_features = {
            "finding": tfds.features.Text(),
            "label": tfds.features.ClassLabel(names=FINDINGS),
            **dict.fromkeys(POSITION_COLUMNS, np.float32),
        }
        return self._build_info(
            {
                "image": tfds.features.Image(shape=(None, None, 1)),
                "label": tfds.features.ClassLabel(names=["normal", *FINDINGS]),
                "lesions": tfds.features.Sequence(lesion_features),
            },
            description="Mammograms, each labelled by its most severe lesion. A lesion's x and y "
            "are measured from the bottom-left corner, and are NaN if Info.txt has no position.",
            homepage=self.HOMEPAGE,
            citation="Suckling et al. (1994). The Mammographic Image Analysis Society Digital "
            "Mammogram Database.",
            license="Research only, under the MIAS licence agreement.",
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        root, images = self._find_downloaded_images(
            dl_manager, lambda image: mias.MIAS_FILE_NAME.fullmatch(image.stem)
        )
        annotations = mias.find_ground_truth_table(root, images)
        if annotations is None:
            raise InputError(
                f"{root} has no ground-truth table. {self.MANUAL_DOWNLOAD_INSTRUCTIONS}",
                code="missing_ground_truth_table",
            )
        self.info.metadata["jbc_files"] = {"Info.txt": annotations.to_csv(sep=" ", index=False)}
        paths = mias.map_image_paths(root, images)
        examples = [
            {
                "file_name": paths[image_id],
                "patient": mias.get_mias_patient(image_id),
                **_build_lesion_features(rows),
            }
            for image_id, rows in annotations[annotations["film"].isin(paths)].groupby("film")
        ]
        if not examples:
            raise InputError(
                f"The ground-truth table in {root} lists none of the images in the directory "
                f"({len(images)} images found). {self.MANUAL_DOWNLOAD_INSTRUCTIONS}",
                code="ground_truth_mismatch",
            )
        return _make_shard_iterators(examples, lambda name: _read_as_png(root / name))


def _make_shard_iterators(
    examples: list[Example], load_image: Callable[[str], Any]
) -> dict[str, list[Any]]:
    """Return `{"train": functions}`, with one generator function per shard of `examples`.

    `load_image` maps an example's `file_name` to the image path or the encoded image.
    """

    def iter_shard(start: int) -> Iterator[tuple[str, Example]]:
        for example in examples[start : start + _EXAMPLES_PER_SHARD]:
            yield example["file_name"], {**example, "image": load_image(example["file_name"])}

    starts = range(0, len(examples), _EXAMPLES_PER_SHARD)
    return {"train": [partial(iter_shard, start) for start in starts]}


def _build_lesion_features(rows: pd.DataFrame) -> Example:
    """Return the features `label` and `lesions` for the ground-truth `rows` of one mammogram."""
    rows = rows[rows["finding"] != "NORM"]
    # `get_indexer` returns -1, which is `_UNKNOWN_LABEL`, for any other severity.
    lesions = rows.assign(label=pd.Index(["B", "M"]).get_indexer(rows["severity"]))
    label: str | int = "normal"
    if not lesions.empty:
        max_severity = lesions["label"].max()
        label = _UNKNOWN_LABEL if max_severity == _UNKNOWN_LABEL else FINDINGS[max_severity]
    columns = ["finding", "label", *POSITION_COLUMNS]
    return {"label": label, "lesions": lesions[columns].to_dict("records")}


def _read_as_png(path: Path) -> bytes:
    """Return the image `path` as PNG, because TensorFlow cannot decode the original PGM files.

    PNG, JPEG and undecodable files are returned unchanged. A run later reports undecodable files.
    """
    content = path.read_bytes()
    if not content.startswith(_PNG_AND_JPEG_MAGIC):
        with suppress(InputError):
            buffer = io.BytesIO()
            open_image(path).convert("L").save(buffer, "PNG", compress_level=1)
            return buffer.getvalue()
    return content


BUILDERS = {builder.name: builder for builder in (Breakhis, MiniMias)}
