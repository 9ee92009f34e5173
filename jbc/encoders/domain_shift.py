"""Encode copies of images under a simulated domain shift."""

import hashlib
import zlib
from collections.abc import Sequence
from enum import StrEnum
from functools import partial

import numpy as np

from jbc.encoders.extractor import Extractor
from jbc.encoders.feature_set import FeatureSet
from jbc.imaging.tissue import augment_stain
from jbc.io.frames import Frame
from jbc.io.images import ImageRef, open_image
from jbc.io.images.scale import read_declared_mpp
from jbc.runtime.threads import map_in_threads

_BATCH_SIZE = 32
_LOG_GAIN_STD = 0.25


class DomainShift(StrEnum):
    """A simulated change of site. `details.json` stores the value as `search.shift`."""

    STAIN = "restained"
    """Stain augmentation, for histology."""
    GAIN = "at another gain"
    """A random gain and gamma, for the other modalities."""

    def apply(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a randomly shifted copy of the uint8 image `pixels` [H, W, 3]."""
        if self is DomainShift.STAIN:
            return augment_stain(pixels, rng)
        gain, gamma = np.exp(rng.normal(0, _LOG_GAIN_STD, 2))
        lookup_table = np.rint(255 * gain * np.linspace(0, 1, 256) ** gamma)
        return lookup_table.clip(0, 255).astype(np.uint8)[pixels]


def encode_shifted_images(
    extractor: Extractor, images: Sequence[ImageRef], shift: DomainShift
) -> FeatureSet:
    """Apply `shift` to each of `images`, and return the features that `extractor` computes."""
    batches = []
    for start in range(0, len(images), _BATCH_SIZE):
        copies = map_in_threads(partial(_shift_image, shift), images[start : start + _BATCH_SIZE])
        frames, fingerprints = zip(*copies, strict=True)
        batches.append(extractor(frames, fingerprints))
    return FeatureSet.from_arrays(
        {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    )


def _shift_image(shift: DomainShift, image: ImageRef) -> tuple[Frame, str]:
    """Return the shifted `image` and its fingerprint. The pixels seed the shift, for caching."""
    pixels = np.asarray(open_image(image))
    pixels = shift.apply(pixels, np.random.default_rng(zlib.crc32(pixels.tobytes())))
    fingerprint = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()
    return Frame(pixels, mpp=read_declared_mpp(image)), fingerprint
