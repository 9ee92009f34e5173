"""Implementations that use other libraries, as baselines and as test oracles."""
