"""Attention in plain XLA, for any platform. JAX can differentiate `tangent` and `backward`.

The mathematics is written for one head. A scan walks the plan a few tiles at a time, so that no
weight outlives its step.

The derivatives form their own softmax. Saved statistics may come from a kernel, which rounds large
logits otherwise, and a saved output is too coarse to take a mean from.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ..call import Call
from ..merging import cotangent_through_merge, tangent_through_merge
from ..operands import (
    Inputs,
    Options,
    Outputs,
    Structure,
    accumulator_dtype,
    batch_shape,
    gradient_types,
    lowest,
    sum_head_groups,
    sum_to_type,
    survives,
    without_excluded_keys,
)
from ..route import runs_on_tiles
from .xla_walks import Tiles, Walk, broadcasting_vmap

Array = jax.Array
Carry = TypeVar("Carry")
Forward = Callable[[Options, Inputs, Structure], Outputs]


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

    def maximum_and_sink(self) -> tuple[Array, Array]:
        """Each row's largest logit, and its sink's weight relative to that."""

        def raise_maximum(maximum: Array, step: Step) -> Array:
            largest = jax.lax.stop_gradient(step.logits).max(axis=-1, keepdims=True)
            return maximum.at[step.tiles.rows].max(largest, mode="drop")

        sinks = self.zero_rows(1) + (-jnp.inf if self.inputs.sinks is None else self.inputs.sinks)
        start = jax.lax.stop_gradient(jnp.maximum(sinks, lowest(sinks)))
        maximum = self.fold(raise_maximum, start)
        return maximum, jnp.exp(sinks - maximum)

    def softmax_and_mean(
        self, of_pairs: Callable[["Step"], Array], of_sink: Any = None
    ) -> tuple[Callable[["Step"], Array], Array, Array]:
        """What gives a step's weights, the sink's, and each row's mean of these numbers."""
        maximum, sink = self.maximum_and_sink()

        def accumulate(sums: tuple[Array, Array], step: Step) -> tuple[Array, Array]:
            weights, add = step.weights(maximum), step.tiles.add_row_sums
            return add(sums[0], weights), add(sums[1], weights * of_pairs(step))

        start = sink, self.zero_rows(1) if of_sink is None else sink * of_sink
        total, weighted = self.fold(accumulate, start)
        total = jnp.where(total == 0, 1, total)

        def softmax(step: Step) -> Array:
            return step.weights(maximum) * step.tiles.at_rows(1 / total)

        return softmax, sink / total, weighted / total


class Step:
    """The logits of one step's tiles, and their derivatives."""

    def __init__(self, head: Head, tiles: Tiles) -> None:
        self._inputs, self._options, structure = head.inputs, head.options, head.structure
        self._query_positions = _positions(structure.query_positions, tiles.queries)
        self._key_positions = _positions(structure.key_positions, tiles.keys)
        self.tiles = tiles = tiles.cut(self._kept(tiles, structure))
        self.scale = head.options.scale if structure.scale is None else structure.scale[0, 0]
        products = tiles.scores(head.inputs.query, head.inputs.key)
        scores, self.product_slope = products * self.scale, self.scale
        if cap := head.options.softcap:
            # Finite, since it may meet a product of 0.
            to_cap = jnp.minimum(jnp.asarray(self.scale, products.dtype) / cap, -lowest(products))
            capped = jnp.tanh(products * to_cap)
            scores, self.product_slope = cap * capped, self.scale * (1 - capped**2)
        self.logits = jnp.where(
            tiles.kept, sum(self.terms(head.inputs, _rounded), _rounded(scores)), -jnp.inf
        )
        self.dropout: Any = 1
        if structure.query_draws is not None:
            draws = tiles.by_query(structure.query_draws[0]), tiles.by_key(structure.key_draws[0])
            rate = head.options.dropout_rate
            self.dropout = survives(*draws, rate).astype(scores.dtype) / (1 - rate)

    def _kept(self, tiles: Tiles, structure: Structure) -> list[Array]:
        masking, conditions = structure.masking, []
        if self._options.is_causal:
            conditions.append(tiles.keys <= tiles.queries)
        conditions += [tiles.by_pair(x) for x in (masking.key_mask, masking.mask) if x is not None]
        if masking.ranges is not None:
            starts, stops = map(tiles.by_query, masking.ranges)
            conditions += [starts <= self._key_positions, self._key_positions < stops]
        if masking.query_ids is not None:
            conditions.append(
                tiles.by_query(masking.query_ids[0]) == tiles.by_key(masking.key_ids[0])
            )
        return conditions

    def distances(self) -> Array:
        differences = self._query_positions - self._key_positions
        return jnp.where(self.tiles.kept, abs(differences), 0).astype(self._inputs.query.dtype)

    def terms(
        self, of: Inputs, finish_product: Callable[[Array], Array] = jnp.asarray
    ) -> list[Array]:
        """What is added to the scores. It is linear in `of`."""
        terms = []
        if of.bias is not None:
            terms.append(jnp.where(self.tiles.kept, self.tiles.by_pair(of.bias), 0))
        if of.sparse_bias is not None:
            terms.append(self.tiles.at_places(self.as_blocks(of.sparse_bias)))
        if of.slopes is not None:
            terms.append(finish_product(-of.slopes[0, 0] * self.distances()))
        return terms

    def as_blocks(self, values: Array) -> Array:
        return values.reshape(-1, *self.tiles.kept.shape[1:])

    def weights(self, shift: Array) -> Array:
        return jnp.exp(self.logits - self.tiles.at_rows(shift))


def _positions(table: Array | None, tokens: Array) -> Array:
    if table is None:
        return tokens
    return table[0, 0] + tokens if table.size == 1 else table[0].at[tokens].get(mode="clip")


def _rounded(product: Array) -> Array:
    """Keeps a product from being fused with a sum in one scan and not in the next.

    Large logits must come out the same in each, or their maximum does not cancel.
    """
    return jnp.maximum(product, lowest(product))


def forward(options: Options, inputs: Inputs, structure: Structure) -> Outputs:
    batch = batch_shape(inputs, structure)
    outputs = _as_outputs(_for_each_head(_forward, options, batch, structure, inputs))
    return outputs._replace(out=outputs.out.astype(inputs.query.dtype))


def tangent(
    run_forward: Forward,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_inputs: Inputs,
) -> Outputs:
    """`run_forward` is what made `outputs`. It tells a partial call its share of them."""
    batch = batch_shape(inputs, structure, outputs, d_inputs)
    d_outputs = _as_outputs(_for_each_head(_tangent, options, batch, structure, inputs, d_inputs))
    if options.is_partial:
        own = run_forward(options, inputs, structure)
        d_outputs = tangent_through_merge(own, outputs, d_outputs)
    return d_outputs._replace(out=d_outputs.out.astype(inputs.query.dtype))


def backward(
    run_forward: Forward,
    options: Options,
    inputs: Inputs,
    structure: Structure,
    outputs: Outputs,
    d_outputs: Outputs,
) -> Inputs:
    if options.is_partial:
        own = run_forward(options, inputs, structure)
        d_outputs = cotangent_through_merge(own, outputs, d_outputs)
    batch = batch_shape(inputs, structure, outputs, d_outputs)
    gradients = _for_each_head(_backward, options, batch, structure, inputs, d_outputs)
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
    maximum, sink = head.maximum_and_sink()

    def accumulate(sums: tuple[Array, Array], step: Step) -> tuple[Array, Array]:
        weights = step.weights(maximum)
        return (
            step.tiles.add_to_rows(sums[0], weights * step.dropout, head.inputs.value),
            step.tiles.add_row_sums(sums[1], weights),
        )

    weighted, total = head.fold(accumulate, (head.zero_rows(head.inputs.value.shape[-1]), sink))
    log_sum = jnp.maximum(jnp.log(total), lowest(total))
    return Outputs(weighted / jnp.where(total == 0, 1, total), log_sum, maximum)


def _tangent(head: Head, d_inputs: Inputs) -> Outputs:
    query, key, value = head.inputs[:3]

    def d_logits(step: Step) -> Array:
        terms = step.terms(d_inputs) + [
            step.tiles.pair_products(a, b) * step.product_slope
            for a, b in ((d_inputs.query, key), (query, d_inputs.key))
            if a is not None and b is not None
        ]
        return sum(terms, jnp.zeros_like(step.logits))

    softmax, _, d_lse = head.softmax_and_mean(d_logits, d_inputs.sinks)

    def accumulate(d_out: Array, step: Step) -> Array:
        tiles, weights = step.tiles, softmax(step) * step.dropout
        if d_inputs.value is not None:
            d_out = tiles.add_to_rows(d_out, weights, d_inputs.value)
        return tiles.add_to_rows(d_out, weights * (d_logits(step) - tiles.at_rows(d_lse)), value)

    return Outputs(head.fold(accumulate, head.zero_rows(value.shape[-1])), d_lse)


def _backward(head: Head, d_outputs: Outputs) -> Inputs:
    (query, key, value), d_out = head.inputs[:3], d_outputs.out

    def d_weights(step: Step) -> Array:
        products: Array = step.tiles.pair_products(d_out, value) * step.dropout
        return products

    softmax, sink_weights, mean = head.softmax_and_mean(d_weights)

    def accumulate(sums: Inputs, step: Step) -> Inputs:
        tiles, weights = step.tiles, softmax(step)
        centred = d_weights(step) - tiles.at_rows(mean) + tiles.at_rows(d_outputs.log_sum)
        # The lse of a query that keeps nothing may get a cotangent of NaN.
        d_logits = weights * jnp.where(jnp.isneginf(step.logits), 0, centred)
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
    gradients = head.fold(accumulate, zeros)
    if head.options.wanted[3] is None:
        return gradients
    return gradients._replace(sinks=(sink_weights * (d_outputs.log_sum - mean)).sum(keepdims=True))


def _as_outputs(by_head: Outputs) -> Outputs:
    statistics = (x[..., 0].mT for x in by_head[1:] if x is not None)
    return Outputs(by_head.out.swapaxes(-2, -3), *statistics)


def _for_each_head(
    one_head: Callable[..., Any],
    options: Options,
    batch: tuple[int, ...],
    structure: Structure,
    inputs: Inputs,
    *more: Any,
) -> Any:
    """Maps over the batch and the query heads. Results are `[*batch, N, rows, columns]`."""
    heads, key_heads = inputs.query.shape[-2], inputs.key.shape[-2]
    wide = accumulator_dtype(inputs.query.dtype)

    def as_tables(group: Inputs | Outputs) -> Any:
        if isinstance(group, Outputs):
            tables: Any = Outputs(group.out.swapaxes(-2, -3), group.log_sum.mT[..., None])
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

    on_tiles = runs_on_tiles(Call.of(None, "forward", options, inputs, structure))
    plan = structure.plan.tiles if on_tiles else structure.plan.rows
    # The barrier keeps XLA from spending minutes folding the index arithmetic of a constant plan.
    plans = jax.lax.optimization_barrier((plan, structure._replace(plan=None)))
    operands = jax.tree.map(group_heads, (*plans, *map(as_tables, (inputs, *more))))
    results = broadcasting_vmap(one_matrix, (*batch, key_heads, heads // key_heads), *operands)
    return jax.tree.map(lambda x: x.reshape(*batch, heads, *x.shape[-2:]), results)
