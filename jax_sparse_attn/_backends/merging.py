"""Softmaxes over parts of the keys, and their sum."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .operands import Outputs

Parts = jax.Array | Sequence[jax.Array]

# So many parts are joined one by one, which XLA fuses; each reduction would be a kernel.
_FEW_PARTS = 8


def merge_parts(outs: Parts, lses: Parts, sinks: jax.Array | None = None) -> Outputs:
    """Over the first axis. `sinks` broadcasts against one part's lse."""
    if len(lses) <= _FEW_PARTS:
        groups = [(out[None], lse[None]) for out, lse in zip(outs, lses, strict=True)]
    else:
        groups = [(jnp.asarray(outs), jnp.asarray(lses))]
    top = functools.reduce(jnp.maximum, (lse.max(axis=0) for _, lse in groups))
    top = top if sinks is None else jnp.maximum(top, sinks)
    empty = jnp.isneginf(top)
    shift = jax.lax.stop_gradient(jnp.where(empty, 0, top))
    weighted: Any = 0
    total: Any = 0 if sinks is None else jnp.exp(sinks - shift)
    for out, lse in groups:
        weights = jnp.exp(lse - shift[None])
        terms = jnp.where(jnp.isneginf(lse)[..., None], 0, out.astype(weights.dtype))
        weighted, total = (
            weighted + (terms * weights[..., None]).sum(axis=0),
            total + weights.sum(axis=0),
        )
    total = jnp.where(empty, 1, total)
    out = (weighted / total[..., None]).astype(groups[0][0].dtype)
    return Outputs(out, jnp.where(empty, -jnp.inf, shift + jnp.log(total)))


def sink_weights(sinks: jax.Array, lse: jax.Array) -> jax.Array:
    """Each query's weight on its sink, `[..., T, N]`, from the table of sinks."""
    return jnp.exp(by_head(sinks) - jnp.where(jnp.isneginf(lse), 0, lse))


def by_head(table: jax.Array) -> jax.Array:
    """`[..., N, 1, 1]` as `[..., 1, N]`."""
    return table[..., 0].mT
