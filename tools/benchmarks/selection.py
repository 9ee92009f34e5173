"""Measure swarm feature selection: its speed against mealpy, and its AUC on held-out patients.

    python -m tools.benchmarks.selection speed --classifier ridge --shape 3000 300
    python -m tools.benchmarks.selection speed --classifier knn         # the Wisconsin table
    python -m tools.benchmarks.selection scale                          # many rows or columns
    python -m tools.benchmarks.selection held-out [--table FEATURES.csv]

FEATURES.csv is the output of `jbc features`.
"""

import argparse
import importlib
from functools import partial

import jax
import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from threadpoolctl import threadpool_limits

from jbc.selection import SelectionOptions, select_features
from jbc.selection.priors import rank_by_ridge_elimination
from jbc.selection.table import standardize
from jbc.splitting.splits import assign_folds
from jbc.swarm import OPTIMIZERS
from tools.benchmarks.timing import format_table, time_call

# The textbook wrapper method: no size limit, no prior, unsmoothed error and no vote.
TEXTBOOK_OPTIONS = {"max_share": 1, "prior": "none", "smooth": False, "vote": False}


def generate_table(rows, columns):
    features, labels = make_classification(
        rows, columns, n_informative=columns // 10, n_redundant=columns // 3, random_state=0
    )
    return features, labels, np.arange(rows)


def load_table(options):
    if options.shape:
        return generate_table(*options.shape)
    if options.table:
        table = pd.read_csv(options.table)
        features = table.drop(columns=["id", "path", "patient", "label"]).to_numpy()
        return features, (table.label == "malignant").to_numpy(int), pd.factorize(table.patient)[0]
    features, labels = load_breast_cancer(return_X_y=True)
    return features, labels, np.arange(len(labels))


def search_with_mealpy(features, labels, groups, options, steps):
    """Run mealpy's GWO on the textbook cost, with one scikit-learn fit per fold and subset."""
    from mealpy import GWO, FloatVar

    features = scale(features).astype(np.float32)
    fold_indices = assign_folds(labels, groups, options.folds, np.random.default_rng(0))

    def compute_cost(position):
        mask = position > 0.5
        if not mask.any():
            return 1.0
        subset, predicted = features[:, mask], np.empty_like(labels)
        for fold in range(options.folds):
            train = fold_indices != fold
            if options.classifier == "ridge":
                model = RidgeClassifier(options.penalty * train.sum(), class_weight="balanced")
            else:
                model = KNeighborsClassifier(options.neighbors)
            predicted[~train] = model.fit(subset[train], labels[train]).predict(subset[~train])
        error = 1 - balanced_accuracy_score(labels, predicted)
        return (1 - options.size_weight) * error + options.size_weight * mask.mean()

    bounds = FloatVar(lb=[0] * features.shape[1], ub=[1] * features.shape[1])
    problem = {"obj_func": compute_cost, "bounds": bounds, "minmax": "min", "log_to": None}
    model = GWO.OriginalGWO(epoch=steps - 1, pop_size=options.population)
    return model.solve(problem, seed=0).target.fitness


def benchmark_speed(options):
    """Print the time of one search in jbc and in mealpy."""
    data, key = load_table(options), jax.random.key(0)
    textbook = SelectionOptions(
        classifier=options.classifier, steps=options.steps, scc=1, **TEXTBOOK_OPTIONS
    )
    searches = {
        "jbc, the same cost": textbook,
        "jbc, defaults": SelectionOptions(classifier=options.classifier, steps=options.steps),
    }
    jobs = {
        name: partial(select_features, *data, search_options, key)
        for name, search_options in searches.items()
    }
    cold = {name: time_call(job) for name, job in jobs.items()}
    warm = {
        name: np.median([time_call(job) for _ in range(options.rounds)])
        for name, job in jobs.items()
    }

    def time_mealpy(threads, steps):
        with threadpool_limits(threads):
            return time_call(partial(search_with_mealpy, *data, textbook, steps))

    # Small fits can be slower on several threads than on one, so mealpy gets the faster setting.
    importlib.import_module("mealpy")
    threads = min((1, None), key=partial(time_mealpy, steps=2))
    steps = options.peer_steps or options.steps
    peer = time_mealpy(threads, steps) * options.steps / steps
    rows = [["mealpy with scikit-learn", "", f"{peer:.1f} s", ""]]
    rows += [
        [name, f"{cold[name]:.1f} s", f"{warm[name]:.3f} s", f"{peer / warm[name]:.0f}×"]
        for name in jobs
    ]
    print(format_table(["Search", "First call", "Compiled", "Speed-up"], rows))


def benchmark_scaling(options):
    """Print the time of the default search on tables of increasing size."""
    rows = []
    for shape in (300, 350), (10_000, 300), (100_000, 300), (300, 3000):
        job = partial(
            select_features, *generate_table(*shape), SelectionOptions(), jax.random.key(0)
        )
        rows.append([*shape, *(f"{time_call(job):.2f} s" for _ in range(2))])
    print(format_table(["Rows", "Columns", "First call", "Compiled"], rows))


def make_swarm_selector(**values):
    def select(features, labels, groups, seed):
        options = SelectionOptions(**values)
        return select_features(features, labels, groups, options, jax.random.key(seed)).mask

    return select


def select_by_ridge_elimination(features, labels, groups, seed):
    options = SelectionOptions(optimizer="none")
    candidates = np.flatnonzero(select_features(features, labels, groups, options, None).mask)
    order = rank_by_ridge_elimination(standardize(features[:, candidates]), labels, options.penalty)
    return candidates[order[: features.shape[1] // 3]]


def select_random_third(features, labels, groups, seed):
    return np.random.default_rng(seed).permutation(features.shape[1])[: features.shape[1] // 3]


SELECTORS = {
    "default": make_swarm_selector(),
    "no vote": make_swarm_selector(vote=False),
    "no prior": make_swarm_selector(prior="none"),
    "plain GWO": make_swarm_selector(optimizer="gwo", **TEXTBOOK_OPTIONS),
    "ridge elimination": select_by_ridge_elimination,
    "random third": select_random_third,
}
OPTIONAL_SELECTORS = {name: make_swarm_selector(optimizer=name) for name in OPTIMIZERS} | {
    "knn": make_swarm_selector(classifier="knn")
}


def benchmark_accuracy(options):
    """Select features in each of 5 patient folds, and print a logistic regression's test AUC."""
    features, labels, groups = load_table(options)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    fold_assignments = [
        assign_folds(labels, groups, 5, np.random.default_rng(seed)) for seed in seeds
    ]

    def evaluate_selector(select):
        """Return the test AUC and the feature count, as [seeds, folds, 2]."""
        results = np.empty((len(seeds), 5, 2))
        for index, fold in np.ndindex(results.shape[:2]):
            train = fold_assignments[index] != fold
            selected = select(
                features[train], labels[train], groups[train], 5 * seeds[index] + fold
            )
            subset = features[:, selected]
            model = make_pipeline(
                StandardScaler(), LogisticRegression(C=0.1, class_weight="balanced", max_iter=1000)
            )
            scores = model.fit(subset[train], labels[train]).decision_function(subset[~train])
            results[index, fold] = roc_auc_score(labels[~train], scores), subset.shape[1]
        return results

    baseline = evaluate_selector(lambda *_: slice(None))
    rows = [["all features", features.shape[1], f"{baseline[..., 0].mean():.4f}", ""]]
    for name in options.choices:
        results = evaluate_selector((SELECTORS | OPTIONAL_SELECTORS)[name])
        changes = (results - baseline)[..., 0].mean(axis=1)
        change = f"{changes.mean():+.4f} ± {changes.std(ddof=1) / len(seeds) ** 0.5:.4f}"
        auc, count = results.mean(axis=(0, 1))
        rows.append([name, f"{count:.0f}", f"{auc:.4f}", change])
    print(format_table(["Choice", "Features", "AUC", "Change ± s.e. over seeds"], rows))


def main():
    commands = {
        "speed": benchmark_speed,
        "scale": benchmark_scaling,
        "held-out": benchmark_accuracy,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("--table", help="a CSV of features; the Wisconsin table by default")
    parser.add_argument("--shape", type=int, nargs=2, help="rows and columns of a generated table")
    parser.add_argument("--classifier", choices=["ridge", "knn"], default="ridge")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument(
        "--peer-steps", type=int, help="time this many mealpy steps, and extrapolate"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--choices", nargs="+", choices=SELECTORS | OPTIONAL_SELECTORS, default=SELECTORS
    )
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    commands[options.command](options)


if __name__ == "__main__":
    main()
