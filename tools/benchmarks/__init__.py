"""Measurements of speed, memory, accuracy and fault tolerance, which docs/figures.md reports."""
