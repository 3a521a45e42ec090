"""Softmaxes over parts of the keys, and their sum."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .operands import Outputs


def merge_parts(outs: jax.Array, lses: jax.Array, sinks: jax.Array | None = None) -> Outputs:
    """Over the first axis. `sinks` broadcasts against one part's lse."""
    top = _over_parts(jnp.maximum, lses)
    top = top if sinks is None else jnp.maximum(top, sinks)
    empty = jnp.isneginf(top)
    shift = jax.lax.stop_gradient(jnp.where(empty, 0, top))
    weights = jnp.exp(lses - shift[None])
    total = _over_parts(jnp.add, weights) + (0 if sinks is None else jnp.exp(sinks - shift))
    total = jnp.where(empty, 1, total)
    terms = jnp.where(jnp.isneginf(lses)[..., None], 0, outs.astype(weights.dtype))
    out = _over_parts(jnp.add, terms * weights[..., None]) / total[..., None]
    return Outputs(out.astype(outs.dtype), jnp.where(empty, -jnp.inf, shift + jnp.log(total)))


def _over_parts(operator: Any, x: jax.Array) -> jax.Array:
    """A few parts are joined one by one, which XLA fuses; each reduction would be a kernel."""
    joined: jax.Array = functools.reduce(operator, x) if len(x) <= 8 else operator.reduce(x, axis=0)
    return joined


def sink_weights(sinks: jax.Array, lse: jax.Array) -> jax.Array:
    """Each query's weight on its sink, `[..., T, N]`, from the table of sinks."""
    return jnp.exp(by_head(sinks) - jnp.where(jnp.isneginf(lse), 0, lse))


def by_head(table: jax.Array) -> jax.Array:
    """`[..., N, 1, 1]` as `[..., 1, N]`."""
    return table[..., 0].mT
