"""Image processing on arrays: colour spaces, stain normalisation, borders and segmentation."""
