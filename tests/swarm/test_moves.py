"""Compare each algorithm's update with a NumPy reference that uses the same random numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbc import swarm
from jbc.swarm.random_streams import RandomStreams, derive_seed

POPULATION, DIMENSIONS, STEPS = 8, 3, 6
LOWER, UPPER = np.array([-2.0, 0, 10]), np.array([3.0, 1, 30])
WIDTH = UPPER - LOWER
REFLECTED_AGENTS = (0, 2, 3, 4, 6, 7)
KEY = jax.random.key(3)
# Two agents start close together, so that a krill has a neighbour in sensing distance.
START = np.array([[0, 0.5, 20], [0.05, 0.52, 20.1]])


def compute_costs(positions):
    return (((positions - np.array([[1, 0.3, 14]])) / WIDTH[None]) ** 2).sum(axis=1)


def record_populations(name, offset=0.0, **settings):
    """Run the optimiser `name`, and return its populations [STEPS, POPULATION, DIMENSIONS]."""
    optimizer = swarm.create(name, population=POPULATION, steps=STEPS, **settings)

    def step(state, _):
        positions, state = optimizer.ask(state)
        return optimizer.tell(state, positions, compute_costs(positions) + offset), positions

    def run():
        return jax.lax.scan(step, optimizer.init(KEY, LOWER, UPPER, START), length=STEPS)[1]

    return np.asarray(jax.jit(run)(), float)


_draw_uniform = jax.jit(
    lambda step, stream: RandomStreams(derive_seed(KEY), step).draw_uniform(
        stream, (6 * POPULATION * DIMENSIONS,)
    ),
    static_argnums=1,
)


class StepContext:
    """The information available to an algorithm after `step`, and that step's random numbers."""

    def __init__(self, populations, step):
        self.step, self.progress = step, step / STEPS
        self.positions, self.costs = populations[step], compute_costs(populations[step])
        past = populations[: step + 1]
        costs = np.array([compute_costs(population) for population in past])
        self.personal_best = past[costs.argmin(axis=0), np.arange(POPULATION)]
        distinct = np.unique(past.reshape(-1, DIMENSIONS), axis=0)
        self.leaders = distinct[np.argsort(compute_costs(distinct))[:3]]
        self.best = self.leaders[0]

    def draw_uniform(self, stream, *shape):
        numbers = np.asarray(_draw_uniform(jnp.int32(self.step + 1), stream), float)
        return numbers[: np.prod(shape)].reshape(shape)


def assert_updates_match(populations, move, reflected=REFLECTED_AGENTS):
    for step in range(STEPS - 1):
        moved = move(StepContext(populations, step)).copy()
        for i in reflected:
            moved[i] = 2 * moved[i].clip(LOWER, UPPER) - moved[i]
        expected = moved.clip(LOWER, UPPER)
        np.testing.assert_allclose(populations[step + 1], expected, atol=2e-4)


def move_wolves(context, wolves, a, classic=False):
    draws = context.draw_uniform("hunt", 3, 2, POPULATION, DIMENSIONS)
    moved = np.zeros((POPULATION, DIMENSIONS))
    for i, k in np.ndindex(POPULATION, 3):
        leader = context.leaders[k]
        coefficient_a = a * (2 * draws[k, 0, i] - 1)
        coefficient_c = 2 * draws[k, 1, i]
        difference = (
            coefficient_c * leader - wolves[i] if classic else coefficient_c * (leader - wolves[i])
        )
        moved[i] += (leader - coefficient_a * abs(difference)) / 3
    return moved


@pytest.mark.parametrize("classic", [False, True])
def test_gwo_update_matches_reference(classic):
    def move(context):
        return move_wolves(context, context.positions, 2 * (1 - context.progress), classic)

    assert_updates_match(
        record_populations("gwo", classic=classic), move, reflected=() if classic else (0, 4)
    )


def test_agwoa_short_search_update_matches_reference():
    gain = 1.0

    def move(context):
        nonlocal gain
        if context.step > 0:
            improved = context.costs < compute_costs(
                StepContext(populations, context.step - 1).personal_best
            )
            gain = np.clip(gain * np.exp(0.5 * (improved.mean() - 0.2)), 0.25, 4)
        wolves = context.personal_best
        moved = move_wolves(context, wolves, min(2, 2 * (1 - context.progress) * gain))
        choice, leader_draw, difference_draw = context.draw_uniform("chase", 3, POPULATION)
        one, other = (context.draw_uniform("pair", 2, POPULATION) * POPULATION).astype(int)
        for i in np.flatnonzero(choice < 0.5):
            moved[i] = wolves[i] + 2 * leader_draw[i] * (context.leaders.mean(axis=0) - wolves[i])
            moved[i] += (0.4 + 0.6 * difference_draw[i]) * (wolves[one[i]] - wolves[other[i]])
        return moved

    populations = record_populations("agwoa")
    assert_updates_match(populations, move, reflected=(0, 4))


@pytest.mark.parametrize("classic", [False, True])
def test_woa_update_matches_reference(classic):
    def move(context):
        moved, columns = np.empty((POPULATION, DIMENSIONS)), 1 if classic else DIMENSIONS
        for i, x in enumerate(context.positions):
            if context.draw_uniform("spiral", POPULATION)[i] >= 0.5:
                turn = 2 * context.draw_uniform("turn", POPULATION)[i] - 1
                moved[i] = context.best + abs(context.best - x) * np.exp(turn) * np.cos(
                    2 * np.pi * turn
                )
                continue
            coefficient_a = (
                2
                * (1 - context.progress)
                * (2 * context.draw_uniform("reach", POPULATION, columns)[i] - 1)
            )
            coefficient_c = 2 * context.draw_uniform("pull", POPULATION, columns)[i]
            target = np.where(
                abs(coefficient_a) < 1,
                context.best,
                context.positions[int(context.draw_uniform("other", POPULATION)[i] * POPULATION)],
            )
            moved[i] = target - coefficient_a * abs(
                coefficient_c * target - x if classic else coefficient_c * (target - x)
            )
        return moved

    assert_updates_match(
        record_populations("woa", classic=classic),
        move,
        reflected=() if classic else REFLECTED_AGENTS,
    )


def build_pso_update(inertia, cognitive, social):
    velocity = np.zeros((POPULATION, DIMENSIONS))

    def move(context):
        draws = context.draw_uniform("pulls", 2, POPULATION, DIMENSIONS)
        pull = cognitive * draws[0] * (context.personal_best - context.positions) + social * draws[
            1
        ] * (context.best - context.positions)
        velocity[:] = np.clip(inertia * velocity + pull, -0.2 * WIDTH, 0.2 * WIDTH)
        moved = context.positions + velocity
        velocity[(moved < LOWER) | (moved > UPPER)] = 0
        return moved

    return move


def test_pso_update_matches_reference():
    assert_updates_match(record_populations("pso"), build_pso_update(0.7298, 1.49618, 1.49618))


def test_abo_update_matches_reference():
    assert_updates_match(record_populations("abo"), build_pso_update(0.7, 0.8, 1.2))


def test_classic_abo_update_matches_reference():
    momentum = np.zeros((POPULATION, DIMENSIONS))

    def move(context):
        momentum[:] += 0.6 * (context.best - context.positions) + 0.4 * (
            context.personal_best - context.positions
        )
        return context.positions + momentum

    assert_updates_match(record_populations("abo", classic=True), move, reflected=())


def test_ga_update_matches_reference():
    def move(context):
        contestants = (context.draw_uniform("tournament", 2, 2, POPULATION) * POPULATION).astype(
            int
        )
        children = np.empty((POPULATION, DIMENSIONS))
        for i in range(POPULATION):
            x, y = (
                context.positions[min(contestants[:, k, i], key=lambda j: context.costs[j])]
                for k in range(2)
            )
            if context.draw_uniform("cross", POPULATION)[i] < 0.8:
                blend = context.draw_uniform("blend", POPULATION, DIMENSIONS)[i]
                children[i] = blend * x + (1 - blend) * y
            else:
                resampled = LOWER + WIDTH * context.draw_uniform("gene", POPULATION, DIMENSIONS)[i]
                children[i] = np.where(
                    context.draw_uniform("mutate", POPULATION, DIMENSIONS)[i] < 0.1, resampled, x
                )
        children[:2] = context.positions[np.argsort(context.costs)[:2]]
        return children

    assert_updates_match(record_populations("ga"), move)


def test_krill_herd_update_matches_reference():
    induced = np.zeros((POPULATION - 1, DIMENSIONS))
    foraging = np.zeros((POPULATION - 1, DIMENSIONS))
    neighbour_counts = []

    def move(context):
        krill = context.positions[:-1]
        food = context.positions[-1]
        best_cost = compute_costs(context.best[None])[0]
        cost_range = context.costs.max() - best_cost
        inertia = 0.9 - 0.8 * context.progress
        moved = np.empty((POPULATION, DIMENSIONS))

        def compute_attraction(i, target, floor=-np.inf):
            offset = (target - krill[i]) / WIDTH
            advantage = max((context.costs[i] - compute_costs(target[None])[0]) / cost_range, floor)
            return advantage * offset / (np.linalg.norm(offset) + 1e-12)

        for i, x in enumerate(krill):
            distances = np.linalg.norm((krill - x) / WIDTH, axis=1)
            near = krill[distances < distances.sum() / (5 * len(krill))]
            neighbour_counts.append(len(near) - 1)
            induced_motion = sum(compute_attraction(i, other) for other in near)
            induced_motion += (
                2
                * (context.draw_uniform("urge", POPULATION - 1)[i] + context.progress)
                * compute_attraction(i, context.best)
            )
            induced[i] = inertia * induced[i] + 0.01 * induced_motion
            foraging_motion = 2 * (1 - context.progress) * compute_attraction(
                i, food, 0
            ) + compute_attraction(i, context.personal_best[i])
            foraging[i] = inertia * foraging[i] + 0.02 * foraging_motion
            diffusion = (
                0.005
                * (1 - context.progress)
                * (2 * context.draw_uniform("diffusion", POPULATION - 1, DIMENSIONS)[i] - 1)
            )
            moved[i] = x + 0.5 * DIMENSIONS * (induced[i] + foraging[i] + diffusion) * WIDTH
        moved[-1] = np.average(
            krill, axis=0, weights=1 / ((context.costs[:-1] - best_cost) / cost_range + 0.1)
        )
        return moved

    # The reference ignores the offset, because negative costs must not change the trajectory.
    assert_updates_match(record_populations("krill", offset=-1.0), move)
    assert sum(neighbour_counts) > 0


def test_hkh_abo_switches_from_krill_herd_to_abo_at_personal_bests():
    hybrid, half = record_populations("hkh-abo"), STEPS // 2
    np.testing.assert_allclose(
        hybrid[: half + 1], record_populations("krill")[: half + 1], atol=1e-5
    )
    move_buffalo = build_pso_update(0.7, 0.8, 1.2)

    def move(context):
        if context.step == half:
            context.positions = context.personal_best
        return hybrid[context.step + 1] if context.step < half else move_buffalo(context)

    assert_updates_match(hybrid, move)


@pytest.mark.parametrize(
    ("name", "settings", "max_wrong_bits"),
    [("gwo", {"transfer": "s-shaped"}, 0), ("gwo", {"transfer": "v-shaped"}, 5), ("ga", {}, 0)],
)
def test_binary_search_recovers_target_mask(name, settings, max_wrong_bits):
    target_mask = np.random.default_rng(0).random(50) < 0.5

    def count_wrong_bits(position):
        return jnp.sum((position > 0.5) != target_mask)

    options = {"optimizer": name, "population": 50, "steps": 100, **settings}
    results = [
        swarm.minimize(count_wrong_bits, np.zeros(50), 1, key=jax.random.key(seed), **options)
        for seed in range(7)
    ]
    assert np.median([result.cost for result in results]) <= max_wrong_bits
    assert set(np.unique(results[0].position)) == {0, 1} or not settings
