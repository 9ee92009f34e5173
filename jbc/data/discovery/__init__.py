"""Find the images under a directory, and separate the cases from masks, overlays and crops."""

from jbc.data.discovery.directory_scan import (
    DirectoryScan,
    find_images,
    list_mask_files,
    scan_directory,
)

__all__ = ["DirectoryScan", "find_images", "list_mask_files", "scan_directory"]
