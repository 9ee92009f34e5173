"""The fitted model: its stages, its branches, and the ensemble of its folds."""
