"""Read DICOM files with pydicom, which is slow to import and is therefore imported lazily."""

from jbc.io.dicom.display import read_frame
from jbc.io.dicom.header import count_frames, is_dicom
from jbc.io.dicom.identity import Identity, read_identity
from jbc.io.dicom.provenance import read_provenance
from jbc.io.dicom.roles import Role, find_coarser_slide_levels, find_raw_duplicates, read_role
from jbc.io.dicom.series import SliceMetadata, compute_volume_window, read_slice_metadata

__all__ = [
    "Identity",
    "Role",
    "SliceMetadata",
    "compute_volume_window",
    "count_frames",
    "find_coarser_slide_levels",
    "find_raw_duplicates",
    "is_dicom",
    "read_frame",
    "read_identity",
    "read_provenance",
    "read_role",
    "read_slice_metadata",
]
