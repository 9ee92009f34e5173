"""The classification heads, their training loop, and the conversion of scores to predictions."""
