"""Attention in plain XLA, for any platform. JAX can differentiate `tangent` and `backward`.

The mathematics is written for one head. A scan walks the plan a few tiles at a time, so that no
weight outlives its step.

The derivatives form their own softmax. Saved statistics may come from a kernel, which rounds large
logits differently, and a saved output is too coarse to take a mean from.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..call import Call
from ..gradient_shapes import sum_head_groups, sum_to_type, widened_to
from ..indexing import broadcasting_vmap
from ..merging import cotangent_through_merge, tangent_through_merge
from ..operands import Inputs, Options, Outputs, Structure, lowest, without_excluded_keys
from ..result_types import accumulator_dtype, batch_shape, gradient_types
from ..route import runs_on_tiles
from .xla_head import Head, Step
from .xla_walks import Walk

Array = jax.Array
Forward = Callable[[Options, Inputs, Structure], Outputs]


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
    """`run_forward` is what made `outputs`. A partial call runs it to find its own state."""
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
    dense = map(sum_head_groups, (x.swapaxes(-2, -3) for x in gradients[:3]), inputs[:3])
    tables = jax.tree.map(sum_to_type, gradients[3:], wanted[3:])
    return Inputs._make((*map(widened_to, dense, inputs[:3]), *tables))


def _forward(head: Head) -> Outputs:
    (maximum, sink), (_, value) = head.maximum_and_sink(), head.keys_and_values(head.inputs)

    def accumulate(sums: tuple[Array, Array], step: Step) -> tuple[Array, Array]:
        weights = step.weights(maximum)
        return (
            step.tiles.add_to_rows(sums[0], weights * step.dropout, value),
            step.tiles.add_row_sums(sums[1], weights),
        )

    weighted, total = head.fold(accumulate, (head.zero_rows(head.inputs.value.shape[-1]), sink))
    log_sum = jnp.maximum(jnp.log(total), lowest(total))
    return Outputs(weighted / jnp.where(total == 0, 1, total), log_sum, maximum)


def _tangent(head: Head, d_inputs: Inputs) -> Outputs:
    (key, value), (d_key, d_value) = map(head.keys_and_values, (head.inputs, d_inputs))

    def d_logits(step: Step) -> Array:
        terms = [
            step.tiles.pair_products(a, b) * step.scale
            for a, b in ((d_inputs.query, key), (head.inputs.query, d_key))
            if a is not None and not b.is_zero
        ]
        return step.push_forward(sum(terms, jnp.zeros_like(step.logits)), d_inputs.tables)

    softmax, _, d_lse = head.softmax_and_mean(d_logits, d_inputs.sinks)

    def accumulate(d_out: Array, step: Step) -> Array:
        tiles, weights = step.tiles, softmax(step) * step.dropout
        if not d_value.is_zero:
            d_out = tiles.add_to_rows(d_out, weights, d_value)
        return tiles.add_to_rows(d_out, weights * (d_logits(step) - tiles.at_rows(d_lse)), value)

    return Outputs(head.fold(accumulate, head.zero_rows(value.rows.shape[-1])), d_lse)


def _backward(head: Head, d_outputs: Outputs) -> Inputs:
    query, d_out, (key, value) = head.inputs.query, d_outputs.out, head.keys_and_values(head.inputs)

    def d_weights(step: Step) -> Array:
        products: Array = step.tiles.pair_products(d_out, value) * step.dropout
        return products

    softmax, sink_weights, mean = head.softmax_and_mean(d_weights)

    def accumulate(sums: Inputs, step: Step) -> Inputs:
        tiles, weights = step.tiles, softmax(step)
        centred = d_weights(step) - tiles.at_rows(mean) + tiles.at_rows(d_outputs.log_sum)
        # The lse of a query that keeps nothing may get a cotangent of NaN.
        d_logits = weights * jnp.where(jnp.isneginf(step.logits), 0, centred)
        d_scores, tables = step.pull_back(d_logits, sums.tables)
        d_products, dropped = d_scores * step.scale, weights * step.dropout
        for n, *factors in zip(
            head.options.edges, (d_products, dropped), (query, d_out), strict=True
        ):
            if n is not None and tables[n] is not None:
                tables[n] = tiles.add_to_edges(tables[n], *factors)
        return Inputs(
            tiles.add_to_rows(sums.query, d_products, key),
            tiles.add_to_columns(sums.key, d_products, query),
            tiles.add_to_columns(sums.value, dropped, d_out),
            tuple(tables),
        )

    *wanted, wants_sinks = head.options.wanted
    pairs = zip(head.inputs.tables, wanted, strict=True)
    tables = tuple(None if shared is None else x for x, shared in pairs)
    like = head.inputs._replace(tables=tables, sinks=None)
    zeros: Inputs = jax.tree.map(jnp.zeros_like, like)
    gradients = head.fold(accumulate, zeros)
    if wants_sinks is None:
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

    def widened(x: Array) -> Array:
        is_narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
        return x.astype(wide) if is_narrow else x

    def as_tables(group: Inputs | Outputs) -> Any:
        if isinstance(group, Outputs):
            tables: Any = Outputs(group.out.swapaxes(-2, -3), group.log_sum.mT[..., None])
        else:
            query, key, value = without_excluded_keys(group, structure)[:3]
            dense = query, key, None if value is None else value[..., : options.value_size]
            tables = Inputs._make(jax.tree.map(lambda x: x.swapaxes(-2, -3), dense) + group[3:])
        return jax.tree.map(widened, tables)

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
