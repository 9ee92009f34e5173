"""Read and write one slide's tile feature vectors in the HDF5 layout of TRIDENT, CLAM and STAMP."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jbc.data.vectors.archives import MAX_MAGNITUDE, list_hdf5_datasets
from jbc.data.vectors.limits import require_hdf5_size
from jbc.data.vectors.provenance import (
    UNKNOWN_PROVENANCE,
    FeatureProvenance,
    merge_provenances,
    parse_provenance,
    require_provenance,
)
from jbc.errors import InputError, format_truncated_list
from jbc.io.frames import UnreadableImageError
from jbc.runtime.progress import track_progress
from jbc.runtime.ragged import RaggedArray, average_rows

HDF5_SUFFIXES = (".h5", ".hdf5")
_FEATURE_ARRAYS = ("features", "feats")
_COORDS = "coords"
_TRIDENT_TILE_SIZE = "patch_size_level0"
_STAMP_TILE_SIZE = "tile_size_um"


class UnreadableVectorsError(UnreadableImageError):
    """Raised if the feature file `name` is unreadable or invalid. `reason` states the cause."""

    def __init__(self, reason: str, name: object = "", *, code: str = "unreadable_vectors") -> None:
        InputError.__init__(self, f"Cannot read the vectors in {name}: {reason}.", code=code)
        self.reason = reason


class SlideVectors(NamedTuple):
    """The tile features of one slide."""

    vectors: np.ndarray
    """The feature vector of each tile, [tiles, columns]."""
    boxes: np.ndarray
    """The left, top, right and bottom coordinates [tiles, 4] of each tile, with NaN if unknown.

    The unit is pixels, or microns for a STAMP file.
    """
    provenance: FeatureProvenance


class VectorFiles(NamedTuple):
    """The result of `scan_vector_files`: the readable files' vectors, and the read errors."""

    rows: np.ndarray
    """The indices of the readable files."""
    bags: RaggedArray
    """The vectors of each readable file, which are loaded on demand."""
    errors: dict[int, UnreadableImageError]
    """Maps each unreadable file's index to an error, of which only `reason` and `code` are valid.
    """
    provenance: FeatureProvenance


def is_hdf5(path: Path | str) -> bool:
    """Return whether `path` has an HDF5 extension."""
    return str(path).lower().endswith(HDF5_SUFFIXES)


def is_slide_vector_file(path: Path) -> bool:
    """Return whether the HDF5 file `path` is treated as the tile features of one slide.

    The result is False only if the file has the array `vectors`, which stores a whole data set.
    """
    import h5py

    with suppress(OSError), h5py.File(path, "r") as file:
        return "vectors" not in file
    return True


def read_slide_vectors(path: Path) -> SlideVectors:
    """Return the tile vectors, boxes and provenance in the HDF5 feature file `path`.

    Raise `UnreadableVectorsError` if the file is missing or invalid.
    """
    if not path.is_file():
        raise UnreadableVectorsError("the file does not exist", path, code="file_not_found")
    try:
        vectors, corners, attributes = _read_slide_arrays(path)
    except InputError as error:
        raise UnreadableVectorsError(str(error).rstrip("."), path, code=error.code) from None
    except PermissionError:
        raise UnreadableVectorsError(
            "permission is denied", path, code="permission_denied"
        ) from None
    except Exception:  # h5py raises many exception types for a corrupt file.
        reason = "the file is corrupt, or is not an HDF5 file"
        raise UnreadableVectorsError(reason, path, code="corrupt_archive") from None
    boxes = _compute_boxes(corners, len(vectors), attributes)
    return SlideVectors(vectors, boxes, parse_provenance(attributes))


def scan_vector_files(
    paths: Sequence[Path], width: int = 0, expected: FeatureProvenance = UNKNOWN_PROVENANCE
) -> VectorFiles:
    """Validate the feature files `paths`, and return the bags, errors and merged provenance.

    Only each bag's size and mean vector are stored. Accessing a bag reads the file again.

    Args:
        paths: One HDF5 file per slide.
        width: The number of columns that a trained model requires, or 0 for any number.
        expected: The feature provenance of that model.

    Raises:
        InputError: If the files conflict with each other or with `expected`.
    """
    sizes, means, provenances, errors = {}, {}, {}, {}
    for row, path in enumerate(track_progress(paths, "Checking vectors", len(paths))):
        try:
            vectors, _, provenances[row] = read_slide_vectors(path)
        except UnreadableImageError as error:
            errors[row] = error
            continue
        require_provenance(expected, provenances[row], path)
        # The comparison is also false for NaN.
        is_finite = max(vectors.max(), -vectors.min()) < np.float64(MAX_MAGNITUDE)
        if not is_finite:
            reason = (
                "the feature values must be finite numbers of magnitude below "
                f"{MAX_MAGNITUDE:g}, but got min={vectors.min():g}, max={vectors.max():g}"
            )
            errors[row] = UnreadableVectorsError(reason, code="non_finite_vectors")
        elif width and vectors.shape[1] != width:
            reason = f"the vectors have {vectors.shape[1]} columns, but the model requires {width}"
            errors[row] = UnreadableVectorsError(reason, code="feature_width_mismatch")
        else:
            sizes[row] = len(vectors)
            means[row] = average_rows(vectors).astype(np.float32)
    _require_equal_widths([(paths[row].name, len(mean)) for row, mean in means.items()])
    provenance = merge_provenances((paths[row].name, provenances[row]) for row in means)
    rows = np.array(list(sizes), int)
    bags = RaggedArray(
        np.array(list(sizes.values()), int),
        np.array(list(means.values())),
        lambda bag_index: read_slide_vectors(paths[rows[bag_index]]).vectors,
    )
    return VectorFiles(rows, bags, errors, provenance)


def pack_slide_vectors(slide: SlideVectors, name: str) -> bytes:
    """Serialize `slide` in TRIDENT's HDF5 layout. `coords` is omitted if any box is unknown."""
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        features = file.create_dataset(_FEATURE_ARRAYS[0], data=slide.vectors.astype(np.float32))
        features.attrs.update(name=name, **slide.provenance)
        if np.isfinite(slide.boxes).all():
            file[_COORDS] = np.rint(slide.boxes[:, :2]).astype(np.int64)
            size_px = round(np.median(slide.boxes[:, 2] - slide.boxes[:, 0]))
            file[_COORDS].attrs.update({"name": name, _TRIDENT_TILE_SIZE: size_px})
    return buffer.getvalue()


def _read_slide_arrays(path: Path) -> tuple[np.ndarray, np.ndarray, dict[str, object]]:
    """Return the features, the tile coordinates (empty if absent) and the attributes of `path`."""
    import h5py

    with h5py.File(path, "r") as file:
        datasets = list_hdf5_datasets(file)
        name = next((name for name in _FEATURE_ARRAYS if name in datasets), None)
        if name is None:
            raise InputError(
                "the file has no array 'features' or 'feats', only "
                f"{format_truncated_list(datasets) or 'no arrays'}",
                code="missing_vectors_array",
            )
        used_datasets = [datasets[key] for key in (name, _COORDS) if key in datasets]
        require_hdf5_size(path, used_datasets, "the file")
        vectors = _to_feature_matrix(np.asarray(datasets[name][()]), name)
        attributes = dict(file.attrs)
        for dataset in used_datasets:
            attributes.update(dataset.attrs)
        corners = np.asarray(datasets[_COORDS][()], float) if _COORDS in datasets else np.zeros(0)
    return vectors, corners, attributes


def _to_feature_matrix(array: np.ndarray, name: str) -> np.ndarray:
    """Convert the stored `array` to float32 [tiles, columns].

    A slide encoder's single vector [columns] and a batch [1, tiles, columns] are also accepted.
    """
    matrix = np.atleast_2d(array[0] if array.ndim == 3 and len(array) == 1 else array)
    if matrix.ndim != 2 or not array.ndim or matrix.dtype.kind not in "iuf":
        raise InputError(
            f"'{name}' must be a numeric array [tiles, columns], but is {array.dtype} of shape "
            f"{array.shape}",
            code="invalid_array_shape",
        )
    if not matrix.size:
        raise InputError(
            f"'{name}' has no tiles (shape {array.shape}), possibly because no tissue was detected",
            code="no_tiles",
        )
    return matrix.astype(np.float32, copy=False)


def _compute_boxes(
    corners: np.ndarray, tile_count: int, attributes: Mapping[str, object]
) -> np.ndarray:
    """Return the tile boxes [tile_count, 4] from the top-left `corners`, with NaN if unknown.

    CLAM's `attributes` have no tile size, so the right and bottom edges are NaN for CLAM files.
    """
    if corners.size != 2 * tile_count:
        return np.full((tile_count, 4), np.nan)
    corners = corners.reshape(tile_count, 2)
    sizes = (attributes.get(name) for name in (_TRIDENT_TILE_SIZE, _STAMP_TILE_SIZE))
    tile_size = next((size for size in sizes if isinstance(size, np.number)), np.nan)
    return np.hstack([corners, corners + tile_size])


def _require_equal_widths(files: Sequence[tuple[str, int]]) -> None:
    """Raise `InputError` unless all (file name, column count) pairs have the same count."""
    first_files: dict[int, str] = {}
    for file_name, width in files:
        first_files.setdefault(width, file_name)
    if len(first_files) > 1:
        examples = format_truncated_list(
            f"{width} columns (as in {file_name})"
            for width, file_name in sorted(first_files.items())
        )
        raise InputError(
            f"These files' vectors come from different encoders: {examples}. Use files from a "
            "single encoder.",
            code="mixed_feature_widths",
        )
