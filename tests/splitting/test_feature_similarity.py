import numpy as np
import pandas as pd
import pytest

from jbc.config.resolution import load_and_summarise
from jbc.config.schema import load_config
from jbc.data.builtin import read_wisconsin
from jbc.data.vectors.slides import SlideVectors, pack_slide_vectors
from jbc.splitting.feature_similarity import has_repeated_measurements
from jbc.splitting.partition import partition_dataset

PATIENTS = np.random.default_rng(0).permutation(np.arange(160) // 4)
LABELS = np.take(["benign", "malignant"], PATIENTS % 2)


def generate_features(column_count):
    rng = np.random.default_rng(column_count)
    noise = 0.3 * rng.normal(size=(len(PATIENTS), column_count))
    return rng.normal(size=(40, column_count))[PATIENTS] + noise


def write_bags(directory):
    rng = np.random.default_rng(1)
    for mean, label in zip(generate_features(24), LABELS, strict=True):
        slide = SlideVectors(mean + rng.normal(size=(30, 24)), np.full((30, 4), np.nan), {})
        path = directory / f"{rng.bytes(8).hex()}.h5"
        path.write_bytes(pack_slide_vectors(slide, path.stem))
        yield {"path": str(path), "label": label}


def split_data(source, **settings):
    config = load_config().with_values({"split.folds": 5, **settings})
    dataset, _ = load_and_summarise(source, config)
    return partition_dataset(dataset, config.split, config.data, config.seen, config.seed)


def measure_leaked_fraction(splits):
    leaks = [np.isin(PATIENTS[split.test], PATIENTS[split.development]) for split in splits]
    return np.concatenate(leaks).mean()


@pytest.mark.parametrize("file_type", ["h5", "npz", "csv"])
def test_partition_keeps_anonymous_patients_in_one_fold(file_type, tmp_path):
    source = tmp_path / f"features.{file_type}"
    if file_type == "h5":
        source = pd.DataFrame(write_bags(tmp_path))
    elif file_type == "npz":
        np.savez(source, vectors=generate_features(128), label=LABELS)
    else:
        table = pd.DataFrame(generate_features(12)).add_prefix("feature")
        table.assign(label=LABELS).to_csv(source, index=False)
    assert measure_leaked_fraction(split_data(source)[1]) < 0.05
    dataset, splits = split_data(source, data={"patient_column": "none"})
    assert dataset.cases["patient"].is_unique
    assert measure_leaked_fraction(splits) > 0.9


@pytest.mark.parametrize(
    "table",
    [
        read_wisconsin().table,
        np.random.default_rng(0).normal(size=(200, 12)) + 4 * (np.arange(200) % 2)[:, None],
        np.ones((10, 3)),
        np.arange(10.0)[:, None],
    ],
)
def test_has_repeated_measurements_is_false_for_independent_rows(table):
    assert not has_repeated_measurements(table)


def test_partition_keeps_most_tcga_patients_in_one_cluster(real_data):
    manifest = pd.read_csv(real_data / "tcga-brca/manifest.csv")
    anonymous = manifest[["label"]].assign(path=f"{real_data}/tcga-brca/" + manifest["path"])
    config = load_config().with_values({"data.positive": "ILC"})
    dataset, _ = load_and_summarise(anonymous, config.with_values({"data.patient_column": "none"}))
    dataset, _ = partition_dataset(dataset, config.split, config.data, config.seen, config.seed)
    has_several_slides = manifest["patient"].duplicated(keep=False)
    cluster_counts = dataset.cases["patient"][has_several_slides].groupby(manifest["patient"])
    assert (cluster_counts.nunique() == 1).mean() > 0.8
