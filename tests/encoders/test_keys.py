"""An encoder's cache key covers everything that its outputs depend on."""

from dataclasses import dataclass, fields, replace

import jax
import numpy as np
import pytest
from pydantic import BaseModel

import jbc
from jbc.encoders import Encoder, keys
from jbc.encoders.keys import compute_cache_key
from jbc.encoders.registry import ENCODERS, build_extractor
from jbc.nn.trunks import LoadedTrunk
from jbc.runtime.cache import compute_code_version


def generate_mutations(value):
    """Yield copies of `value` that each differ from it in one field, at any depth."""
    match value:
        case bool():
            yield not value
        case int() | float():
            yield value + 1
        case str() | None:
            yield f"{value}?"
        case tuple():
            yield (*value, 1)
        case BaseModel():
            for name, field_value in value:
                yield from (
                    value.model_copy(update={name: mutation})
                    for mutation in generate_mutations(field_value)
                )
        case LoadedTrunk():
            leaves, tree = jax.tree.flatten(value.variables)
            yield replace(value, variables=tree.unflatten([*leaves[:-1], leaves[-1] + 1]))
            yield from (
                replace(value, trunk=mutation) for mutation in generate_mutations(value.trunk)
            )
        case _:
            for field in fields(value):
                for mutation in generate_mutations(getattr(value, field.name)):
                    # `replace` is avoided, because the class may reject the mutated value.
                    changed = object.__new__(type(value))
                    vars(changed).update({**vars(value), field.name: mutation})
                    yield changed


@pytest.fixture
def encoders(tiny_trunk):
    values = {"network.frozen": False, "views": "tiny", "reduction.eigen_images": 0.5}
    values |= {"data.glcm_before_resizing": True, "preprocess.size": 64, "robust.view": "tissue"}
    config = jbc.load_config().with_values(values)
    return build_extractor(config.encoder_options, [tiny_trunk] * 3).encoders


def test_cache_key_changes_with_every_field_of_every_encoder(encoders):
    assert {name for name, _ in encoders} == {"view1", "robust", "restained", *ENCODERS}
    variants = [
        mutation for _, encoder in encoders for mutation in (encoder, *generate_mutations(encoder))
    ]
    assert len(variants) > 60
    assert len({repr(compute_cache_key(mutation)) for mutation in variants}) == len(variants)


def test_cache_key_ignores_location_of_weights(encoders):
    trunk_encoder = encoders[0][1]
    relocated_trunk = replace(
        trunk_encoder.trunk,
        variables=jax.device_get(trunk_encoder.trunk.variables),
        source="/moved",
    )
    assert compute_cache_key(replace(trunk_encoder, trunk=relocated_trunk)) == compute_cache_key(
        trunk_encoder
    )


def test_cache_key_covers_code_precision_and_platform(encoders, monkeypatch):
    trunk_encoder = encoders[0][1]
    key = compute_cache_key(trunk_encoder)
    modules = ("jbc.encoders.batch", "jbc.encoders.trunk_encoder", "jbc.nn.trunks.vit")
    assert compute_code_version(*modules) in key
    with jax.default_matmul_precision("bfloat16"):
        assert compute_cache_key(trunk_encoder) != key
    monkeypatch.setattr(keys.platform, "machine", lambda: "another")
    assert compute_cache_key(trunk_encoder) != key


@dataclass(frozen=True)
class ValueHolder(Encoder):
    value: object


def test_cache_key_hashes_entire_array_and_is_none_for_lambda():
    first, second = np.zeros((2, 5000))
    second[2500] = 1
    assert compute_cache_key(ValueHolder(first)) != compute_cache_key(ValueHolder(second))
    assert compute_cache_key(ValueHolder(lambda: 1)) is None
