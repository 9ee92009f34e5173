"""Trace a user's function to a jaxpr with a structural hash, for use as a compilation cache key.

`jit` caches by function identity, and so would not detect a change to a global or an attribute that
the function reads. This module instead traces the function on every call, and the cache key is the
traced computation.
"""

import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jbc.errors import InputError

_HOST_HINT = "Pass host=True to call a non-JAX objective with NumPy or Python values."


@dataclass(frozen=True)
class Program:
    """A traced function. Two programs with structurally identical jaxprs are equal."""

    fingerprint: Hashable
    jaxpr: Jaxpr = field(compare=False)

    def __call__(self, position: Any, args: tuple[Any, ...], constants: list[Any]) -> Array:
        return jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves((position, args)))[0]


def trace(function: Callable[..., Array], *args: Any) -> tuple[Program, list[Any]]:
    """Trace `function` on `args`, and return the `Program` and the closed-over arrays.

    The arrays are runtime inputs of the program, so new array values cause no recompilation.
    """
    try:
        # A new lambda has no entry in JAX's trace cache, which forces a new trace.
        traced = jax.make_jaxpr(lambda *args: function(*args))(*args)
    except InputError:
        raise
    except Exception as error:
        if _is_tracer_error(error):
            raise InputError(
                f"JAX cannot trace the objective, which raised {type(error).__name__}. "
                f"{_HOST_HINT}",
                code="untraceable_objective",
            ) from error
        error.add_note(f"This error occurred while JAX traced the objective. {_HOST_HINT}")
        raise
    return Program(_compute_jaxpr_key(traced.jaxpr), traced.jaxpr), traced.consts


def _is_tracer_error(error: Exception) -> bool:
    """Return whether `error` was caused by passing a tracer to code that needs a concrete value."""
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return True
    # Libraries such as scikit-learn raise their own exception types, which name the tracer's class.
    return "Tracer" in "".join(traceback.format_exception_only(error))


def _compute_parameter_key(node: Any) -> Hashable:
    """Return a hashable key for `node`, a parameter of a jaxpr equation.

    An unhashable node gets a unique key, which can cause a recompilation but never a stale result.
    """
    if isinstance(node, ClosedJaxpr):
        return _compute_jaxpr_key(node.jaxpr), *(
            _compute_array_key(constant) for constant in node.consts
        )
    if isinstance(node, Jaxpr):
        return _compute_jaxpr_key(node)
    if isinstance(node, tuple | list):
        return tuple(_compute_parameter_key(item) for item in node)
    return node if isinstance(node, Hashable) else object()


def _compute_jaxpr_key(jaxpr: Jaxpr) -> Hashable:
    """Return a hashable key for `jaxpr`, in which variables are numbered by first occurrence."""
    variable_indices: dict[Any, int] = {}

    def get_atom_key(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _compute_array_key(atom.val)
        return atom.aval, variable_indices.setdefault(atom, len(variable_indices))

    keys: list[Hashable] = [tuple(map(get_atom_key, (*jaxpr.constvars, *jaxpr.invars)))]
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            # The derivative rules are new objects in every trace, and a search never uses them.
            params = {"call_jaxpr": params["call_jaxpr"]}
        atoms = tuple(map(get_atom_key, (*equation.invars, *equation.outvars)))
        keys.append((equation.primitive, _compute_parameter_key(tuple(params.items())), atoms))
    return *keys, tuple(map(get_atom_key, jaxpr.outvars))


def _compute_array_key(array: Any) -> Hashable:
    """Return a hashable key for the value of `array`."""
    # A JAX array is immutable, and the program holds a reference to it, so its id is a valid key.
    return id(array) if isinstance(array, Array) else np.asarray(array).tobytes()
