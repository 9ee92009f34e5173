"""The optimisation problem: the user's objective and constraints, combined into one cost."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jbc.swarm.bounds import PyTree

# The cost of an infeasible position exceeds this threshold and increases with the violation. Every
# optimiser therefore ranks by Deb's (2000) feasibility rules, without a penalty coefficient.
INFEASIBLE_COST = 1e24


@dataclass(frozen=True)
class Problem:
    """An objective with constraints.

    Attributes:
        objective: A function of a position and `args` that returns one or more costs.
        constraints: Functions of the same arguments, satisfied where true or at most 0.
        named: Whether a position is a dictionary of values from a `Space`.
        batched: Whether the functions take a batch of positions.
    """

    objective: Callable[..., Any]
    constraints: tuple[Callable[..., Any], ...] = ()
    named: bool = False
    batched: bool = False

    def compute_traced_costs(self, position: PyTree, *args: Any) -> Array:
        """Return the penalised costs of `position`, using JAX operations only."""
        costs = jnp.asarray(self._call(self.objective, position, args))
        if not self.constraints:
            return costs
        return _apply_penalty(
            costs.astype(float), self._compute_violation(position, args, jnp), jnp
        )

    def compute_host_costs(self, position: PyTree, *args: Any) -> np.ndarray:
        """Return the penalised costs of `position`, using NumPy.

        Unless `batched` is set, an infeasible position skips the objective and has a scalar cost.
        """
        violation = self._compute_violation(position, args, np)
        if self.batched or not violation:
            costs = np.asarray(self._call(self.objective, position, args), float)
            return _apply_penalty(costs, violation, np)
        return _apply_penalty(np.zeros(()), violation, np)

    def _compute_violation(self, position: PyTree, args: tuple[Any, ...], xp: Any) -> Any:
        """Return the total constraint violation of each position, computed with the module `xp`."""
        total = xp.zeros(())
        for constraint in self.constraints:
            value = xp.asarray(self._call(constraint, position, args))
            excess = ~value if value.dtype == bool else xp.maximum(value, 0)
            first_axis = 1 if self.batched else 0
            total = total + xp.sum(excess, axis=tuple(range(first_axis, excess.ndim)))
        return total

    def _call(self, function: Callable[..., Any], position: PyTree, args: tuple[Any, ...]) -> Any:
        """Return `function` of `position` and `args`, passing keywords if the signature matches."""
        keywords = _bind_keywords(function, position, args) if self.named else None
        return function(**keywords) if keywords else function(position, *args)


def _bind_keywords(
    function: Callable[..., Any], values: Mapping[str, Any], args: tuple[Any, ...]
) -> dict[str, Any] | None:
    """Return the keyword arguments with which to call `function` on `values` and `args`.

    `args` are assigned in order to the parameters that `values` does not name. Return None if the
    signature of `function` does not match, so that `values` must be passed as one dictionary.
    """
    parameters = inspect.signature(function).parameters
    other_names = [
        name
        for name, parameter in parameters.items()
        if name not in values and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    has_var_keyword = any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )
    expects_dictionary = len(other_names) > len(args) and parameters.keys().isdisjoint(values)
    if len(args) > len(other_names) or expects_dictionary:
        return None
    if has_var_keyword or parameters.keys() >= values.keys():
        return {**values, **dict(zip(other_names, args, strict=False))}
    return None


def _apply_penalty(costs: Any, violation: Any, xp: Any) -> Any:
    """Replace `costs` with a penalty wherever the constraint `violation` is non-zero.

    The penalty increases with `violation`. `xp` is the array module, NumPy or `jax.numpy`.
    """
    violation = violation.reshape(violation.shape + (1,) * (costs.ndim - violation.ndim))
    # The fourth root maps violations in [1e-20, 1e20] to penalties within the float32 range.
    return xp.where(violation == 0, costs, 1e30 * xp.clip(violation, 1e-20, 1e20) ** 0.25)
