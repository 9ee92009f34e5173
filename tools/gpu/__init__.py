"""Checks that jbc compiles for a GPU, and computes the same results there as on a CPU."""
