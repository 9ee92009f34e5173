"""Readers for tabular input: manifests, which list images, and tables of numeric features."""
