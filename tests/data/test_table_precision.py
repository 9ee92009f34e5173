import numpy as np
import pandas as pd

from jbc.classifiers.scaling import Scaling
from jbc.config.resolution import load_and_summarise
from jbc.data.dataset import DECODING_MARKER
from jbc.data.instance_handlers import add_row_fingerprints
from jbc.encoders.feature_set import FeatureSet
from jbc.runtime.fingerprints import compute_fingerprint
from tests.inputs import load_rows


def test_scaling_preserves_small_variance_around_large_mean(tmp_path, small_config):
    deviations = np.random.default_rng(0).normal(size=(40, 2))
    frame = pd.DataFrame(deviations + np.array([1e7, -1e9]), columns=["a", "b"])
    frame.assign(label=["benign", "malignant"] * 20).to_csv(tmp_path / "t.csv", index=False)
    dataset, _ = load_and_summarise(tmp_path / "t.csv", small_config)
    assert dataset.cases["patient"].nunique() == 40
    scaling = Scaling.fit(FeatureSet.from_table(dataset.table))
    for cases in (tmp_path / "t.csv", frame):
        vectors = scaling.apply(FeatureSet.from_table(load_rows(cases, dataset.columns).table))
        np.testing.assert_allclose(
            vectors, (deviations - deviations.mean(0)) / deviations.std(0), atol=1e-5
        )
    # Saved runs identify rows by the fingerprints of their float32 values.
    row_fingerprint = (
        add_row_fingerprints(dataset).cases["fingerprint"].iloc[0].partition(DECODING_MARKER)[0]
    )
    assert row_fingerprint == compute_fingerprint(dataset.table[0].astype(np.float32).tobytes())
