"""Brings a gradient to its operand's shape and dtype, by summing or padding it."""

from typing import Any

import jax
import jax.numpy as jnp

from .operands import Inputs
from .result_types import accumulator_dtype


def sum_to_type(x: jax.Array, like: Any) -> jax.Array:
    """Adds up the axes that `like` broadcasts along, and the heads that share one of a table's."""
    if x.ndim >= 3 and 1 < like.shape[-3] < x.shape[-3]:
        x = x.reshape(*x.shape[:-3], like.shape[-3], -1, *x.shape[-2:]).sum(axis=-3)
    axes = tuple(axis for axis, size in enumerate(like.shape) if size != x.shape[axis])
    return (x.sum(axis=axes, keepdims=True) if axes else x).astype(like.dtype)


def sum_to_sinks(terms: jax.Array, types: Inputs) -> jax.Array:
    """The sinks' gradient, from each query's term `[..., T, N]`. `types` are the gradients'."""
    whole = jnp.broadcast_to(terms, types.query.shape[:-1])
    return sum_to_type(whole.mT[..., None], types.sinks)


def widened_to(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """Pads a value's gradient with zeros for the channels that `value_size` leaves out."""
    missing = like.shape[-1] - gradient.shape[-1]
    return (
        jnp.pad(gradient, [(0, 0)] * (gradient.ndim - 1) + [(0, missing)]) if missing else gradient
    )


def sum_head_groups(gradient: jax.Array, like: jax.Array) -> jax.Array:
    """Adds up the heads of `gradient` `[..., S, heads, D]` that share a head of `like`."""
    heads, width = like.shape[-2], gradient.shape[-1]
    if gradient.shape[-2] == heads:
        return gradient.astype(like.dtype)
    groups = gradient.reshape(*gradient.shape[:-2], heads, gradient.shape[-2] // heads, width)
    return groups.sum(axis=-2, dtype=accumulator_dtype(like.dtype)).astype(like.dtype)
