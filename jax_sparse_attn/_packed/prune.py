"""Magnitude pruning."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._frontend.arguments import DTYPES
from .._frontend.keywords import python_number
from .matrix import checked_matrices, magnitudes


def prune(w: ArrayLike, sparsity: float) -> jax.Array:
    """`w` with the smallest entries of each matrix set to zero.

    Args:
      w: floats `[..., N, K]`.
      sparsity: from 0 to 1. `round(sparsity * N * K)` entries go, the earliest among equals.

    Returns:
      `[..., N, K]`. Gradients reach the entries that stay.
    """
    matrices, fraction = checked_matrices(w, DTYPES), python_number("sparsity", sparsity)
    if not 0 <= fraction <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, got {fraction}")
    count = round(fraction * math.prod(matrices.shape[-2:]))
    return _without_smallest(matrices, count) if count else matrices


@partial(jax.jit, static_argnums=1)
def _without_smallest(w: jax.Array, count: int) -> jax.Array:
    sizes = jax.lax.optimization_barrier(magnitudes(w))
    bits = 8 * sizes.dtype.itemsize - 1

    def total(flags: jax.Array, axes: tuple[int, ...] = (-2, -1)) -> jax.Array:
        return flags.sum(axis=axes, keepdims=True, dtype=np.int32)

    # The size of the last entry to go is found a bit at a time: sorting would take far longer.
    def refine(limit: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        return jnp.where(total(sizes < limit | bit) < count, limit | bit, limit), None

    start = jnp.zeros_like(total(sizes < 0), sizes.dtype)
    limit, _ = jax.lax.scan(refine, start, jnp.array(1 << np.arange(bits, dtype=sizes.dtype)[::-1]))
    ties = sizes == limit
    in_row = total(ties, (-1,))
    rank = in_row.cumsum(axis=-2, dtype=np.int32) - in_row + ties.cumsum(axis=-1, dtype=np.int32)
    return jnp.where((sizes < limit) | ties & (rank <= count - total(sizes < limit)), 0, w)
