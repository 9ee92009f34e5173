"""Counter-based random numbers, fast enough for an optimiser step of a few microseconds.

On a CPU, `jax.random` takes longer than the rest of a step. Here the JAX key is used once, to
derive two seed words. Every random number is then an integer hash of the seed, the step, a stream
name and the element's index.
"""

import math
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _hash_word(word: Array) -> Array:
    """Apply MurmurHash3's 32-bit finaliser, a bijection with full avalanche, to `word`."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def derive_seed(key: Array) -> Array:
    """Return two uint32 seed words derived from `key`. NumPy can save the words, unlike a key."""
    return jax.random.bits(key, (2,), jnp.uint32)


class RandomStreams(NamedTuple):
    """The random number streams of one step.

    The stream name is part of the hash: equal names give equal numbers, and renaming a stream
    changes the results of every search that uses the stream.
    """

    seed: Array
    step: Array

    def draw_uniform(self, stream: str, shape: tuple[int, ...]) -> Array:
        """Draw float32 samples of `shape` from the open interval (0, 1)."""
        size = math.prod(shape)
        # The condition is always true. The branch makes XLA compute one flat, vectorised array,
        # instead of fusing the hash into every consumer and recomputing it over short rows.
        flat = lax.cond(
            self.step >= 0, lambda: self._hash(stream, size), lambda: jnp.zeros(size, jnp.float32)
        )
        return flat.reshape(shape)

    def _hash(self, stream: str, size: int) -> Array:
        """Hash the indices 0 to `size` − 1 of `stream` to float32 values in (0, 1)."""
        stream_id = np.uint32(zlib.crc32(stream.encode()))
        offset = _hash_word(_hash_word(self.seed[0] + self.step.astype(jnp.uint32)) ^ stream_id)
        # The second seed word decorrelates two streams whose counter ranges overlap.
        scramble = _hash_word(self.seed[1] + offset)
        bits = _hash_word(_hash_word(jnp.arange(size, dtype=jnp.uint32) + offset) ^ scramble)
        return ((bits >> 8) | 1).astype(jnp.int32).astype(jnp.float32) * 2.0**-24

    def draw_integers(self, stream: str, shape: tuple[int, ...], count: int) -> Array:
        """Draw int32 samples of `shape` uniformly from 0 to `count` − 1."""
        return jnp.minimum((self.draw_uniform(stream, shape) * count).astype(jnp.int32), count - 1)

    def draw_gumbel(self, stream: str, shape: tuple[int, ...]) -> Array:
        """Draw standard Gumbel samples of `shape`, for the Gumbel-max trick."""
        return -jnp.log(-jnp.log(self.draw_uniform(stream, shape)))
