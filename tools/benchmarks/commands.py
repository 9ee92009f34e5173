"""Time every command in a new process, with empty caches (cold) and then with full ones (warm).

    python -m tools.benchmarks.commands DATA... [--only train,predict] [--rows 10000] [--python]

Each DATA is a directory of labelled images. `--rows` adds generated tables of 100 features.
`--python` calls the public functions instead, without `tune_process`, and adds `ImageClassifier`.
`calibrate` requires two patients of each class in the test split of the search.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tools.benchmarks.processes import ProcessResult, run_jbc, run_python
from tools.benchmarks.timing import format_table

TABLE_JOBS = ("audit", "train", "search", "evaluate", "calibrate", "tune", "predict", "compare")
# Each job as a command line and as a Python call. TRAINED is the run directory that train writes,
# and SEARCHED is that of search, which holds out a fifth of the patients.
JOBS = {
    "train": ("train DATA --folds 5 --out OUT", "train(DATA, load_five_fold_config(), out=OUT)"),
    "audit": ("audit DATA", "audit(DATA)"),
    "features": ("features DATA --out OUT", "extract_features(DATA)"),
    "embed": ("embed DATA --out OUT", "embed(DATA, out=OUT)"),
    "search": ("search DATA --out OUT", "search(DATA, out=OUT)"),
    "evaluate": ("evaluate SEARCHED DATA --out OUT", "evaluate(SEARCHED, DATA, out=OUT)"),
    "calibrate": ("calibrate SEARCHED DATA --out OUT", "calibrate(SEARCHED, DATA, out=OUT)"),
    "ablate": (
        "ablate DATA --variants resnet,fs-resnet --out OUT",
        "ablate(DATA, load_five_fold_config(), variants=['resnet', 'fs-resnet'], out=OUT)",
    ),
    "tune": (
        "search DATA --target hyperparameters --out OUT",
        "search(DATA, target='hyperparameters', out=OUT)",
    ),
    "predict": ("predict TRAINED DATA --out OUT", "load(TRAINED).predict(DATA)"),
    "predict one": ("predict TRAINED IMAGE", "load(TRAINED).predict(IMAGE)"),
    "heatmaps": (
        "predict TRAINED DATA --heatmaps OUT",
        "write_heat_maps(jbc.load(TRAINED), DATA, OUT)",
    ),
    "segment": ("segment DATA --out OUT", "segment(DATA, OUT)"),
    "compare": ("compare TRAINED TRAINED", "compare([TRAINED, TRAINED])"),
    "ImageClassifier": ("", "ImageClassifier().fit(*read_cases(DATA, TRAINED))"),
}
PRELUDE = """
import jbc

def load_five_fold_config():
    return jbc.load_config().with_values({"split.folds": 5})

def read_cases(data, run):
    import pandas

    cases = pandas.read_csv(f"{run}/predictions.csv")
    return f"{data}/" + cases["id"], cases["label"], cases["patient"]
"""


def run_job(
    name: str, cache_state: str, data: Path, scratch: Path, from_python: bool
) -> ProcessResult:
    """Run the job `name` on `data` in a subprocess. `cache_state` names its output directory."""
    paths = {
        "DATA": data,
        "IMAGE": min(data.rglob("*.*g"), default=data),
        "TRAINED": scratch / "train-cold",
        "SEARCHED": scratch / "search-cold",
        "OUT": scratch / f"{name}-{cache_state}",
    }
    (command_line, call), cache = JOBS[name], scratch / name
    if not from_python:
        return run_jbc(
            *(paths.get(argument, argument) for argument in command_line.split()), cache=cache
        )
    values = [f"{key} = {str(path)!r}" for key, path in paths.items()]
    return run_python("-c", "\n".join([PRELUDE, *values, f"jbc.{call}"]), cache=cache)


def write_table(path: Path, row_count: int) -> Path:
    """Write a CSV file of `row_count` rows and 100 features, of which 10 are informative."""
    rng, patients = np.random.default_rng(0), np.arange(row_count) // 4
    values = rng.normal(size=(row_count, 100)) + 0.5 * rng.normal(size=(row_count, 100))[patients]
    values[:, :10] += 0.5 * (patients % 2)[:, None]
    labels = np.array(["benign", "malignant"])[patients % 2]
    table = pd.DataFrame(values.round(4)).add_prefix("f").assign(patient=patients, label=labels)
    table.to_csv(path, index=False)
    return path


def measure_jobs(
    data: Path, job_names: list[str], scratch: Path, from_python: bool
) -> dict[str, str]:
    """Return the cold time, warm time and peak memory of each job that applies to `data`."""
    timings = {}
    for name, (command_line, _) in JOBS.items():
        applies = (command_line or from_python) and (data.is_dir() or name in TABLE_JOBS)
        if name != "train" and not (name in job_names and applies):
            continue
        cold, warm = (
            run_job(name, cache_state, data, scratch, from_python)
            for cache_state in ("cold", "warm")
        )
        peak = max(cold.megabytes, warm.megabytes) / 1000
        timings[name] = f"{cold.seconds:.1f} / {warm.seconds:.1f} s, {peak:.1f} GB"
        print(data.name, name, timings[name], flush=True)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="*")
    parser.add_argument("--only", default=",".join(JOBS))
    parser.add_argument("--python", action="store_true")
    parser.add_argument("--rows", default="")
    args, columns = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as tables:
        counts = map(int, filter(None, args.rows.split(",")))
        for data in [*args.data, *(write_table(Path(tables, f"{n}.csv"), n) for n in counts)]:
            with tempfile.TemporaryDirectory() as scratch:
                columns[data.name] = measure_jobs(
                    data, args.only.split(","), Path(scratch), args.python
                )
    table = pd.DataFrame(columns).fillna("")
    print(format_table(["Cold / warm, peak", *table], table.itertuples()))


if __name__ == "__main__":
    main()
