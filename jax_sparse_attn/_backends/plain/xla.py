"""Attention in plain XLA, for any platform. JAX can differentiate `tangent` and `backward`.

The mathematics is written for one head. A scan walks the plan a few tiles at a time, so that no
weight outlives its step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ..operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    accumulator_dtype,
    batch_shape,
    gradient_types,
    runs_on_tiles,
    sum_head_groups,
    sum_to_type,
    survives,
    without_excluded_keys,
)
from .xla_walks import Tiles, Walk, broadcasting_vmap

Array = jax.Array
Carry = TypeVar("Carry")


@dataclass(frozen=True)
class Head:
    """Dense arrays are `[tokens, width]` here, and tables `[rows, columns]`."""

    options: Options
    walk: Walk
    inputs: Inputs
    structure: Structure

    def fold(self, step: Callable[[Carry, "Step"], Carry], start: Carry) -> Carry:
        return self.walk.fold(lambda carry, tiles: step(carry, Step(self, tiles)), start)

    def zero_rows(self, width: int) -> Array:
        return jnp.zeros_like(self.inputs.query, shape=(len(self.inputs.query), width))


class Step:
    """The logits of one step's tiles, and their derivatives."""

    def __init__(self, head: Head, tiles: Tiles) -> None:
        self._inputs, self._options, structure = head.inputs, head.options, head.structure
        self.tiles = tiles = tiles.cut(self._kept(tiles, structure))
        self._position = 0 if structure.positions is None else structure.positions[0, 0]
        self.scale = head.options.scale if structure.scale is None else structure.scale[0, 0]
        scores = tiles.pair_products(head.inputs.query, head.inputs.key) * self.scale
        self.product_slope = self.scale
        if cap := head.options.softcap:
            capped = jnp.tanh(scores / cap)
            scores, self.product_slope = cap * capped, self.scale * (1 - capped**2)
        self.logits = jnp.where(tiles.kept, sum(self.terms(head.inputs), scores), -jnp.inf)
        self.dropout: Any = 1
        if structure.query_draws is not None:
            draws = tiles.by_query(structure.query_draws[0]), tiles.by_key(structure.key_draws[0])
            rate = head.options.dropout_rate
            self.dropout = survives(*draws, rate).astype(scores.dtype) / (1 - rate)

    def _kept(self, tiles: Tiles, structure: Structure) -> list[Array]:
        cuts, conditions = structure.cuts, []
        if self._options.is_causal:
            conditions.append(tiles.keys <= tiles.queries)
        conditions += [tiles.by_pair(x) for x in (cuts.key_mask, cuts.mask) if x is not None]
        if cuts.ranges is not None:
            starts, stops = map(tiles.by_query, cuts.ranges)
            conditions += [starts <= tiles.keys, tiles.keys < stops]
        if cuts.query_ids is not None:
            conditions.append(tiles.by_query(cuts.query_ids[0]) == tiles.by_key(cuts.key_ids[0]))
        return conditions

    def distances(self) -> Array:
        differences = self._position + self.tiles.queries - self.tiles.keys
        return jnp.where(self.tiles.kept, abs(differences), 0).astype(self._inputs.query.dtype)

    def terms(self, of: Inputs) -> list[Array]:
        """What is added to the scores. It is linear in `of`."""
        terms = []
        if of.bias is not None:
            terms.append(jnp.where(self.tiles.kept, self.tiles.by_pair(of.bias), 0))
        if of.sparse_bias is not None:
            terms.append(self.tiles.at_places(self.as_blocks(of.sparse_bias)))
        if of.slopes is not None:
            terms.append(-of.slopes[0, 0] * self.distances())
        return terms

    def as_blocks(self, values: Array) -> Array:
        return values.reshape(-1, *self.tiles.kept.shape[1:])

    def weights(self, shift: Array) -> Array:
        return jnp.exp(self.logits - self.tiles.at_rows(shift))


def forward(options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    return _as_outputs(_for_each_head(_forward, options, structure, inputs), inputs.query)


def tangent(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, d_inputs: Inputs
) -> Outputs:
    by_head = _for_each_head(_tangent, options, structure, inputs, outputs, d_inputs)
    return _as_outputs(by_head, inputs.query)


def backward(
    options: Options, inputs: Inputs, structure: Structure, outputs: Outputs, d_outputs: Outputs
) -> Inputs:
    """All but the sinks' gradient."""
    gradients = _for_each_head(_backward, options, structure, inputs, outputs, d_outputs)
    wanted = gradient_types(options, inputs, structure, outputs, d_outputs)
    return Inputs(
        *(
            sum_head_groups(x.swapaxes(-2, -3), like)
            for x, like in zip(gradients, inputs[:3], strict=False)
        ),
        *(
            None if x is None else sum_to_type(x, like)
            for x, like in zip(gradients[3:], wanted[3:], strict=True)
        ),
    )


def _forward(head: Head) -> Outputs:
    def raise_maximum(maximum: Array, step: Step) -> Array:
        return maximum.at[step.tiles.rows].max(step.logits.max(axis=-1, keepdims=True), mode="drop")

    zeros = Outputs(head.zero_rows(head.inputs.value.shape[-1]), head.zero_rows(1))
    sinks = zeros.lse + (-jnp.inf if head.inputs.sinks is None else head.inputs.sinks)
    shift = _finite(head.fold(raise_maximum, sinks))

    def accumulate(sums: Outputs, step: Step) -> Outputs:
        weights = step.weights(shift)
        return Outputs(
            step.tiles.add_to_rows(sums.out, weights * step.dropout, head.inputs.value),
            step.tiles.add_row_sums(sums.lse, weights),
        )

    weighted, total = head.fold(accumulate, Outputs(zeros.out, jnp.exp(sinks - shift)))
    return Outputs(weighted / jnp.where(total == 0, 1, total), shift + jnp.log(total))


def _tangent(head: Head, outputs: Outputs, d_inputs: Inputs) -> Outputs:
    query, key, value = head.inputs[:3]
    shift = _finite(outputs.lse)

    def accumulate(sums: Outputs, step: Step) -> Outputs:
        (d_out, d_lse), tiles, weights = sums, step.tiles, step.weights(shift)
        d_logits = step.terms(d_inputs) + [
            tiles.pair_products(a, b) * step.product_slope
            for a, b in ((d_inputs.query, key), (query, d_inputs.key))
            if a is not None and b is not None
        ]
        if d_logits:
            d_weights = weights * sum(d_logits[1:], d_logits[0])
            d_out = tiles.add_to_rows(d_out, d_weights * step.dropout, value)
            d_lse = tiles.add_row_sums(d_lse, d_weights)
        if d_inputs.value is not None:
            d_out = tiles.add_to_rows(d_out, weights * step.dropout, d_inputs.value)
        return Outputs(d_out, d_lse)

    d_out, d_lse = head.fold(accumulate, jax.tree.map(jnp.zeros_like, outputs))
    if d_inputs.sinks is not None:
        d_lse += jnp.exp(head.inputs.sinks - shift) * d_inputs.sinks
    return Outputs(d_out - d_lse * outputs.out, d_lse)


def _backward(head: Head, outputs: Outputs, d_outputs: Outputs) -> Inputs:
    query, key, value = head.inputs[:3]
    d_out, d_lse = d_outputs
    shift = _finite(outputs.lse)
    delta = (d_out * outputs.out).sum(axis=-1, keepdims=True) - d_lse
    delta = jnp.where(jnp.isneginf(outputs.lse), 0, delta)

    def accumulate(sums: Inputs, step: Step) -> Inputs:
        tiles, weights = step.tiles, step.weights(shift)
        d_logits = weights * (
            tiles.pair_products(d_out, value) * step.dropout - tiles.at_rows(delta)
        )
        d_products = d_logits * step.product_slope
        bias, sparse_bias, slopes = sums[3:6]
        if bias is not None:
            bias = tiles.add_by_pair(bias, d_logits)
        if sparse_bias is not None:
            sparse_bias = tiles.put(step.as_blocks(sparse_bias), d_logits).reshape(1, -1)
        if slopes is not None:
            slopes = slopes - (d_logits * step.distances()).sum()
        return Inputs(
            tiles.add_to_rows(sums.query, d_products, key),
            tiles.add_to_columns(sums.key, d_products, query),
            tiles.add_to_columns(sums.value, weights * step.dropout, d_out),
            bias,
            sparse_bias,
            slopes,
        )

    wanted = zip(head.inputs[3:6], head.options.wanted, strict=False)
    like = Inputs(query, key, value, *(None if shape is None else x for x, shape in wanted))
    zeros: Inputs = jax.tree.map(jnp.zeros_like, like)
    return head.fold(accumulate, zeros)


def _finite(lse: Array) -> Array:
    """A row with no kept key has nothing to shift."""
    return jnp.where(jnp.isneginf(lse), 0, lse)


def _as_outputs(by_head: Outputs, query: Array) -> Outputs:
    return Outputs(by_head.out.swapaxes(-2, -3).astype(query.dtype), by_head.lse[..., 0].mT)


def _for_each_head(
    one_head: Callable[..., Any], options: Options, structure: Structure, inputs: Inputs, *more: Any
) -> Any:
    """Maps over the batch and the query heads. Results are `[*batch, N, rows, columns]`."""
    batch = batch_shape(inputs, structure, more)
    heads, key_heads = inputs.query.shape[-2], inputs.key.shape[-2]
    wide = accumulator_dtype(inputs.query.dtype)

    def as_tables(group: Inputs | Outputs) -> Any:
        if isinstance(group, Outputs):
            tables: Any = Outputs(group.out.swapaxes(-2, -3), group.lse.mT[..., None])
        else:
            dense = without_excluded_keys(group, structure)[:3]
            tables = Inputs._make(jax.tree.map(lambda x: x.swapaxes(-2, -3), dense) + group[3:])
        return jax.tree.map(lambda x: x.astype(wide), tables)

    def group_heads(x: Array) -> Array:
        count = x.shape[len(batch)]
        groups = (1, 1) if count == 1 else (key_heads, count // key_heads)
        return x.reshape(x.shape[: len(batch)] + groups + x.shape[len(batch) + 1 :])

    def one_matrix(plan: Any, structure: Any, inputs: Inputs, *arrays: Any) -> Any:
        offset = None if structure.offsets is None else structure.offsets[0, 0]
        lengths = len(inputs.query), len(inputs.key)
        walk = Walk(options, plan, lengths, math.prod(batch) * heads, offset)
        return one_head(Head(options, walk, inputs, structure), *arrays)

    plan = structure.plan.tiles if runs_on_tiles(None, inputs, structure) else structure.plan.rows
    # The barrier keeps XLA from spending minutes folding the index arithmetic of a constant plan.
    plans = jax.lax.optimization_barrier((plan, structure._replace(plan=None)))
    operands = jax.tree.map(group_heads, (*plans, *map(as_tables, (inputs, *more))))
    results = broadcasting_vmap(one_matrix, (*batch, key_heads, heads // key_heads), *operands)
    return jax.tree.map(lambda x: x.reshape(*batch, heads, *x.shape[-2:]), results)
