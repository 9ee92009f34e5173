"""Baseline segmentation methods, which need no mask network and no compilation per image size."""
