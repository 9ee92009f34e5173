"""The registry of named trunks, and the serialisation of a trunk to JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from jbc.errors import InputError, format_suggestion
from jbc.nn.hub import HUB_PREFIX, Repository
from jbc.nn.trunks.base import Trunk
from jbc.nn.trunks.cascaded import CascadedTrunk
from jbc.nn.trunks.ga_cnn import NineLayerTrunk
from jbc.nn.trunks.lstm import LstmTrunk
from jbc.nn.trunks.psownn_cnn import PsownnTrunk
from jbc.nn.trunks.resnet import ResNetTrunk
from jbc.nn.trunks.vit import VitTrunk

TRUNKS: dict[str, Trunk] = {
    "resnet18": ResNetTrunk(depth=18),
    "resnet34": ResNetTrunk(depth=34),
    "resnet50": ResNetTrunk(depth=50),
    "resnet152": ResNetTrunk(depth=152),
    "dinov2-small": VitTrunk(
        width=384, depth=12, heads=6, hidden=1536, published="hf:facebook/dinov2-small"
    ),
    "dinov2-base": VitTrunk(
        width=768, depth=12, heads=12, hidden=3072, published="hf:facebook/dinov2-base"
    ),
    "cascaded": CascadedTrunk(),
    "psownn-cnn": PsownnTrunk(),
    "ga-cnn": NineLayerTrunk(),
    "lstm": LstmTrunk(),
}
"""The registered trunks (backbones) by name. Assign a new key to register a trunk.

Args:
    key: A value of `network.trunk`, such as "resnet18".

Returns:
    The `Trunk` of that name, without weights.

Example:
    >>> TRUNKS["resnet18"].published_weights
    'hf:timm/resnet18.a1_in1k'
"""


def get_trunk_families() -> dict[str, type[Trunk]]:
    """Return a mapping from each registered trunk's `family` to the trunk's class."""
    return {trunk.family: type(trunk) for trunk in TRUNKS.values()}


def validate_trunk_name(name: str) -> str:
    """Validate `name` as a value of `network.trunk`, and return the form that a config stores.

    A bare directory name gains the prefix "./". A repository is not looked up, and a path with a
    directory component need not exist, because a run's config is also read on other machines.
    """
    if name.startswith(HUB_PREFIX):
        Repository.parse(name)
        return name
    choices = [*TRUNKS, "none"]
    if name in choices or Path(name).name != name:
        return name
    if not (name and Path(name).exists()):
        raise InputError(
            f"'{name}' is not a registered trunk. {format_suggestion(name, choices)} "
            "A trunk may also be hf:OWNER/NAME or a directory.",
            code="unknown_trunk",
        )
    return f"./{name}"


def format_trunk_choices() -> str:
    """Return the accepted values of `network.trunk`, for help text."""
    return f"{', '.join(TRUNKS)}, hf:OWNER/NAME[@REVISION], a directory, or none."


def is_always_trained(name: str) -> bool:
    """Return whether `name` is a registered trunk that cannot be frozen."""
    return name in TRUNKS and TRUNKS[name].always_trained


def serialize_trunk(trunk: Trunk) -> dict[str, Any]:
    """Return the family and the fields of `trunk`, as a JSON-compatible dictionary."""
    return {"family": trunk.family, **asdict(trunk)}


def deserialize_trunk(description: dict[str, Any]) -> Trunk:
    """Return the trunk for `description`, a result of `serialize_trunk`, without any I/O."""
    family = description.get("family")
    trunk_classes = get_trunk_families()
    if family not in trunk_classes:
        raise InputError(
            f"The model's trunk has the family {family!r}, which is not one of the registered "
            f"families {list(trunk_classes)}. "
            "Upgrade jbc, or import the code that registers the family before loading the model.",
            code="unregistered_trunk_family",
        )
    # The import is local so that trunks run in an environment with only JAX and Flax.
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(trunk_classes[family]).validate_python(description)
    except ValidationError as error:
        problem = error.errors()[0]
        field_name = ".".join(map(str, problem["loc"])) or "fields"
        raise InputError(
            f"The description of the model's {family} trunk is invalid ({field_name}: "
            f"{problem['msg']}). Copy the run or the checkpoint again.",
            code="invalid_trunk_description",
        ) from error
