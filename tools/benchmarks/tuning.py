"""Compare hyperparameter tuning by AGWOA, which batches candidates, with Optuna's sequential TPE.

    python -m tools.benchmarks.tuning [DATA] [--set KEY=VALUE]... [--seeds 3]

Both evaluate the same number of candidates with jbc's compiled head, on the same inner folds of the
training patients, and both start from the default values. Compilation is not timed.
"""

import argparse
import time

import jax
import numpy as np
import optuna

from jbc.commands.experiment import Experiment
from jbc.config.schema import load_config, parse_settings
from jbc.model.fold import plan_inner_folds
from jbc.model.heads import build_head
from jbc.model.tuning import tune_head
from jbc.runtime.step_store import NULL_STEP_STORE


def run_agwoa(head, inner_folds, options, seed):
    return tune_head(head, inner_folds, options, jax.random.key(seed)).history[-1]


def run_tpe(head, inner_folds, options, seed):
    def evaluate_trial(trial):
        values = {
            name: trial.suggest_float(name, dimension.low, dimension.high, log=True)
            for name, dimension in head.space.dimensions
        }
        return head.evaluate_candidates([values], inner_folds, NULL_STEP_STORE)[0]

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial({name: getattr(head.training, name) for name, _ in head.space.dimensions})
    study.optimize(evaluate_trial, n_trials=options.population * options.steps)
    return study.best_value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="default: the Wisconsin table")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)

    values = {"data.builtin": "wisconsin", "tuning.optimizer": "agwoa"}
    config = load_config().with_values(values | parse_settings(arguments.set))
    experiment = Experiment.prepare(arguments.data, config).encode()
    head, data = (
        build_head(experiment.config, experiment.trunks),
        experiment.get_development_set(experiment.splits[0]),
    )
    inner_folds, _ = plan_inner_folds(data, head, experiment.config, experiment.get_fold_key(1))
    options = config.tuning
    print(f"{options.population * options.steps} candidates of {options.epochs} epochs")

    seconds = {}
    for name, run in {"AGWOA": run_agwoa, "TPE": run_tpe}.items():
        run(head, inner_folds, options.model_copy(update={"steps": 1}), 0)
        results = []
        for seed in range(arguments.seeds):
            start = time.perf_counter()
            results.append((run(head, inner_folds, options, seed), time.perf_counter() - start))
        losses, times = np.array(results).T
        seconds[name] = np.median(times)
        print(f"{name:6} loss {losses.mean():.4f} ± {losses.std():.4f}  {seconds[name]:.2f} s")
    print(f"ratio  {seconds['TPE'] / seconds['AGWOA']:.1f}")


if __name__ == "__main__":
    main()
