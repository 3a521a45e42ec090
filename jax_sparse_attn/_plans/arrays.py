"""Array helpers for plans, whose leaves are NumPy's on the host and JAX's when traced."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numpy import Ints, stack_padded

ALIGNMENT = 64  # of XLA's buffers on the CPU, in bytes


def array_module(*arrays: Any) -> Any:
    return np if all(isinstance(x, np.ndarray) for x in jax.tree.leaves(arrays)) else jnp


def for_each_matrix(function: Callable[..., Any], *arrays: Any) -> Any:
    """Maps a function of vectors over their common leading axes."""
    leading = arrays[0].shape[:-1]
    if array_module(*arrays) is jnp:
        for _ in leading:
            function = jax.vmap(function)
        # XLA would take minutes to fold a sum or a sort of constants.
        return function(*jax.lax.optimization_barrier(arrays))
    results = [function(*(x[index] for x in arrays)) for index in np.ndindex(leading)]
    if len(results) == 1:
        return jax.tree.map(lambda x: x.reshape(leading + x.shape), results[0])
    # An empty batch still needs its results' shapes.
    examples = results or [function(*(np.zeros(x.shape[-1], x.dtype) for x in arrays))]
    return jax.tree.map(lambda *x: stack_padded(x, leading, 0), *examples)


def count_up_to(values: Any, size: int) -> Any:
    """For each number below `size`, how many of the values, none negative, are at most that."""
    if isinstance(values, np.ndarray):
        return np.bincount(values, minlength=size)[:size].cumsum(dtype=np.int32)
    return jnp.zeros(size, np.int32).at[values].add(1, mode="drop").cumsum(dtype=np.int32)


def aligned_empty(shape: tuple[int, ...]) -> Ints:
    """An int32 array that JAX can put on the CPU without a copy."""
    size = 4 * math.prod(shape)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(np.int32).reshape(shape)


def unpack_words(words: jax.Array) -> jax.Array:
    """uint32 `[..., n]` to bool `[..., 32 * n]`, lowest bit first."""
    shifts = jax.lax.broadcasted_iota(np.uint32, (*words.shape, 32), words.ndim)
    return ((words[..., None] >> shifts) & 1 != 0).reshape(*words.shape[:-1], 32 * words.shape[-1])
