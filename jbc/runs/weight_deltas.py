"""Store fine-tuned trunk weights as deltas from base weights that must not be redistributed.

A delta is the XOR of two float32 bit patterns, so the weights are restored exactly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jbc.nn.trunks import LoadedTrunk

_MODULE_NAME = "trunk"


def encode_deltas(arrays: dict[str, Any], trunks: Sequence[LoadedTrunk]) -> dict[str, Any]:
    """Return a fold's `arrays` with each fine-tuned weight XORed with the matching base weight.

    `trunks` is `Model.trunks`. The arrays are unchanged unless the first trunk has a `base`.
    """
    return _xor_with_base(arrays, trunks, np.uint32)


def decode_deltas(arrays: dict[str, Any], trunks: Sequence[LoadedTrunk]) -> dict[str, Any]:
    """Return a fold's `arrays` with the deltas of `encode_deltas` restored to float32 weights."""
    return _xor_with_base(arrays, trunks, np.float32)


def _xor_with_base(
    arrays: dict[str, Any], trunks: Sequence[LoadedTrunk], output_dtype: type
) -> dict[str, Any]:
    """Return `arrays` with each trunk array XORed with the base array, viewed as `output_dtype`."""
    if not trunks or trunks[0].base is None:
        return arrays
    base_arrays, leaves = flatten_dict(trunks[0].base.variables), flatten_dict(arrays)
    for path, array in leaves.items():
        if _MODULE_NAME not in path:
            continue
        # The path (..., "params", "trunk", "stem", ...) maps to ("params", "stem", ...) in the
        # base.
        index = path.index(_MODULE_NAME)
        base_array = np.asarray(base_arrays[path[index - 1], *path[index + 1 :]])
        leaves[path] = (array.view(np.uint32) ^ base_array.view(np.uint32)).view(output_dtype)
    return dict(unflatten_dict(leaves))
