"""Read and write feature vectors in `.npz` and `.h5` files, such as the output of `jbc embed`."""

from jbc.data.vectors.archives import ARCHIVE_SUFFIXES, is_archive
from jbc.data.vectors.cases import pack_vectors, read_named_vectors, read_vectors

__all__ = ["ARCHIVE_SUFFIXES", "is_archive", "pack_vectors", "read_named_vectors", "read_vectors"]
