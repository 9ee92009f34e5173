"""Measure the inference time of each encoder of an `Extractor`."""

import json
import time
from collections.abc import Sequence

import numpy as np

from jbc.encoders.batch import ImageBatch
from jbc.encoders.extractor import Extractor
from jbc.encoders.keys import compute_cache_key
from jbc.io.images import ImageRef
from jbc.runtime.cache import StageCache
from jbc.runtime.cluster import gather_messages
from jbc.runtime.devices import is_on_cpu

_MIN_IMAGES = 4


def measure_encoder_seconds(
    extractor: Extractor, images: Sequence[ImageRef], fingerprints: Sequence[str]
) -> dict[str, float]:
    """Return the seconds per image by encoder name, measured on one batch of `images`.

    The first encoder's time includes decoding. The result is cached under the images'
    `fingerprints` and broadcast, so that reruns and all processes get the same values.
    """
    encoders = [encoder for _, encoder in extractor.encoders]
    batch_size = max(_MIN_IMAGES, *(encoder.get_group_size(extractor.size) for encoder in encoders))
    rows = np.linspace(0, len(images) - 1, batch_size).astype(int)
    cache_keys = [compute_cache_key(encoder) for encoder in encoders]
    cache = StageCache("seconds", cache_keys, extractor.size, [fingerprints[row] for row in rows])
    entry = cache.get("") if all(cache_keys) else None
    if entry is None:
        sample = [images[row] for row in rows]
        _time_encoders(extractor, sample)  # The first call includes compilation.
        entry = {"seconds": _time_encoders(extractor, sample)}
        cache.put("", entry)
    durations = json.loads(gather_messages(json.dumps(entry["seconds"].tolist()))[0])
    seconds: dict[str, float] = {}
    for (name, _), duration in zip(extractor.encoders, durations, strict=True):
        seconds[name] = seconds.get(name, 0.0) + duration
    return seconds


def _time_encoders(extractor: Extractor, images: Sequence[ImageRef]) -> np.ndarray:
    """Run each encoder once on `images`, and return the seconds per image by encoder name."""
    # Prediction saturates all cores, so on a CPU the process time is the relevant, stable measure.
    clock = time.process_time if is_on_cpu() else time.perf_counter
    batch = ImageBatch(images, extractor.size, extractor.keep_aspect, extractor.remove_borders)
    timestamps = [clock()]
    for _, encoder in extractor.encoders:
        encoder(batch)
        timestamps.append(clock())
    return np.diff(timestamps) / len(images)
