"""AGWOA's matrix adaptation, tested on problems that reuse one compilation."""

import jax.numpy as jnp
import numpy as np
from jax import random
from scipy.stats import special_ortho_group

from jbc import swarm

DIMENSIONS = 6
TARGET = np.array([3, -2.5, 1, 2, -3, 0.5], np.float32)


def compute_cost(x, axes, radius, outer_offset):
    """Return a quadratic within `radius` of TARGET, and otherwise a sphere plus `outer_offset`."""
    quadratic = jnp.sum((axes @ (x - TARGET)) ** 2)
    return jnp.where(jnp.linalg.norm(x - TARGET) < radius, quadratic, outer_offset + jnp.sum(x**2))


def collect_best_costs(axes=None, radius=np.inf, outer_offset=np.nan, start=-TARGET):
    args = np.eye(DIMENSIONS) if axes is None else axes, float(radius), float(outer_offset)
    options = {"population": 15, "steps": 300, "args": args, "start": start[None]}
    bounds = np.full(DIMENSIONS, -5), np.full(DIMENSIONS, 5)
    return [
        swarm.minimize(compute_cost, *bounds, key=random.key(seed), **options).cost
        for seed in range(5)
    ]


def test_agwoa_minimises_ill_conditioned_rotated_quadratic():
    axes = np.logspace(0, 3, DIMENSIONS)[:, None] * special_ortho_group.rvs(
        DIMENSIONS, random_state=0
    )
    assert max(collect_best_costs(axes)) < 1e-5


def test_agwoa_refines_start_position_outside_main_basin():
    assert max(collect_best_costs(radius=1, outer_offset=1, start=TARGET + 0.2)) < 1e-6


def test_agwoa_minimises_within_small_finite_region():
    assert max(collect_best_costs(radius=1, start=TARGET + 0.2)) < 1e-9
