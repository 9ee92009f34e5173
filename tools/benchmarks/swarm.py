"""Compare jbc.swarm with mealpy, niapy, evosax and CMA-ES at equal evaluation budgets.

python -m tools.benchmarks.swarm speed      # seconds per search of a cheap objective
python -m tools.benchmarks.swarm pso        # time and final cost against evosax's PSO
python -m tools.benchmarks.swarm quality    # ranks on shifted and rotated test functions
python -m tools.benchmarks.swarm versus     # AGWOA against CMA-ES; see also --held-out
"""

import argparse
import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.stats import rankdata

from jbc import swarm
from tools.benchmarks.swarm_functions import (
    BOUND,
    DESIGN,
    FUNCTIONS,
    HELD_OUT,
    generate_instance,
    make_objective,
)
from tools.benchmarks.timing import format_table, time_call, time_jobs

POPULATION, STEPS = 30, 200
MEALPY = ("gwo", "woa", "pso")
VERSUS_OPTIMIZERS = ("agwoa", "CMA-ES")


def run_jbc(name, function, dimensions, key, args):
    bound = np.full(dimensions, BOUND)
    return swarm.minimize(
        function,
        -bound,
        bound,
        key=key,
        optimizer=name,
        population=POPULATION,
        steps=STEPS,
        args=args,
    ).cost


def run_mealpy(name, function, dimensions, seed):
    from mealpy import GWO, PSO, WOA, FloatVar

    model = {"gwo": GWO.OriginalGWO, "woa": WOA.OriginalWOA, "pso": PSO.OriginalPSO}[name]
    bounds = FloatVar(lb=[-BOUND] * dimensions, ub=[BOUND] * dimensions)
    problem = {"obj_func": function, "bounds": bounds, "minmax": "min", "log_to": None}
    # mealpy scores its first population before its first epoch.
    return model(epoch=STEPS - 1, pop_size=POPULATION).solve(problem, seed=seed).target.fitness


def run_niapy(name, function, dimensions, seed):
    from niapy.algorithms import basic
    from niapy.problems import Problem
    from niapy.task import Task

    class Wrapped(Problem):
        def _evaluate(self, x):
            return function(x)

    model = {"gwo": basic.GreyWolfOptimizer, "pso": basic.ParticleSwarmAlgorithm}[name]
    task = Task(problem=Wrapped(dimensions, -BOUND, BOUND), max_evals=POPULATION * STEPS)
    return model(population_size=POPULATION, seed=seed).run(task)[1]


def run_cma(function, dimensions, seed):
    import cma

    start = np.random.default_rng([seed, 1]).uniform(-BOUND, BOUND, dimensions)
    options = {"bounds": [-BOUND, BOUND], "seed": seed + 1, "verbose": -9}
    strategy = cma.CMAEvolutionStrategy(start, 0.5 * BOUND, options)
    # CMA-ES performs best with its default population size. The evaluation budget is the same.
    iterations = POPULATION * STEPS // strategy.popsize
    return strategy.optimize(function, iterations=iterations).result.fbest


def build_evosax_pso(function, dimensions):
    """Return evosax's PSO as one compiled loop, with positions clipped to the same bounds."""
    from evosax.algorithms import PSO

    model = PSO(POPULATION, jnp.zeros(dimensions))
    params = model.default_params

    @jax.jit
    def run(key, args):
        def score(positions):
            return jax.vmap(lambda x: function(x, *args))(positions)

        def step(state, key):
            positions, state = model.ask(key, state, params)
            positions = jnp.clip(positions, -BOUND, BOUND)
            return model.tell(key, positions, score(positions), state, params)[0], None

        keys = jax.random.split(key, STEPS)
        first = jax.random.uniform(keys[0], (POPULATION, dimensions), minval=-BOUND, maxval=BOUND)
        state = model.init(keys[0], first, score(first), params)
        return jax.lax.scan(step, state, keys[1:])[0].best_fitness

    return run


def evaluate_shifted_sphere(x, shift):
    return ((x - shift) ** 2).sum()


def compare_speed(options):
    rows, key = [], jax.random.key(0)
    for dimensions in (20, 30):
        shift = generate_instance(0, dimensions)[0]
        on_host, args = partial(evaluate_shifted_sphere, shift=shift), (jnp.asarray(shift),)
        for optimizer, peer_optimizer in (
            ("agwoa", "gwo"),
            ("gwo", "gwo"),
            ("woa", "woa"),
            ("pso", "pso"),
        ):
            jobs = {
                "jbc": partial(run_jbc, optimizer, evaluate_shifted_sphere, dimensions, key, args),
                "mealpy": partial(run_mealpy, peer_optimizer, on_host, dimensions, 0),
            }
            if peer_optimizer != "woa":
                jobs["niapy"] = partial(run_niapy, peer_optimizer, on_host, dimensions, 0)
            cold = time_call(jobs["jbc"])
            seconds = time_jobs(jobs, seconds=0.15)
            peers = [
                f"{seconds[peer] * 1e3:.0f} ms ({seconds[peer] / seconds['jbc']:.0f}×)"
                if peer in seconds
                else "none"
                for peer in ("mealpy", "niapy")
            ]
            rows.append(
                [optimizer, dimensions, f"{cold:.1f} s", f"{seconds['jbc'] * 1e3:.2f} ms", *peers]
            )
    print(format_table(["Optimiser", "D", "First call", "Compiled", "mealpy", "niapy"], rows))


def run_over_seeds(run, options):
    """Return the final cost of `run(key, (shift, rotation))` on each seed's problem instance."""
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    return [float(run(jax.random.key(s), generate_instance(s, options.dimensions))) for s in seeds]


def compare_pso(options):
    rows = []
    for name in options.functions:
        function = make_objective(name, jnp)
        runs = {
            "jbc": jax.jit(partial(run_jbc, "pso", function, options.dimensions)),
            "evosax": build_evosax_pso(function, options.dimensions),
        }
        costs = [f"{np.median(run_over_seeds(run, options)):.3g}" for run in runs.values()]
        key, args = jax.random.key(0), jax.device_put(generate_instance(0, options.dimensions))
        seconds = time_jobs(
            {optimizer_name: partial(run, key, args) for optimizer_name, run in runs.items()},
            seconds=0.1,
        )
        rows.append([name, *costs, *(f"{time * 1e3:.2f}" for time in seconds.values())])
    print(format_table(["Function", "jbc cost", "evosax cost", "jbc ms", "evosax ms"], rows))


PEERS = {f"mealpy {peer}": partial(run_mealpy, peer) for peer in MEALPY} | {"CMA-ES": run_cma}


def compute_final_costs(optimizer_name, name, options):
    dimensions = options.dimensions
    if optimizer_name in swarm.OPTIMIZERS:
        return run_over_seeds(
            partial(run_jbc, optimizer_name, make_objective(name, jnp), dimensions), options
        )
    costs = []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        shift, rotation = generate_instance(seed, dimensions)
        function = partial(make_objective(name, np), shift=shift, rotation=rotation)
        costs.append(PEERS[optimizer_name](function, dimensions, seed))
    return costs


def compare_quality(options):
    store = options.results
    medians = json.loads(store.read_text()) if store and store.exists() else {}
    for name in options.functions:
        row = medians.setdefault(name, {})
        for optimizer_name in (*swarm.OPTIMIZERS, *PEERS):
            if optimizer_name not in row:
                row[optimizer_name] = float(
                    np.median(compute_final_costs(optimizer_name, name, options))
                )
        if store:
            store.write_text(json.dumps(medians))

    def format_mean_ranks(names):
        costs = [[row[optimizer_name] for optimizer_name in names] for row in medians.values()]
        return [f"{rank:.2f}" for rank in rankdata(costs, axis=1).mean(axis=0)]

    swarm_names = ["agwoa", *(f"mealpy {peer}" for peer in MEALPY)]
    column_names = [*swarm_names, "CMA-ES"]
    rows = [
        [name, *(f"{row[optimizer_name]:.3g}" for optimizer_name in column_names)]
        for name, row in medians.items()
    ]
    rows.append(["Mean rank without CMA-ES", *format_mean_ranks(swarm_names), ""])
    rows.append(["Mean rank", *format_mean_ranks(column_names)])
    print(format_table(["Function", *column_names], rows), end="\n\n")
    print(
        format_table(["", *swarm.OPTIMIZERS], [["Mean rank", *format_mean_ranks(swarm.OPTIMIZERS)]])
    )


def compare_with_cma(options):
    """Compare AGWOA with CMA-ES. Costs below 1e-8 are ties, as in the CEC and BBOB benchmarks."""
    medians = {
        name: [
            max(np.median(compute_final_costs(optimizer_name, name, options)), 1e-8)
            for optimizer_name in VERSUS_OPTIMIZERS
        ]
        for name in options.functions
    }
    rows = [[name, *(f"{cost:.3g}" for cost in costs)] for name, costs in medians.items()]
    print(format_table(["Function", *VERSUS_OPTIMIZERS], rows))
    agwoa_costs, cma_costs = np.transpose(list(medians.values()))
    win_count, tie_count = sum(agwoa_costs < cma_costs), sum(agwoa_costs == cma_costs)
    print(f"\nBetter on {win_count}, equal on {tie_count} of {len(agwoa_costs)}.")


def main():
    commands = {
        "speed": compare_speed,
        "pso": compare_pso,
        "quality": compare_quality,
        "versus": compare_with_cma,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    design, held_out = list(DESIGN), list(HELD_OUT)
    parser.add_argument("--functions", nargs="+", choices=FUNCTIONS, default=design)
    parser.add_argument("--held-out", dest="functions", action="store_const", const=held_out)
    parser.add_argument("--dimensions", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="a JSON file from which quality resumes")
    options = parser.parse_args()
    commands[options.command](options)


if __name__ == "__main__":
    main()
