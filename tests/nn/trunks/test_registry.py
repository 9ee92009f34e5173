"""The contract that every registered trunk must satisfy."""

import json
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from jbc.config.network import NetworkOptions
from jbc.nn.trunks import (
    TRUNKS,
    VitTrunk,
    deserialize_trunk,
    format_trunk_choices,
    residual,
    serialize_trunk,
)
from tests.assertions import raises_input_error
from tests.nn.helpers import jit_without_optimisation, randomise_vectors

KEY = jax.random.key(0)
parametrize_trunk_names = pytest.mark.parametrize("name", TRUNKS)


def build_small_trunk(trunk):
    """Return a small trunk of the same family as `trunk`."""
    if isinstance(trunk, VitTrunk):
        return replace(trunk, width=16, heads=2, hidden=24, depth=3, registers=2, blocks=(1, 3))
    return trunk


# The first freezable trunk of each family. The other trunks differ from these only in size.
FAMILIES = {trunk.family: trunk for trunk in reversed(TRUNKS.values()) if not trunk.always_trained}


@parametrize_trunk_names
def test_trunk_is_valid_in_config_and_round_trips_through_json(name):
    assert NetworkOptions(trunk=name).trunk in format_trunk_choices()
    trunk = replace(TRUNKS[name], mean=(0.1, 0.2, 0.3))
    deserialized = deserialize_trunk(json.loads(json.dumps(serialize_trunk(trunk))))
    assert deserialized == trunk != TRUNKS[name]
    assert hash(deserialized) == hash(trunk)


@parametrize_trunk_names
def test_trunk_outputs_grids_from_fine_to_coarse_at_its_input_size(name):
    trunk = TRUNKS[name]
    size = trunk.input_size((33, 75))
    assert trunk.input_size(size) == size
    images = jax.ShapeDtypeStruct((2, *size, 3), np.float32)
    (grids, token), _ = jax.eval_shape(trunk.build_module().init_with_output, KEY, images)
    chex.assert_shape(list(grids), (2, None, None, None))
    assert all(grid.dtype == np.float32 for grid in grids)
    areas = [grid.shape[1] * grid.shape[2] for grid in grids]
    assert areas == sorted(areas, reverse=True) != []
    assert token is not None or "token" not in trunk.recommended_pooling
    assert trunk.get_group_size(size) % trunk.get_batch_size(size) == 0


def attach_level(grid, level):
    return {"grid": grid, "level": jax.numpy.full(len(grid), level)}


@pytest.mark.parametrize("family", FAMILIES)
def test_inference_function_matches_module_for_any_image_count(family, monkeypatch):
    if family == "cascaded":  # This covers the path for large images, with one batch per group.
        monkeypatch.setattr(residual, "_LARGE_BATCH_PIXELS", 1)
    trunk = replace(build_small_trunk(FAMILIES[family]), mean=(0.7, 0.5, 0.6), std=(0.2, 0.1, 0.3))
    rng = np.random.default_rng(0)
    variables = randomise_vectors(trunk.load_variables("random", KEY), rng)
    pixels = rng.integers(256, size=(trunk.get_group_size((17, 30)) + 1, 17, 30, 3), dtype="u1")
    apply_module = jit_without_optimisation(trunk.build_module().apply)
    expected = jax.device_get(apply_module(variables, pixels / np.float32(255)))

    infer = trunk.build_inference_function(variables, summarise=attach_level)
    outputs = infer(pixels)
    levels = [summary["level"][0] for summary in outputs.grids]
    assert levels == list(range(-len(expected.grids), 0))
    actual_leaves = jax.tree.leaves(([summary["grid"] for summary in outputs.grids], outputs.token))
    for actual, reference in zip(actual_leaves, jax.tree.leaves(expected), strict=True):
        assert reference.std(0).max() > 1e-3
        np.testing.assert_allclose(actual, reference, rtol=0, atol=3e-5 * np.abs(reference).max())
    single_image_grid = infer(pixels[:1]).grids[-1]["grid"]
    np.testing.assert_array_equal(single_image_grid, outputs.grids[-1]["grid"][:1])


@pytest.mark.parametrize(
    ("family", "code"),
    [("mixer", "unregistered_trunk_family"), ("vit", "invalid_trunk_description")],
)
def test_deserialize_trunk_rejects_invalid_description(family, code):
    with raises_input_error(code, family):
        deserialize_trunk({"family": family})
