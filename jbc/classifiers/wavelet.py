"""A wavelet neural network (Zhang and Benveniste 1992), trained by a swarm optimiser.

Hidden unit j computes ψ((w_j·x/√d − t_j) / exp(g_j)), and the logits are b + Σ v_j ψ_j. Each
particle encodes all weights of one network, and the entire population is evaluated at once.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbc import swarm
from jbc.classifiers.estimator_spec import (
    EstimatorSpec,
    State,
    TrainingSample,
    expand_binary_logits,
)
from jbc.config.classifier import ClassifierOptions
from jbc.runtime.padding import pad_to, round_to_bucket, round_up
from jbc.runtime.randomness import create_numpy_rng
from jbc.splitting.splits import build_inner_folds
from jbc.swarm.evaluation import create_sharded_evaluator

# Particles start within this fraction of the weight bounds. With larger weights, most hidden units
# output zero or oscillate.
_INITIAL_RANGE_FRACTION = 0.2


class Weights(NamedTuple):
    """The parameters of one wavelet network."""

    directions: Any
    """The input weights w, [units, d]."""
    shifts: Any
    """The translations t, [units]."""
    log_dilations: Any
    """The log-dilations g, [units]."""
    outputs: Any
    """The output weights v, [outputs, units]. A binary classifier has one output."""
    bias: Any
    """The output bias b, [outputs]."""


def compute_wavelet_logits(weights: Weights, inputs: Any, morlet: bool) -> Any:
    """Return the logits [outputs, n] of NumPy or JAX `inputs` [n, d], already divided by √d.

    The activation is the Morlet wavelet if `morlet` is true, and otherwise the Mexican hat.
    """
    xp = inputs.__array_namespace__()
    u = weights.directions @ inputs.T - weights.shifts[:, None]
    u = u * xp.exp(-weights.log_dilations)[:, None]
    activations = (xp.cos(1.75 * u) if morlet else 1 - u**2) * xp.exp(-(u**2) / 2)
    return weights.outputs @ activations + weights.bias[:, None]


def _build_bounds(
    column_mask: np.ndarray, unit_count: int, output_count: int
) -> tuple[Weights, Weights]:
    """Return the lower and upper bounds of the weights. Both are 0 where `column_mask` is 0."""
    ones = partial(np.ones, dtype=np.float32)
    upper = Weights(
        directions=3 * ones((unit_count, 1)) * column_mask,
        shifts=3 * ones(unit_count),
        log_dilations=2 * ones(unit_count),
        outputs=5 * ones((output_count, unit_count)),
        bias=5 * ones(output_count),
    )
    lower = Weights(*(-bound for bound in upper))._replace(log_dilations=-ones(unit_count))
    return lower, upper


@partial(jax.jit, static_argnames=("optimizer", "morlet"))
def _train_network(
    optimizer: swarm.Optimizer,
    morlet: bool,
    key: Array,
    bounds: tuple[Weights, Weights],
    initial_population: Weights,
    inputs: Array,
    targets: Array,
    loss_weights: Array,
    penalty: Array,
) -> tuple[Weights, Array]:
    """Return the best particle at the step of lowest validation loss, and each step's best cost.

    `targets` is one-hot, [classes, n]. The rows of `loss_weights` [2, n] are the sample weights of
    the training loss and of the validation loss.
    """

    def compute_losses(weights: Weights) -> Array:
        logits = compute_wavelet_logits(weights, inputs, morlet)
        if len(logits) == 1:
            return loss_weights @ jax.nn.softplus((targets[0] - targets[1]) * logits[0])
        return loss_weights @ -(targets * jax.nn.log_softmax(logits, axis=0)).sum(0)

    def compute_cost(weights: Weights) -> Array:
        squared_norm = jnp.mean(weights.directions**2, 0).sum() + jnp.sum(weights.outputs**2)
        return compute_losses(weights)[0] + penalty * squared_norm

    def take_step(carry: Any, _: None) -> tuple[Any, Array]:
        state, best_weights, min_loss = carry
        positions, state = optimizer.ask(state)
        costs = create_sharded_evaluator(compute_cost)(positions, ())
        state = optimizer.tell(state, positions, costs)
        loss = compute_losses(state.best_position)[1]
        select = partial(jnp.where, loss <= min_loss)
        best_weights = jax.tree.map(select, state.best_position, best_weights)
        return (state, best_weights, jnp.minimum(loss, min_loss)), state.best_cost

    state = optimizer.init(key, *bounds, initial_population)
    initial_carry = (state, state.best_position, state.best_cost)
    (_, best_weights, _), costs = jax.lax.scan(take_step, initial_carry, length=optimizer.steps)
    return best_weights, costs


def _fit_ensemble(sample: TrainingSample, options: ClassifierOptions, key: Array) -> State:
    """Return an ensemble of `options.swarms` networks, each validated on a different fold."""
    rng = create_numpy_rng(key)
    row_count, column_count = sample.vectors.shape
    # Padding lets the folds of a run share one compiled program.
    padded_rows, padded_columns = round_to_bucket(row_count, 32, 2), round_up(column_count, 16)
    inputs = pad_to(sample.vectors * column_count**-0.5, padded_rows, padded_columns)
    targets = pad_to(np.eye(sample.classes, dtype=np.float32)[sample.labels], padded_rows).T
    column_mask = pad_to(np.ones(column_count, np.float32), padded_columns)
    bounds = _build_bounds(column_mask, options.units, sample.classes if sample.classes > 2 else 1)
    optimizer = swarm.create(options.optimizer, population=options.population, steps=options.steps)
    morlet = options.wavelet == "morlet"

    def draw_population(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        positions = rng.uniform(lower, upper, (options.population, *lower.shape))
        return _INITIAL_RANGE_FRACTION * positions.astype(np.float32)

    networks, cost_histories = [], []
    # If a fold has no validation rows, its loss is always 0, which selects the last step.
    validation_masks = build_inner_folds(sample.labels, sample.groups, options.swarms, rng)
    validation_masks = np.resize(validation_masks, (options.swarms, row_count))
    for index, mask in enumerate(validation_masks):
        loss_weights = pad_to(np.stack([~mask, mask]) * sample.weights, 2, padded_rows)
        loss_weights /= np.maximum(loss_weights.sum(1, keepdims=True), 1e-6)
        weights, costs = _train_network(
            optimizer,
            morlet,
            jax.random.fold_in(key, index),
            bounds,
            jax.tree.map(draw_population, *bounds),
            inputs,
            targets,
            loss_weights,
            options.penalty,
        )
        networks.append(weights)
        cost_histories.append(costs)
    ensemble = Weights(*(np.stack(arrays) for arrays in zip(*networks, strict=True)))
    return {
        **ensemble._replace(directions=ensemble.directions[..., :column_count])._asdict(),
        "morlet": np.array(morlet),
        "convergence": np.mean(cost_histories, axis=0),
    }


def _apply_ensemble(state: State, vectors: np.ndarray) -> np.ndarray:
    """Return the mean logits [n, classes] of the networks in `state`."""
    inputs = vectors * vectors.shape[1] ** -0.5
    logits = [
        compute_wavelet_logits(Weights(*arrays), inputs, bool(state["morlet"]))
        for arrays in zip(*(state[name] for name in Weights._fields), strict=True)
    ]
    return expand_binary_logits(np.mean(logits, axis=0).T)


WAVELET = EstimatorSpec(
    _fit_ensemble, _apply_ensemble, swarm.Space({"penalty": swarm.Log(1e-4, 1)})
)
