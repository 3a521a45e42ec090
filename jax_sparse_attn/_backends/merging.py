"""Softmaxes over parts of the keys, and their sum."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .operands import Outputs, lowest

# So many parts are joined one by one, which XLA fuses; each reduction would be a kernel.
_FEW_PARTS = 8


def merge_states(parts: Sequence[Outputs], sinks: jax.Array | None = None) -> Outputs:
    """`sinks` broadcasts against one part's statistics."""
    return _merge([jax.tree.map(lambda x: x[None], part) for part in parts], sinks)


def merge_stacked(parts: Outputs, sinks: jax.Array | None = None) -> Outputs:
    """The same over the arrays' first axis."""
    if len(parts.out) > _FEW_PARTS:
        return _merge([parts], sinks)
    return merge_states([Outputs(*part) for part in zip(*parts, strict=True)], sinks)


def _merge(stacks: list[Outputs], sinks: jax.Array | None) -> Outputs:
    top = functools.reduce(jnp.maximum, (x.row_max.max(axis=0) for x in stacks))
    top = jax.lax.stop_gradient(top if sinks is None else jnp.maximum(top, sinks))
    weighted: Any = 0
    total: Any = 0 if sinks is None else jnp.exp(sinks - top)
    for stack in stacks:
        weights = jnp.exp(stack.row_max - top[None] + stack.log_sum)
        terms = jnp.where(
            (stack.is_empty | (weights == 0))[..., None], 0, stack.out.astype(weights.dtype)
        )
        weighted = weighted + (terms * weights[..., None]).sum(axis=0)
        total = total + weights.sum(axis=0)
    is_empty = total == 0
    total = jnp.where(is_empty, 1, total)
    out = (weighted / total[..., None]).astype(stacks[0].out.dtype)
    return Outputs(out, jnp.where(is_empty, lowest(total), jnp.log(total)), top)


def tangent_through_merge(part: Outputs, whole: Outputs, d_part: Outputs) -> Outputs:
    """What a part's tangent adds to the whole's."""
    share, gap = _share_and_gap(part, whole)
    d_out = share[..., None] * (d_part.out + d_part.log_sum[..., None] * gap)
    return Outputs(d_out, share * d_part.log_sum)


def cotangent_through_merge(part: Outputs, whole: Outputs, d_whole: Outputs) -> Outputs:
    """The transpose of that."""
    share, gap = _share_and_gap(part, whole)
    d_log_sum = d_whole.log_sum + (d_whole.out * gap).sum(axis=-1)
    return Outputs(share[..., None] * d_whole.out, share * d_log_sum)


def _share_and_gap(part: Outputs, whole: Outputs) -> tuple[jax.Array, jax.Array]:
    exponent = (part.row_max - whole.row_max) + (part.log_sum - whole.log_sum)
    share = jnp.exp(jnp.where(part.is_empty, -jnp.inf, exponent))
    return share, part.out.astype(share.dtype) - whole.out.astype(share.dtype)


def sink_weights(sinks: jax.Array, outputs: Outputs) -> jax.Array:
    """Each query's weight on its sink, `[..., T, N]`, from the table of sinks."""
    return jnp.exp(by_head(sinks) - outputs.row_max - outputs.log_sum)


def sink_gradients(sinks: jax.Array, outputs: Outputs, d_outputs: Outputs) -> jax.Array:
    """Each query's share, `[..., T, N]`."""
    out, d_out = (x.out.astype(outputs.log_sum.dtype) for x in (outputs, d_outputs))
    terms: jax.Array = d_outputs.log_sum - (out * d_out).sum(axis=-1)
    return sink_weights(sinks, outputs) * terms


def by_head(table: jax.Array) -> jax.Array:
    """`[..., N, 1, 1]` as `[..., 1, N]`."""
    return table[..., 0].mT
