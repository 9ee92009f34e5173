"""The compiled steps that train several networks on the same batches.

Every array of a `TrainState` has the leading axes [candidates, folds]. A candidate is one setting
of the hyperparameters, a fold is one subset of rows and columns, and a member is the network of one
(candidate, fold) pair. Training without a search has one candidate.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jbc.classifiers.cases import TEMPERATURES
from jbc.classifiers.linear import Spectrum, fit_logistic
from jbc.classifiers.network import Batch, Network
from jbc.nn.fuzzy import compute_label_losses, fit_rules
from jbc.nn.weights import Variables
from jbc.runtime.devices import is_on_cpu, replicate, shard_axis
from jbc.runtime.traces import cache_trace

# Narrow fuzzy memberships give a confidently misclassified case a very large gradient.
_MAX_GRADIENT_NORM = 5.0
_OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {
    "adam": optax.scale_by_adam,
    "sgd": partial(optax.trace, decay=0.9),
    "rmsprop": optax.scale_by_rms,
}


class Hyperparameters(NamedTuple):
    """The training options that can differ between candidates, each of shape [candidates]."""

    learning_rate: Any
    weight_decay: Any
    l2: Any
    fuzzy_width: Any


class TrainState(NamedTuple):
    """The variables and optimiser state of every member."""

    variables: Variables
    optimizer_state: optax.OptState


def _map_members(
    function: Callable[..., Any], by_member: Any, by_candidate: Any, by_fold: Any
) -> Any:
    """Return `function(member, candidate, fold)` vectorised over all candidates and folds.

    The pytrees `by_member`, `by_candidate` and `by_fold` have the leading axes [candidates, folds],
    [candidates] and [folds]. The candidate axis is sharded across devices. With only one candidate,
    the fold axis is sharded instead.
    """
    if _get_leading_size(by_candidate) > 1:
        by_member, by_candidate = shard_axis((by_member, by_candidate))
    elif _get_leading_size(by_fold) > 1:
        by_member, by_fold = shard_axis(by_member, axis=1), shard_axis(by_fold)
    over_folds = jax.vmap(function, in_axes=(0, None, 0))
    return replicate(jax.vmap(over_folds, in_axes=(0, 0, None))(by_member, by_candidate, by_fold))


def _get_leading_size(tree: Any) -> int:
    return len(jax.tree.leaves(tree)[0])


def _build_optimizer(
    name: str, learning_rate: Any = 0.0, weight_decay: Any = 0.0
) -> optax.GradientTransformation:
    """Return the optimiser `name` with gradient clipping and decoupled decay of the kernels."""

    def mask_kernels(params: Variables) -> Any:
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)

    return optax.chain(
        optax.clip_by_global_norm(_MAX_GRADIENT_NORM),
        _OPTIMIZERS[name](),
        optax.add_decayed_weights(weight_decay, mask_kernels),
        optax.scale(-learning_rate),
    )


def _replace_scoring_params(state: TrainState, **scoring_params: Any) -> TrainState:
    params = state.variables["params"]
    params = {**params, "scoring": {**params["scoring"], **scoring_params}}
    return state._replace(variables={**state.variables, "params": params})


@partial(jax.jit, static_argnames=("network", "optimizer", "shape"))
@cache_trace
def init_state(
    network: Network,
    optimizer: str,
    shape: tuple[int, int],
    key: Array,
    batch: Batch,
    trunk_variables: Variables | None,
) -> TrainState:
    """Return a `TrainState` of identical networks, with leading axes `shape` (candidates, folds).

    `trunk_variables` replace the trunk's random initialisation, which the compiler then eliminates.
    """
    variables = dict(network.init(key, batch))
    for collection, values in (trunk_variables or {}).items():
        variables[collection] = {**variables[collection], "trunk": values}
    member = TrainState(variables, _build_optimizer(optimizer).init(variables["params"]))
    return replicate(jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape + leaf.shape), member))


@partial(jax.jit, static_argnames="classes")
@cache_trace
def solve_linear(
    vectors: Array,
    targets: Array,
    weights: Array,
    column_mask: Array,
    l2: Array,
    spectrum: Spectrum,
    classes: int,
) -> tuple[dict[str, Array], Array]:
    """Fit a linear probe per member, and return the dense-layer parameters and centred logits.

    `weights` is [folds, n, labels], `column_mask` is [folds, D] and `l2` is [candidates].
    """
    one_hot = jax.nn.one_hot(targets, classes)

    def solve_member(_: None, penalty: Array, fold: tuple[Array, Array]) -> tuple[Any, Array]:
        fit = partial(fit_logistic, spectrum=spectrum)
        fit_labels = jax.vmap(fit, in_axes=(None, 1, 1, None, None), out_axes=(1, 0))
        kernel, bias = fit_labels(vectors, one_hot, *fold, penalty)
        logits = jnp.tensordot(vectors, kernel, 1) + bias
        return {"kernel": kernel, "bias": bias}, logits - logits.mean(-1, keepdims=True)

    return _map_members(solve_member, None, l2, (weights, column_mask))


@jax.jit
def set_linear_solution(state: TrainState, dense: dict[str, Array]) -> TrainState:
    """Return `state` with the linear probe `dense` copied into the final layer.

    The kernel rows of the trunk and the cascaded block remain zero.
    """
    kernel = state.variables["params"]["scoring"]["dense"]["kernel"]
    kernel = kernel.at[:, :, : dense["kernel"].shape[2]].set(dense["kernel"])
    return _replace_scoring_params(state, dense={**dense, "kernel": kernel})


@jax.jit
def mask_hidden_kernel(state: TrainState, column_mask: Array) -> TrainState:
    """Return `state` with zero hidden weights on the inputs where `column_mask` is false.

    `column_mask` has the shape [folds, D].
    """
    params = state.variables["params"]
    kernel = params["hidden"]["kernel"]
    kernel = kernel.at[:, :, : column_mask.shape[1]].multiply(column_mask[..., None])
    params = {**params, "hidden": {**params["hidden"], "kernel": kernel}}
    return state._replace(variables={**state.variables, "params": params})


@jax.jit
@cache_trace
def fit_member_rules(
    logits: Array, targets: Array, weights: Array, widths: Array
) -> dict[str, Array]:
    """Return each member's fuzzy membership functions, fitted to the training rows' `logits`."""
    one_hot = jax.nn.one_hot(targets, logits.shape[-1])

    def fit_member(logits: Array, width: Array, weights: Array) -> dict[str, Array]:
        return fit_rules(logits, one_hot * weights[..., None], width)._asdict()

    return _map_members(fit_member, logits, widths, weights)


def set_fuzzy_rules(state: TrainState, rules: dict[str, Array]) -> TrainState:
    """Return `state` with `rules`, from `fit_member_rules`, as the fuzzy layer's parameters."""
    return _replace_scoring_params(state, rules=rules)


@partial(jax.jit, static_argnames=("network", "optimizer"))
@cache_trace
def train_step(
    network: Network,
    optimizer: str,
    state: TrainState,
    hyperparameters: Hyperparameters,
    batch: Batch,
    targets: Array,
    weights: Array,
    column_mask: Array,
    lr_scale: float,
    fuzzy: bool,
) -> tuple[TrainState, Array]:
    """Update every member once. Return the new state, and the weighted loss summed over `batch`.

    `weights` is [folds, B, labels] and `column_mask` is [folds, D]. `lr_scale` multiplies each
    candidate's learning rate.
    """
    if _get_leading_size(hyperparameters) == len(weights) == 1:
        batch = shard_axis(batch)

    def update_member(
        member: TrainState, candidate: Hyperparameters, fold: tuple[Array, Array]
    ) -> tuple[TrainState, Array]:
        fold_weights, fold_columns = fold

        def compute_loss(params: Variables) -> tuple[Array, Any]:
            # Excluded columns get no gradient, so their weights stay 0 and inference needs no mask.
            masked_batch = batch._replace(vector=batch.vector * fold_columns)
            logits, batch_stats = network.apply(
                {**member.variables, "params": params},
                masked_batch,
                train=True,
                mutable=["batch_stats"],
            )
            losses = compute_label_losses(network.score(params, logits, 1.0, fuzzy), targets)
            return jnp.sum(fold_weights * losses) / len(targets), batch_stats

        params = member.variables["params"]
        # A trunk's minibatch gradient is too noisy to benefit from full-precision products.
        with jax.default_matmul_precision("default" if network.trunk else "highest"):
            (loss, batch_stats), gradient = jax.value_and_grad(compute_loss, has_aux=True)(params)
        if not is_on_cpu():
            # Fused with the update, the gradient takes eight times as long to compile for a GPU.
            gradient = jax.lax.optimization_barrier(gradient)
        transformation = _build_optimizer(
            optimizer, candidate.learning_rate * lr_scale, candidate.weight_decay
        )
        updates, optimizer_state = transformation.update(gradient, member.optimizer_state, params)
        params = optax.apply_updates(params, network.scale_trunk_updates(updates))
        return TrainState({**batch_stats, "params": params}, optimizer_state), loss * len(targets)

    return _map_members(update_member, state, hyperparameters, (weights, column_mask))


@partial(jax.jit, static_argnames="network")
@cache_trace
def evaluate(
    network: Network, variables: Variables, batch: Batch, fold_index: int
) -> tuple[Array, Array]:
    """Score `batch` with every candidate of one fold.

    Return the logits [candidates, B, labels, classes], and the log-probabilities at every
    temperature, [candidates, TEMPERATURES, B, labels, classes].
    """
    batch = shard_axis(batch)

    def evaluate_candidate(variables: Variables) -> tuple[Array, Array]:
        variables = jax.tree.map(lambda leaf: leaf[fold_index], variables)
        logits: Any = network.apply(variables, batch)
        score = partial(network.score, variables["params"], logits, fuzzy=network.options.fuzzy)
        return logits, jax.vmap(score)(TEMPERATURES)

    return replicate(jax.vmap(evaluate_candidate)(variables))
