"""Generate bags of feature vectors with a known class signal, for benchmarks and tests."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_TISSUE_TYPE_COUNT = 6


@dataclass(frozen=True)
class BagGenerator:
    """Generate tiles as unit Gaussian noise around the mean vector of one of six tissue types.

    Each bag has random tissue proportions and a random stain offset.
    """

    bag_count: int = 200
    dimension: int = 384
    median_size: int = 300
    """The median tile count. Bag sizes are log-normal and independent of the class."""
    log_size_std: float = 0.8
    signal_fraction: float = 0.02
    """The fraction of a bag's tiles that carry the signal. Bags of class 0 have no signal."""
    signal_norm: float = 5.0
    """The norm of the signal, whose direction is random. The noise has norm √dimension."""
    stain_std: float = 0.3
    class_count: int = 2
    seed: int = 0

    def generate_bags(self) -> Iterator[tuple[np.ndarray, int]]:
        """Yield each bag's tiles [size, dimension] and class. The signal tiles come first."""
        rng = np.random.default_rng(self.seed)
        signals = rng.normal(size=(self.class_count, self.dimension))
        signals *= self.signal_norm / np.linalg.norm(signals, axis=1, keepdims=True)
        tissue_means = rng.normal(size=(_TISSUE_TYPE_COUNT, self.dimension))
        tissue_means = np.float32(4 / np.sqrt(self.dimension) * tissue_means)
        for bag_index in range(self.bag_count):
            size = round(self.median_size * np.exp(self.log_size_std * rng.normal())) or 1
            tiles = rng.standard_normal((size, self.dimension), np.float32)
            proportions = rng.dirichlet(np.ones(_TISSUE_TYPE_COUNT))
            tiles += tissue_means[rng.choice(_TISSUE_TYPE_COUNT, size, p=proportions)]
            tiles += np.float32(rng.normal(0, self.stain_std, self.dimension))
            label = bag_index % self.class_count
            if label:
                tiles[: round(self.signal_fraction * size) or 1] += np.float32(signals[label])
            yield tiles, label
