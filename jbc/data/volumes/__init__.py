"""Read volumes (DICOM series, tomosynthesis and NIfTI files) as bags of slices."""
