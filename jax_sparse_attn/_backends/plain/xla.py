"""Attention in plain XLA, for any platform. JAX can differentiate `tangent` and `backward`.

The mathematics is written for one head. A scan walks the plan a few tiles at a time, so that no
weight outlives its step.

The derivatives form their own softmax. Saved statistics may come from a kernel, which rounds large
logits otherwise, and a saved output is too coarse to take a mean from.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ..._scores.evaluate import apply, evaluate, read_from
from ..._scores.nodes import KEY, PLACE, QUERY, Node, node, ordered
from ..._scores.program import Program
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
    widened_to,
    without_excluded_keys,
)
from ..route import runs_on_tiles
from .xla_walks import Tiles, Walk, WithEdges, broadcasting_vmap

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

    def keys_and_values(self, inputs: Inputs) -> tuple[WithEdges, WithEdges]:
        """Or their tangents."""
        key, value = map(WithEdges, inputs[1:3], self.options.edges_of(inputs))
        return key, value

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
        query, options, structure = head.inputs.query, head.options, head.structure
        self._program = program = options.program or Program.identity(query.dtype)
        self._read, self._score = read_from(head.inputs.tables), node("score", query.dtype)
        self._values = {QUERY: tiles.queries, KEY: tiles.keys, PLACE: tiles.pair_places}
        self.tiles = tiles = tiles.cut(self._conditions(head, tiles))
        self.scale = options.scale if structure.scale is None else structure.scale[0, 0]
        scores = tiles.scores(query, head.keys_and_values(head.inputs)[0]) * self.scale
        # Rounded for the reason in `_apply_unfused`.
        self._values[self._score] = jnp.maximum(scores, lowest(scores))
        self._is_alive = tiles.kept & (self._value_of(program.logit) != -jnp.inf)
        self._loads = [x for x in ordered([program.logit]) if x.name == "load"]
        self.logits = self._logits_at([])
        self.dropout: Any = 1
        if program.survives is not None:
            survives = self._value_of(program.survives)
            self.dropout = survives.astype(scores.dtype) / (1 - options.dropout_rate)

    def weights(self, shift: Array) -> Array:
        return jnp.exp(self.logits - self.tiles.at_rows(shift))

    def push_forward(self, d_scores: Array, d_tables: Sequence[Any]) -> Array:
        """The logits' tangent."""
        loads = [x for x in self._loads if d_tables and d_tables[x.data] is not None]
        direction = [
            jnp.broadcast_to(read_from(d_tables)(x, *map(self._values.get, x.args)), d_scores.shape)
            for x in loads
        ]
        function, point = self._as_function_of(loads)
        d_logits: Array = jax.jvp(function, point, [d_scores, *direction])[1]
        return d_logits

    def pull_back(self, d_logits: Array, sums: Sequence[Any]) -> tuple[Array, list[Any]]:
        """The scores' gradient, and the tables' added to those `sums` that are not None."""
        loads, sums = [x for x in self._loads if sums[x.data] is not None], [*sums]
        function, point = self._as_function_of(loads)
        d_scores, *d_loads = jax.vjp(function, *point)[1](d_logits)
        for x, terms in zip(loads, d_loads, strict=True):
            index = tuple(jnp.broadcast_to(self._values[i], terms.shape) for i in x.args)
            sums[x.data] = (
                sums[x.data].at[index].add(terms, mode="clip", wrap_negative_indices=False)
            )
        return d_scores, sums

    def _conditions(self, head: Head, tiles: Tiles) -> list[Array]:
        masking, conditions = head.structure.masking, []
        if head.options.is_causal:
            conditions.append(tiles.keys <= tiles.queries)
        conditions += [tiles.by_pair(x) for x in (masking.key_mask, masking.mask) if x is not None]
        if masking.ranges is not None:
            starts, stops = map(tiles.by_query, masking.ranges)
            conditions += [starts <= tiles.keys, tiles.keys < stops]
        if masking.query_ids is not None:
            conditions.append(
                tiles.by_query(masking.query_ids[0]) == tiles.by_key(masking.key_ids[0])
            )
        if self._program.keeps is not None:
            conditions.append(self._value_of(self._program.keeps))
        return conditions

    def _value_of(self, x: Node) -> Array:
        self._values = evaluate([x], self._values, self._read, _apply_unfused)
        return jnp.asarray(self._values[x])

    def _as_function_of(self, loads: list[Node]) -> tuple[Callable[..., Array], list[Array]]:
        """The logits, as one of each pair's score and `loads`; and what those are."""
        nodes = self._score, *loads
        point = [jnp.broadcast_to(self._values[x], self.tiles.kept.shape) for x in nodes]
        return lambda *moved: self._logits_at(zip(nodes, moved, strict=True)), point

    def _logits_at(self, moved: Iterable[tuple[Node, Array]]) -> Array:
        """A dropped pair's derivative may be NaN, so it is cut off on both sides."""
        logit, known = self._program.logit, {x: self._values[x] for x in (QUERY, KEY, PLACE)}
        inputs = {x: self._values[x] for x in (self._score, *self._loads)} | dict(moved)
        for x, value in inputs.items():
            known[x] = jnp.where(self._is_alive, value, jax.lax.stop_gradient(value))
        logits = evaluate([logit], known, self._read, _apply_unfused)[logit]
        return jnp.where(self._is_alive, _rounded(logit, logits), -jnp.inf)


def _apply_unfused(x: Node, *args: Any) -> Array:
    """Keeps a product from being fused with a sum in one scan and not in the next.

    Large logits must come out the same in each, or their maximum does not cancel.
    """
    if x.name in ("add", "custom_jvp"):
        args = tuple(map(_rounded, x.args, args))
    elif x.name == "sub":
        args = _rounded(x.args[0], args[0]), _rounded(x.args[1], args[1], sign=-1)
    return apply(x, *args)


def _rounded(x: Node, value: Any, sign: int = 1) -> Any:
    """It changes no number but the infinity that no logit may have."""
    if x.name != "mul" or x.dtype.kind != "f":
        return value
    return (jnp.minimum if sign > 0 else jnp.maximum)(value, -sign * lowest(x))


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
