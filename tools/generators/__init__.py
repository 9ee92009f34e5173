"""Generators of documentation pages, test references and synthetic data sets."""
