"""Load sources as `Model.predict` does, for tests that have no model."""

from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset
from jbc.data.sources.spec import InputSpec, VolumeHandling


def load_images(source, origin=None, volumes=VolumeHandling.IGNORE, **options):
    """Return a `Dataset` with one case for each image or frame in `source`."""
    spec = InputSpec(origin=origin, volumes=volumes)
    return load_dataset(source, DataOptions(**options), spec=spec)


def load_rows(source, columns):
    """Return a `Dataset` whose `table` has the feature `columns` of `source`."""
    return load_dataset(source, DataOptions(), spec=InputSpec(feature_columns=tuple(columns)))
