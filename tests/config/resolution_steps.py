"""Single steps of `resolve_config`, for tests that have no dataset or must load no weights."""

from jbc.config.image_resolution import derive_image_values
from jbc.config.summary import ImageSummary
from jbc.config.trunk_resolution import load_classifier_trunks


def resolve_image_options(config, images, sizes):
    """Return `config` with its input size, tiling and robust input resolved for `images`."""
    return config.with_values(derive_image_values(config, ImageSummary(images, sizes)))


def open_trunks(config, in_colour):
    """Return `config` with its trunk options resolved, and its trunks in their stored order."""
    values, trunks = load_classifier_trunks(config, in_colour)
    return config.with_values(values), trunks.stored_order
