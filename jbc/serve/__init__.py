"""An HTTP server for a trained model, which requires the optional dependencies in `serve`."""
