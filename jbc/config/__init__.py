"""The option tables, the `Config` that combines the tables, and config resolution for a dataset."""
