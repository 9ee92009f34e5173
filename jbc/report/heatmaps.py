"""Draw a model's heatmaps, with one colour per class and one colour scale for all images."""

from itertools import cycle

from PIL import Image

from jbc.attribution.heatmaps import compute_heatmap, get_heatmap_scale
from jbc.attribution.layers import ClassPair
from jbc.encoders.feature_set import FeatureSet
from jbc.model.model import Model
from jbc.report.overlay import BLUE, RED, ColourKey, overlay_heatmap

COLOURS = {
    "red": RED,
    "orange": (255, 150, 0),
    "pink": (255, 60, 200),
    "yellow": (240, 225, 0),
    "violet": (140, 60, 255),
    "cyan": (0, 210, 255),
    "green": (0, 190, 120),
    "blue": BLUE,
}
"""The heatmap colours by colour name, ordered from warm to cool."""


def get_class_colours(model: Model) -> list[str]:
    """Return the colour name of each class of `model`.

    The positive class is red, other malignant classes have warm colours, and non-malignant classes
    have cool colours.
    """
    positive_colour, *other_colours = COLOURS
    warm_colours, cool_colours = cycle(other_colours), cycle(reversed(other_colours))
    colours = [
        next(warm_colours if is_malignant else cool_colours)
        for is_malignant in model.population.malignant[:-1]
    ]
    return [*colours, positive_colour]


def build_colour_key(model: Model, pair: ClassPair | None = None) -> ColourKey:
    """Map the name of each class in `pair` to its heatmap colour.

    If `pair` is None, the two entries are the other classes combined and the positive class.
    """
    if pair is None:
        *other_classes, positive_class = model.classes
        negative_name = f"not {positive_class}" if len(other_classes) > 1 else other_classes[0]
        return {negative_name: BLUE, positive_class: RED}
    colour_names = get_class_colours(model)
    return {model.classes[index]: COLOURS[colour_names[index]] for index in pair}


def draw_heatmap(
    model: Model, features: FeatureSet, image: Image.Image, pair: ClassPair, fold: int | None = None
) -> Image.Image:
    """Return `image` overlaid with the result of `compute_heatmap` for the same arguments."""
    heatmap = compute_heatmap(model, features, image, pair, fold)
    colours = build_colour_key(model, pair).values()
    return overlay_heatmap(image, heatmap, get_heatmap_scale(model), colours)
