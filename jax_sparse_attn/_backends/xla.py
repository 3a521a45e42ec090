"""Attention in plain XLA, for any platform. JAX can differentiate `tangent` and `backward`.

The mathematics is written for one head. A scan walks the plan a few tiles at a time, so that no
weight outlives its step.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    batch_shape,
    chosen_plan,
    sum_head_groups,
)
from .xla_walks import Tiles, Walk, broadcasting_vmap, tile_shape, to_tiles

Array = jax.Array


def forward(options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    return _as_outputs(_for_each_head(_forward, options, structure, inputs), inputs.query)


def tangent(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, d_inputs: Inputs
) -> Outputs:
    tiled = _for_each_head(_tangent, options, structure, inputs, _as_columns(outputs), d_inputs)
    return _as_outputs(tiled, inputs.query)


def backward(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, d_outputs: Outputs
) -> Inputs:
    gradients = _for_each_head(
        _backward, options, structure, inputs, _as_columns(outputs), _as_columns(d_outputs)
    )
    return Inputs(
        *(
            sum_head_groups(_from_tiles(gradient, like.shape[-3]), like)
            for gradient, like in zip(gradients, inputs, strict=True)
        )
    )


def _forward(walk: Walk, inputs: Inputs) -> Outputs:
    query, key, value = inputs

    def raise_maximum(maximum: Array, tiles: Tiles) -> Array:
        scores = jnp.where(tiles.kept, tiles.scores(query, key), -jnp.inf)
        return maximum.at[tiles.rows].max(scores.max(axis=-1, keepdims=True), mode="drop")

    zeros = Outputs(_zero_rows(query, value.shape[-1]), _zero_rows(query, 1))
    shift = _finite(walk.fold(raise_maximum, zeros.lse - jnp.inf))

    def accumulate(sums: Outputs, tiles: Tiles) -> Outputs:
        weights = tiles.weights(inputs, shift)
        return Outputs(
            tiles.add_to_rows(sums.out, weights, value), tiles.add_row_sums(sums.lse, weights)
        )

    weighted, total = walk.fold(accumulate, zeros)
    return Outputs(weighted / jnp.where(total == 0, 1, total), shift + jnp.log(total))


def _tangent(walk: Walk, inputs: Inputs, outputs: Outputs, d_inputs: Inputs) -> Outputs:
    query, key, value = inputs
    shift = _finite(outputs.lse)

    def accumulate(sums: Outputs, tiles: Tiles) -> Outputs:
        d_out, d_lse = sums
        weights = tiles.weights(inputs, shift)
        d_scores = [
            tiles.scores(a, b)
            for a, b in ((d_inputs.query, key), (query, d_inputs.key))
            if a is not None and b is not None
        ]
        if d_scores:
            d_weights = weights * sum(d_scores[1:], d_scores[0])
            d_out = tiles.add_to_rows(d_out, d_weights, value)
            d_lse = tiles.add_row_sums(d_lse, d_weights)
        if d_inputs.value is not None:
            d_out = tiles.add_to_rows(d_out, weights, d_inputs.value)
        return Outputs(d_out, d_lse)

    d_out, d_lse = walk.fold(accumulate, jax.tree.map(jnp.zeros_like, outputs))
    return Outputs(d_out - d_lse * outputs.out, d_lse)


def _backward(walk: Walk, inputs: Inputs, outputs: Outputs, d_outputs: Outputs) -> Inputs:
    query, key, value = inputs
    d_out, d_lse = d_outputs
    shift = _finite(outputs.lse)
    delta = (d_out * outputs.out).sum(axis=-1, keepdims=True) - d_lse
    delta = jnp.where(jnp.isneginf(outputs.lse), 0, delta)

    def accumulate(sums: Inputs, tiles: Tiles) -> Inputs:
        weights = tiles.weights(inputs, shift)
        d_weights = tiles.pair_products(d_out, value) - tiles.at_rows(delta)
        d_scores = weights * d_weights * tiles.options.scale
        return Inputs(
            tiles.add_to_rows(sums.query, d_scores, key),
            tiles.add_to_columns(sums.key, d_scores, query),
            tiles.add_to_columns(sums.value, weights, d_out),
        )

    zeros: Inputs = jax.tree.map(jnp.zeros_like, inputs)
    return walk.fold(accumulate, zeros)


def _finite(lse: Array) -> Array:
    """A row with no kept key has nothing to shift."""
    return jnp.where(jnp.isneginf(lse), 0, lse)


def _zero_rows(like: Array, width: int) -> Array:
    return jnp.zeros_like(like, shape=(*like.shape[:-1], width))


def _as_columns(outputs: Outputs) -> Outputs:
    return Outputs(outputs.out, outputs.lse[..., None])


def _as_outputs(tiled: Outputs, query: Array) -> Outputs:
    out, lse = (_from_tiles(x, query.shape[-3]) for x in tiled)
    return Outputs(out.astype(query.dtype), lse[..., 0])


def _for_each_head(
    one_head: Callable[..., Any], options: Options, structure: Structure, inputs: Inputs, *more: Any
) -> Any:
    """Maps over `[*batch, key heads, group]`, with each array as `[tiles, side, width]`."""
    batch = batch_shape(inputs, structure, more)
    heads, key_heads = inputs.query.shape[-2], inputs.key.shape[-2]

    def group_heads(x: Array) -> Array:
        count = x.shape[len(batch)]
        groups = (1, 1) if count == 1 else (key_heads, count // key_heads)
        return x.reshape(x.shape[: len(batch)] + groups + x.shape[len(batch) + 1 :])

    # The barrier keeps XLA from spending minutes folding the index arithmetic of a constant plan.
    plan, key_bits = jax.lax.optimization_barrier(
        (chosen_plan(None, inputs, structure), structure.key_bits)
    )
    key_bits = None if key_bits is None else jnp.expand_dims(key_bits, len(batch))
    height, width = tile_shape(plan)

    def tiled(group: Inputs | Outputs) -> Any:
        sides = (height, width, width) if isinstance(group, Inputs) else (height, height)
        return type(group)(
            *(
                None if x is None else to_tiles(jnp.swapaxes(x, -2, -3), side)
                for x, side in zip(group, sides, strict=True)
            )
        )

    arrays = map(tiled, (inputs, *more))
    operands = jax.tree.map(group_heads, (plan, key_bits, *arrays))

    def one_matrix(plan: Any, key_bits: Array | None, *arrays: Any) -> Any:
        return one_head(Walk(options, plan, key_bits, math.prod(batch) * heads), *arrays)

    return broadcasting_vmap(one_matrix, (*batch, key_heads, heads // key_heads), *operands)


def _from_tiles(x: Array, length: int) -> Array:
    """`[..., key heads, group, tiles, side, width]` to `[..., length, heads, width]`."""
    *batch, key_heads, group, _, _, width = x.shape
    return jnp.swapaxes(x.reshape(*batch, key_heads * group, -1, width)[..., :length, :], -2, -3)
