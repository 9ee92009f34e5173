"""Time duplicate detection and appearance clustering as a function of the image count.

    python -m tools.benchmarks.duplicates [--sizes 25000 50000 100000 200000]

Decoding is excluded. The perceptual hashes are random, and a tenth of them are transposed copies
of others with 5% of their bits flipped.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd

from jbc.data.dataset import Dataset
from jbc.data.duplicates import group_duplicates
from jbc.splitting.appearance_clusters import assign_appearance_clusters
from jbc.splitting.training_record import TrainingSetRecord
from tools.benchmarks.timing import format_table, time_call


def generate_dataset(image_count: int) -> Dataset:
    """Generate a dataset of `image_count` perceptual hashes, without image files."""
    rng, copy_count = np.random.default_rng(0), image_count // 10
    bits = rng.random((image_count, 16, 16), np.float32) < 0.5
    bits[-copy_count:] = bits[:copy_count].swapaxes(1, 2) ^ (
        rng.random((copy_count, 16, 16)) < 0.05
    )
    names = np.arange(image_count).astype(str)
    cases = pd.DataFrame({"path": names, "fingerprint": names, "pixels": names, "patient": ""})
    cases["label"] = rng.choice(["benign", "malignant"], image_count)
    cases["signature"] = [np.packbits(image_bits).tobytes().hex() for image_bits in bits]
    return Dataset(
        "images", cases, half_descriptors=rng.standard_normal((image_count, 2, 89), np.float32)
    )


def measure_dataset(image_count: int, clock) -> list[str]:
    """Return one table row: the number of detected duplicates, and the time of each step."""
    dataset = generate_dataset(image_count)
    grouped = group_duplicates(dataset)
    training_record = TrainingSetRecord().add_cases(grouped, np.arange(image_count))
    jobs = [
        partial(group_duplicates, dataset),
        partial(training_record.find_overlap, grouped),
        partial(assign_appearance_clusters, grouped, 5),
    ]
    detection_text = (
        f"{image_count - grouped.cases['patient'].nunique():,} of {image_count // 10:,}"
    )
    return [f"{image_count:,}", detection_text, *(f"{time_call(job, clock):.1f} s" for job in jobs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[25_000, 50_000, 100_000, 200_000])
    parser.add_argument("--cpu", action="store_true", help="Count CPU time, on a busy machine.")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu else time.perf_counter
    header = ["Images", "Copies found", "Within the set", "Against a run", "Clusters"]
    print(
        format_table(
            header, (measure_dataset(image_count, clock) for image_count in arguments.sizes)
        )
    )
