"""Resolution of `network.trunk` and `network.weights` to a trunk and its variables."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import jax

from jbc.errors import InputError
from jbc.nn.checkpoint import Checkpoint, locate_checkpoint
from jbc.nn.hub import HUB_PREFIX
from jbc.nn.open_weights import OPEN_WEIGHT_HASHES
from jbc.nn.trunks.base import Trunk
from jbc.nn.trunks.registry import (
    TRUNKS,
    deserialize_trunk,
    get_trunk_families,
    serialize_trunk,
    validate_trunk_name,
)
from jbc.nn.trunks.residual import ResidualTrunk
from jbc.nn.weights import Variables, hash_weights

# The maximum size of weights that are copied into a run. In float32, the limit lies between ViT-B's
# 87 million parameters and ViT-L's 300 million.
_MAX_COPIED_BYTES = 2**29


@dataclass(frozen=True, eq=False)
class LoadedTrunk:
    """A trunk, the trunk's variables, and the source of those variables."""

    trunk: Trunk
    variables: Variables
    source: str = "random"
    """The origin of the weights: "hf:OWNER/NAME@COMMIT", an absolute path or "random".

    `Trunk.load_variables` accepts this value as `weights`.
    """
    gated: bool = False
    """Whether the hub restricts access to the weights, or the source of the weights is unknown."""
    base: "LoadedTrunk | None" = None
    """The pretrained trunk before fine-tuning if the pretrained weights are restricted, or None."""

    @cached_property
    def hash(self) -> str:
        """The SHA-256 hex digest of the variables."""
        return hash_weights(self.variables)

    @property
    def cache_identity(self) -> tuple[Trunk, str]:
        """The pair (trunk, hash of the variables), which identifies this object in cache keys."""
        return self.trunk, self.hash

    @property
    def is_restricted(self) -> bool:
        """Whether the weights are gated and do not match any known redistributable weights."""
        return self.gated and self.hash not in OPEN_WEIGHT_HASHES

    @property
    def is_stored_by_reference(self) -> bool:
        """Whether a saved run records only `source` instead of a copy of the weights.

        This applies to pretrained weights that are restricted or exceed `_MAX_COPIED_BYTES`.
        """
        byte_count = sum(leaf.nbytes for leaf in jax.tree.leaves(self.variables))
        return self.source != "random" and (self.is_restricted or byte_count > _MAX_COPIED_BYTES)

    def drop_variables(self) -> "LoadedTrunk":
        """Return a copy without variables, for a model whose folds store fine-tuned variables."""
        return LoadedTrunk(self.trunk, {}, base=self if self.is_restricted else self.base)


def open_trunk(name: str, weights: str | Path, key: jax.Array) -> LoadedTrunk:
    """Load the trunk `name` with `weights`, adopting any settings in the checkpoint's config.

    Args:
        name: A key of `TRUNKS`, or a checkpoint location whose config specifies the architecture.
        weights: "imagenet" (the trunk's published weights), "random", or a checkpoint location:
            "hf:OWNER/NAME[@REVISION]" on the Hugging Face hub, a `.safetensors` file or a
            directory. Downloads are cached, so later calls make no network request.
        key: The random key for weights="random".

    Returns:
        A `LoadedTrunk` with the trunk, the float32 variables and the source of the variables.
    """
    if validate_trunk_name(name) not in TRUNKS:
        return _open_checkpoint_trunk(name, weights, key)
    trunk = TRUNKS[name]
    if weights == "random" or trunk.always_trained:
        return LoadedTrunk(trunk, trunk.load_variables(weights, key))
    checkpoint = trunk.locate_weights(weights)
    if weights == "imagenet" or _is_same_repository(weights, trunk.published_weights):
        # The registry entry already matches the published weights, which are not gated.
        return LoadedTrunk(trunk, trunk.read(checkpoint), checkpoint.source)
    trunk = _build_validated_trunk(trunk.adapt_to_checkpoint, checkpoint)
    return LoadedTrunk(trunk, trunk.read(checkpoint), checkpoint.source, checkpoint.is_gated)


def _open_checkpoint_trunk(location: str, weights: str | Path, key: jax.Array) -> LoadedTrunk:
    """Load the trunk whose architecture the checkpoint at `location` specifies."""
    # A saved run's config repeats the repository in `network.weights`, to pin the revision.
    is_pinned = _is_same_repository(weights, location)
    if not is_pinned and weights not in ("imagenet", "random"):
        raise InputError(
            f"network.trunk={location} and network.weights={weights} both specify a checkpoint. "
            "Remove network.weights, or set network.trunk to a registered trunk.",
            code="conflicting_checkpoints",
        )
    checkpoint = locate_checkpoint(weights if is_pinned else location)
    trunk = _build_validated_trunk(_infer_trunk, checkpoint)
    if weights == "random":
        return LoadedTrunk(trunk, trunk.init_variables(key))
    return LoadedTrunk(trunk, trunk.read(checkpoint), checkpoint.source, checkpoint.is_gated)


def _is_same_repository(weights: str | Path, location: str | None) -> bool:
    """Return whether `weights` and `location` name the same hub repository, at any revisions."""
    repository = str(weights).partition("@")[0]
    return repository.startswith(HUB_PREFIX) and repository == str(location).partition("@")[0]


def _infer_trunk(checkpoint: Checkpoint) -> Trunk:
    """Return the trunk of the first registered family that supports the config of `checkpoint`."""
    if not checkpoint.architecture:
        raise InputError(
            f"The checkpoint {checkpoint} has no config.json that specifies an architecture. Add "
            "the config.json of timm or transformers to the checkpoint directory, or set "
            "network.trunk to a registered trunk and network.weights to this checkpoint.",
            code="missing_checkpoint_config",
        )
    for trunk_class in get_trunk_families().values():
        trunk = trunk_class.from_checkpoint(checkpoint)
        if trunk is not None:
            return trunk
    raise InputError(
        f"The checkpoint {checkpoint} has the architecture '{checkpoint.architecture}' in a "
        "variant that jbc does not support. Use a standard ResNet of depth 18, 34, 50 or 152, or a "
        "standard or DINOv2 ViT.",
        code="unsupported_architecture",
    )


def _build_validated_trunk(
    build_trunk: Callable[[Checkpoint], Trunk], checkpoint: Checkpoint
) -> Trunk:
    """Return `build_trunk(checkpoint)`, or raise `InputError` for a malformed config."""
    try:
        # Serialising and deserialising the trunk validates the type of each field that came from
        # the config.
        return deserialize_trunk(serialize_trunk(build_trunk(checkpoint)))
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(
            f"The config of the checkpoint {checkpoint} is malformed ({error}). Fix "
            "config.json, or download the checkpoint again.",
            code="malformed_checkpoint_config",
        ) from error


def load_trunk(
    name: str, weights: str | Path, key: jax.Array, *, num_classes: int | None = None
) -> Variables:
    """Load the variables of a trunk (backbone), for use with its Flax module.

    Args:
        name: A key of `TRUNKS`, or a checkpoint location whose config specifies the architecture.
        weights: "imagenet" (the trunk's published weights), "random", or a checkpoint location:
            "hf:OWNER/NAME[@REVISION]" on the Hugging Face hub, a `.safetensors` file or a
            directory. Downloads are cached, so later calls make no network request.
        key: The random key for weights="random".
        num_classes: The size of the classification head to load too, for a residual trunk such as
            `ResNet(depth, num_classes)`. The ImageNet head has 1,000 classes.

    Returns:
        The nested dictionary of float32 variables that the module's `apply` takes.

    Example:
        >>> variables = load_trunk("cascaded", "random", jax.random.key(0))
        >>> variables["params"]["stem"]["conv"]["kernel"].shape
        (7, 7, 3, 32)
    """
    if num_classes is None:
        return open_trunk(name, weights, key).variables
    trunk = TRUNKS.get(name)
    if not isinstance(trunk, ResidualTrunk):
        raise InputError(
            f"num_classes={num_classes} requires a residual trunk, but name is {name!r}. Omit "
            "num_classes, or use a ResNet or cascaded.",
            code="trunk_has_no_head",
        )
    return replace(trunk, num_classes=num_classes).load_variables(weights, key)
