"""Kill train and search at seeded random points, and verify that --resume gives identical output.

    python -m tools.benchmarks.resume [--kills 20] [--seed 0]

Each kill follows one of the command's file operations on its run directory by a few milliseconds,
so machine load barely moves it. Each command runs in a forked process, which shares the imports.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count, cycle, islice
from pathlib import Path

_TABLE = "table.csv --set selection.steps=5 --set training.epochs=2"
JOBS = {
    "train": f"train {_TABLE} --folds 2",
    "search of features": f"search {_TABLE}",
    "search of hyperparameters": f"search {_TABLE} --target hyperparameters "
    "--set tuning.population=4 --set tuning.steps=3",
    "fine-tuning": "train images --config psownn-cnn --set preprocess.size=32 "
    "--set training.epochs=6 --set training.refit=true",
}
_OPERATIONS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")


def read_run_contents(run: Path) -> dict[str, object]:
    """Return the files of `run` by relative path, and the arrays of its loaded model."""
    import jax
    import numpy as np

    import jbc

    paths = [path for path in run.rglob("*") if len(path.relative_to(run).parts) <= 2]
    model = jbc.load(run)
    arrays = jax.tree.leaves(
        [*(trunk.variables for trunk in model.trunks), *map(asdict, model.folds)]
    )
    files = {str(path.relative_to(run)): path.is_file() and path.read_bytes() for path in paths}
    return {
        **files,
        # The header contains the directory name and the date.
        "report.html": (run / "report.html").read_bytes().partition(b"</header>")[2],
        "arrays": [np.asarray(array).tobytes() for array in arrays],
    }


def find_differences(run: Path, reference: Path) -> list[str]:
    """Return the names of the files, or "arrays", in which `run` and `reference` differ."""
    actual, expected = read_run_contents(run), read_run_contents(reference)
    return sorted(name for name in actual | expected if actual.get(name) != expected.get(name))


def _run_in_child(function, *arguments) -> int:
    """Call `function` in a child process, and return its exit status.

    The parent never starts JAX's threads, so forking is safe.
    """
    child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        function(*arguments)
    except SystemExit as stop:
        os._exit(stop.code or 0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def _run_command(job: str, out: str, kill_index: int = -1, delay: float = 0) -> None:
    """Run `job` with --resume, and SIGKILL it `delay` seconds after file operation `kill_index`."""
    from jbc.classifiers import training_checkpoints
    from jbc.cli.main import main

    operations: Iterator[int] = count()

    def schedule_kill(event: str, arguments: tuple) -> None:
        if event in _OPERATIONS and out in str(arguments[0]) and next(operations) == kill_index:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    training_checkpoints.SAVE_INTERVAL_SECONDS = 0
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.addaudithook(schedule_kill)
    try:
        main([*JOBS[job].split(), "--out", out, "--resume"])
    finally:
        Path("operations.txt").write_text(str(next(operations)))


def _compare_runs(run: str, reference: str) -> None:
    differing = find_differences(Path(run), Path(reference))
    if differing:
        print("  differs in", *differing, flush=True)
    sys.exit(bool(differing))


def _describe_state(run: Path) -> str:
    if (run / "identity.json").exists():
        return "complete"
    names = [path.name for path in run.rglob("*")]
    marks = {"in a write": ".partial", "mid-fit": "_CHECKPOINT_METADATA"}
    findings = [text for text, mark in marks.items() if any(mark in name for name in names)]
    steps = len(list(run.glob("unfinished/step-*.json")))
    return ", ".join(
        [f"{steps} steps done" if "identity.json" in names else "no identity", *findings]
    )


def _write_data() -> None:
    import numpy as np
    import pandas as pd

    from jbc.data.builtin import write_synthetic_images

    write_synthetic_images(Path("images"), patient_count=16, images_per_patient=3, size_px=32)
    patients = np.arange(120) // 3
    values = np.random.default_rng(0).normal(size=(120, 12)) + 0.5 * (patients % 2)[:, None]
    table = pd.DataFrame(values).add_prefix("f")
    labels = np.where(patients % 2, "malignant", "benign")
    table.assign(patient=patients, label=labels).to_csv("table.csv", index=False)


def run_kill_trials(kill_count: int, seed: int) -> int:
    """Return the number of kills after which the resumed run differs from the reference run."""
    rng, failures, operations = random.Random(seed), 0, {}
    _write_data()
    for number, job in enumerate(islice(cycle(JOBS), kill_count)):
        reference, out = f"unbroken-{number % len(JOBS)}", f"killed-{number}"
        if job not in operations:
            if _run_in_child(_run_command, job, reference):
                sys.exit(Path("log.txt").read_text())
            operations[job] = int(Path("operations.txt").read_text())
        kill_index = rng.randrange(operations[job])
        status = _run_in_child(_run_command, job, out, kill_index, rng.uniform(0, 0.01))
        state = (
            _describe_state(Path(out))
            if status == -signal.SIGKILL
            else f"exited before the kill, with status {status}"
        )
        failed = _run_in_child(_run_command, job, out)
        if failed:
            print(Path("log.txt").read_text())
        failed = failed or _run_in_child(_compare_runs, out, reference)
        failures += bool(failed)
        outcome = "FAILED" if failed else "same"
        print(
            f"{job}, operation {kill_index} of {operations[job]} ({state}): {outcome}", flush=True
        )
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    from jbc.runtime.locations import enable_compilation_cache

    enable_compilation_cache()
    import sklearn.linear_model  # noqa: F401

    import jbc.commands.search  # noqa: F401

    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        failures = run_kill_trials(options.kills, options.seed)
    print(
        f"{options.kills - failures} of {options.kills} resumed runs equal the uninterrupted one."
    )
    sys.exit(bool(failures))
