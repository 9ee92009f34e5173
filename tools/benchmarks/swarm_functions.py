"""Test functions for the swarm benchmarks, each with a minimum of 0.

Each takes a position `z` and an array module `xp`, so that NumPy and JAX evaluate one formula. A
problem instance shifts and rotates a function, which exposes bias towards the origin or the axes.
"""

import numpy as np
from scipy.stats import special_ortho_group

BOUND = 100.0


def evaluate_sphere(z, xp):
    return z @ z


def evaluate_ellipsoid(z, xp):
    return xp.sum(np.logspace(0, 6, len(z)) * z**2)


def evaluate_bent_cigar(z, xp):
    return z[0] ** 2 + 1e6 * (z[1:] @ z[1:])


def evaluate_discus(z, xp):
    return 1e6 * z[0] ** 2 + z[1:] @ z[1:]


def evaluate_zakharov(z, xp):
    z = z / 10
    ramp = 0.5 * np.arange(1, len(z) + 1) @ z
    return z @ z + ramp**2 + ramp**4


def evaluate_schwefel_1_2(z, xp):
    return xp.sum(xp.cumsum(z) ** 2)


def evaluate_rosenbrock(z, xp):
    z = z * 0.02048 + 1
    return xp.sum(100 * (z[1:] - z[:-1] ** 2) ** 2 + (z[:-1] - 1) ** 2)


def evaluate_rastrigin(z, xp):
    z = z * 0.0512
    return xp.sum(z**2 + 10 - 10 * xp.cos(2 * np.pi * z))


def evaluate_ackley(z, xp):
    z = z * 0.32
    bowl = 20 - 20 * xp.exp(-0.2 * xp.sqrt(xp.mean(z**2)))
    return bowl + np.e - xp.exp(xp.mean(xp.cos(2 * np.pi * z)))


def evaluate_griewank(z, xp):
    z = z * 6
    return z @ z / 4000 + 1 - xp.prod(xp.cos(z / np.sqrt(np.arange(1, len(z) + 1))))


def evaluate_levy(z, xp):
    w = z / 40
    middle = xp.sum(w[:-1] ** 2 * (1 + 10 * xp.sin(np.pi * w[:-1] + 1) ** 2))
    return xp.sin(np.pi * w[0]) ** 2 + middle + w[-1] ** 2 * (1 + xp.sin(2 * np.pi * w[-1]) ** 2)


def evaluate_schaffer_f7(z, xp):
    radius = xp.sqrt(z[:-1] ** 2 + z[1:] ** 2)
    return xp.mean(xp.sqrt(radius) * (1 + xp.sin(50 * radius**0.2) ** 2)) ** 2


def evaluate_different_powers(z, xp):
    return xp.sqrt(xp.sum(xp.abs(z / 20) ** np.linspace(2, 6, len(z))))


def evaluate_sharp_ridge(z, xp):
    return (z[0] / 20) ** 2 + 5 * xp.sqrt(z[1:] @ z[1:])


def evaluate_attractive_sector(z, xp):
    return xp.sum((xp.where(z > 0, 100, 1) * z / 20) ** 2) ** 0.9


def evaluate_step_ellipsoid(z, xp):
    return xp.sum(np.logspace(0, 2, len(z)) * xp.round(z / 2) ** 2)


def evaluate_happy_cat(z, xp):
    z = z / 20 - 1
    return xp.abs(z @ z - len(z)) ** 0.25 + (z @ z / 2 + xp.sum(z)) / len(z) + 0.5


def evaluate_alpine(z, xp):
    z = z / 10
    return xp.sum(xp.abs(z * xp.sin(z) + 0.1 * z))


def evaluate_salomon(z, xp):
    radius = xp.sqrt(z @ z)
    return 1 - xp.cos(2 * np.pi * radius) + 0.1 * radius


def evaluate_weierstrass(z, xp):
    k = np.arange(8)[:, None]
    return xp.sum(0.5**k * (1 - xp.cos(2 * np.pi * 3.0**k * z[None] / 200)))


# AGWOA's constants were tuned on the first set, and the second validates them.
DESIGN = {
    "sphere": evaluate_sphere,
    "ellipsoid": evaluate_ellipsoid,
    "bent_cigar": evaluate_bent_cigar,
    "discus": evaluate_discus,
    "zakharov": evaluate_zakharov,
    "schwefel_1_2": evaluate_schwefel_1_2,
    "rosenbrock": evaluate_rosenbrock,
    "rastrigin": evaluate_rastrigin,
    "ackley": evaluate_ackley,
    "griewank": evaluate_griewank,
    "levy": evaluate_levy,
    "schaffer_f7": evaluate_schaffer_f7,
}
HELD_OUT = {
    "different_powers": evaluate_different_powers,
    "sharp_ridge": evaluate_sharp_ridge,
    "attractive_sector": evaluate_attractive_sector,
    "step_ellipsoid": evaluate_step_ellipsoid,
    "happy_cat": evaluate_happy_cat,
    "alpine": evaluate_alpine,
    "salomon": evaluate_salomon,
    "weierstrass": evaluate_weierstrass,
}
FUNCTIONS = DESIGN | HELD_OUT


def generate_instance(seed, dimensions):
    """Return a random shift of up to 30% of the search range per axis, and a random rotation."""
    rng = np.random.default_rng(seed)
    shift = rng.uniform(-0.6 * BOUND, 0.6 * BOUND, dimensions)
    return shift, special_ortho_group.rvs(dimensions, random_state=rng)


def make_objective(name, xp):
    """Return the test function `name` as `f(x, shift, rotation)`, on the array module `xp`."""
    return lambda x, shift, rotation: FUNCTIONS[name](rotation @ (x - shift), xp)
