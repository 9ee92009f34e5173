"""Development tools. Run each from the repository root, as `python -m tools.PACKAGE.MODULE`."""
