"""Train on each public data set, and print its internal and external validation results.

    python -m tools.benchmarks.sites DATA [--presets fs-resnet] [--seeds 3] [--only breakhis]

DATA contains breakhis/, busi/, and bach/ and bus-uclm/ with a manifest.csv each. The task is benign
against malignant. Nothing is fitted on an external test set.
"""

import argparse
import tempfile
from pathlib import Path

import jbc

jbc.tune_process()

import numpy as np  # noqa: E402

from jbc.config.schema import parse_settings  # noqa: E402

SETS = {
    "breakhis": ("BreaKHis", "breakhis", "histology"),
    "bach": ("BACH", "bach/manifest.csv", "histology"),
    "busi": ("BUSI", "busi", "ultrasound"),
    "bus-uclm": ("BUS-UCLM", "bus-uclm/manifest.csv", "ultrasound"),
}
TASK = {"data.classes": "benign,malignant"}


def extract_metrics(results):
    test = results.metrics["test"]
    metrics = {
        name: test[name]["value"] for name in ("auc", "balanced_accuracy", "dice") if name in test
    }
    return metrics | {"unfamiliar": results.predictions["unfamiliar"].mean()}


def format_metrics(runs, same_modality):
    mean = {name: np.mean([run[name] for run in runs]) for name in runs[0]}
    if not same_modality:
        return f"{mean['unfamiliar']:.0%} out-of-distribution"
    text = f"{mean['auc']:.2f}, {mean['balanced_accuracy']:.2f}"
    text += f"; Dice {mean['dice']:.2f}" if "dice" in mean else ""
    return text + (
        f"; {mean['unfamiliar']:.0%} out-of-distribution" if mean["unfamiliar"] >= 0.05 else ""
    )


def measure_training_set(root, training_set, config, arguments, scratch):
    """Train on `training_set`, and return the metrics of each seed for each test set."""
    metrics_by_set = {
        name: [] for name in SETS if arguments.across or SETS[name][2] == SETS[training_set][2]
    }
    for seed in range(arguments.seeds):
        run = scratch / f"{training_set}-{seed}"
        trained = jbc.train(
            root / SETS[training_set][1], config.with_values({"seed": seed}), out=run
        )
        for name, runs in metrics_by_set.items():
            if name == training_set:
                runs.append(extract_metrics(trained))
            elif not seed or SETS[name][2] == SETS[training_set][2]:
                out, data = scratch / f"{run.name}-on-{name}", root / SETS[name][1]
                runs.append(
                    extract_metrics(jbc.evaluate(run, data, out=out, settings=TASK, noise=()))
                )
    return metrics_by_set


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--presets", default="fs-resnet")
    parser.add_argument("--only", default=",".join(SETS), help="The sets to train on.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--across", action="store_true", help="Test on the other modality too.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="Keep the runs in this directory.")
    arguments = parser.parse_args()

    print("AUC, and then balanced accuracy. Internal cross-validation is in italics.\n")
    print("| Preset | Trained on |", " | ".join(title for title, *_ in SETS.values()), "|")
    print("| --- " * (len(SETS) + 2) + "|")
    values = TASK | {"split.folds": arguments.folds} | parse_settings(arguments.set)
    with tempfile.TemporaryDirectory() as scratch:
        for preset in arguments.presets.split(","):
            config, directory = (
                jbc.load_config(preset).with_values(values),
                Path(arguments.keep or scratch, preset),
            )
            for training_set in arguments.only.split(","):
                metrics_by_set = measure_training_set(
                    arguments.data, training_set, config, arguments, directory
                )
                texts = {
                    name: format_metrics(runs, SETS[name][2] == SETS[training_set][2])
                    for name, runs in metrics_by_set.items()
                }
                texts[training_set] = f"*{texts[training_set]}*"
                row = " | ".join(texts.get(name, "") for name in SETS)
                print(f"| `{preset}` | {SETS[training_set][0]} | {row} |", flush=True)


if __name__ == "__main__":
    main()
