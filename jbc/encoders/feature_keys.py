"""The names under which encoder outputs are stored in a `FeatureSet` and in saved runs.

`FeatureKey` formats and parses these names, so that no other code depends on their syntax.
"""

from typing import NamedTuple, Self

VECTOR = "vector"
"""The name of the encoder output, [n, columns], that is part of the head's input vector."""


class FeatureKey(NamedTuple):
    """Identifies one output of one encoder."""

    encoder: str
    output: str = VECTOR

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Return the key parsed from `name`, which has the form "ENCODER" or "ENCODER.OUTPUT"."""
        encoder, _, output = name.partition(".")
        return cls(encoder, output or VECTOR)

    @property
    def name(self) -> str:
        """The stored feature name: "ENCODER" for the `VECTOR` output, or else "ENCODER.OUTPUT"."""
        return self.encoder if self.is_vector else f"{self.encoder}.{self.output}"

    @property
    def is_vector(self) -> bool:
        """Whether this output is part of the head's input vector."""
        return self.output == VECTOR


_VIEW_PREFIX = "view"


def format_view_name(index: int) -> str:
    """Return the encoder name of the frozen trunk at the zero-based `index`, such as "view1"."""
    return f"{_VIEW_PREFIX}{index + 1}"


def is_view_name(name: str) -> bool:
    """Return whether `name` is a result of `format_view_name`."""
    return name.startswith(_VIEW_PREFIX) and name.removeprefix(_VIEW_PREFIX).isdecimal()


FIRST_VIEW_MAPS = FeatureKey(format_view_name(0), "maps").name
"""The feature name of the first frozen trunk's last feature map, float16 [n, 4, 4, C].

The cascaded block reads this array.
"""
FIRST_VIEW_MEANS = FeatureKey(format_view_name(0), "means").name
"""The feature name of the first frozen trunk's mean activations in every stage, [n, channels]."""
PIXELS = FeatureKey("pixels", "rgb").name
"""The feature name of the preprocessed images for training a trunk, uint8 [n, H, W, 3]."""
THUMBNAILS = FeatureKey("thumbnails", "grey").name
"""The feature name of the flattened 64×64 greyscale images [n, 4096] for eigen-images."""
