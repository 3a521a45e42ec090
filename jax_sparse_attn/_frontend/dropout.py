"""Which weights dropout keeps.

Each (example, head, position) draws an odd 32-bit word, and each key draws a word. A pair survives
if their product, which is uniform, reaches a threshold. So a kernel spends one multiplication on a
pair, in whichever order it meets them, and holds no generator.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .keywords import Sizes


def draws(rng: Any, sizes: Sizes, offsets: Any, shared: bool) -> tuple[jax.Array, jax.Array]:
    """The words of the queries, uint32 `[*batch, N, 1, T]`, and of the keys, `[..., 1, 1, S]`.

    With `shared`, all examples and heads have the same.
    """
    rank = len(sizes.batch) + 3
    seeds = jax.random.bits(rng, (6,), np.uint32).reshape(6, *(1,) * rank)

    def count(*shape: int) -> jax.Array:
        numbers = jnp.arange(math.prod(shape), dtype=np.uint32)
        return numbers.reshape((1,) * (rank - len(shape)) + shape)

    first, second = seeds[0], seeds[1]
    if not shared:
        example, head = count(*sizes.batch, 1, 1, 1), count(sizes.heads, 1, 1)
        first, second = (_hash(head, _hash(example, x, seeds[2]), seeds[3]) for x in seeds[:2])
    positions = count(sizes.queries)
    if offsets is not None:
        positions = positions + offsets.astype(np.uint32)
    return _hash(positions, first, second) | 1, _hash(count(sizes.keys), *seeds[4:])


def _hash(x: jax.Array, first_seed: jax.Array, second_seed: jax.Array) -> jax.Array:
    return _scramble(_scramble(x ^ first_seed) + second_seed)


def _scramble(x: jax.Array) -> jax.Array:
    """A bijection in which every bit moves every other; the constants are MurmurHash3's."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
