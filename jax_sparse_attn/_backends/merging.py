"""Merges attention states: the outputs and softmax statistics over disjoint sets of keys."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .operands import Outputs, lowest

# Up to this many states are merged one by one, which XLA fuses. Each reduction would be a kernel.
_FEW_STATES = 8


def merge_states(states: Sequence[Outputs], sinks: jax.Array | None = None) -> Outputs:
    """The state over all their keys. `sinks` broadcasts against one state's statistics."""
    return _merge([jax.tree.map(lambda x: x[None], state) for state in states], sinks)


def merge_stacked(states: Outputs, sinks: jax.Array | None = None) -> Outputs:
    """`merge_states` for states that are stacked along the arrays' first axis."""
    if len(states.out) > _FEW_STATES:
        return _merge([states], sinks)
    return merge_states([Outputs(*state) for state in zip(*states, strict=True)], sinks)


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


def tangent_through_merge(state: Outputs, merged: Outputs, d_state: Outputs) -> Outputs:
    """What one state's tangent adds to the merged state's."""
    weight, gap = _weight_and_gap(state, merged)
    d_out = weight[..., None] * (d_state.out + d_state.log_sum[..., None] * gap)
    return Outputs(d_out, weight * d_state.log_sum)


def cotangent_through_merge(state: Outputs, merged: Outputs, d_merged: Outputs) -> Outputs:
    """One state's cotangent, from the merged state's: the transpose of `tangent_through_merge`."""
    weight, gap = _weight_and_gap(state, merged)
    d_log_sum = d_merged.log_sum + (d_merged.out * gap).sum(axis=-1)
    return Outputs(weight[..., None] * d_merged.out, weight * d_log_sum)


def _weight_and_gap(state: Outputs, merged: Outputs) -> tuple[jax.Array, jax.Array]:
    """The state's weight in the merged softmax, and its output minus the merged one."""
    exponent = (state.row_max - merged.row_max) + (state.log_sum - merged.log_sum)
    weight = jnp.exp(jnp.where(state.is_empty, -jnp.inf, exponent))
    return weight, state.out.astype(weight.dtype) - merged.out.astype(weight.dtype)


def sink_weights(sinks: jax.Array, outputs: Outputs) -> jax.Array:
    """Each query's weight on its sink, `[..., T, N]`, from the table of sinks."""
    return jnp.exp(by_head(sinks) - outputs.row_max - outputs.log_sum)


def sink_gradients(sinks: jax.Array, outputs: Outputs, d_outputs: Outputs) -> jax.Array:
    """Each query's term of its sink's gradient, `[..., T, N]`."""
    return -sink_weights(sinks, outputs) * delta(outputs, d_outputs)


def delta(outputs: Outputs, d_outputs: Outputs) -> jax.Array:
    """Each row's mean of the weights' gradient, less the lse's gradient: `[..., T, N]`."""
    out, d_out = (x.out.astype(outputs.log_sum.dtype) for x in (outputs, d_outputs))
    difference: jax.Array = (out * d_out).sum(axis=-1) - d_outputs.log_sum
    return difference


def by_head(table: jax.Array) -> jax.Array:
    """`[..., N, 1, 1]` as `[..., 1, N]`."""
    return table[..., 0].mT
