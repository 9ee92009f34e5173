"""The `Trunk` interface. A subclass needs only a `family` name and a `network` method."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbc.errors import InputError
from jbc.nn.checkpoint import Checkpoint, locate_checkpoint
from jbc.nn.precision import has_bfloat16
from jbc.nn.weights import Variables
from jbc.runtime.devices import get_current_device, use_full_precision
from jbc.runtime.padding import choose_batch_size, split_into_padded_batches
from jbc.runtime.threads import is_worker, map_in_threads

Channels = tuple[float, float, float]
Size = tuple[int, int]
Prepare = Callable[[Array], Array]
Summarise = Callable[[Array, int], Any]

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Outputs(NamedTuple):
    """The feature maps and the class token that a trunk computes for a batch.

    Args:
        grids: The feature maps [B, h, w, C], from fine to coarse or from shallow to deep. An
            inference function instead returns the result of `summarise` for each feature map.
        token: A transformer's class token [B, C], or None.

    Returns:
        A named tuple, which is a JAX pytree.

    Example:
        >>> Outputs(grids=(np.zeros((1, 2, 2, 8)),), token=np.zeros((1, 8))).token.shape
        (1, 8)
    """

    grids: tuple[Any, ...]
    token: Any = None


def normalise(images: Array, mean: Channels = IMAGENET_MEAN, std: Channels = IMAGENET_STD) -> Array:
    """Standardise each colour channel of `images` with the statistics of the pretraining data.

    Args:
        images: Float RGB in [0, 1], `[..., width, 3]`.
        mean: The mean of each channel, by default ImageNet's.
        std: The standard deviation of each channel, by default ImageNet's.

    Returns:
        (images - mean) / std, with the shape and dtype of `images`.

    Example:
        >>> images = np.ones((1, 1, 3), np.float32)
        >>> normalise(images, mean=(0.5, 0.5, 0.5), std=(0.5, 0.25, 0.125)).tolist()
        [[[1.0, 2.0, 4.0]]]
    """
    # XLA vectorises operations on whole rows, but not on a trailing axis of length 3.
    row_mean, row_std = np.tile(mean, images.shape[-2]), np.tile(std, images.shape[-2])
    rows = jnp.reshape(images, (*images.shape[:-2], -1))
    return ((rows - row_mean) / row_std).astype(rows.dtype).reshape(images.shape)


def scale_to_unit_range(pixels: Array) -> Array:
    """Scale uint8 `pixels` to [0, 1]. Pixels of any other dtype are returned unchanged."""
    return pixels / 255 if pixels.dtype == jnp.uint8 else pixels


def keep_full_grid(grid: Array, level: int) -> Array:
    """Return `grid` unchanged. This is the default `summarise` of an inference function."""
    return grid


@dataclass(frozen=True, kw_only=True)
class Trunk(ABC):
    """A backbone architecture and its input normalisation, without weights.

    A subclass is a frozen dataclass that sets `family` and implements `network`. A run saves the
    family and the dataclass fields as JSON.

    Args:
        mean: The per-channel mean to subtract from RGB in [0, 1].
        std: The per-channel standard deviation to divide by.

    Returns:
        A hashable value, which can be a static argument of `jax.jit`.

    Example:
        >>> class PoolingNet(nn.Module):
        ...     def __call__(self, images, train=False):
        ...         return (nn.avg_pool(images, (8, 8), (8, 8)),)
        >>> @dataclass(frozen=True, kw_only=True)
        ... class PoolingTrunk(Trunk):
        ...     family = "pooling"
        ...     def network(self):
        ...         return PoolingNet()
        >>> outputs = PoolingTrunk().build_module().apply({}, np.zeros((1, 32, 32, 3), np.float32))
        >>> outputs.grids[0].shape
        (1, 4, 4, 3)
    """

    family: ClassVar[str]
    """The name that identifies the subclass when a trunk is serialised to JSON."""
    always_trained: ClassVar[bool] = False
    """Whether the trunk is always trained from scratch, and so has no weights to load or freeze."""
    fine_tuning_rate_scale: ClassVar[float] = 1.0
    """The ratio of the pretrained weights' learning rate to the head's during fine-tuning."""
    takes_bfloat16: ClassVar[bool] = False
    """Whether `freeze` supports dtype="bfloat16"."""

    mean: Channels = IMAGENET_MEAN
    std: Channels = IMAGENET_STD

    @abstractmethod
    def network(self) -> nn.Module:
        """Return the Flax module of the architecture, without the input normalisation.

        The module takes normalised images and `train`, and returns `Outputs` or a tuple of feature
        maps.
        """

    @property
    def architecture(self) -> str:
        """The architecture's name, which a checkpoint must match to supply the weights."""
        return self.family

    @property
    def published_weights(self) -> str | None:
        """The checkpoint that weights="imagenet" selects, or None without published weights."""
        return None

    @property
    def recommended_pooling(self) -> tuple[str, ...]:
        """The pooling methods ("token", "mean") that are published for this architecture.

        An empty tuple selects the default pooling of the image type.
        """
        return ()

    def input_size(self, requested_size: Size) -> Size:
        """Return the supported (height, width) that is nearest to `requested_size`."""
        return requested_size

    def load_variables(self, weights: str | Path, key: Array) -> Variables:
        """Return float32 variables for `build_module`, from a value of `network.weights`.

        `key` seeds weights="random". The result is empty if the trunk is `always_trained`.
        """
        if self.always_trained:
            return {}
        if weights == "random":
            return self.init_variables(key)
        return self.read(self.locate_weights(weights))

    def init_variables(self, key: Array) -> Variables:
        """Return randomly initialised variables, seeded by `key`."""
        images = np.zeros((1, *self.input_size((64, 64)), 3), np.float32)
        return dict(jax.jit(self.build_module().init)(key, images))

    def read(self, checkpoint: Checkpoint) -> Variables:
        """Return the float32 variables in `checkpoint`. Pretrained trunks override this method."""
        raise self._build_no_weights_error()

    def locate_weights(self, weights: str | Path) -> Checkpoint:
        """Return the checkpoint at `weights`, where "imagenet" means `published_weights`."""
        if weights != "imagenet":
            return locate_checkpoint(weights)
        if self.published_weights is None:
            raise self._build_no_weights_error()
        return locate_checkpoint(self.published_weights)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        """Build the trunk that the config of `checkpoint` specifies.

        Return None if the config does not describe an architecture of this class's family.
        """
        return None

    def adapt_to_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """Return a trunk of this architecture with the settings in the config of `checkpoint`."""
        if not checkpoint.architecture:
            return self
        trunk = self.from_checkpoint(checkpoint)
        if trunk is None or trunk.architecture != self.architecture:
            actual = trunk.architecture if trunk else checkpoint.architecture
            raise checkpoint.build_mismatch_error(
                self.architecture,
                f"the checkpoint's architecture is {actual}",
                code="architecture_mismatch",
            )
        return trunk

    def build_module(self, high_pass: int = 0) -> nn.Module:
        """Return a module that maps images in [0, 1] and `train` to `Outputs`.

        If `high_pass` is nonzero, the local mean over a window of that size is subtracted first.
        """
        return _NormalisedNetwork(self, high_pass)

    def get_fastest_dtype(self, device: Any = None) -> str:
        """Return the fastest inference dtype on `device`, by default the current device."""
        use_bfloat16 = self.takes_bfloat16 and has_bfloat16(device or get_current_device())
        return "bfloat16" if use_bfloat16 else "float32"

    def get_batch_size(self, size: Size) -> int:
        """Return the number of images of `size` (height, width) in one compiled call."""
        return choose_batch_size(size)

    def get_group_size(self, size: Size) -> int:
        """Return the number of images of `size` (height, width) in one call of `run_group`.

        An image count that is a multiple of this number needs no padding.
        """
        return self.get_batch_size(size)

    def build_inference_function(
        self,
        variables: Variables,
        *,
        dtype: str = "float32",
        summarise: Summarise = keep_full_grid,
        prepare: Prepare = scale_to_unit_range,
    ) -> Callable[[np.ndarray], Outputs]:
        """Build an optimised forward pass with frozen `variables`.

        `summarise` and `prepare` are static arguments of `jit`, so they must be functions or frozen
        dataclasses.

        Args:
            variables: The float32 variables of `build_module`.
            dtype: The dtype of the matrix products, if the trunk `takes_bfloat16`.
            summarise: Maps a float32 grid and its level to a pytree of [B, ...] arrays, so that
                large maps stay on the device. The level is the grid's negative index: -1 is last.
            prepare: Maps a batch of pixels to images in [0, 1].

        Returns:
            A thread-safe function from pixels [n, H, W, 3] to `Outputs` of NumPy arrays with n
            rows. The function runs on the calling thread's default device.
        """
        return _InferenceFunction(self, variables, dtype, summarise, prepare)

    def freeze(self, variables: Variables, dtype: str) -> Any:
        """Return `variables` in the format that `run_group` requires for inference in `dtype`."""
        return variables

    def run_group(
        self, frozen: Any, batches: list[np.ndarray], prepare: Prepare, summarise: Summarise
    ) -> Outputs:
        """Return the `Outputs` for `batches` of pixels, using the `frozen` result of `freeze`.

        The batches contain at most `get_group_size` images in total. The outputs may have extra
        rows at the end, which the caller discards.
        """
        (batch,) = batches
        return _run_and_summarise(self, prepare, summarise, frozen, batch)

    def _build_no_weights_error(self) -> InputError:
        return InputError(
            f"The {self.family} trunk has no pretrained weights. "
            "Use `--set network.weights=random`.",
            code="no_pretrained_weights",
        )


class _InferenceFunction:
    """The callable that `Trunk.build_inference_function` returns."""

    def __init__(
        self, trunk: Trunk, variables: Variables, dtype: str, summarise: Summarise, prepare: Prepare
    ) -> None:
        self._trunk = trunk
        self._variables = variables
        self._dtype = dtype
        self._summarise = summarise
        self._prepare = prepare
        self._lock = threading.Lock()
        self._frozen_by_device: dict[Any, Any] = {}

    def __call__(self, pixels: np.ndarray) -> Outputs:
        group_size = self._trunk.get_group_size((pixels.shape[1], pixels.shape[2]))
        groups = np.split(pixels, range(group_size, len(pixels), group_size))
        map_groups = map if is_worker() or len(groups) == 1 else map_in_threads
        outputs = map_groups(self._run_group, groups)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(pixels)], *outputs)

    def _run_group(self, pixels: np.ndarray) -> Outputs:
        """Return the trunk's `Outputs` for one group of `pixels`, on the current device."""
        batch_size = self._trunk.get_batch_size((pixels.shape[1], pixels.shape[2]))
        batches = split_into_padded_batches(pixels, batch_size)
        with use_full_precision():
            frozen = self._get_frozen_variables(get_current_device())
            outputs = self._trunk.run_group(frozen, batches, self._prepare, self._summarise)
            # Blocking until the outputs are ready limits the number of image groups in device
            # memory.
            return jax.block_until_ready(outputs)

    def _get_frozen_variables(self, device: Any) -> Any:
        """Return the frozen variables on `device`, which are created on first use and cached.

        Freezing is lazy, so that a caller that only reads cached outputs avoids the cost of
        `Trunk.freeze`.
        """
        with self._lock:
            if device not in self._frozen_by_device:
                frozen = self._trunk.freeze(self._variables, self._dtype)
                self._frozen_by_device[device] = jax.device_put(frozen, device)
            return self._frozen_by_device[device]


class _NormalisedNetwork(nn.Module):
    """The network of `trunk`, preceded by input normalisation and an optional high-pass filter."""

    trunk: Trunk
    high_pass: int

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Outputs:
        network = self.trunk.network()
        # Sharing the scope gives the variables the same paths as in the unwrapped network.
        nn.share_scope(self, network)
        images = normalise(images, self.trunk.mean, self.trunk.std)
        if self.high_pass:
            window = (self.high_pass, self.high_pass)
            images -= nn.avg_pool(images, window, padding="SAME", count_include_pad=False)
        outputs = network(images, train)
        return outputs if isinstance(outputs, Outputs) else Outputs(tuple(outputs))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_and_summarise(
    trunk: Trunk, prepare: Prepare, summarise: Summarise, variables: Variables, pixels: Array
) -> Outputs:
    """Return the `Outputs` of `trunk` for `prepare(pixels)`, with `summarise` applied per grid."""
    outputs: Any = trunk.build_module().apply(variables, prepare(pixels))
    levels = enumerate(outputs.grids, -len(outputs.grids))
    return Outputs(tuple(summarise(grid, level) for level, grid in levels), outputs.token)
