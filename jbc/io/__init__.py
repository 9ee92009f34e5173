"""Decode files and uploaded bytes to arrays.

The subpackages read ordinary images and NIfTI volumes (`images`), DICOM (`dicom`) and whole-slide
images (`slides`), and detect corrupt compressed data (`integrity`). `jbc.data` selects the files
that are cases, and assigns labels and patients to the cases.
"""
