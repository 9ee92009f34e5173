"""The sources that `load_dataset` accepts for an existing model, whether on disk or in memory."""
