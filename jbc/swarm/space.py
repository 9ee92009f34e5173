"""Search spaces with real, logarithmic, integer and categorical dimensions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Number
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jbc.errors import InputError

# Coordinates in [0, 1]: a JAX array in traced code, and a NumPy array on the host.
Coordinates = Any


def _find_bin(coordinate: Coordinates, count: int) -> Coordinates:
    """Return the index of `coordinate` among `count` equal-width bins of [0, 1]."""
    return (coordinate * count).astype(int).clip(max=count - 1)


@dataclass(frozen=True)
class _Range(ABC):
    """A numeric dimension with the inclusive bounds `low` and `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf:
            raise InputError(
                f"{self} requires finite bounds with low <= high.", code="invalid_dimension_bounds"
            )

    def __contains__(self, value: Any) -> bool:
        return self.low <= value <= self.high

    @abstractmethod
    def decode(self, coordinate: Coordinates) -> Coordinates:
        """Map `coordinate` from [0, 1] to an array of values; the mapping is traceable."""

    def decode_scalar(self, coordinate: Coordinates) -> float:
        """Decode `coordinate` to a Python float, clipped to undo float32 rounding at the bounds."""
        return float(min(max(float(self.decode(coordinate)), self.low), self.high))


@dataclass(frozen=True)
class Real(_Range):
    """A real dimension, searched uniformly: value = low + u · (high − low) for u in [0, 1].

    Args:
        low: The inclusive lower bound.
        high: The inclusive upper bound.

    Example:
        >>> from jbc import swarm
        >>> swarm.Space({"dropout": swarm.Real(0, 0.5)}).values([0.5])
        {'dropout': 0.25}
    """

    def decode(self, coordinate: Coordinates) -> Coordinates:
        return (self.low + coordinate * (self.high - self.low)).clip(self.low, self.high)

    def encode(self, value: float) -> float:
        """Return the coordinate in [0, 1] that decodes to `value`."""
        return (value - self.low) / (self.high - self.low or 1)


@dataclass(frozen=True)
class Log(_Range):
    """A positive dimension, searched log-uniformly: value = low · (high / low)^u for u in [0, 1].

    Args:
        low: The inclusive lower bound, greater than 0.
        high: The inclusive upper bound.

    Example:
        >>> from jbc import swarm
        >>> space = swarm.Space({"learning_rate": swarm.Log(1e-4, 1e-2)})
        >>> round(space.values([0.5])["learning_rate"], 6)
        0.001
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low <= 0:
            raise InputError(
                f"{self} requires low > 0. Use Real for a range that includes 0.",
                code="non_positive_log_bound",
            )

    def decode(self, coordinate: Coordinates) -> Coordinates:
        logarithm = math.log(self.low) + coordinate * math.log(self.high / self.low)
        return coordinate.__array_namespace__().exp(logarithm).clip(self.low, self.high)

    def encode(self, value: float) -> float:
        """Return the coordinate in [0, 1] that decodes to `value`."""
        return math.log(value / self.low) / (math.log(self.high / self.low) or 1)


@dataclass(frozen=True)
class Integer(_Range):
    """An integer dimension, in which every value occupies an equal interval of [0, 1].

    Args:
        low: The inclusive lower bound.
        high: The inclusive upper bound.

    Example:
        >>> from jbc import swarm
        >>> swarm.Space({"layers": swarm.Integer(1, 4)}).values([1.0])
        {'layers': 4}
    """

    low: int
    high: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.low, Integral) or not isinstance(self.high, Integral):
            raise InputError(
                f"{self} requires integers for low and high.", code="non_integer_bounds"
            )

    def decode(self, coordinate: Coordinates) -> Coordinates:
        return self.low + _find_bin(coordinate, self.high - self.low + 1)

    def decode_scalar(self, coordinate: Coordinates) -> int:
        return int(self.decode(coordinate))

    def encode(self, value: int) -> float:
        """Return the centre of the interval in [0, 1] that decodes to `value`."""
        return (value - self.low + 0.5) / (self.high - self.low + 1)


@dataclass(frozen=True)
class Choice:
    """A categorical dimension, in which every option occupies an equal interval of [0, 1].

    Args:
        options: A non-empty sequence of values. `Space.decode` returns the option if all options
            are numbers, and otherwise its index.

    Example:
        >>> from jbc import swarm
        >>> swarm.Space({"rule": swarm.Choice(["adam", "sgd"])}).values([0.75])
        {'rule': 'sgd'}
    """

    options: Sequence[Any]

    def __post_init__(self) -> None:
        if isinstance(self.options, str) or len(self.options) == 0:
            raise InputError(
                f"The options of a Choice must be a non-empty list, not {self.options!r}.",
                code="invalid_choice_options",
            )
        options = (item.item() if isinstance(item, np.generic) else item for item in self.options)
        object.__setattr__(self, "options", tuple(options))

    def __contains__(self, value: Any) -> bool:
        return value in self.options

    @property
    def is_numeric(self) -> bool:
        """Whether every option is a number, so that JAX can trace the decoded value."""
        return all(isinstance(option, Number) for option in self.options)

    def decode(self, coordinate: Coordinates) -> Coordinates:
        """Return the options at `coordinate` if `is_numeric`, and otherwise the option indices."""
        index = _find_bin(coordinate, len(self.options))
        return jnp.asarray(self.options)[index] if self.is_numeric else index

    def decode_scalar(self, coordinate: Coordinates) -> Any:
        """Return the option at the scalar `coordinate`."""
        return self.options[int(_find_bin(coordinate, len(self.options)))]

    def encode(self, value: Any) -> float:
        """Return the centre of the interval in [0, 1] that decodes to the option `value`."""
        return (self.options.index(value) + 0.5) / len(self.options)


Dimension = Real | Log | Integer | Choice


@dataclass(frozen=True, init=False)
class Space:
    """A search space that maps named dimensions to the coordinates of the unit cube.

    Args:
        dimensions: A `Real`, `Log`, `Integer` or `Choice` for each name, in coordinate order.

    Example:
        >>> from jbc import swarm
        >>> space = swarm.Space({"layers": swarm.Integer(1, 4), "dropout": swarm.Real(0, 0.5)})
        >>> position = space.encode({"layers": 2, "dropout": 0.25})
        >>> position.tolist()
        [0.375, 0.5]
        >>> space.values(position)
        {'layers': 2, 'dropout': 0.25}
    """

    dimensions: tuple[tuple[str, Dimension], ...]

    def __init__(self, dimensions: Mapping[str, Dimension]) -> None:
        if not dimensions:
            raise InputError(
                f"A Space requires at least one dimension, but got dimensions={dimensions!r}.",
                code="empty_space",
            )
        for name, dimension in dimensions.items():
            if not isinstance(dimension, Dimension):
                raise InputError(
                    f"Dimension {name} must be Real, Log, Integer or Choice, not {dimension!r}.",
                    code="invalid_dimension",
                )
        object.__setattr__(self, "dimensions", tuple(dimensions.items()))

    @property
    def lower(self) -> np.ndarray:
        """The lower bounds [D] of the unit cube."""
        return np.zeros(len(self.dimensions), np.float32)

    @property
    def upper(self) -> np.ndarray:
        """The upper bounds [D] of the unit cube."""
        return np.ones(len(self.dimensions), np.float32)

    def decode(self, position: ArrayLike) -> dict[str, Array]:
        """Decode positions to JAX arrays. The method can be traced by `jit` and `vmap`.

        Args:
            position: Coordinates [..., D] in the unit cube.

        Returns:
            An array [...] for each name. A non-numeric `Choice` gives the index of the option.
        """
        coordinates = self._split_coordinates(jnp.asarray(position))
        return {name: dimension.decode(coordinate) for name, dimension, coordinate in coordinates}

    def values(self, position: ArrayLike) -> dict[str, Any]:
        """Decode one position to Python values.

        Args:
            position: Coordinates [D] in the unit cube.

        Returns:
            A Python number or a `Choice` option for each name.
        """
        return {
            name: dimension.decode_scalar(coordinate)
            for name, dimension, coordinate in self._split_coordinates(np.asarray(position))
        }

    def decode_columns(self, positions: ArrayLike) -> dict[str, np.ndarray]:
        """Decode a batch of positions to one array of values per dimension.

        Args:
            positions: Coordinates [n, D] in the unit cube.

        Returns:
            A NumPy array [n] for each name, of dtype object for a non-numeric `Choice`.
        """
        columns = {}
        for name, dimension, coordinates in self._split_coordinates(np.asarray(positions)):
            dtype = object if isinstance(dimension, Choice) and not dimension.is_numeric else None
            values = [dimension.decode_scalar(coordinate) for coordinate in coordinates]
            columns[name] = np.fromiter(values, dtype) if dtype else np.array(values)
        return columns

    def encode(self, values: Mapping[str, Any]) -> np.ndarray:
        """Encode values as a position. This method is the inverse of `Space.values`.

        Args:
            values: A value within its dimension for each name.

        Returns:
            Float32 coordinates [D] in the unit cube.
        """
        for name, dimension in self.dimensions:
            if name not in values or values[name] not in dimension:
                raise InputError(
                    f"{name} must have a value in {dimension}, not {values.get(name)!r}.",
                    code="value_outside_dimension",
                )
        return np.array(
            [dimension.encode(values[name]) for name, dimension in self.dimensions], np.float32
        )

    def _split_coordinates(self, position: Coordinates) -> list[tuple[str, Dimension, Coordinates]]:
        """Return the name, the dimension and the clipped coordinates [...] of each dimension."""
        coordinates = position.clip(0.0, 1.0)
        if coordinates.shape[-1:] != (len(self.dimensions),):
            raise InputError(
                f"The last axis of position must match the {len(self.dimensions)} dimensions "
                f"of the space, but position has shape {coordinates.shape}.",
                code="position_shape_mismatch",
            )
        return [
            (name, dimension, coordinates[..., index])
            for index, (name, dimension) in enumerate(self.dimensions)
        ]
