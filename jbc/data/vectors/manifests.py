"""Load a manifest or a directory tree whose files contain tile features instead of images."""

from dataclasses import replace

from jbc.data.dataset import Dataset
from jbc.data.vectors.cases import make_column_names
from jbc.data.vectors.slides import UnreadableVectorsError, is_hdf5, scan_vector_files
from jbc.errors import InputError, format_truncated_list
from jbc.io.frames import UnreadableImageError


def has_vector_files(dataset: Dataset) -> bool:
    """Return whether the paths of `dataset` are HDF5 files.

    Raise `InputError` if the paths include both HDF5 files and images.
    """
    paths = dataset.cases["path"]
    is_vector_file = paths.map(is_hdf5)
    if is_vector_file.any() and not is_vector_file.all():
        raise InputError(
            f"The data lists both feature files "
            f"({format_truncated_list(paths[is_vector_file], 2)}) and images "
            f"({format_truncated_list(paths[~is_vector_file], 2)}). Use only one file type.",
            code="mixed_images_and_vectors",
        )
    return bool(is_vector_file.any())


def load_vector_files(dataset: Dataset) -> tuple[Dataset, dict[str, UnreadableImageError]]:
    """Return `dataset` with each readable file as a bag, and the other files' errors by path."""
    files, paths = dataset.files, dataset.cases["path"]
    rows, bags, errors, provenance = scan_vector_files(files)
    unreadable: dict[str, UnreadableImageError] = {
        paths[row]: UnreadableVectorsError(error.reason, dataset.root / paths[row], code=error.code)
        for row, error in errors.items()
    }
    dataset = dataset.take(rows)
    if not len(rows):
        return dataset, unreadable
    width = bags.means.shape[1]
    columns = tuple(make_column_names(width).tolist())
    dataset = replace(dataset, table=bags.means, columns=columns, instance_features=bags)
    dataset = replace(dataset, feature_provenance=provenance)
    note = f"The files contain {bags.sizes.min()} to {bags.sizes.max()} vectors of {width} columns."
    return dataset.add_bag_sizes(bags.sizes).add_note(note), unreadable
