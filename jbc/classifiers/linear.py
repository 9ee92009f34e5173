"""L2-regularised logistic regression that `vmap` can batch over folds and penalties."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_RELATIVE_TOLERANCE = 5e-5
_MAX_STEPS = 1000
_LINE_SEARCH_STEPS = 4
_MAX_LOGIT_CHANGE = 20
# The number of principal axes in the preconditioner. A trunk's channels are correlated along a few
# axes, which dominate the condition number.
_AXIS_COUNT = 32
_MAX_SAMPLE_ROWS = 2048
_POWER_ITERATIONS = 3
# The typical mean of p(1 - p) near a solution.
_TYPICAL_CURVATURE = 0.01


class Spectrum(NamedTuple):
    """The leading eigenpairs of the inputs' second-moment matrix."""

    axes: np.ndarray
    """The orthonormal eigenvectors, [D, k]."""
    eigenvalues: np.ndarray
    """The mean square of the inputs along each axis, [k]."""


class _SolverState(NamedTuple):
    """The conjugate-gradient state. Parameter arrays are [K, D + 1], with the bias last."""

    step: Array
    solution: Array
    logits: Array
    gradient: Array
    preconditioned_gradient: Array
    direction: Array


def estimate_leading_spectrum(inputs: np.ndarray, column_mask: np.ndarray) -> Spectrum:
    """Estimate the spectrum of the masked `inputs` [n, D] by subspace iteration on sampled rows."""
    sample = np.nan_to_num(inputs[:: 1 + len(inputs) // _MAX_SAMPLE_ROWS]) * column_mask
    axes = np.random.default_rng(0).standard_normal((len(column_mask), _AXIS_COUNT), np.float32)
    for _ in range(_POWER_ITERATIONS):
        axes = np.linalg.qr(sample.T @ (sample @ axes))[0]
    projections = sample @ axes
    eigenvalues, rotation = np.linalg.eigh(projections.T @ projections / len(sample))
    return Spectrum(axes @ rotation, eigenvalues)


def fit_logistic(
    inputs: Array,
    targets: Array,
    weights: Array,
    column_mask: Array,
    l2: ArrayLike,
    spectrum: Spectrum,
) -> tuple[Array, Array]:
    """Minimise Σ weight·cross-entropy + l2·‖kernel‖² by nonlinear conjugate gradients.

    Args:
        inputs: The features, [n, D]. If `vmap` does not map `inputs`, all problems share one
            matrix product.
        targets: The one-hot labels, [n, K].
        weights: The sample weights, [n]. A weight of 0 excludes a row.
        column_mask: Whether each column is used, [D]. Unused columns have coefficient 0.
        l2: The penalty. For two classes, `l2` is 1/C of scikit-learn's `LogisticRegression`.
        spectrum: The spectrum of `inputs`, used as a preconditioner. The optimum is unaffected.

    Returns:
        The kernel [D, K] and the bias [K].
    """
    inputs = jnp.pad(inputs, ((0, 0), (0, 1)), constant_values=1)
    is_trainable = jnp.append(column_mask, True)
    penalty_curvature = jnp.append(jnp.full(len(column_mask), 2.0) * l2, 0.0)
    # The class axis comes first, so that the long axes are the vectorised ones.
    targets = targets.T

    axes = jnp.pad(spectrum.axes, ((0, 1), (0, 0)))
    # Each axis is damped to the curvature of the flattest axis, or of a standardised column.
    curvatures = _TYPICAL_CURVATURE * weights.sum() * jnp.maximum(spectrum.eigenvalues, 1) + l2
    damping = 1 - curvatures.min(initial=jnp.inf) / curvatures

    def apply_preconditioner(gradient: Array) -> Array:
        return is_trainable * (gradient - (damping * (gradient @ axes)) @ axes.T)

    def compute_gradient(solution: Array, logits: Array) -> Array:
        residuals = weights * (_compute_softmax(logits) - targets)
        return is_trainable * (residuals @ inputs + penalty_curvature * solution)

    def take_step(state: _SolverState) -> _SolverState:
        logit_direction = state.direction @ inputs.T
        step_size = _search_line(state, logit_direction, targets, weights, penalty_curvature)
        solution = state.solution + step_size * state.direction
        logits = state.logits + step_size * logit_direction
        gradient = compute_gradient(solution, logits)
        preconditioned = apply_preconditioner(gradient)
        # This is the Polak-Ribière update, restarted whenever it is not a descent direction.
        previous_norm = jnp.sum(state.preconditioned_gradient * state.gradient)
        beta = jnp.sum(preconditioned * (gradient - state.gradient)) / previous_norm
        direction = jnp.maximum(beta, 0) * state.direction - preconditioned
        direction = jnp.where(jnp.sum(direction * gradient) < 0, direction, -preconditioned)
        return _SolverState(state.step + 1, solution, logits, gradient, preconditioned, direction)

    solution, logits = jnp.zeros((len(targets), len(is_trainable))), jnp.zeros(targets.shape)
    gradient = compute_gradient(solution, logits)
    preconditioned = apply_preconditioner(gradient)
    tolerance = _RELATIVE_TOLERANCE * jnp.linalg.norm(gradient)
    solution = jax.lax.while_loop(
        lambda state: (state.step < _MAX_STEPS) & (jnp.linalg.norm(state.gradient) > tolerance),
        take_step,
        _SolverState(jnp.array(0), solution, logits, gradient, preconditioned, -preconditioned),
    ).solution
    return solution[:, :-1].T, solution[:, -1]


def _search_line(
    state: _SolverState,
    logit_direction: Array,
    targets: Array,
    weights: Array,
    penalty_curvature: Array,
) -> Array:
    """Return the step size along `state.direction`, by Newton's method within a bracket.

    `logit_direction` [K, n] is the change in the logits per unit of step size.
    """
    penalty_slope = jnp.sum(penalty_curvature * state.solution * state.direction)
    penalty_hessian = jnp.sum(penalty_curvature * state.direction**2)

    def update_bracket(_: int, bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step_size, low, high = bracket
        probabilities = _compute_softmax(state.logits + step_size * logit_direction)
        centred = logit_direction - _reduce_classes(jnp.add, probabilities * logit_direction)
        loss_slopes = weights * (probabilities - targets) * logit_direction
        slope = (
            _reduce_classes(jnp.add, loss_slopes).sum()
            + penalty_slope
            + step_size * penalty_hessian
        )
        loss_curvatures = weights * probabilities * centred**2
        curvature = _reduce_classes(jnp.add, loss_curvatures).sum() + penalty_hessian
        low, high = jnp.where(slope < 0, step_size, low), jnp.where(slope < 0, high, step_size)
        newton_step = step_size - slope / (curvature + 1e-30)
        is_in_bracket = (newton_step >= low) & (newton_step <= high)
        return jnp.where(is_in_bracket, newton_step, (low + high) / 2), low, high

    # Saturated logits have almost no curvature, so an unbounded Newton step would overshoot.
    max_step_size = _MAX_LOGIT_CHANGE / (jnp.abs(logit_direction).max() + 1e-30)
    zero = 0 * max_step_size
    return jax.lax.fori_loop(0, _LINE_SEARCH_STEPS, update_bracket, (zero, zero, max_step_size))[0]


def _reduce_classes(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Reduce `values` [K, n] to [n] by applying `combine` along the class axis.

    The loop is unrolled, because XLA's CPU reductions over a short axis are very slow.
    """
    return functools.reduce(combine, jnp.unstack(values))


def _compute_softmax(logits: Array) -> Array:
    exponentials = jnp.exp(logits - _reduce_classes(jnp.maximum, logits))
    return exponentials / _reduce_classes(jnp.add, exponentials)
