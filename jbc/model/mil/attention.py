"""Gated attention pooling (Ilse, Tomczak and Welling 2018), with a linear score of the instances.

A batch packs several bags into one array of fixed length, so bags of any size share one program.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jax import Array

from jbc.config.bags import BagOptions
from jbc.model.mil.sample import InstanceSample
from jbc.runtime.devices import use_full_precision
from jbc.runtime.padding import pad_to
from jbc.runtime.threads import raise_if_cancelled

_BATCH_ROW_COUNT, _BATCH_BAG_COUNT = 2048, 32
_MAX_ROWS_PER_BAG = 256
_LEARNING_RATE = 0.1
# L2 penalties on the change from the initial weights. Without them, attention would select from
# each training bag whichever instances fit its label.
_OUTPUT_L2, _HIDDEN_L2 = 0.002, 0.02
_ADAM = optax.scale_by_adam()


@dataclass(frozen=True)
class AttentionScorer:
    """An attention-pooling model: one linear layer outputs tanh units, gates and class scores."""

    kind: ClassVar[str] = "attention"

    kernel: np.ndarray
    """The weights of the tanh units, gates and class scores, [D, 2 * hidden + classes]."""
    bias: np.ndarray
    mean: np.ndarray
    """The mean of the training instances, [D]."""
    attention_weights: np.ndarray
    """The weight [hidden] of each gated unit in the attention logit."""

    def score_instances(self, instances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores [N, classes] of `instances` [N, D], and their weights [N, 1]."""
        outputs = instances @ self.kernel + self.bias
        scores, logits = _apply_gates(outputs, self.attention_weights, np)
        return scores, scipy.special.softmax(logits)[:, None]


class _Parameters(NamedTuple):
    """The parameters of all inner folds, which are trained together on whitened instances."""

    kernel: Any
    """The weights of each fold's linear layer, [D, folds, 2 * hidden + classes]."""
    bias: Any
    """The bias of each fold's linear layer, [folds, 2 * hidden + classes]."""
    attention_weights: Any
    """The weight of each gated unit in each fold's attention logit, [folds, hidden]."""


class _Batch(NamedTuple):
    """Instances of several bags, padded to a fixed shape."""

    rows: np.ndarray
    bag_indices: np.ndarray
    """The bag index of each row, [rows]. A padding row has the index `_BATCH_BAG_COUNT`."""
    targets: np.ndarray
    """One-hot labels [bags, folds, classes], multiplied by each bag's weight in each fold."""


def fit_attention(
    sample: InstanceSample, targets: np.ndarray, options: BagOptions, rng: np.random.Generator
) -> list[AttentionScorer]:
    """Train on `sample`, and return one attention scorer for each inner fold.

    `targets` [bags, folds, classes] are one-hot labels times each bag's weight in each fold.
    """
    _, fold_count, class_count = targets.shape
    initial = _init_parameters(sample.rows.shape[1], fold_count, options.hidden, class_count, rng)
    parameters, moments = initial, _ADAM.init(initial)
    for step, batch in enumerate(_iterate_batches(sample, targets, options.steps, rng)):
        raise_if_cancelled()
        decay = np.float32(1 - step / options.steps)
        result = _train_step(parameters, moments, initial, batch, decay)
        parameters, moments = jax.block_until_ready(result)
    parameters = jax.device_get(parameters)
    scorers = []
    for fold in range(fold_count):
        kernel, bias = sample.whitening.compose(parameters.kernel[:, fold])
        bias = bias + parameters.bias[fold]
        mean, attention_weights = sample.whitening.mean, parameters.attention_weights[fold]
        scorers.append(AttentionScorer(kernel, bias, mean, attention_weights))
    return scorers


def _init_parameters(
    width: int, fold_count: int, hidden_count: int, class_count: int, rng: np.random.Generator
) -> _Parameters:
    """Return random weights for the hidden units, and zeros for all other parameters.

    Attention pooling therefore equals mean pooling at the start of training.
    """
    kernel = np.zeros((width, fold_count, 2 * hidden_count + class_count), np.float32)
    kernel[..., : 2 * hidden_count] = rng.normal(0, width**-0.5, (width, 1, 2 * hidden_count))
    attention_weights = np.zeros((fold_count, hidden_count), np.float32)
    return _Parameters(kernel, np.zeros_like(kernel[0]), attention_weights)


def _apply_gates(outputs: Any, attention_weights: Any, xp: Any) -> tuple[Any, Any]:
    """Return the class scores and the attention logits, using the array namespace `xp`."""
    hidden_count = attention_weights.shape[-1]
    units, gates, scores = xp.split(outputs, [hidden_count, 2 * hidden_count], axis=-1)
    sigmoid = (1 + xp.tanh(gates / 2)) / 2
    return scores, xp.sum(attention_weights * xp.tanh(units) * sigmoid, axis=-1)


def _iterate_batches(
    sample: InstanceSample, targets: np.ndarray, batch_count: int, rng: np.random.Generator
) -> Iterator[_Batch]:
    """Yield batches of shuffled bags, each subsampled to at most `_MAX_ROWS_PER_BAG` instances."""
    bags, sizes = sample.bags, sample.sizes.clip(max=_MAX_ROWS_PER_BAG)
    has_small_bags = sizes.mean() * _BATCH_BAG_COUNT <= _MAX_ROWS_PER_BAG
    row_count = _MAX_ROWS_PER_BAG if has_small_bags else _BATCH_ROW_COUNT
    queue = np.zeros(0, int)
    for _ in range(batch_count):
        if len(queue) < _BATCH_BAG_COUNT:
            queue = np.append(queue, rng.permutation(len(bags)))
        bag_count = np.searchsorted(np.cumsum(sizes[queue[:_BATCH_BAG_COUNT]]), row_count, "right")
        indices, queue = np.split(queue, [bag_count])
        rows = [
            bags[index][rng.choice(len(bags[index]), sizes[index], replace=False)]
            for index in indices
        ]
        bag_indices = np.repeat(np.arange(bag_count), sizes[indices])
        yield _Batch(
            pad_to(np.concatenate(rows), row_count),
            pad_to(bag_indices, row_count, constant_values=_BATCH_BAG_COUNT),
            pad_to(targets[indices] / np.float32(bag_count), _BATCH_BAG_COUNT),
        )


def _compute_loss(parameters: _Parameters, initial: _Parameters, batch: _Batch) -> Array:
    """Return the weighted cross-entropy of all folds, plus the L2 penalties."""
    outputs = jnp.tensordot(batch.rows, parameters.kernel, 1) + parameters.bias
    scores, logits = _apply_gates(outputs, parameters.attention_weights, jnp)
    # A dense product, unlike a scatter, sums each bag's rows in the same order on every device.
    is_member = batch.bag_indices == jnp.arange(_BATCH_BAG_COUNT)[:, None]
    weights = jax.nn.softmax(jnp.where(is_member[:, None], logits.T, -1e30))
    pooled = jnp.einsum("bfn,nfk->bfk", weights, scores)
    hidden_count = parameters.attention_weights.shape[-1]
    squared_changes = (parameters.kernel - initial.kernel) ** 2
    hidden_change, score_change = jnp.split(squared_changes, [2 * hidden_count], axis=-1)
    output_change = score_change.sum() + jnp.sum(parameters.attention_weights**2)
    penalty = _HIDDEN_L2 * hidden_change.sum() + _OUTPUT_L2 * output_change
    return penalty - jnp.sum(batch.targets * jax.nn.log_softmax(pooled))


@jax.jit
@use_full_precision()
def _train_step(
    parameters: _Parameters, moments: Any, initial: _Parameters, batch: _Batch, decay: Array
) -> tuple[_Parameters, Any]:
    """Return `parameters` and `moments` after one Adam step at `decay` × the learning rate."""
    updates, moments = _ADAM.update(jax.grad(_compute_loss)(parameters, initial, batch), moments)
    # Adam changes all weights by a similar amount, so the kernel's rate is scaled by its fan-in.
    rates = _Parameters(
        _LEARNING_RATE / np.sqrt(batch.rows.shape[1]), _LEARNING_RATE, _LEARNING_RATE
    )
    parameters = jax.tree.map(
        lambda value, update, rate: value - decay * rate * update, parameters, updates, rates
    )
    return parameters, moments
